"""The functions that compute 16-bit and FP8 experts with standard operators, reading only the chosen experts.

An outer Loop visits each expert that any token chose. For each of its three matrices, an inner Loop widens one tile
of rows at a time and multiplies by it, so the float32 values never leave the CPU's cache. Which tile is read depends
on the inputs, so no runtime can widen the weights on loading. loop_form.py gives their layout.
"""

from __future__ import annotations

from mhc_graph_ops.passes.experts.calls import DOMAIN

__all__ = ["FP8", "FP8_DEFINITION", "HALF", "HALF_DEFINITION", "TILE_ROWS"]

HALF = "Experts16Bit"
FP8 = "ExpertsFp8"

TILE_ROWS = 128

# In these texts, $ stands for gate, up or down.
_WIDEN_HALF = """
    $_matrix = Cast <to = 1> ($_stored)
"""

# Opset 18 has no FP8. Looking the codes up is also over twice as quick as the DequantizeLinear of later opsets.
_WIDEN_FP8 = """
    $_rows = Flatten <axis = 2> ($_stored)
    $_codes = Cast <to = 6> ($_rows)
    $_values = GatherElements <axis = 1> (tables, $_codes)
    $_blocks_shape = Shape($_stored)
    $_blocks = Reshape($_values, $_blocks_shape)
    $_factors = GatherND($_scales, $_address)
    $_scaled = Mul($_blocks, $_factors)
    $_matrix = Flatten <axis = 2> ($_scaled)
"""

# The columns that fill the last block meet zeros.
_PAD_FP8 = """
    $_block_sizes = Shape <start = 4> ($)
    $_width = ReduceProd($_block_sizes)
    $_given_width = Shape <start = 1> ($_input)
    $_missing = Sub($_width, $_given_width)
    $_pads = Concat <axis = 0> (zeros, zeros, zeros, $_missing)
    $_operand = Pad($_input, $_pads)
"""

_PAD_HALF = """
    $_operand = Identity($_input)
"""

# The value of each E4M3 code, from its sign, 4 bits of exponent and 3 of fraction, once for each row of a tile.
_FP8_TABLES = f"""
    table = Constant <value = float[256] {{VALUES}}> ()
    tables_shape = Constant <value_ints = [{TILE_ROWS}, 256]> ()
    tables = Expand(table, tables_shape)
"""


def _fp8_value(code: int) -> str:
    sign = "-" if code >= 128 else ""
    exponent, fraction = divmod(code % 128, 8)
    if (exponent, fraction) == (15, 7):
        return "nan"
    size = fraction * 2.0**-9 if exponent == 0 else (8 + fraction) * 2.0 ** (exponent - 10)
    return f"{sign}{size}"


def _projection(name: str, source: str, height: str, pad: str, widen: str) -> str:
    """Computes $_output [n,height] from `source` [n,width] and the matrix of `expert`."""
    text = f"""
    $_input = Identity({source})
    {pad}
    $_tile_count = Shape <start = 1, end = 2> ($)
    $_trips = Squeeze($_tile_count)
    $_tiles = Loop($_trips, "") <body = $_tile (int64 $_step, bool $_go) => (bool $_go_on, float[?,?] $_product) {{
        $_go_on = Identity($_go)
        $_steps = Unsqueeze($_step, zeros)
        $_address = Concat <axis = 0> (expert, $_steps)
        $_stored = GatherND($, $_address)
        {widen}
        $_product = Gemm <transB = 1> ($_operand, $_matrix)
    }}>
    $_by_token = Transpose <perm = [1, 0, 2]> ($_tiles)
    $_padded = Flatten($_by_token)
    $_output = Slice($_padded, zeros, {height}, ones)
    """
    return text.replace("$", name)


def _definition(name: str, weights: str, tables: str, pad: str, widen: str) -> str:
    return f"""
<domain: "{DOMAIN}", opset_import: ["": 18]>
{name} <limit, inner_size, hidden_size> (x, indices, shares, {weights}) => (y) {{
    zeros = Constant <value_ints = [0]> ()
    ones = Constant <value_ints = [1]> ()
    flat = Constant <value_ints = [-1]> ()
    inner_scalar = Constant <value_int: int = @inner_size> ()
    inner_size = Unsqueeze(inner_scalar, zeros)
    hidden_scalar = Constant <value_int: int = @hidden_size> ()
    hidden_size = Unsqueeze(hidden_scalar, zeros)
    highest = Constant <value_float: float = @limit> ()
    lowest = Neg(highest)
    {tables}
    top_k = Shape <start = 1> (indices)
    chosen = Reshape(indices, flat)
    distinct = Unique(chosen)
    trips = Size(distinct)

    no_places = Slice(chosen, zeros, zeros)
    no_results = Slice(x, zeros, zeros)
    first_places = SequenceConstruct(no_places)
    first_results = SequenceConstruct(no_results)
    all_places, all_results = Loop(trips, "", first_places, first_results) <body = one_expert (
        int64 step, bool go, seq(int64[?]) places_before, seq(float[?,?]) results_before
    ) => (bool go_on, seq(int64[?]) places_after, seq(float[?,?]) results_after) {{
        go_on = Identity(go)
        steps = Unsqueeze(step, zeros)
        expert = Gather(distinct, steps)
        is_chosen = Equal(chosen, expert)
        found = NonZero(is_chosen)
        places = Reshape(found, flat)
        tokens = Div(places, top_k)
        rows = Gather(x, tokens)
        {_projection("gate", "rows", "inner_size", pad, widen)}
        {_projection("up", "rows", "inner_size", pad, widen)}
        gate_clipped = Clip(gate_output, "", highest)
        up_clipped = Clip(up_output, lowest, highest)
        opening = Sigmoid(gate_clipped)
        activated = Mul(gate_clipped, opening)
        inner = Mul(activated, up_clipped)
        {_projection("down", "inner", "hidden_size", pad, widen)}
        places_after = SequenceInsert(places_before, places)
        results_after = SequenceInsert(results_before, down_output)
    }}>

    # The results lie expert by expert. If they belong at places [2,0,1], then those places find theirs at [1,2,0].
    order = ConcatFromSequence <axis = 0> (all_places)
    results = ConcatFromSequence <axis = 0> (all_results)
    first = Constant <value_int = 0> ()
    stride = Constant <value_int = 1> ()
    total = Size(order)
    numbers = Range(first, total, stride)
    inverse = ScatterElements(order, order, numbers)
    routing_shape = Shape(indices)
    slots = Reshape <allowzero = 1> (inverse, routing_shape)
    choices = Gather(results, slots)
    share_rows = Unsqueeze(shares, ones)
    sums = MatMul(share_rows, choices)
    y = Squeeze(sums, ones)
}}
"""


HALF_DEFINITION = _definition(HALF, "gate, up, down", "", _PAD_HALF, _WIDEN_HALF)
FP8_DEFINITION = _definition(
    FP8,
    "gate, up, down, gate_scales, up_scales, down_scales",
    _FP8_TABLES.replace("VALUES", ", ".join(map(_fp8_value, range(256)))),
    _PAD_FP8,
    _WIDEN_FP8,
)
