"""Raises opsets 11 to 14, so that every later pass can write its nodes in one form.

Three things changed at opset 13, and the rest is left to `raise_opset`:
1. Squeeze, Unsqueeze, ReduceSum and Split take their axes or sizes as an input.
2. Softmax, LogSoftmax and Hardmax work along one axis. They used to take all the axes from `axis` on, and 1 was its
   default, which two of GE's three plugins overlook.
3. Dropout's ratio, which inference does not use, is an input.
"""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_nodes
from mhc_graph_ops.passes.opset import raise_opset
from mhc_graph_ops.passes.running import GraphPass

__all__ = ["raise_old_opset"]

_OLDEST_OPSET = 11  # that ATC takes
_OPSET_OF_NEW_FORMS = 13
_IR_OF_OPSET_15 = 8
_NOW_AN_INPUT = {"Squeeze": "axes", "Unsqueeze": "axes", "ReduceSum": "axes", "Split": "split"}


@GraphPass
def raise_old_opset(model: ir.Model) -> bool:
    """Takes a model without functions."""
    opset = model.opset_imports.get("")
    if opset is not None and opset < _OLDEST_OPSET:
        raise MhcError(f"The model has opset {opset}, and ATC needs {_OLDEST_OPSET} or later. Export it again.")
    if opset is not None and opset < _OPSET_OF_NEW_FORMS:
        names = Names(model)
        for node in [node for node in all_nodes(model) if node.domain == ""]:
            _write_new_form(node, Builder(node, names))
        model.opset_imports[""] = _OPSET_OF_NEW_FORMS
    modified = raise_opset(model) != opset
    if modified:
        model.ir_version = max(model.ir_version, _IR_OF_OPSET_15)
    return modified


def _write_new_form(node: ir.Node, build: Builder) -> None:
    node.version = None
    if node.op_type in _NOW_AN_INPUT:
        attribute = node.attributes.pop(_NOW_AN_INPUT[node.op_type], None)
        if attribute is not None:
            node.resize_inputs(2)
            node.replace_input_with(1, build.integers(*attribute.as_ints()))
    elif node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and node.attributes.get_int("axis") != -1:
        x = node.inputs[0]
        rows = build.add("Flatten", x, axis=node.attributes.get_int("axis", 1))
        result = build.add(node.op_type, rows, axis=-1)
        build.replace_anchor([build.add("Reshape", result, build.add("Shape", x), allowzero=1)])
    elif node.op_type == "Dropout":
        node.attributes.pop("ratio", None)
