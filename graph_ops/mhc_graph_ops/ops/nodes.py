"""Finding, checking and making `ai.mhc` nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.traversal import all_nodes
from mhc_graph_ops.ops import schema

__all__ = [
    "attributes_of",
    "check_node",
    "label",
    "make_node",
    "mhc_nodes",
    "shape_of",
    "type_of",
    "write_default_attributes",
]

_IF_DERIVED = "If this is a copy made for ATC, use the original."


def mhc_nodes(model: ir.Model) -> list[ir.Node]:
    """Our nodes, those in subgraphs and local functions included."""
    return [node for node in all_nodes(model) if node.domain == schema.DOMAIN]


def label(node: ir.Node) -> str:
    """How messages name a node."""
    if node.name:
        return f"{node.op_type} node '{node.name}'"
    return f"the {node.op_type} node that writes '{node.outputs[0].name if node.outputs else ''}'"


def shape_of(value: ir.Value | None) -> list[Any] | None:
    return None if value is None or value.shape is None else list(value.shape)


def type_of(value: ir.Value | None) -> str | None:
    """The element type as NumPy names it, or None where the file does not say."""
    if value is None or value.dtype in (None, ir.DataType.UNDEFINED):
        return None
    assert value.dtype is not None
    return value.dtype.numpy().name


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """The node's attributes over the defaults, without those that a calling function supplies."""
    attributes = {**schema.OPERATORS[node.op_type].defaults, **{name: a.value for name, a in node.attributes.items()}}
    return {name: value for name, value in attributes.items() if value is not None}


def write_default_attributes(node: ir.Node) -> bool:
    """Neither a function body nor the library has defaults of its own. Returns whether any were missing."""
    omitted = {name: value for name, value in attributes_of(node).items() if name not in node.attributes}
    for attribute in ir.convenience.convert_attributes(omitted):
        node.attributes.add(attribute)
    return bool(omitted)


def check_node(node: ir.Node) -> None:
    """Raises MhcError unless the node follows its schema, as far as the file states shapes and types."""
    where = label(node)
    operator = schema.OPERATORS.get(node.op_type)
    if operator is None:
        known = ", ".join(schema.OPERATORS)
        raise MhcError(f"{where}: {schema.DOMAIN} has only {known}. Correct the name, or upgrade mhc-onnx.")
    for side, values, ports in (("inputs", node.inputs, operator.inputs), ("outputs", node.outputs, operator.outputs)):
        if len(values) != len(ports) or None in values:
            count, names = sum(value is not None for value in values), ", ".join(port.name for port in ports)
            raise MhcError(f"{where} has {count} {side}; it needs exactly {len(ports)}: {names}.")
    for name, attribute in node.attributes.items():
        if name not in operator.defaults:
            allowed = ", ".join(operator.defaults) or "none"
            raise MhcError(f"{where} has the unknown attribute '{name}'; remove it (allowed: {allowed}). {_IF_DERIVED}")
        needed = ir.AttributeType.INT if isinstance(operator.defaults[name], int) else ir.AttributeType.FLOAT
        if attribute.type != needed:
            raise MhcError(f"{where}: {name} has type {attribute.type.name}; it must be {needed.name}. {_IF_DERIVED}")
    attributes = attributes_of(node)
    operator.check_attributes(attributes, where)
    types = [type_of(value) for value in node.inputs]
    for port, got in zip(operator.inputs, types, strict=True):
        if not port.has_stream_type and got in ("float16", "bfloat16"):
            remedy = "If a converter made it so, `mhc-onnx fuse` repairs the file."
            raise MhcError(f"{where}: {port.name} is {got}; cast it to float32. {remedy}")
    operator.check_types(types, where)
    operator.check_shapes([shape_of(value) for value in node.inputs], attributes, where)


def make_node(
    operator: schema.Operator, inputs: Sequence[ir.Value], attributes: Mapping[str, int | float], name: str
) -> ir.Node:
    """A node with every attribute written and its outputs typed and shaped after x. It is in no graph yet."""
    x_shape = shape_of(inputs[0])
    outputs = [
        ir.val(
            f"{name}/{port.name}",
            inputs[0].dtype if port.has_stream_type else ir.DataType.FLOAT,
            None if x_shape is None else ir.Shape(port.shape(x_shape)),
        )
        for port in operator.outputs
    ]
    written = {key: type(default)(attributes.get(key, default)) for key, default in operator.defaults.items()}
    return ir.node(operator.name, inputs, written, domain=schema.DOMAIN, outputs=outputs, name=name)
