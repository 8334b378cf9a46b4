"""Each operator's definition in standard operators, as a model-local function.

The form is the one that every supported onnxruntime runs, with zero tokens too: tokens are flattened to one
axis so that reduce axes are not negative, sizes come from Shape, and there is no Einsum and no overload.

There is no Flatten either. onnxscript's optimiser turns each into a Reshape, and names the shape after the input, so
two that flatten the same x leave an invalid file.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import onnx
import onnx_ir as ir

from mhc_graph_ops.ops import schema

__all__ = ["MIN_OPSET", "detach_functions", "make_function"]

MIN_OPSET = 15  # CastLike, and Shape with start and end

_SIZES = """
    keep = Constant <value = int64[1] {0}> ()
    one = Constant <value = int64[1] {1}> ()
    two = Constant <value = int64[1] {2}> ()
    tokens = Shape <end = -2> (x)
    n = Shape <start = -2, end = -1> (x)
    d = Shape <start = -1> (x)
    rest = Constant <value = int64[1] {-1}> ()
    nn = Mul (n, n)
    nd = Mul (n, d)
    flat_shape = Concat <axis = 0> (rest, nd)
    streams_shape = Concat <axis = 0> (keep, n, d)
    square_shape = Concat <axis = 0> (keep, n, n)
    wide = Cast <to = 1> (x)
    flat = Reshape (wide, flat_shape)
    streams = Reshape (flat, streams_shape)
"""

_GATES = """
    hc_eps = Constant <value_float: float = @hc_eps> ()
    norm_eps = Constant <value_float: float = @norm_eps> ()
    width = Cast <to = 1> (nd)
    squares = Mul (flat, flat)
    energy = ReduceSum (squares, one)
    mean = Div (energy, width)
    guarded_mean = Add (mean, norm_eps)
    rms = Sqrt (guarded_mean)
    phi_t = Transpose <perm = [1, 0]> (phi)
    projected = MatMul (flat, phi_t)
    z = Div (projected, rms)

    groups = Concat <axis = 0> (n, n, nn)
    thirds = Constant <value = int64[3] {1, 1, 1}> ()
    z_pre, z_post, z_res = Split <axis = 1> (z, groups)
    alpha_pre, alpha_post, alpha_res = Split (alpha, thirds)
    bias_pre, bias_post, bias_res = Split (bias, groups)
    scaled_pre = Mul (z_pre, alpha_pre)
    scaled_post = Mul (z_post, alpha_post)
    scaled_res = Mul (z_res, alpha_res)
    logits_pre = Add (scaled_pre, bias_pre)
    logits_post = Add (scaled_post, bias_post)
    logits_res = Add (scaled_res, bias_res)

    sigmoid_pre = Sigmoid (logits_pre)
    read_gate = Add (sigmoid_pre, hc_eps)
    sigmoid_post = Sigmoid (logits_post)
    write_gate = Add (sigmoid_post, sigmoid_post)
    gate_shape = Concat <axis = 0> (tokens, n)
    h_post = Reshape <allowzero = 1> (write_gate, gate_shape)
"""

_READ = """
    read_column = Unsqueeze ({gate}, two)
    weighted = Mul (streams, read_column)
    read = ReduceSum <keepdims = 0> (weighted, one)
    h_in_shape = Concat <axis = 0> (tokens, d)
    h_in_wide = Reshape <allowzero = 1> (read, h_in_shape)
    h_in = CastLike (h_in_wide, x)
"""

_PREMIX = """
    premix_shape = Concat <axis = 0> (rest, n)
    flat_premix = Reshape (premix, premix_shape)
    h_pre = Reshape <allowzero = 1> (read_gate, gate_shape)
"""

_RAW_LOGITS = """
    h_res_shape = Concat <axis = 0> (tokens, n, n)
    h_res = Reshape <allowzero = 1> (logits_res, h_res_shape)
"""

_NORMALISE = """
    {target}_sum = ReduceSum ({source}, {axis})
    {target}_guarded_sum = Add ({target}_sum, hc_eps)
    {target} = Div ({source}, {target}_guarded_sum)
"""

_LOOP = """
    {target} = Loop (remaining, always, {source}) <
        body = iteration (int64 i, bool go, float[?, ?, ?] before) => (bool go_on, float[?, ?, ?] after) {{
            go_on = Identity (go)
            {iteration}
        }}
    >
"""

_EITHER_SINKHORN = """
    num_iters = Constant <value_int: int = @num_iters> ()
    first = Constant <value = int64 {{1}}> ()
    remaining = Sub (num_iters, first)
    always = Constant <value = bool {{1}}> ()
    zero = Constant <value = float {{0}}> ()
    is_guarded = Greater (hc_eps, zero)
    balanced = If (is_guarded) <
        then_branch = with_epsilon () => (float[?, ?, ?] guarded) {{ {guarded} }},
        else_branch = without_epsilon () => (float[?, ?, ?] unguarded) {{ {unguarded} }}
    >
"""

_POST = """
    flat_res_shape = Concat <axis = 0> (rest, nn)
    flat_res = Reshape (h_res, flat_res_shape)
    square = Reshape (flat_res, square_shape)
    transposed = Transpose <perm = [0, 2, 1]> (square)
    mixed = MatMul (transposed, streams)
    flat_post_shape = Concat <axis = 0> (rest, n)
    flat_post = Reshape (h_post, flat_post_shape)
    post_column = Unsqueeze (flat_post, two)
    wide_out = Cast <to = 1> (h_out)
    flat_out_shape = Concat <axis = 0> (rest, d)
    flat_out = Reshape (wide_out, flat_out_shape)
    out_row = Unsqueeze (flat_out, one)
    written = Mul (post_column, out_row)
    total = Add (written, mixed)
    y_shape = Concat <axis = 0> (tokens, n, d)
    y_wide = Reshape <allowzero = 1> (total, y_shape)
    y = CastLike (y_wide, x)
"""


def _iteration(source: str, target: str) -> str:
    rows = _NORMALISE.format(source=source, target=f"{target}_rows", axis="two")
    return rows + _NORMALISE.format(source=f"{target}_rows", target=target, axis="one")


def _log_iteration(source: str, target: str) -> str:
    return f"{target}_rows = LogSoftmax <axis = 2> ({source})  {target} = LogSoftmax <axis = 1> ({target}_rows) "


def _repeated(iteration: Callable[[str, str], str], source: str, target: str, num_iters: int | None) -> str:
    """The iterations after the first: unrolled if their number is known, and otherwise a Loop."""
    if num_iters is None:
        return _LOOP.format(source=source, target=target, iteration=iteration("before", "after"))
    names = [source, *(f"iteration{count}" for count in range(2, num_iters)), target]
    return "".join(map(iteration, names, names[1:])) if num_iters > 1 else f"{target} = Identity ({source}) "


def _guarded_sinkhorn(target: str, num_iters: int | None) -> str:
    first = "softmax = Softmax <axis = 2> (logits)  guarded_softmax = Add (softmax, hc_eps)"
    first += _NORMALISE.format(source="guarded_softmax", target="iteration1", axis="one")
    return first + _repeated(_iteration, "iteration1", target, num_iters)


def _unguarded_sinkhorn(target: str, num_iters: int | None) -> str:
    """With no epsilon, entries and whole columns can underflow to zero. In log space the same passes cannot."""
    passes = _log_iteration("logits", "iteration1") + _repeated(_log_iteration, "iteration1", "logarithms", num_iters)
    return f"{passes} {target} = Exp (logarithms)"


def _sinkhorn(attributes: Mapping[str, int | float] | None) -> str:
    if attributes is None:
        branches = {"guarded": _guarded_sinkhorn("guarded", None), "unguarded": _unguarded_sinkhorn("unguarded", None)}
        steps = _EITHER_SINKHORN.format(**branches)
    else:
        form = _guarded_sinkhorn if attributes["hc_eps"] else _unguarded_sinkhorn
        steps = form("balanced", int(attributes["num_iters"]))
    return f"""
        logits = Reshape (logits_res, square_shape)
        {steps}
        h_res_shape = Concat <axis = 0> (tokens, nn)
        h_res = Reshape <allowzero = 1> (balanced, h_res_shape)
    """


def _body(operator: schema.Operator, attributes: Mapping[str, int | float] | None) -> str:
    if operator is schema.POST:
        return _SIZES + _POST
    if operator is schema.PRE:
        return _SIZES + _GATES + _READ.format(gate="read_gate") + _RAW_LOGITS
    if operator is schema.PRE_SINKHORN:
        return _SIZES + _GATES + _READ.format(gate="read_gate") + _sinkhorn(attributes)
    return _SIZES + _GATES + _PREMIX + _READ.format(gate="flat_premix") + _sinkhorn(attributes)


_parse = functools.lru_cache(maxsize=32)(onnx.parser.parse_function)


def make_function(
    operator: schema.Operator, opset: int, attributes: Mapping[str, int | float] | None = None
) -> ir.Function:
    """The operator's definition. Given one node's `attributes`, Sinkhorn is unrolled for them instead of looping."""
    parameters = f"<{', '.join(operator.defaults)}>" if operator.defaults else ""
    inputs, outputs = (", ".join(port.name for port in ports) for ports in (operator.inputs, operator.outputs))
    header = f'<domain: "{schema.DOMAIN}", opset_import: ["" : {opset}]>'
    text = f"{header} {operator.name} {parameters} ({inputs}) => ({outputs}) {{ {_body(operator, attributes)} }}"
    return ir.serde.deserialize_function(_parse(text))


def detach_functions(model: ir.Model) -> bool:
    """Removes our definitions, so that an inliner or optimiser leaves our nodes whole. Returns whether it had any."""
    ours = [key for key in model.functions if key[0] == schema.DOMAIN]
    for key in ours:
        del model.functions[key]
    return bool(ours)
