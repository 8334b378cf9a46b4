"""Makes a float16 or bfloat16 model one that onnxruntime runs on CPU, and runs as written.

onnxruntime has almost no bfloat16 arithmetic. It does widen float16 by itself, but then skips the rounding between
neighbouring nodes. Here each standard operator computes in float32 and each of its results is rounded to the type
that the graph gives it. The few 16-bit kernels that exist are passed over too, since which exist depends on the
release and the CPU.

Layers of experts are left whole: each is written in float32, between two Casts, and widens its own weights.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.editing import replace_value
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_graphs, all_nodes, all_tensors
from mhc_graph_ops.graph.types import NARROW_TYPES
from mhc_graph_ops.passes.running import GraphPass

__all__ = ["may_hold_narrow_values", "widen", "widen_nodes"]


# These only convert, move or measure values, and every supported onnxruntime has them for both types.
_KEPT = {
    *("BitCast", "Cast", "CastLike", "Constant", "Identity", "If", "Loop", "Scan", "Shape"),
    *("Concat", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"),
    *("Gather", "GatherElements", "GatherND"),
}
_TYPE_ATTRIBUTES = {"dtype", "output_datatype", "output_dtype", "precision", "softmax_precision", "stash_type"}


@GraphPass
def widen(model: ir.Model) -> bool:
    """Widens every standard node that computes on 16-bit values, as far as the model states types."""
    return widen_nodes(model, _needs_widening)


def widen_nodes(model: ir.Model, is_chosen: Callable[[ir.Node], bool]) -> bool:
    """Makes the chosen nodes of a typed model compute in float32 and round. Returns whether there were any."""
    names = Names(model)
    widened = False
    for graph in list(all_graphs(model)):
        wide_copies: dict[ir.Value, ir.Value] = {}
        for node in list(filter(is_chosen, graph)):
            _widen_inputs(node, wide_copies, names)
            _widen_attributes(node)
            _round_outputs(graph, node, names)
            widened = True
    return widened


def may_hold_narrow_values(model: ir.Model) -> bool:
    """A test that needs no inference, so that a float32 model is spared it."""
    values = (value for node in all_nodes(model) for value in (*node.inputs, *node.outputs))
    attributes = [attribute for node in all_nodes(model) for attribute in node.attributes.values()]
    attributes += [attribute for function in model.functions.values() for attribute in function.attributes.values()]
    return (
        any(map(_is_narrow, values))
        or any(tensor.dtype in NARROW_TYPES for tensor in all_tensors(model))
        # Such as Cast's `to`, which a function may take under any name.
        or any(attribute.type == ir.AttributeType.INT and attribute.value in NARROW_TYPES for attribute in attributes)
    )


def _is_narrow(value: ir.Value | None) -> bool:
    return value is not None and value.dtype in NARROW_TYPES


def _needs_widening(node: ir.Node) -> bool:
    if node.domain != "" or node.op_type in _KEPT:
        return False
    narrow = [value for value in (*node.inputs, *node.outputs) if value is not None and _is_narrow(value)]
    # Sequences and optionals cannot be cast, and their operators only move values.
    return bool(narrow) and all(isinstance(value.type, ir.TensorType) for value in narrow)


def _widen_inputs(node: ir.Node, wide_copies: dict[ir.Value, ir.Value], names: Names) -> None:
    for index, value in enumerate(node.inputs):
        if value is None or not _is_narrow(value):
            continue
        if value not in wide_copies:
            build = Builder(node, names, prefix=f"{value.name}/widened")
            wide_copies[value] = build.cast(value, ir.DataType.FLOAT)
        node.replace_input_with(index, wide_copies[value])


def _widen_attributes(node: ir.Node) -> None:
    for name, attribute in list(node.attributes.items()):
        if name in _TYPE_ATTRIBUTES and attribute.value in NARROW_TYPES:
            node.attributes[name] = ir.AttrInt64(name, int(ir.DataType.FLOAT))
        elif attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype in NARROW_TYPES:
            node.attributes[name] = ir.AttrTensor(name, ir.tensor(attribute.as_tensor().numpy().astype(np.float32)))


def _round_outputs(graph: ir.Graph, node: ir.Node, names: Names) -> None:
    build = Builder(node, names, deferred=True)
    for value in node.outputs:
        if not value.name or value.dtype is None or not _is_narrow(value):
            continue
        rounded = build.add("Cast", None, to=int(value.dtype))
        replace_value(value, rounded)
        build.nodes[-1].replace_input_with(0, value)  # only now, or the line above would make it read itself
        value.type = ir.TensorType(ir.DataType.FLOAT)
    graph.insert_after(node, build.nodes)
