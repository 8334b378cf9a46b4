"""Where tokens, streams and the hidden size lie in a tensor, however its axes are split, merged or ordered.

A layout gives each axis as a run of factors. With 4 streams of width D:

    [B,S,4,D]    (token B) (token S) (small 4) (feature D)
    [B,S,4*D]    (token B) (token S) (small 4, feature D)
    [B*4,S,D]    (token B, small 4) (token S) (feature D)
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mhc_graph_ops.analysis.sizes import Size, quotient
from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.ops import schema

__all__ = [
    "MAX_SMALL",
    "Axes",
    "Axis",
    "Factor",
    "Role",
    "cell_shape",
    "divides",
    "factors_of",
    "fit",
    "has_features",
    "merged",
    "port_axes",
    "readings",
    "regroup",
    "shape_of",
    "size_of",
    "small",
    "token_axes",
    "width_of",
]

MAX_SMALL = schema.MAX_STREAMS * (schema.MAX_STREAMS + 2)
_NOT_FIXED = "works along an axis whose size is not fixed; export with only the token axes dynamic"


class Role(enum.IntEnum):
    TOKEN = enum.auto()  # every position is treated alike
    SMALL = enum.auto()  # streams and gates, followed one by one
    FEATURE = enum.auto()  # the hidden size
    REPEAT = enum.auto()  # copies made by Expand, whose role the next operator decides


class Factor(NamedTuple):
    """Part of an axis. A token factor's stride says which digit of the token's number it is.

    In [B,S], B has the stride S and S has the stride 1. They keep those when transposed, so [B,S] reshaped to [B*S]
    is told apart from [S,B] reshaped to the same size.
    """

    role: Role
    size: Size
    stride: Size = 1


Axis = tuple[Factor, ...]  # outermost first; empty for an axis of size 1
Axes = tuple[Axis, ...]


def small(size: Size | None) -> Axis:
    """An axis that counts streams or gates."""
    if size is not None and not isinstance(size, int):
        raise NoMatchError(_NOT_FIXED)
    if size is None or not 0 < size <= MAX_SMALL:
        raise NoMatchError("works along an axis that does not count streams or gates")
    return (Factor(Role.SMALL, size),) if size > 1 else ()


def size_of(axis: Iterable[Factor]) -> Size:
    size = math.prod(factor.size for factor in axis)
    return size if isinstance(size, int) or not size.is_Integer else int(size)


def shape_of(axes: Axes) -> tuple[Size, ...]:
    return tuple(map(size_of, axes))


@functools.lru_cache(maxsize=1024)
def cell_shape(axes: Axes) -> tuple[int, ...]:
    return tuple(math.prod(factor.size for factor in axis if factor.role is Role.SMALL) for axis in axes)


def factors_of(axes: Iterable[Axis], role: Role | None = None) -> list[Factor]:
    return [factor for axis in axes for factor in axis if role in (None, factor.role)]


def merged(factors: Iterable[Factor]) -> Axis:
    """The one way to write a run of factors: no ones, and neighbours that count on from each other joined."""
    result: list[Factor] = []
    for factor in (factor for factor in factors if factor.size != 1):
        if result and _counts_on(result[-1], factor):
            result[-1] = factor._replace(size=size_of((result[-1], factor)))
        else:
            result.append(factor)
    return tuple(result)


def _counts_on(outer: Factor, inner: Factor) -> bool:
    if outer.role is not inner.role or inner.role is Role.FEATURE:
        return False
    return inner.role is not Role.TOKEN or outer.stride == inner.stride * inner.size


def divides(divisor: Size, size: Size) -> bool:
    """Whether the quotient is whole on every run."""
    ratio = quotient(size, divisor)
    return ratio is not None and (isinstance(ratio, int) or bool(ratio.is_integer) or not _is_whole(size))


def _is_whole(size: Size) -> bool:
    return isinstance(size, int) or bool(size.is_integer)


@functools.lru_cache(maxsize=1024)
def regroup(axes: Axes, shape: tuple[Size, ...]) -> Axes:
    """The layout after a reshape. Each new axis, from the last, takes factors until it is full, and may cut one."""
    pending = list(merged(factors_of(axes)))
    result = []
    if isinstance(math.prod(shape), int) and not isinstance(size_of(pending), int):
        raise NoMatchError("fixes a size that its input leaves open; export with static shapes, or avoid the constant")
    for size in reversed(shape):
        axis: list[Factor] = []
        while size != 1 and pending:
            factor = pending.pop()
            if not divides(factor.size, size):
                outer_size = quotient(factor.size, size)
                if outer_size is None or factor.role is Role.FEATURE:
                    raise NoMatchError("reshapes across the boundaries of tokens and streams")
                stride = size_of([Factor(Role.TOKEN, factor.stride), Factor(Role.TOKEN, size)])
                pending.append(Factor(factor.role, outer_size, stride if factor.role is Role.TOKEN else 1))
                factor = factor._replace(size=size)
            axis.insert(0, factor)
            size = quotient(size, factor.size)
        if size != 1:
            raise NoMatchError("has a shape that cannot be shown to keep the tokens apart")
        result.append(merged(axis))
    if pending:
        raise NoMatchError("has a shape that cannot be shown to keep the tokens apart")
    return tuple(reversed(result))


def fit(axis: Axis, size: Size) -> Axis:
    """A guess at an operand's axis of `size` that lines up with `axis`. Tracing the operator then tests it."""
    if size == 1:
        return ()
    if size == size_of(axis) or (axis and not isinstance(size, int)):
        return axis
    inner = axis[1:] if axis and axis[0].role is Role.SMALL else axis
    if not isinstance(size_of(inner), int) and factors_of([inner], Role.FEATURE):
        raise NoMatchError(_NOT_FIXED)
    return small(quotient(size, size_of(inner))) + inner


@functools.lru_cache(maxsize=256)
def readings(shape: tuple[Size, ...], n: int) -> tuple[Axes, ...]:
    """Each way in which a tensor of `shape` could hold N streams per token, the usual ones first."""
    return tuple(_readings(shape, n))


def _readings(shape: Sequence[Size], n: int) -> Iterator[Axes]:
    if 0 in shape or not 2 <= len(shape) <= 6:
        return
    last = len(shape) - 1
    streams = Factor(Role.SMALL, n)
    places = [i for i in reversed(range(last + 1)) if i == last or (isinstance(shape[i], int) and shape[i] > 1)]
    pairs = [(a, f) for f in places for a in reversed(range(last + 1))]
    for stream_axis, feature_axis in sorted(pairs, key=lambda pair: shape[pair[0]] != n or pair[0] == pair[1]):
        axes = [[Factor(Role.FEATURE if i == feature_axis else Role.TOKEN, size)] for i, size in enumerate(shape)]
        rest = axes[stream_axis][0]._replace(size=quotient(shape[stream_axis], n))
        if rest.size is None or shape[feature_axis] == 1 or rest == Factor(Role.FEATURE, 1):
            continue
        for order in ([streams, rest], [rest, streams])[: 1 if rest.size == 1 else 2]:
            yield _number_tokens([*axes[:stream_axis], order, *axes[stream_axis + 1 :]])


def _number_tokens(axes: Sequence[Sequence[Factor]]) -> Axes:
    inner: list[Factor] = []
    result = []
    for axis in reversed(axes):
        numbered: list[Factor] = []
        for factor in reversed(axis):
            if factor.role is Role.TOKEN:
                factor = factor._replace(stride=size_of(inner))
                inner.append(factor)
            numbered.insert(0, factor)
        result.append(merged(numbered))
    return tuple(reversed(result))


def token_axes(axes: Axes) -> Axes:
    """The one or two leading axes for a node whose x has this layout now."""
    kept = [merged(factors_of([axis], Role.TOKEN)) for axis in axes if not axis or factors_of([axis], Role.TOKEN)]
    if len(kept) > 2:
        kept = [axis for axis in kept if axis]
    if len(kept) > 2:
        kept = [merged(factors_of(kept[:-1])), kept[-1]]
    return tuple(kept) or ((),)


def has_features(axes: Axes) -> bool:
    return bool(factors_of(axes, Role.FEATURE))


def width_of(axes: Axes) -> Size:
    """The hidden size."""
    return factors_of(axes, Role.FEATURE)[0].size


def port_axes(port: schema.Port, tokens: Axes, n: int, width: Size) -> Axes:
    """The layout that a node needs at `port`."""
    meanings = {"...": tokens, "N": (small(n),), "N*N": (small(n * n),), "D": ((Factor(Role.FEATURE, width),),)}
    return tuple(axis for name in port.layout.split(",") for axis in meanings[name])
