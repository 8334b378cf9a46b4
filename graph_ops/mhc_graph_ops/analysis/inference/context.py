"""What inference remembers between nodes, besides the shapes that it writes on the values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import onnx_shape_inference

from mhc_graph_ops.analysis.broadcasts import Broadcasts
from mhc_graph_ops.analysis.sizes import Dim, is_plain, to_dim, to_size

__all__ = ["MAX_SHAPE_LENGTH", "Context", "operand", "simplified"]

MAX_SHAPE_LENGTH = 64

_HOLD_ANY_SIZE = {ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE}


class Context(onnx_shape_inference.ShapeInferenceContext):
    """The library's context. It follows the contents of small integer tensors: Shape of [p,8] holds p and 8."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        super().__init__(opsets, policy="override")
        self.broadcasts = Broadcasts()

    def contents(self, value: ir.Value | None) -> list[Dim] | None:
        """The elements of a short integer vector or scalar, if they are known."""
        if value is None or value.shape is None or value.dtype is None or value.dtype.is_floating_point():
            return None
        if len(value.shape) > 1 or not value.shape.is_static() or sum(value.shape.numpy()) > MAX_SHAPE_LENGTH:
            return None
        try:
            contents = self.get_symbolic_value(value)
        except ValueError:  # a tensor with fewer bytes than its shape needs
            return None
        return None if contents is None else list(map(simplified, contents))

    def integers(self, value: ir.Value | None) -> list[int] | None:
        """The contents, if they are the same on every run."""
        contents = self.contents(value)
        if contents is None:
            return None
        integers = [item for item in contents if isinstance(item, int)]
        return integers if len(integers) == len(contents) else None

    def set_symbolic_value(self, value: ir.Value, data: Sequence[Dim]) -> None:
        """Records the contents of `value`. The library also offers contents that it cannot have, which are dropped.

        1. Too few or too many: it gathers one number where a row of a matrix is gathered.
        2. Numbers that the type does not hold: it keeps 5 through a Cast to bool.
        """
        if value.shape is None or not value.shape.is_static() or math.prod(value.shape.numpy()) != len(data):
            return
        value.const_value = None  # or an earlier record would outlive this one
        kept = [item if _holds(value.dtype, item) else self.new_symbolic_dim() for item in map(simplified, data)]
        super().set_symbolic_value(value, kept)

    def join(self, dims: Iterable[Dim]) -> Dim:
        """The size of an axis on which `dims` are broadcast."""
        candidates = [dim for dim in dims if not (isinstance(dim, int) and dim == 1)]
        if len(set(candidates)) <= 1:  # the usual case, which needs no sympy
            return candidates[0] if candidates else 1
        return to_dim(self.broadcasts.join(map(to_size, candidates)))

    def broadcast(self, shapes: Sequence[Sequence[Dim]]) -> list[Dim]:
        if all(shape == shapes[0] for shape in shapes):
            return list(shapes[0])
        rank = max(map(len, shapes))
        padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
        return list(map(self.join, zip(*padded, strict=True)))


def operand(node: ir.Node, index: int) -> ir.Value | None:
    """An input that may be left out."""
    return node.inputs[index] if index < len(node.inputs) else None


def simplified(dim: Dim) -> Dim:
    """The library leaves a quotient whose symbols cancel as a symbol, such as "4"."""
    if isinstance(dim, ir.SymbolicDim) and str(dim.value).isdecimal():
        return int(str(dim.value))
    return dim


def _holds(dtype: ir.DataType | None, item: Dim) -> bool:
    if not isinstance(item, int):
        return dtype in _HOLD_ANY_SIZE and is_plain(item)
    if dtype == ir.DataType.BOOL:
        return item in (0, 1)
    if dtype is None or not dtype.is_integer() or dtype.bitwidth < 8:
        return dtype in _HOLD_ANY_SIZE and abs(item) <= 2**24
    limits = np.iinfo(dtype.numpy())
    return limits.min <= item <= limits.max
