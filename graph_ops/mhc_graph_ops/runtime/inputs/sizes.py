"""Choosing the shapes of generated inputs."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence

import onnx_ir as ir

from mhc_graph_ops.analysis.binding import bind_axes
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.runtime.inputs.roles import MASK, TOKEN_INPUTS, tokens_per_entry

__all__ = ["DEFAULT_LENGTH", "InputShapes", "InputSizes", "takes_shape"]

DEFAULT_BATCH = 1
DEFAULT_LENGTH = 16

InputShapes = Mapping[str, Sequence[int]]


def takes_shape(value: ir.Value, shape: Sequence[int]) -> bool:
    """Whether `shape` has the input's rank, and its size on each axis that is fixed."""
    declared = list(shape if value.shape is None else value.shape)
    fixed = [(dim, size) for dim, size in zip(declared, shape, strict=False) if isinstance(dim, int)]
    return len(declared) == len(shape) and all(dim == size for dim, size in fixed)


class InputSizes:
    """Settles every input's shape, so that axes with one name have one size."""

    def __init__(self, values: Mapping[str, ir.Value], known: InputShapes, caches: Collection[str]) -> None:
        self.axes: dict[str, int] = {}
        self.shapes = {name: tuple(shape) for name, shape in known.items()}
        self.past = 0  # tokens already in the cache
        self.caches = caches
        self._values = values
        for name in self.shapes:
            bind_axes(self._values[name], self.shapes[name], self.axes)
        self._settle([name for name in values if name in TOKEN_INPUTS])
        self.past = self._cached_tokens()
        self._settle(caches)
        self._settle(values)

    def _declared(self, name: str) -> ir.Shape:
        shape = self._values[name].shape
        if shape is None:
            raise MhcError(f"Input '{name}' has no declared shape. Give it one in `input_shapes`.")
        return shape

    def _settle(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.shapes:
                self.shapes[name] = tuple(self._size(name, axis) for axis in range(len(self._declared(name))))
                bind_axes(self._values[name], self.shapes[name], self.axes)

    def tokens(self) -> int | None:
        """How many new tokens each row has, if the model takes tokens."""
        shapes = [self.shapes[name] for name in TOKEN_INPUTS if len(self.shapes.get(name, ())) > 1]
        return shapes[0][1] if shapes else None

    def _cached_tokens(self) -> int:
        mask = self.shapes.get(MASK)
        tokens = self.tokens()
        if mask and tokens:
            return max(mask[-1] - tokens, 0)
        lengths = [
            size * tokens_per_entry(str(dim))
            for name in self.caches
            if name in self.shapes
            for dim, size in list(zip(self._values[name].shape or (), self.shapes[name], strict=False))[1:]
            if not isinstance(dim, int)
        ]
        return min(lengths, default=0)  # a compressed cache rounds its length up

    def _size(self, name: str, axis: int) -> int:
        dim = self._declared(name)[axis]
        if isinstance(dim, int):
            return dim
        if dim.value in self.axes:
            return self.axes[dim.value]
        # A name such as "past + sequence". Powers are left out because they can take forever.
        with contextlib.suppress(ValueError, ArithmeticError):
            if dim.value and not dim.value.isidentifier() and "**" not in dim.value:
                size = dim.evaluate(self.axes)
                if isinstance(size, int):
                    return size
        return self._default(name, axis, dim.value or "")

    def _default(self, name: str, axis: int, symbol: str) -> int:
        rank = len(self._declared(name))
        tokens = self.tokens()
        is_batch_axis = axis == 0 and (name in self.caches or name in (*TOKEN_INPUTS, MASK, "position_ids"))
        if "batch" in symbol.lower() or (is_batch_axis and rank > 1):
            return next((self.shapes[name][0] for name in TOKEN_INPUTS if self.shapes.get(name)), DEFAULT_BATCH)
        if name in self.caches:
            return -(-self.past // tokens_per_entry(symbol))
        if tokens is None:
            return (self.shapes.get(MASK) or [DEFAULT_LENGTH])[-1]
        return self.past + tokens if "mask" in name and axis == rank - 1 else tokens
