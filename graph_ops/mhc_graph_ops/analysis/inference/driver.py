"""Runs inference over a graph node by node, so that one odd node costs only its own shapes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping

import onnx
import onnx_ir as ir
import onnx_shape_inference

from mhc_graph_ops.analysis.inference.content_rules import CONTENT_RULES
from mhc_graph_ops.analysis.inference.context import Context
from mhc_graph_ops.analysis.inference.control_flow import CONTROL_FLOW_RULES, describe_body_inputs
from mhc_graph_ops.analysis.inference.declarations import Declarations
from mhc_graph_ops.analysis.inference.shape_rules import SHAPE_RULES, broadcast_inputs
from mhc_graph_ops.analysis.single_node import infer_node
from mhc_graph_ops.graph.traversal import subgraphs
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import label

__all__ = ["Inference"]

logger = logging.getLogger(__name__)

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min"}
# A considered verdict that a node is invalid. The checker or the runtime will tell the user.
_REFUSALS = (
    onnx_shape_inference.OpUsageError,
    onnx_shape_inference.ShapeInferenceError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


class Inference:
    """Writes types and shapes on the values of the graphs that it runs on. Their sizes must be in our symbols."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        onnx_shape_inference.registry.collect()
        self.context = Context(opsets)
        self.failures: dict[ir.Node, Exception] = {}
        self._declarations = Declarations(self.context.broadcasts)

    def run(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.is_graph_input():
                value.const_value = None  # a default that the caller may override
            elif value.const_value is not None:
                value.shape = ir.Shape(value.const_value.shape.numpy())
                value.dtype = value.const_value.dtype
        for value in graph.inputs:
            self.context.name_anonymous_dims(value)
        for node in graph:
            if node.op_type in ("Loop", "Scan"):
                self._attempt(describe_body_inputs, node)
            for child in subgraphs(node):
                self.run(child)
            self._visit(node)

    def log_failures(self) -> None:
        """One warning for the whole model. The model is still usable, but less is known of it."""
        for node, error in self.failures.items():
            logger.debug("Shape inference failed on %s.", label(node), exc_info=error)
        if self.failures:
            node, error = next(iter(self.failures.items()))
            logger.warning(
                "Shape inference failed on %s (%r; nodes in all: %d), so sites after it may not fuse. If the model is "
                "valid, this is a fault in mhc-onnx or in onnx-shape-inference %s: please report it.",
                label(node),
                error,
                len(self.failures),
                onnx_shape_inference.__version__,
            )

    def _visit(self, node: ir.Node) -> None:
        declared_shapes = [value.shape for value in node.outputs]
        _clear_shapes(node)
        self._attempt(_infer, node)
        if any(value.name and value.type is None for value in node.outputs):
            self._attempt(_ask_onnx, node)
        for value, declared in zip(node.outputs, declared_shapes, strict=True):
            value.shape = self._declarations.merge(value.shape, declared)
            self.context.name_anonymous_dims(value)
            self._declarations.note_symbols(value.shape)

    def _attempt(self, rule: Callable[[Context, ir.Node], None], node: ir.Node) -> None:
        """A rule that raises leaves no shape behind, since it may have written a guess before its correction."""
        if any(attribute.is_ref() for attribute in node.attributes.values()):
            return  # the node is in a function, and each call gives it other attributes
        try:
            rule(self.context, node)
        except _REFUSALS as refusal:
            logger.debug("Shape inference refused %s: %s", label(node), refusal)
            _clear_shapes(node)
        except Exception as error:  # a malformed node can raise anything, and so can a fault in the library
            self.failures.setdefault(node, error)
            _clear_shapes(node)


def _infer(context: Context, node: ir.Node) -> None:
    if node.domain == schema.DOMAIN:
        _infer_mhc_node(node)
    elif node.domain != "":
        _ask_library(context, node)
        # The further outputs of vendors' operators are caches and the like, whose sizes depend on the runtime.
        for value in node.outputs[1:]:
            value.shape = None
    elif node.op_type in CONTROL_FLOW_RULES:
        CONTROL_FLOW_RULES[node.op_type](context, node)
    elif node.op_type in _ARITHMETIC and (dtype := _float_type(node.inputs[0])) is not None:
        # Most nodes are of this kind. The library would be slower, and would follow 7.0 / 2.0 as integers.
        node.outputs[0].dtype = dtype
        broadcast_inputs(context, node)
    else:
        _ask_library(context, node)
        _correct(context, node)


def _ask_library(context: Context, node: ir.Node) -> None:
    version = context.get_opset_version(node.domain)
    rule = onnx_shape_inference.registry.get(node.domain, node.op_type, version=version)
    if rule is not None:
        rule(context, node)


def _correct(context: Context, node: ir.Node) -> None:
    if node.op_type in SHAPE_RULES:
        SHAPE_RULES[node.op_type](context, node)
    if node.op_type in CONTENT_RULES:
        contents = CONTENT_RULES[node.op_type](context, node)
        if contents is not None:
            context.set_symbolic_value(node.outputs[0], contents)


def _ask_onnx(context: Context, node: ir.Node) -> None:
    """onnx knows operators that are newer than the library. It does no arithmetic on dynamic sizes."""
    is_standard = node.domain == "" and onnx.defs.has(node.op_type, context.opset)
    is_typed = all(value is None or value.type is not None for value in node.inputs)
    if is_standard and is_typed and not any(subgraphs(node)):
        infer_node(node, context.opset)


def _clear_shapes(node: ir.Node) -> None:
    for value in node.outputs:
        value.shape = None


def _float_type(value: ir.Value | None) -> ir.DataType | None:
    if value is None or value.dtype is None or not value.dtype.is_floating_point():
        return None
    return value.dtype


def _infer_mhc_node(node: ir.Node) -> None:
    x = node.inputs[0]
    assert x is not None
    for port, value in zip(schema.OPERATORS[node.op_type].outputs, node.outputs, strict=True):
        dtype = x.dtype if port.has_stream_type else ir.DataType.FLOAT
        if dtype is not None:
            value.dtype = dtype
        if x.shape is not None:
            value.shape = ir.Shape(port.shape(list(x.shape)))
