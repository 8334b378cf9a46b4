"""Keeps integer arithmetic on the AI Core. On A2 and A3, four operators leave it for the slow AI CPU in int64."""

from __future__ import annotations

import collections

import onnx_ir as ir

from mhc_ascend.passes.standard_forms.arithmetic import compute_in
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_nodes, read_by
from mhc_graph_ops.passes.experts import expand_experts
from mhc_graph_ops.passes.running import GraphPass

__all__ = ["count_off_core", "expand_experts_in_int32"]

_INT32_ONLY = ("CumSum", "Div", "Mod", "Pad")


@GraphPass
def expand_experts_in_int32(model: ir.Model) -> bool:
    """Expands the experts. The integers in that form count the tokens of one step, so int32 holds them."""
    earlier = set(all_nodes(model))
    if not expand_experts(model).modified:
        return False
    names = Names(model)
    for node in [node for node in all_nodes(model) if node not in earlier and _is_off_core(node)]:
        if not _is_scalar(node.outputs[0]):  # a scalar is a size, which GE works out while it compiles
            compute_in(ir.DataType.INT32, node, Builder(node, names))
    return True


def count_off_core(model: ir.Model) -> dict[str, int]:
    """By type, the nodes that would run on the AI CPU. What depends only on shapes and constants is left out."""
    varying = set(model.graph.inputs)
    counts: collections.Counter[str] = collections.Counter()
    for node in model.graph.all_nodes():
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(read_by(node)):
            varying.update(node.outputs)
            if _is_off_core(node):
                counts[node.op_type] += 1
    return dict(sorted(counts.items()))


def _is_off_core(node: ir.Node) -> bool:
    operand = node.inputs[0] if node.domain == "" and node.op_type in _INT32_ONLY else None
    return operand is not None and operand.dtype == ir.DataType.INT64


def _is_scalar(value: ir.Value) -> bool:
    return value.shape is not None and len(value.shape) == 0
