"""Writing a Transpose before a MatMul in a form that does not crash onnxruntime.

onnxruntime merges the two, and dies while loading the model if the Transpose moves the first axis inwards and a Cast
lies between them. It adds that Cast itself in float16, and so does the body of MhcPost. A Reshape that changes nothing
keeps the two apart.
"""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_nodes
from mhc_graph_ops.graph.types import NARROW_TYPES
from mhc_graph_ops.ops import schema

__all__ = ["separate_transposes"]


def separate_transposes(model: ir.Model) -> bool:
    """Returns whether there were any."""
    found = [node for node in all_nodes(model) if _moves_first_axis_inwards(node) and _is_cast_for_matmul(node)]
    names = Names(model) if found else None
    for node in found:
        assert names is not None
        order = list(node.attributes.get_ints("perm") or ())
        build = Builder(node, names)
        moved = build.add("Transpose", node.inputs[0], perm=order)
        moved.type = node.outputs[0].type
        moved.shape = node.outputs[0].shape
        build.replace_anchor([build.add("Reshape", moved, build.integers(*[0] * len(order)))])
    return bool(found)


def _moves_first_axis_inwards(node: ir.Node) -> bool:
    """As [1,0,2] and [1,2,0] do: to the last place or the one before, with the other axes in their order."""
    if (
        node.op_identifier() != ("", "Transpose", "")
        or "perm" not in node.attributes
        or node.attributes["perm"].is_ref()
    ):
        return False
    order = list(node.attributes.get_ints("perm") or ())
    return len(order) > 2 and 0 in order[-2:] and [axis for axis in order if axis] == list(range(1, len(order)))


def _is_cast_for_matmul(transpose: ir.Node) -> bool:
    readers = list(transpose.successors())
    if transpose.outputs[0].dtype not in NARROW_TYPES:
        readers = []
    readers += [after for cast in transpose.successors() if cast.op_type == "Cast" for after in cast.successors()]
    return any(reader.op_type in ("MatMul", schema.POST.name) for reader in readers)
