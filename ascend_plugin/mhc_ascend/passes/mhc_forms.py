"""Puts mHC nodes in the form that the vendor's kernels take."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from mhc_ascend.chips.sizes import sizes_of
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.ops import schema

__all__ = ["cast_streams", "fix_shape", "write_attributes"]

_Wrapper = Callable[[schema.Port, ir.Value], ir.Value]


def _wrap(node: ir.Node, build: Builder, before: _Wrapper, after: _Wrapper) -> ir.Node:
    """Replaces the node with one of the same name, whose inputs pass through `before` and outputs through `after`."""
    operator = schema.OPERATORS[node.op_type]
    inputs = [before(port, value) for port, value in zip(operator.inputs, node.inputs, strict=True) if value]
    twin = build.insert(ir.Node(node.domain, node.op_type, inputs, node.attributes, num_outputs=len(node.outputs)))
    twin.name = node.name
    build.replace_anchor([after(port, value) for port, value in zip(operator.outputs, twin.outputs, strict=True)])
    return twin


def cast_streams(node: ir.Node, dtype: ir.DataType, names: Names) -> ir.Node:
    """Makes a float32 node work in `dtype`, and returns it. Its weights and gates stay float32."""
    build = Builder(node, names)

    def narrow(port: schema.Port, value: ir.Value) -> ir.Value:
        if not port.has_stream_type:
            return value
        narrowed = build.add("Cast", value, to=int(dtype))
        narrowed.dtype, narrowed.shape = dtype, value.shape
        return narrowed

    def widen(port: schema.Port, value: ir.Value) -> ir.Value:
        return build.add("Cast", value, to=int(ir.DataType.FLOAT)) if port.has_stream_type else value

    shapes = [value.shape for value in node.outputs]
    twin = _wrap(node, build, narrow, widen)
    for value, shape in zip(twin.outputs, shapes, strict=True):
        value.shape = shape
    return twin


def fix_shape(node: ir.Node, names: Names) -> None:
    """Gives x rank 4, the only one that every kernel takes, and an N and D that GE can see.

    GE ignores the shapes in the file. If its own inference loses N, the Pre operators size h_res wrongly, unnoticed.
    """
    sizes, x = sizes_of(node), node.inputs[0]
    assert x is not None and sizes.streams is not None and sizes.width is not None
    is_static = x.shape is not None and x.shape.is_static()
    if sizes.rank == 3:
        node = _add_batch_axis(node, Builder(node, names))
    if node.op_type != schema.POST.name and not is_static:
        build = Builder(node, names)
        node.replace_input_with(
            0, build.add("Reshape", node.inputs[0], build.integers(0, 0, sizes.streams, sizes.width))
        )


def _add_batch_axis(node: ir.Node, build: Builder) -> ir.Node:
    first = build.integers(0)

    def on_token_axes(op_type: str) -> _Wrapper:
        return lambda port, value: build.add(op_type, value, first) if port.layout.startswith("...") else value

    return _wrap(node, build, on_token_axes("Unsqueeze"), on_token_axes("Squeeze"))


def write_attributes(node: ir.Node, vendor_flags: Mapping[str, bool]) -> None:
    """Writes attributes as they must be to reach the kernel. The node may then no longer follow its schema."""
    for name, attribute in list(node.attributes.items()):
        # GE hands the plugin a float rounded to six digits, but a list of floats whole.
        if attribute.type == ir.AttributeType.FLOAT and np.float32(f"{attribute.value:g}") != np.float32(
            attribute.value
        ):
            node.attributes.add(ir.AttrFloat32s(name, [attribute.value]))
    if "num_iters" in schema.OPERATORS[node.op_type].defaults:
        for name, flag in vendor_flags.items():
            node.attributes.add(ir.AttrInt64(name, int(flag)))
