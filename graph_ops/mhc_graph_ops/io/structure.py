"""Refuses models that no later step could work on: cycles, malformed nodes and tensors, runaway nesting."""

from __future__ import annotations

import functools
import graphlib
from typing import Any

import onnx
import onnx_ir as ir
from google.protobuf.message import Message

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.traversal import all_graphs, all_tensors, subgraphs
from mhc_graph_ops.ops.nodes import label

__all__ = ["MAX_INLINED_NODES", "MAX_NESTING", "check_structure", "has_only_valid_text"]

# Subgraphs and function calls together. Exported language models stay below 10.
MAX_NESTING = 24
# A few small functions that call each other many times can stand for any number. DeepSeek-V4 has about 50,000.
MAX_INLINED_NODES = 2_000_000


def check_structure(model: ir.Model, name: str) -> None:
    """Also sorts the nodes, so that every later step meets a value's producer before its readers."""
    _check_nesting(model, name)
    for graph in all_graphs(model):
        for node in graph:
            if fault := _node_fault(node, model.opset_imports.get("")):
                raise MhcError(f"{name}: {label(node)} {fault}. Export it again.")
        for value in graph.outputs:
            if not _is_defined(value):
                raise MhcError(f"{name}: nothing writes the output '{value.name}'. Export it again.")
    try:
        for body in (model.graph, *(function.graph for function in model.functions.values())):
            body.sort()
    except ValueError as error:
        raise MhcError(f"{name} has a cycle: a node depends on its own output. Export it again.") from error
    for tensor in all_tensors(model):
        if not _is_readable(tensor):
            raise MhcError(f"{name}: the data of tensor '{tensor.name}' does not fit its shape. Export it again.")


def has_only_valid_text(proto: Message) -> bool:
    """protobuf hands over a string that is not UTF-8 as bytes, and then refuses to write it."""
    pending = [proto]
    while pending:
        for field, content in pending.pop().ListFields():
            items = content if field.is_repeated else [content]
            if field.type == field.TYPE_MESSAGE:
                pending += items
            elif field.type == field.TYPE_STRING and any(isinstance(item, bytes) for item in items):
                return False
    return True


@functools.cache
def _definition(op_type: str, opset: int) -> tuple[range, range, dict[str, Any]] | None:
    """How many inputs and outputs a standard operator takes, and its attributes."""
    if not 0 < opset < 2**31 or not onnx.defs.has(op_type, opset):
        return None
    found = onnx.defs.get_schema(op_type, opset)
    return range(found.min_input, found.max_input + 1), range(found.min_output, found.max_output + 1), found.attributes


def _node_fault(node: ir.Node, opset: int | None) -> str | None:
    """Operators that onnx does not know pass, since a runtime may."""
    for value in node.inputs:
        if value is not None and not _is_defined(value):
            return f"reads '{value.name}', which nothing writes"
    if not node.outputs:
        return "has no output"
    if node.domain == "" and opset is None:
        return "is a standard operator, but the model imports no standard opset"
    definition = _definition(node.op_type, opset) if node.domain == "" else None
    if definition is None:
        return None
    inputs, outputs, attributes = definition
    lacks_first = inputs.start and node.inputs[:1] == (None,) and node.op_type != "Scan"  # optional at opset 8
    if len(node.inputs) not in inputs or len(node.outputs) not in outputs or lacks_first:
        return f"has the wrong number of inputs or outputs for opset {opset}"
    for key, attribute in node.attributes.items():
        if key.startswith("__"):  # onnx leaves these to tools
            continue
        if key not in attributes or attribute.type.name != attributes[key].type.name:
            return f"has an attribute '{key}' of a name or type that opset {opset} does not define"
    missing = [key for key, attribute in attributes.items() if attribute.required and key not in node.attributes]
    if missing or (node.op_type == "Constant" and len(node.attributes) != 1):
        return f"lacks its attribute '{[*missing, 'value'][0]}'"
    return None


def _is_readable(tensor: ir.TensorProtocol) -> bool:
    try:
        if tensor.dtype == ir.DataType.UNDEFINED or any(size < 0 for size in tensor.shape.numpy()):
            return False
        return isinstance(tensor, ir.ExternalTensor) or tensor.numpy().size == tensor.size
    except (AssertionError, TypeError, ValueError):  # how onnx-ir meets data in the wrong field or of the wrong length
        return False


def _is_defined(value: ir.Value) -> bool:
    return value.producer() is not None or value.is_graph_input() or value.is_initializer()


def _check_nesting(model: ir.Model, name: str) -> None:
    def children(graph: ir.Graph) -> list[ir.Graph]:
        called = (model.functions.get(node.op_identifier()) for node in graph)
        nested = [child for node in graph for child in subgraphs(node)]
        return nested + [function.graph for function in called if function is not None]

    contents = {graph: children(graph) for graph in all_graphs(model)}
    depths: dict[ir.Graph, int] = {}
    sizes: dict[ir.Graph, int] = {}
    try:
        for graph in graphlib.TopologicalSorter(contents).static_order():
            depths[graph] = max((depths[child] + 1 for child in contents[graph]), default=0)
            sizes[graph] = len(graph) + sum(sizes[child] for child in contents[graph])
    except graphlib.CycleError as error:
        raise MhcError(f"{name} has a cycle: a local function calls itself. Export it again.") from error
    if max(depths.values()) > MAX_NESTING:
        raise MhcError(
            f"{name} nests subgraphs and functions {max(depths.values())} deep; the limit is {MAX_NESTING}. "
            "Flatten its control flow or inline its functions."
        )
    if max(sizes.values()) > MAX_INLINED_NODES:
        raise MhcError(
            f"{name} has {max(sizes.values()):,} nodes once its functions are inlined; the limit is "
            f"{MAX_INLINED_NODES:,}. Split the model, or repeat its layers with a Loop."
        )
