"""Binding the shapes that a caller gives for a model's inputs to the names of their axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops.schema import format_shape

__all__ = ["bind_axes"]

# A size is a number, or text that stands for several, such as ATC's range "1~8".
_GivenSize = TypeVar("_GivenSize", int, str)


def bind_axes(value: ir.Value, shape: Sequence[_GivenSize], axes: dict[str, _GivenSize]) -> None:
    """Adds to `axes` the size that `shape` gives each dynamic axis of the input `value`.

    For x declared as [batch,?,8], the shape [2,5,8] adds batch=2 and x[1]=5. Raises MhcError if the shape contradicts
    the declaration, or a size that `axes` has from another input. A name such as "past + 1" is only a name here, as
    it is to onnxruntime: exporters write it for axes that take other sizes too.
    """
    if value.shape is None:
        return
    if len(shape) != len(value.shape) or not all(map(_fits, shape, value.shape)):
        declared = format_shape(list(value.shape))
        raise MhcError(f"Input '{value.name}' cannot have shape {format_shape(shape)}; it must be {declared}.")
    for axis, (dim, size) in enumerate(zip(value.shape, shape, strict=True)):
        if isinstance(dim, int):
            continue
        name = dim.value or f"{value.name}[{axis}]"
        if axes.setdefault(name, size) != size:
            raise MhcError(
                f"Axis '{name}' is {size} in input '{value.name}' and {axes[name]} in another. Make them equal."
            )


def _fits(size: int | str, declared: int | ir.SymbolicDim) -> bool:
    if isinstance(declared, int):
        return str(size) == str(declared)
    return isinstance(size, str) or size >= 0
