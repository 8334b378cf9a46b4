"""Writes the Reshape, Transpose, Concat and Gather nodes that bring given cells into the layout that a reader needs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis.sizes import quotient
from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.rewrite.sizes import RunTimeSizes
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import Given, Source
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.layout import Axes, Factor, Role
from mhc_graph_ops.graph.builder import Attribute, Builder

__all__ = ["Arranger", "LaidOut"]


class LaidOut(NamedTuple):
    value: ir.Value
    axes: Axes

    @property
    def cell_count(self) -> int:
        return math.prod(layout.cell_shape(self.axes))


class Arranger:
    """Notes the layout of each new value in `layouts`, and each new constant before rounding in `constants`.

    The numeric check needs both, since it runs the new nodes in float64 and on other token counts than the file's.
    """

    def __init__(self, build: Builder, sizes: RunTimeSizes, facts: Facts) -> None:
        self.layouts: dict[ir.Value, Axes] = {}
        self.constants: dict[ir.Value, np.ndarray] = {}
        self._build = build
        self._sizes = sizes
        self._facts = facts

    def declare(self, value: ir.Value, dtype: ir.DataType, axes: Axes) -> ir.Value:
        self._facts.shapes.annotate(value, dtype, self._sizes.proved_shape(axes))
        self.layouts[value] = axes
        return value

    def add(self, op_type: str, *inputs: ir.Value, axes: Axes, **attributes: Attribute) -> ir.Value:
        """Adds a node whose result has the layout `axes` and the type of its first input."""
        return self.declare(self._build.add(op_type, *inputs, **attributes), self._facts.dtype(inputs[0]), axes)

    def constant(self, array: np.ndarray, dtype: ir.DataType, name: str = "constant") -> ir.Value:
        with np.errstate(over="ignore"):
            value = self._build.initializer(array.astype(dtype.numpy()), name)
        self._facts.shapes.annotate(value, dtype, array.shape)
        self.constants[value] = array
        return value

    def cast(self, value: ir.Value, axes: Axes, dtype: ir.DataType) -> ir.Value:
        if self._facts.dtype(value) == dtype:
            return value
        return self.declare(self._build.add("Cast", value, to=int(dtype)), dtype, axes)

    def expand(self, value: ir.Value, axes: Axes) -> ir.Value:
        return self.add("Expand", value, self._sizes.shape(self._sizes.proved_shape(axes)), axes=axes)

    def pick(self, cells: Sequence[Given], sources: Mapping[Source, LaidOut], axes: Axes) -> ir.Value:
        """A value with the layout `axes` that holds `cells`. `sources` are the values that they come from."""
        counts = [source.cell_count for source in sources.values()]
        starts = dict(zip(sources, itertools.accumulate(counts, initial=0), strict=False))
        indices = [starts[cell.source] + cell.index for cell in cells]
        # 1. All the cells of one value, perhaps transposed.
        transposed = _numbered_as(axes, indices) if counts == [len(cells)] else None
        if transposed is not None:
            (source,) = sources.values()
            return self._rearrange(source.value, _numbered(source.axes), transposed)
        # 2. Anything else: the sources' cells are listed along one axis, and gathered from it.
        return self._gather(list(sources.values()), indices, axes)

    def _gather(self, sources: Sequence[LaidOut], indices: list[int], axes: Axes) -> ir.Value:
        tokens = layout.token_axes(axes)
        features = tuple((factor,) for factor in layout.factors_of(axes, Role.FEATURE))

        def list_of(count: int) -> Axes:
            return (*tokens, layout.small(count), *features)

        types = {self._facts.dtype(source.value) for source in sources}
        dtype = types.pop() if len(types) == 1 else ir.DataType.FLOAT
        lists = []
        for source in sources:
            own = list_of(source.cell_count)
            lists.append(self.cast(self._rearrange(source.value, _numbered(source.axes), _numbered(own)), own, dtype))
        total = sum(source.cell_count for source in sources)
        value = lists[0] if len(lists) == 1 else self.add("Concat", *lists, axes=list_of(total), axis=len(tokens))
        if indices != list(range(total)):
            table = self.constant(np.array(indices), ir.DataType.INT64, "indices")
            value = self.add("Gather", value, table, axes=list_of(len(indices)), axis=len(tokens))
        return self._rearrange(value, _numbered(list_of(len(indices))), _numbered(axes))

    def _rearrange(self, value: ir.Value, source: Axes, target: Axes) -> ir.Value:
        """Reshapes and transposes. In both layouts a factor's stride says which digit of its role it is."""
        factors = layout.factors_of((*source, *target))
        before = [digit for factor in layout.factors_of(source) for digit in _digits(factor, factors)]
        after = [digit for factor in layout.factors_of(target) for digit in _digits(factor, factors)]
        if len(before) != len(after) or set(before) != set(after):
            reason = "shares a gate or a row between tokens; the fused node takes one per token"
            raise NoMatchError(reason, reached=Reached.RECOGNISED)
        if before == after:
            return self._reshape(value, target)
        if sorted(source, key=repr) == sorted(target, key=repr):
            return self._transpose(value, source, target)
        # The digits that move do not have axes to themselves, so each gets one for the Transpose.
        transposed = self._transpose(value, tuple((d,) for d in before), tuple((d,) for d in after))
        return self._reshape(transposed, target)

    def _transpose(self, value: ir.Value, source: Axes, target: Axes) -> ir.Value:
        order: list[int] = []
        for axis in target:
            order.append(next(i for i, own in enumerate(source) if own == axis and i not in order))
        return self.add("Transpose", self._reshape(value, source), axes=target, perm=order)

    def _reshape(self, value: ir.Value, axes: Axes) -> ir.Value:
        current = self._facts.shapes.of(value) or ()
        shape = self._sizes.proved_shape(axes)
        if current == shape:
            return value
        # A constant target is best: 0 copies the input's size at that place, and -1 takes what is left.
        target = []
        for index, size in enumerate(shape):
            is_copied = current[index : index + 1] == (size,)
            target.append(size if isinstance(size, int) else 0 if is_copied else -1)
        # A -1 beside a copied size is undefined when there are no tokens.
        if -1 not in target or sum(size <= 0 for size in target) == 1:
            return self.add("Reshape", value, self._sizes.shape(target), axes=axes)
        return self.add("Reshape", value, self._sizes.shape(shape), axes=axes, allowzero=1)


def _numbered(axes: Axes) -> Axes:
    """`axes` with the strides of cells that are in order."""
    numbered = _numbered_as(axes, range(math.prod(layout.cell_shape(axes))))
    assert numbered is not None
    return numbered


def _numbered_as(axes: Axes, indices: Sequence[int]) -> Axes | None:
    """`axes` with strides on its small factors that yield `indices`, or None unless those are a transposition.

    Two axes of 2 get the strides (2, 1) for the indices 0 1 2 3, (1, 2) for 0 2 1 3, and none for 0 1 3 2.
    """
    sizes = [int(factor.size) for factor in layout.factors_of(axes, Role.SMALL)]
    strides = [indices[math.prod(sizes[i + 1 :])] for i in range(len(sizes))]
    expected = np.tensordot(strides, np.indices(sizes), 1).reshape(-1).tolist() if sizes else [0]
    if list(indices) != expected or sorted(indices) != list(range(len(indices))):
        return None
    remaining = iter(strides)
    return tuple(
        tuple(f._replace(stride=next(remaining)) if f.role is Role.SMALL else f for f in axis) for axis in axes
    )


def _digits(factor: Factor, others: Sequence[Factor]) -> list[Factor]:
    """`factor`, cut wherever another factor of its role begins: a flat 16 beside a 4 by 4 becomes two factors of 4."""
    for other in others:
        inner = quotient(other.stride, factor.stride) if other.role is factor.role else None
        if inner is None or inner in (1, factor.size):
            continue
        rest = quotient(factor.size, inner)
        if rest is not None and layout.divides(factor.stride, other.stride) and layout.divides(inner, factor.size):
            outer = Factor(factor.role, rest, other.stride)
            return [*_digits(outer, others), *_digits(factor._replace(size=inner), others)]
    return [factor]
