"""A layer of experts in a graph, described in the same way for every form."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.io.streaming import FileRange, Piece, StreamedTensor

__all__ = ["Layer", "OtherFormError", "Projection", "Routing", "Stack", "add_weight", "require"]


class OtherFormError(Exception):
    """A node is not exactly as `write_experts` writes it."""


def require(holds: bool) -> None:
    if not holds:
        raise OtherFormError


class Routing(NamedTuple):
    """Token t gets the sum over j of shares[t,j] times what expert indices[t,j] makes of x[t]."""

    x: ir.Value  # [T,D]
    indices: ir.Value  # [T,k], int64
    shares: ir.Value  # [T,k], float32


def add_weight(
    model: ir.Model, names: Names, name: str, pieces: Iterable[Piece], dtype: ir.DataType, shape: Sequence[int]
) -> ir.Value:
    name = names.fresh(name)
    value = ir.val(name, dtype, ir.Shape(shape), const_value=StreamedTensor(pieces, dtype, shape, name))
    model.graph.register_initializer(value)
    return value


class Stack:
    """An initializer whose first axis is the expert, read one expert at a time."""

    def __init__(self, value: ir.Value | None, rank: int, *dtypes: ir.DataType) -> None:
        if value is None or value.const_value is None or value.is_graph_input():
            raise OtherFormError
        self._tensor = value.const_value
        self.name = str(value.name)
        self.shape = self._tensor.shape.numpy()
        require(self._tensor.dtype in dtypes and len(self.shape) == rank and 0 not in self.shape)

    def file_range(self, expert: int) -> FileRange | None:
        """None if the tensor is inside the .onnx."""
        if not isinstance(self._tensor, ir.ExternalTensor):
            return None
        nbytes = self._tensor.nbytes // self.shape[0]
        return FileRange.of(self._tensor).part(expert * nbytes, nbytes)

    def read(self, expert: int) -> np.ndarray:
        source = self.file_range(expert)
        if source is None:
            return self._whole[expert]
        return source.read().view(self._tensor.dtype.numpy()).reshape(self.shape[1:])

    @functools.cached_property
    def _whole(self) -> np.ndarray:
        return self._tensor.numpy()


@dataclasses.dataclass(frozen=True)
class Projection:
    """`decode` makes one expert's matrix of its parts of `stacks`, in such a way that zeros give zeros."""

    name: str
    shape: tuple[int, int, int]
    stacks: Sequence[Stack]
    decode: Callable[..., np.ndarray]

    def pieces(self, dtype: ir.DataType) -> list[Piece]:
        count, rows, columns = self.shape
        nbytes = rows * columns * dtype.bitwidth // 8
        pieces = []
        for expert in range(count):
            sources = (stack.file_range(expert) for stack in self.stacks)
            is_hole = all(source is not None and source.is_hole() for source in sources)
            pieces.append(Piece(nbytes, None if is_hole else functools.partial(self._read, expert, dtype)))
        return pieces

    def _read(self, expert: int, dtype: ir.DataType) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):
            values = self.decode(*(stack.read(expert) for stack in self.stacks))
            return values.astype(dtype.numpy(), copy=False)


@dataclasses.dataclass(frozen=True)
class Layer:
    routing: Routing
    gate: Projection
    up: Projection
    down: Projection
    limit: float
