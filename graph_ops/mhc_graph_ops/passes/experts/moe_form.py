"""float32 experts on com.microsoft MoE, which multiplies by the chosen experts' weights where they lie.

MoE weighs its choices by a softmax, which cannot give any shares that a router may want. So each choice becomes a row
of its own that picks one expert, with weight 1, and the shares are applied afterwards.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.passes.experts.calls import DOMAIN, read_call, write_call
from mhc_graph_ops.passes.experts.interleaving import interleave, separate
from mhc_graph_ops.passes.experts.layer import Layer, Projection, Routing, Stack, add_weight, require
from mhc_graph_ops.passes.experts.weights import ExpertWeights

__all__ = ["NAME", "read", "write"]

NAME = "ExpertsFloat32"

_FLOAT = ir.DataType.FLOAT

# gate_up is [E,2I,D] and down is [E,D,I].
_DEFINITION = f"""
<domain: "{DOMAIN}", opset_import: ["": 18, "com.microsoft": 1]>
{NAME} <limit> (x, indices, shares, gate_up, down) => (y) {{
    one = Constant <value_ints = [1]> ()
    column = Constant <value_ints = [-1, 1]> ()
    routing_shape = Shape(indices)
    hidden_size = Shape <start = 1> (x)
    choices_shape = Concat <axis = 0> (routing_shape, hidden_size)
    rest = Constant <value_ints = [-1]> ()
    rows_shape = Concat <axis = 0> (rest, hidden_size)
    tokens = Unsqueeze(x, one)
    repeated = Expand(tokens, choices_shape)
    rows = Reshape(repeated, rows_shape)

    chosen = Reshape(indices, column)
    count = Shape <end = 1> (down)
    experts = Squeeze(count)
    first = Constant <value_int = 0> ()
    step = Constant <value_int = 1> ()
    numbers = Range(first, experts, step)
    is_chosen = Equal(chosen, numbers)
    selection = Cast <to = 1> (is_chosen)

    results = com.microsoft.MoE <
        k = 1, normalize_routing_weights = 1, activation_type = "swiglu", swiglu_fusion = 1,
        activation_alpha = 1.0, activation_beta = 0.0, swiglu_limit: float = @limit
    > (rows, selection, gate_up, "", down)

    choices = Reshape <allowzero = 1> (results, choices_shape)
    share_rows = Unsqueeze(shares, one)
    sums = MatMul(share_rows, choices)
    y = Squeeze(sums, one)
}}
"""


def write(model: ir.Model, build: Builder, names: Names, routing: Routing, weights: ExpertWeights) -> ir.Value:
    """Takes weights of any type, and stores their values."""
    count, inner, hidden = weights.sizes
    pairs = zip(weights.gate, weights.up, strict=True)
    gate_up = [interleave(gate.piece(_FLOAT), up.piece(_FLOAT), inner) for gate, up in pairs]
    down = [matrix.piece(_FLOAT) for matrix in weights.down]
    stacks = [
        add_weight(model, names, f"{weights.name}.gate_up", gate_up, _FLOAT, (count, 2 * inner, hidden)),
        add_weight(model, names, f"{weights.name}.down", down, _FLOAT, (count, hidden, inner)),
    ]
    return write_call(model, build, _DEFINITION, [*routing, *stacks], {"limit": float(weights.limit)})


def read(node: ir.Node) -> Layer:
    routing, weights, limit = read_call(node, 2)
    gate_up, down = (Stack(value, 3, _FLOAT) for value in weights)
    count, hidden, inner = down.shape
    require(gate_up.shape == (count, 2 * inner, hidden))
    gate, up = separate((count, inner, hidden), [gate_up], np.asarray)
    return Layer(routing, gate, up, Projection(down.name, (count, hidden, inner), [down], np.asarray), limit)
