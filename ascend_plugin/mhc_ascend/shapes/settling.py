"""Every input's shape, from those that the user gave.

Axes of one name have one size. In a language model, total = past + new tokens, and a compressed cache has an entry for
each group of past tokens. So input_ids [1,8] and attention_mask [1,24] give a past of 16, and 4 groups of 4.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from mhc_ascend.shapes.axes import NEW_TOKENS, PAST_TOKENS, TOTAL_TOKENS, group_size
from mhc_ascend.shapes.size_range import ANY_SIZE, SizeRange
from mhc_graph_ops.analysis.binding import bind_axes
from mhc_graph_ops.errors import MhcError

__all__ = ["GivenShapes", "SettledShapes", "settle_shapes"]

GivenShapes = Mapping[str, Sequence[int | str]]
SettledShapes = dict[str, list[SizeRange]]

_Axes = dict[str, SizeRange]


def settle_shapes(inputs: Mapping[str, ir.Value], given: GivenShapes) -> SettledShapes:
    """The shape of each of `inputs`, in their order. An axis that nothing settles takes any size."""
    for name in sorted(set(given) - set(inputs)):
        raise MhcError(f"The model has no input '{name}'. Its inputs are: {', '.join(inputs)}.")
    shapes = {name: [SizeRange.parse(size) for size in sizes] for name, sizes in given.items()}
    spelled: dict[str, str] = {}
    for name, sizes in shapes.items():
        bind_axes(inputs[name], list(map(str, sizes)), spelled)
    axes = {axis: SizeRange.parse(text) for axis, text in spelled.items()}
    declared = {str(dim) for value in inputs.values() for dim in value.shape or ()}
    if NEW_TOKENS in declared:
        _settle_lengths(axes, sorted(axis for axis in declared if group_size(axis)))
    for name, value in inputs.items():
        if name not in shapes:
            if value.shape is None:
                raise MhcError(f"Input '{name}' has no declared shape. Give it one in `input_shapes`.")
            shapes[name] = [_size(dim, axes) for dim in value.shape]
    return {name: shapes[name] for name in inputs}


def _size(dim: int | ir.SymbolicDim, axes: _Axes) -> SizeRange:
    return SizeRange(dim, dim) if isinstance(dim, int) else axes.get(str(dim), ANY_SIZE)


def _settle_lengths(axes: _Axes, group_axes: Sequence[str]) -> None:
    new = axes.get(NEW_TOKENS, ANY_SIZE)
    if new.high == 0:
        raise MhcError(f"Axis '{NEW_TOKENS}' is 0, and the kernels need a token. Give 1 or more.")
    past = _settle_past(axes, new, group_axes)
    axes.setdefault(PAST_TOKENS, past)
    highest_total = None if past.high is None or new.high is None else past.high + new.high
    axes.setdefault(TOTAL_TOKENS, SizeRange(past.low + max(new.low, 1), highest_total))
    for axis in group_axes:
        rate = group_size(axis) or 1
        needed = SizeRange(math.ceil(past.low / rate), None if past.high is None else math.ceil(past.high / rate))
        # Spare entries do no harm, since the model reads only those that real tokens have filled.
        if axes.setdefault(axis, needed).nearest(needed.low) < needed.low:
            raise MhcError(
                f"Axis '{axis}' is given as {axes[axis]}, but {past.low} past tokens need {needed.low}. "
                "Leave it out of `input_shapes`, since the other shapes settle it."
            )


def _settle_past(axes: _Axes, new: SizeRange, group_axes: Sequence[str]) -> SizeRange:
    if TOTAL_TOKENS not in axes:
        return axes.get(PAST_TOKENS) or _past_from_groups(axes, group_axes)
    total = axes[TOTAL_TOKENS]
    shortest = 0 if new.high is None else max(total.low - new.high, 0)
    past = SizeRange(shortest, None if total.high is None else total.high - max(new.low, 1))
    if past.high is not None and past.high < 0:
        raise MhcError(
            f"The mask has {total} columns, and there are {new} new tokens. It covers the past and the new tokens, so "
            "make it longer."
        )
    if not axes.get(PAST_TOKENS, past).overlaps(past):
        raise MhcError(
            f"A past of {axes[PAST_TOKENS]} and {new} new tokens do not add up to the mask's {total} columns. "
            "Leave the caches out of `input_shapes`, since the other shapes settle them."
        )
    return axes.get(PAST_TOKENS, past)


def _past_from_groups(axes: _Axes, group_axes: Sequence[str]) -> SizeRange:
    """As many tokens as every given cache has room for. 3 groups of 4 stand for 12, and 0~3 groups for 0~12."""
    given = [(axes[axis], group_size(axis) or 1) for axis in group_axes if axis in axes]
    highs = [entries.high * rate for entries, rate in given if entries.high is not None]
    return SizeRange(min((entries.low * rate for entries, rate in given), default=0), min(highs, default=None))
