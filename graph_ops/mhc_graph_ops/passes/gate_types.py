"""Gives our nodes float32 weights and gates again, in a file whose every tensor a converter has made 16-bit."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.types import NARROW_TYPES
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import mhc_nodes
from mhc_graph_ops.passes.running import GraphPass

__all__ = ["restore_gate_types"]

_FLOAT = ir.DataType.FLOAT
_VIEWS = {"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


@GraphPass
def restore_gate_types(model: ir.Model) -> bool:
    """Runs before the nodes are checked. The streams keep their new type, and so does all that other nodes read.

    1. A weight or a gate that a node is given in 16 bits gets a Cast to float32.
    2. A gate that a node gives is float32. It stays so through views, and so reaches MhcPost without being rounded.
    3. Any other reader of such a gate gets a Cast to the type that it has been converted for.
    """
    nodes = list(mhc_nodes(model))
    if not any(map(_narrow_type, nodes)):
        return False
    names = Names(model)
    for node in nodes:
        narrow_type = _narrow_type(node)
        for index, value in _gate_inputs(node).items():
            # In a file without value_info, what a mixing step gives has no declared type.
            if value.dtype is None or value.dtype in NARROW_TYPES:
                node.replace_input_with(index, Builder(node, names).cast(value, _FLOAT))
        if narrow_type is None:
            continue
        for port, value in zip(schema.OPERATORS[node.op_type].outputs, node.outputs, strict=False):
            wanted = value.dtype or narrow_type
            if not port.has_stream_type and wanted in NARROW_TYPES:
                _widen(value, wanted, names)
    return True


def _gate_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """The weights and the gates, which must be float32."""
    return {
        index: value for index, value in enumerate(node.inputs) if value is not None and _is_float32_port(node, index)
    }


def _narrow_type(node: ir.Node) -> ir.DataType | None:
    return next((value.dtype for value in _gate_inputs(node).values() if value.dtype in NARROW_TYPES), None)


def _widen(gate: ir.Value, narrow_type: ir.DataType, names: Names) -> None:
    """Declares `gate` to be float32, and mends its readers."""
    pending = [gate]
    for value in pending:
        value.type = ir.TensorType(_FLOAT)
        others = []
        for node, index in value.uses():
            if node.op_type in _VIEWS and not node.domain and index == 0:
                pending.append(node.outputs[0])
            elif not _is_float32_port(node, index):
                others.append((node, index))
        for node, index in others:
            node.replace_input_with(index, Builder(node, names).cast(value, narrow_type))
        if value.is_graph_output():
            _narrow_output(value, narrow_type, names)


def _is_float32_port(node: ir.Node, index: int) -> bool:
    operator = schema.OPERATORS.get(node.op_type) if node.domain == schema.DOMAIN else None
    return operator is not None and index < len(operator.inputs) and not operator.inputs[index].has_stream_type


def _narrow_output(value: ir.Value, narrow_type: ir.DataType, names: Names) -> None:
    """The graph's output keeps its name and its declared type."""
    graph = value.graph
    assert graph is not None
    output = ir.Value(name=value.name, type=ir.TensorType(narrow_type), shape=value.shape)
    value.name = names.fresh(f"{value.name}/float32")
    graph.append(
        ir.node("Cast", [value], {"to": int(narrow_type)}, outputs=[output], name=names.fresh(f"{value.name}/Cast"))
    )
    for index, own in enumerate(graph.outputs):
        if own is value:
            graph.outputs[index] = output
