"""Converts a model down to the newest opset that ATC has plugins for. No weight is read.

onnx.version_converter does not serve: it stops at operators that have no older form, such as torch's Gelu.
"""

from __future__ import annotations

import onnx
import onnx_ir as ir
from onnx import defs
from onnx_ir.passes.common import InlinePass

from mhc_ascend.passes.annotating import annotate
from mhc_ascend.passes.findings import Findings
from mhc_graph_ops.analysis import Shapes
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_nodes

__all__ = ["ATC_OPSET", "LowerNewOpsetPass"]

ATC_OPSET = 18

# From 19 to here an operator only gained types, or attributes whose default is the old behaviour, but for those below.
_NEWEST_REVIEWED = 25
_REDEFINED = {"DFT", "GridSample", "GroupNormalization"}
_NEW_CHOICES = {"Pad": ("mode", "wrap"), "Resize": ("coordinate_transformation_mode", "half_pixel_symmetric")}
_ONLY_FOR_FLOAT8 = {"saturate", "round_mode"}
_DEFINITIONS = "mhc.definitions"
# The operators whose ONNX definitions were tried. AffineGrid's gives a graph that no runtime loads.
_EXPANDED = {"Attention", "Gelu", "GroupNormalization", "RMSNormalization", "RotaryEmbedding", "Swish"}


class LowerNewOpsetPass(ir.passes.InPlacePass):
    """Takes an annotated model without functions. The opset changes only if no node stands in the way."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        opset = model.opset_imports[""]
        if opset <= ATC_OPSET:
            return ir.passes.PassResult(model, modified=False)
        while _expand_new_operators(model, opset):
            annotate(model, Shapes(model))
        nodes = [node for node in all_nodes(model) if node.domain == ""]
        reasons = {node: reason for node in nodes if (reason := _obstacle(node, opset))}
        for node, reason in reasons.items():
            self._findings.refuse(
                node,
                f"it cannot go from opset {opset} to {ATC_OPSET}, the newest that ATC has plugins for, as {reason}. "
                f"Export the model at opset {ATC_OPSET}.",
            )
        if not reasons:
            for node in nodes:
                for name in set(node.attributes) - set(defs.get_schema(node.op_type, ATC_OPSET).attributes):
                    del node.attributes[name]
                node.version = None
            model.opset_imports[""] = ATC_OPSET
        return ir.passes.PassResult(model, modified=True)


def _obstacle(node: ir.Node, opset: int) -> str | None:
    if opset > defs.onnx_opset_version():
        return "that opset is newer than the installed onnx knows"
    if not defs.has(node.op_type, ATC_OPSET):
        return "it has no older form"
    old = defs.get_schema(node.op_type, ATC_OPSET)
    new = defs.get_schema(node.op_type, opset)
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
    """Replaces operators that opset 18 lacks with ONNX's definitions of them."""
    names = Names(model)
    for node in list(all_nodes(model)):
        function = _definition(node, opset) if node.domain == "" and node.op_type in _EXPANDED else None
        if function is None:
            continue
        function.domain = _DEFINITIONS
        function.name = names.fresh(node.op_type)
        function.opset_imports[""] = opset
        model.functions[function.identifier()] = function
        _call_instead(node, function, Builder(node, names))
    return bool(model.functions) and InlinePass()(model).modified


def _call_instead(node: ir.Node, function: ir.Function, build: Builder) -> None:
    call = ir.Node(function.domain, function.name, node.inputs, node.attributes, num_outputs=len(function.outputs))
    results = iter(build.insert(call).outputs)
    build.replace_anchor([next(results) if value.name else value for value in node.outputs])


def _definition(node: ir.Node, opset: int) -> ir.Function | None:
    """It has only the outputs that the node names: ONNX's Attention does not compute an omitted one."""
    if opset > defs.onnx_opset_version() or not defs.has(node.op_type, opset):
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
    proto.output[:] = [name for name, value in zip(proto.output, node.outputs, strict=False) if value.name]
    return ir.serde.deserialize_function(proto)
