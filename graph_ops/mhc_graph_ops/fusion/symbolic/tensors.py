"""Symbolic tensors: a layout, and a polynomial for each position along the small axes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from mhc_graph_ops.analysis.sizes import Size, quotient
from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import GivenRow, GivenScalar, Poly, Source, Vector
from mhc_graph_ops.fusion.symbolic.layout import Axes, Axis, Factor, Role

__all__ = ["SymbolicTensor", "contract", "elementwise", "given", "join", "lift", "tensor_of"]

_MAX_CELLS = 2**15


class SymbolicTensor(NamedTuple):
    """One token's part of a tensor. For x of shape [B,S,4,D], `cells` has the shape [1,1,4,1]."""

    axes: Axes
    cells: np.ndarray  # of Poly, one dimension per axis

    @property
    def first(self) -> Poly:
        """One cell, to tell what kind of tensor this is."""
        return self.cells.flat[0]

    def holds(self, cells: Sequence[Poly]) -> bool:
        """Whether it has exactly these cells, in this order."""
        pairs = zip(self.cells.flat, cells, strict=False)
        return self.cells.size == len(cells) and all(own.terms == other.terms for own, other in pairs)

    def flat(self) -> list[Poly]:
        return list(self.cells.flat)

    def map(self, function: Callable[[Poly], Poly]) -> SymbolicTensor:
        return tensor_of(self.axes, list(map(function, self.cells.flat)))

    def reshape(self, shape: Sequence[Size]) -> SymbolicTensor:
        settled = self._settled()
        axes = layout.regroup(settled.axes, tuple(shape))
        return SymbolicTensor(axes, settled.cells.reshape(layout.cell_shape(axes)))

    def transpose(self, order: Sequence[int]) -> SymbolicTensor:
        return SymbolicTensor(tuple(self.axes[i] for i in order), self.cells.transpose(order))

    def repeat(self, shape: Sequence[Size]) -> SymbolicTensor:
        """Expand or Tile."""
        axes, cells = self._padded(len(shape))
        result: list[Axis] = []
        for i, (axis, size) in enumerate(zip(axes, shape, strict=True)):
            copies = quotient(size, layout.size_of(axis))
            if copies != 1 and not axis:
                axis = (Factor(Role.REPEAT, size),)
            elif copies != 1:
                axis = layout.merged(layout.small(copies) + axis)
                _check_size((*result, axis, *axes[i + 1 :]))
                cells = np.concatenate([cells] * int(copies or 1), i)
            result.append(axis)
        return SymbolicTensor(tuple(result), cells)

    def conform(self, axes: Axes) -> SymbolicTensor:
        """This tensor with its repeated axes taking the roles that `axes` gives them."""
        if len(axes) != len(self.axes) or any(
            _meet(a, b) != b or (b and not a) for a, b in zip(self.axes, axes, strict=True)
        ):
            raise NoMatchError("has another layout than its reader needs")
        return SymbolicTensor(axes, np.broadcast_to(self.cells, layout.cell_shape(axes)))

    def take(self, axis: int, positions: Sequence[int]) -> SymbolicTensor:
        """Slices whole streams or gates out of an axis."""
        axes, cells = self._settled()
        count, inner = _outer_count(axes[axis])
        block = layout.size_of(inner)
        if not isinstance(block, int) or not positions or len(positions) % block:
            raise NoMatchError("slices inside a stream, or across tokens")
        starts = positions[::block]
        is_whole = all(start % block == 0 for start in starts) and (
            block == 1 or (isinstance(positions, range) and positions.step == 1)
        )
        if not is_whole:
            raise NoMatchError("slices inside a stream, or across tokens")
        outer = cells.reshape(*cells.shape[:axis], count, -1, *cells.shape[axis + 1 :])
        taken = (*axes[:axis], layout.merged(layout.small(len(starts)) + inner), *axes[axis + 1 :])
        _check_size(taken)
        return SymbolicTensor(
            taken, outer.take([start // block for start in starts], axis).reshape(layout.cell_shape(taken))
        )

    def reduce(self, axes: Sequence[int], function: Callable[[list[Poly]], Poly] | None = None) -> SymbolicTensor:
        """Sums, or applies `function`, over `axes`, which stay with size 1."""
        source = self._settled()
        reduced = [source.axes[i] for i in axes]
        features = layout.factors_of(reduced, Role.FEATURE)
        if layout.factors_of(reduced, Role.TOKEN):
            raise NoMatchError("reduces across tokens")
        if features and (function is not None or not isinstance(features[0].size, int)):
            raise NoMatchError("reduces over the hidden size in a way that mHC does not")
        if features:
            source = source.map(lambda cell: cell.sum_features(features[0].size))
        kept = [i for i in range(len(source.axes)) if i not in axes]
        groups = source.cells.transpose([*kept, *axes]).reshape(-1, math.prod(source.cells.shape[i] for i in axes))
        cells = [function(list(group)) if function else sum(group[1:], group[0]) for group in groups]
        return tensor_of(tuple(() if i in axes else axis for i, axis in enumerate(source.axes)), cells)

    def drop(self, axes: Sequence[int]) -> SymbolicTensor:
        return SymbolicTensor(
            tuple(axis for i, axis in enumerate(self.axes) if i not in axes), self.cells.squeeze(tuple(axes))
        )

    def _padded(self, rank: int) -> SymbolicTensor:
        missing = rank - len(self.axes)
        return SymbolicTensor(((),) * missing + self.axes, self.cells.reshape((1,) * missing + self.cells.shape))

    def _settled(self) -> SymbolicTensor:
        """Repeated axes that nothing has claimed count streams or gates."""
        if not any(map(_is_repeat, self.axes)):
            return self
        return self.conform(tuple(layout.small(axis[0].size) if _is_repeat(axis) else axis for axis in self.axes))


def tensor_of(axes: Axes, cells: Sequence[Poly]) -> SymbolicTensor:
    return SymbolicTensor(axes, np.fromiter(cells, object, len(cells)).reshape(layout.cell_shape(axes)))


def given(source: Source, axes: Axes) -> SymbolicTensor:
    """A tensor of which nothing is known but its layout."""
    _check_size(axes)
    kind = GivenRow if layout.factors_of(axes, Role.FEATURE) else GivenScalar
    count = math.prod(layout.cell_shape(axes))
    return tensor_of(axes, [Poly.of(kind(source, index)) for index in range(count)])


def lift(array: np.ndarray, axes: Axes, *, drop_zeros: bool) -> SymbolicTensor:
    """A constant, read with the given layout. `drop_zeros` makes a hidden vector of zeros the number 0."""
    _check_size(axes)
    sizes = []
    for i, axis in enumerate(axes):
        if any(factor.role in (Role.TOKEN, Role.REPEAT) for factor in axis):
            first = array.take([0], i)
            if array.strides[i] and not (array == first).all():
                raise NoMatchError("has a constant that differs from token to token")
            array = first
        sizes.append([factor for factor in axis if factor.role in (Role.SMALL, Role.FEATURE)])
    factors = [factor for axis in sizes for factor in axis]
    if not all(isinstance(factor.size, int) for factor in factors):
        raise NoMatchError("has a constant along a hidden size that is not fixed")
    array = np.broadcast_to(array, [layout.size_of(axis) for axis in sizes]).reshape([f.size for f in factors])
    features = [i for i, factor in enumerate(factors) if factor.role is Role.FEATURE]
    if not features:
        return tensor_of(axes, [Poly.number(number) for number in array.astype(np.float64).flat])
    if len(features) > 1:
        raise NoMatchError("mixes the hidden size with itself")
    rows = np.moveaxis(array, features[0], -1).reshape(-1, factors[features[0]].size)
    zero = Poly.number(0)
    return tensor_of(axes, [zero if drop_zeros and not row.any() else Poly.of(Vector(row)) for row in rows])


def elementwise(function: Callable[[Poly, Poly], Poly], left: SymbolicTensor, right: SymbolicTensor) -> SymbolicTensor:
    rank = max(len(left.axes), len(right.axes))
    left = left._padded(rank)
    right = right._padded(rank)
    axes = tuple(map(_meet, left.axes, right.axes))
    _check_size(axes)
    return tensor_of(axes, [function(*pair) for pair in np.broadcast(left.cells, right.cells)])


def contract(
    operands: Sequence[SymbolicTensor], labels: Sequence[Sequence[Hashable]], result: Sequence[Hashable]
) -> SymbolicTensor:
    """Einsum."""
    order = list(dict.fromkeys([*result, *(label for own in labels for label in own)]))
    product = None
    for operand, own in zip(operands, labels, strict=True):
        if len(set(own)) != len(own) or len(own) != len(operand.axes):
            raise NoMatchError("takes a diagonal")
        padded = operand._padded(len(order))
        unused = iter(range(len(order) - len(own)))
        offset = len(order) - len(own)
        aligned = padded.transpose([offset + own.index(label) if label in own else next(unused) for label in order])
        product = aligned if product is None else elementwise(operator.mul, product, aligned)
    assert product is not None
    summed = range(len(result), len(order))
    return product.reduce(summed).drop(summed) if summed else product


def join(parts: Sequence[SymbolicTensor], axis: int) -> SymbolicTensor:
    """Concat."""
    parts = [part._settled() for part in parts]
    counts, inners = zip(*(_outer_count(part.axes[axis]) for part in parts), strict=True)
    others = {(*part.axes[:axis], inner, *part.axes[axis + 1 :]) for part, inner in zip(parts, inners, strict=True)}
    if len(others) > 1:
        raise NoMatchError("joins tensors of different layouts")
    axes = (*parts[0].axes[:axis], layout.merged(layout.small(sum(counts)) + inners[0]), *parts[0].axes[axis + 1 :])
    _check_size(axes)
    return SymbolicTensor(axes, np.concatenate([part.cells for part in parts], axis))


def _is_repeat(axis: Axis) -> bool:
    return bool(axis) and axis[0].role is Role.REPEAT


def _meet(left: Axis, right: Axis) -> Axis:
    """The axis that results when two are broadcast together."""
    if left == right or not right or not left:
        return left or right
    if (_is_repeat(left) or _is_repeat(right)) and layout.size_of(left) == layout.size_of(right):
        return right if _is_repeat(left) else left
    raise NoMatchError("lines up axes that count different things")


def _outer_count(axis: Axis) -> tuple[int, Axis]:
    """How many streams or gates the axis counts outermost, and the rest of it: (4, D) for a packed 4*D."""
    return (axis[0].size, axis[1:]) if axis and axis[0].role is Role.SMALL else (1, axis)


@functools.lru_cache(maxsize=1024)
def _check_size(axes: Axes) -> None:
    if math.prod(layout.cell_shape(axes)) > _MAX_CELLS:
        raise NoMatchError("has more gates per token than mHC")
    factors = layout.factors_of(axes)
    tokens = [factor.stride for factor in factors if factor.role is Role.TOKEN]
    if len(set(tokens)) < len(tokens) or sum(factor.role is Role.FEATURE for factor in factors) > 1:
        raise NoMatchError("pairs tokens, or hidden units, with each other")
