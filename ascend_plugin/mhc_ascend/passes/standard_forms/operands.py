"""What the rewrites need to know of a node, and the few groups of nodes that several of them write."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.graph.builder import Attribute, Builder

__all__ = [
    "END",
    "NotKnownError",
    "add_copy",
    "add_sizes",
    "contents",
    "known_contents",
    "known_rank",
    "known_size",
    "known_type",
    "operand",
    "rank",
    "set_operand",
    "type_of_operand",
]

END = 2**31 - 1  # past any size, and safe in the 32 bits to which GE may narrow it


class NotKnownError(Exception):
    """A rewrite needs something that only a run would tell. It is raised before the node is touched."""


def operand(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def set_operand(node: ir.Node, index: int, value: ir.Value) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def type_of_operand(node: ir.Node, index: int) -> ir.DataType | None:
    value = operand(node, index)
    return None if value is None else value.dtype


def rank(node: ir.Node, index: int) -> int | None:
    value = operand(node, index)
    return None if value is None or value.shape is None else len(value.shape)


def contents(node: ir.Node, index: int) -> np.ndarray | None:
    """Of an input that is a weight or a Constant."""
    value = operand(node, index)
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def known_type(node: ir.Node, index: int) -> ir.DataType:
    dtype = type_of_operand(node, index)
    if dtype is None:
        raise NotKnownError(f"the type of input {index}")
    return dtype


def known_rank(node: ir.Node, index: int) -> int:
    found = rank(node, index)
    if found is None:
        raise NotKnownError(f"the rank of input {index}")
    return found


def known_size(node: ir.Node, index: int, axis: int) -> int:
    value = operand(node, index)
    size = value.shape[axis] if value is not None and value.shape else None
    if not isinstance(size, int):
        raise NotKnownError(f"the size of axis {axis} of input {index}")
    return size


def known_contents(node: ir.Node, index: int) -> np.ndarray:
    array = contents(node, index)
    if array is None:
        raise NotKnownError(f"the values of input {index}")
    return array


def add_copy(build: Builder, inputs: Sequence[ir.Value | None], **changes: Attribute) -> Sequence[ir.Value]:
    """Adds a node like the builder's anchor, with other inputs, and returns its outputs."""
    node = build.anchor
    attributes = {**node.attributes, **changes}
    copy = ir.node(node.op_type, inputs, attributes, domain=node.domain, num_outputs=len(node.outputs), name=node.name)
    return build.insert(copy).outputs


def add_sizes(build: Builder, value: ir.Value | None, start: int, end: int) -> ir.Value:
    """The vector value.shape[start:end]. It is never a constant, since a shape that the file declares can be stale."""
    bounds = (build.integers(bound) for bound in (max(start, -END), min(end, END), 0, 1))
    return build.add("Slice", build.add("Shape", value), *bounds)
