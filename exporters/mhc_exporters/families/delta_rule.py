"""The recurrence of Kimi delta attention, as an ONNX Scan. Traced as Python, a loop would keep the example's length."""

from typing import Any

import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from mhc_exporters import compat
from mhc_exporters.ops.dynamo_nodes import is_dynamo_export
from mhc_graph_ops.graph.traversal import all_nodes

__all__ = ["delta_rule", "expand_delta_rules"]

# Neither exporter lets an operator write a subgraph, so they write this placeholder for `expand_delta_rules`.
_DOMAIN, _OP_TYPE = "ai.mhc.export", "DeltaRule"

_STEP = """
step (float[?,?,?,?] state, float[?,?,1,?] query, float[?,?,1,?] key, float[?,?,1,?] value,
      float[?,?,?,1] decay, float[?,?,1,1] beta) => (float[?,?,?,?] next_state, float[?,?,1,?] output) {
    decayed = Mul(state, decay)
    recalled = MatMul(key, decayed)
    surprise = Sub(value, recalled)
    delta = Mul(surprise, beta)
    key_column = Transpose<perm = [0, 1, 3, 2]>(key)
    update = Mul(key_column, delta)
    next_state = Add(decayed, update)
    output = MatMul(query, next_state)
}
"""


def _kernel(state: Tensor, *sequences: Tensor) -> tuple[Tensor, ...]:
    if is_dynamo_export(state):
        shapes = [state.shape, sequences[2].shape]
        name = f"{_DOMAIN}::{_OP_TYPE}"
        dtypes = [state.dtype] * 2
        return tuple(torch.onnx.ops.symbolic_multi_out(name, (state, *sequences), dtypes=dtypes, shapes=shapes))
    outputs = []
    for query, key, value, decay, beta in zip(*sequences, strict=True):
        state = state * decay
        state = state + key.mT * ((value - key @ state) * beta)
        outputs.append(query @ state)
    return state, torch.stack(outputs)


def _legacy_symbolic(graph: Any, state: Any, *sequences: Any) -> tuple[Any, Any]:
    results = graph.op(f"{_DOMAIN}::{_OP_TYPE}", state, *sequences, outputs=2)
    for result, traced in zip(results, graph.original_node.outputs(), strict=True):
        result.setType(traced.type().with_sizes([None] * traced.type().dim()))
    return results


_LIBRARY = torch.library.Library("mhc_export", "DEF")
_LIBRARY.define(
    "delta_rule(Tensor state, Tensor query, Tensor key, Tensor value, Tensor decay, Tensor beta) -> (Tensor, Tensor)"
)
_LIBRARY.impl("delta_rule", _kernel, "CompositeImplicitAutograd")
compat.register_legacy_symbolic("mhc_export::delta_rule", _legacy_symbolic)


def delta_rule(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The last state [B,H,K,V] and the outputs [B,S,H,V], all in float32.

    query, key and decay are [B,S,H,K], value is [B,S,H,V] and beta is [B,S,H].
    """
    per_step = (query.unsqueeze(3), key.unsqueeze(3), value.unsqueeze(3), decay.unsqueeze(4), beta[..., None, None])
    state, outputs = torch.ops.mhc_export.delta_rule(state, *(tensor.transpose(0, 1) for tensor in per_step))
    return state, outputs[:, :, :, 0].transpose(0, 1)


def expand_delta_rules(model: ir.Model) -> None:
    """Turns each placeholder into a Scan."""
    placeholders = [node for node in all_nodes(model) if node.domain == _DOMAIN]
    for index, node in enumerate(placeholders):
        body = onnx.compose.add_prefix_graph(onnx.parser.parse_graph(_STEP), f"delta_rule_{index}/")
        node.domain, node.op_type, node.version = "", "Scan", None
        node.attributes.add(ir.AttrGraph("body", ir.serde.deserialize_graph(body)))
        node.attributes.add(ir.AttrInt64("num_scan_inputs", len(node.inputs) - 1))
    model.opset_imports.pop(_DOMAIN, None)
