"""Raises a model to an opset at which the mHC definitions can be written."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.traversal import all_nodes
from mhc_graph_ops.ops.definitions import MIN_OPSET
from mhc_graph_ops.ops.nodes import label

__all__ = ["raise_opset"]


def raise_opset(model: ir.Model) -> int:
    """Raises the standard opset to MIN_OPSET if it is lower, and returns the opset."""
    opset = model.opset_imports.setdefault("", 18)
    if opset >= MIN_OPSET:
        return opset
    remedy = f"The mHC definitions need opset {MIN_OPSET}: export at that or later, or use onnx.version_converter."
    if opset < 13:
        raise MhcError(f"The model has opset {opset}, and many operators changed their form at 13. {remedy}")
    # From 13 to 15 every other operator only gained types, or attributes whose default is the old behaviour.
    for node in all_nodes(model):
        if (node.domain, node.op_type) == ("", "BatchNormalization") and opset == 13 and len(node.outputs) > 1:
            raise MhcError(f"{label(node)} has training outputs, which changed after opset 13. {remedy}")
    for imports in (model.opset_imports, *(function.opset_imports for function in model.functions.values())):
        imports[""] = MIN_OPSET
    return MIN_OPSET
