"""Converts a model down to the newest opset that ATC has plugins for. No weight is read.

onnx.version_converter does not serve: it stops at operators that have no older form, such as torch's Gelu.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir
from onnx import defs
from onnx_ir.passes.common import InlinePass

from mhc_graph_ops.analysis import Shapes
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_graphs, all_nodes
from mhc_graph_ops.ops.nodes import label

__all__ = ["ATC_OPSET", "annotate", "lower_opset"]

ATC_OPSET = 18

# From 19 to here an operator only gained types, or attributes whose default is the old behaviour, but for those below.
_NEWEST_REVIEWED = 25
_REDEFINED = {"DFT", "GridSample", "GroupNormalization"}
_NEW_CHOICES = {"Pad": ("mode", "wrap"), "Resize": ("coordinate_transformation_mode", "half_pixel_symmetric")}
_ONLY_FOR_FLOAT8 = {"saturate", "round_mode"}
_DEFINITIONS = "mhc.definitions"


def annotate(model: ir.Model) -> None:
    """Writes the inferred type and shape on every value inside the model."""
    shapes = Shapes(model)
    for graph in all_graphs(model):
        for value in (*graph.initializers.values(), *(value for node in graph for value in node.outputs)):
            if not value.is_graph_output() or value.shape is None:
                shapes.annotate(value)


def lower_opset(model: ir.Model) -> list[str]:
    """Takes an annotated model without functions. Returns what stands in the way; the opset changes if nothing does."""
    opset = model.opset_imports[""]
    if opset <= ATC_OPSET:
        return []
    if opset > defs.onnx_opset_version():
        return [f"Opset {opset} is newer than the installed onnx knows. Export the model at opset {ATC_OPSET}."]
    while _expand_new_operators(model, opset):
        annotate(model)
    nodes = [node for node in all_nodes(model) if node.domain == ""]
    obstacles = {
        (node.op_type, reason): f"{label(node)} cannot go from opset {opset} to {ATC_OPSET}, the newest that ATC "
        f"takes: {reason}. Export the model at opset {ATC_OPSET}."
        for node in reversed(nodes)
        if (reason := _obstacle(node, opset))
    }
    if obstacles:
        return sorted(obstacles.values())
    for node in nodes:
        for name in set(node.attributes) - set(defs.get_schema(node.op_type, ATC_OPSET).attributes):
            del node.attributes[name]
        node.version = None
    model.opset_imports[""] = ATC_OPSET
    return []


def _obstacle(node: ir.Node, opset: int) -> str | None:
    if not defs.has(node.op_type, ATC_OPSET):
        return "it has no older form"
    old, new = defs.get_schema(node.op_type, ATC_OPSET), defs.get_schema(node.op_type, opset)
    if new.since_version <= ATC_OPSET:
        return None
    if new.since_version > _NEWEST_REVIEWED or node.op_type in _REDEFINED:
        return f"its definition changed at opset {new.since_version}"
    name, choice = _NEW_CHOICES.get(node.op_type, ("", ""))
    if node.attributes.get_string(name) == choice:
        return f"{name} '{choice}' is newer"
    for name, attribute in node.attributes.items():
        if name not in old.attributes and name not in _ONLY_FOR_FLOAT8 and not _is_default(attribute, new):
            return f"its attribute {name} is newer"
    return _new_type(node, old)


def _is_default(attribute: ir.Attr, definition: defs.OpSchema) -> bool:
    if attribute.name == "dilations":
        return set(attribute.as_ints()) <= {1}
    known = definition.attributes.get(attribute.name)
    if known is None or not known.default_value.name:
        return False
    return bool(attribute.value == ir.serde.deserialize_attribute(known.default_value).value)


def _new_type(node: ir.Node, old: defs.OpSchema) -> str | None:
    # Many operators gained bfloat16 only at 22. GE has its own type rules, and never applies ONNX's.
    for value, port in (*zip(node.inputs, old.inputs, strict=False), *zip(node.outputs, old.outputs, strict=False)):
        if value is not None and isinstance(value.type, ir.TensorType):
            name = value.type.dtype.name.lower()
            if f"tensor({name})" not in {"tensor(bfloat16)", *port.types}:
                return f"it did not take {name} then"
    return None


def _expand_new_operators(model: ir.Model, opset: int) -> bool:
    """Replaces each operator that opset 18 lacks with ONNX's definition of it, where there is one."""
    names = Names(model)
    for node in list(all_nodes(model)):
        is_new = node.op_type in _REDEFINED or not defs.has(node.op_type, ATC_OPSET)
        function = _definition(node, opset) if node.domain == "" and is_new else None
        if function is None:
            continue
        node.domain = function.domain = _DEFINITIONS
        node.op_type = function.name = names.fresh(node.op_type)
        function.opset_imports[""] = opset
        model.functions[function.identifier()] = function
    return bool(model.functions) and InlinePass()(model).modified


def _definition(node: ir.Node, opset: int) -> ir.Function | None:
    if not defs.has(node.op_type, opset):
        return None
    definition = defs.get_schema(node.op_type, opset)
    for name, known in definition.attributes.items():
        if name not in node.attributes and known.default_value.name:
            node.attributes.add(ir.serde.deserialize_attribute(known.default_value))
    if definition.has_function:  # type: ignore[attr-defined]
        body = definition.get_function_with_opset_version(opset)  # type: ignore[attr-defined]
    elif definition.has_context_dependent_function:  # type: ignore[attr-defined]
        types = [onnx.TypeProto() if v is None else ir.serde.serialize_value(v).type for v in node.inputs]
        body = definition.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            opset, ir.to_proto(node).SerializeToString(), [known.SerializeToString() for known in types]
        )
    else:
        return None
    if not body:
        return None
    proto = onnx.FunctionProto.FromString(body)
    del proto.output[len(node.outputs) :]
    return ir.serde.deserialize_function(proto)
