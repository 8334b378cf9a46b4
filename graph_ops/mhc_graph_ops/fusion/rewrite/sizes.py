"""Writes the nodes that compute a shape at run time, from the shapes of values that are at hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
import sympy

from mhc_graph_ops.analysis.sizes import Size, quotient, substitute
from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.graph.builder import Attribute, Builder

__all__ = ["RunTimeSizes"]


class RunTimeSizes:
    """A size that is not fixed comes from a Shape node on one of `measurable`."""

    def __init__(self, build: Builder, facts: Facts, measurable: Sequence[ir.Value]) -> None:
        self.measurable = measurable
        self._build = build
        self._facts = facts
        self._known: dict[Size, ir.Value] = {}
        self._token_counts: dict[Size, Size] = {}  # the proved size that each traced one stands for

    def shape(self, shape: Sequence[Size]) -> ir.Value:
        """`shape` as a tensor."""
        if all(isinstance(size, int) for size in shape):
            return self._constant(shape, "shape")
        return self.add("Concat", *map(self._size, shape), length=len(shape), axis=0)

    def define_as_broadcast(self, traced: Size, places: Mapping[Size, tuple[ir.Value, int]]) -> None:
        """Makes `traced` stand for the broadcast of these sizes, each given with a value and an axis that has it."""
        count = self._facts.shapes.broadcast(places)
        self._token_counts[traced] = count
        if count in places:
            return
        # No input is sure to have that size, so a vector of that length is made to be measured.
        vector = self._constant([0], "seed")
        so_far: Size = 1
        for own, (value, axis) in places.items():
            so_far = self._facts.shapes.broadcast([so_far, own])
            vector = self.add("Expand", vector, self._axis_size(value, axis), length=so_far)
        self.measurable = [*self.measurable, vector]

    def proved_shape(self, axes: layout.Axes) -> tuple[Size, ...]:
        """The shape, on every run, of a new value with this layout."""
        return tuple(substitute(size, self._token_counts) for size in layout.shape_of(axes))

    def add(self, op_type: str, *inputs: ir.Value, length: Size = 1, **attributes: Attribute) -> ir.Value:
        """Adds a node whose result is a vector of integers."""
        result = self._build.add(op_type, *inputs, **attributes)
        self._facts.shapes.annotate(result, ir.DataType.INT64, [length])
        return result

    def _constant(self, numbers: Sequence[Size], name: str) -> ir.Value:
        value = self._build.initializer(np.array(numbers, np.int64), name)
        self._facts.shapes.annotate(value, ir.DataType.INT64, [len(numbers)])
        return value

    def _axis_size(self, value: ir.Value, axis: int) -> ir.Value:
        return self.add("Shape", value, start=axis, end=axis + 1)

    def _size(self, size: Size) -> ir.Value:
        if size not in self._known:
            self._known[size] = self._constant([size], "size") if isinstance(size, int) else self._measure(size)
        return self._known[size]

    def _measure(self, size: Size) -> ir.Value:
        dynamic = [
            (value, axis, own)
            for value in self.measurable
            for axis, own in enumerate(self._facts.shapes.of(value) or ())
            if not isinstance(own, int)
        ]
        # 1. One axis, or a fixed multiple of it: `batch` from an axis of 4 * batch.
        for value, axis, own in sorted(dynamic, key=lambda place: place[2] != size):
            ratio = size / own
            if isinstance(ratio, sympy.Rational):
                result = self._axis_size(value, axis)
                if ratio.p != 1:
                    result = self.add("Mul", result, self._size(int(ratio.p)))
                if ratio.q != 1:
                    result = self.add("Div", result, self._size(int(ratio.q)))
                return result
        # 2. A product of axes: batch * sequence.
        for _, _, own in dynamic:
            rest = quotient(size, own)
            if rest is not None:
                return self.add("Mul", self._size(own), self._size(rest))
        raise NoMatchError("is reshaped to a size that cannot be computed from its inputs", reached=Reached.RECOGNISED)
