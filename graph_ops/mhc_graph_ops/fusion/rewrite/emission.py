"""Builds what replaces a match: the fused node, and the nodes that make its inputs and the old values."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis.sizes import Size
from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.recognise.match import Match, sources_of
from mhc_graph_ops.fusion.rewrite.arranging import Arranger, LaidOut
from mhc_graph_ops.fusion.rewrite.sizes import RunTimeSizes
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import Given, Poly, Source, Vector
from mhc_graph_ops.fusion.symbolic.layout import Axes
from mhc_graph_ops.fusion.symbolic.tensors import SymbolicTensor
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import make_node

__all__ = ["Replacement"]


class Replacement:
    """New nodes that stay out of the graph until `build.commit`. They go in front of the match's first result.

    After `emit`, `node` is the fused node and `values` maps each old value to the new one that takes its place.
    """

    node: ir.Node

    def __init__(self, match: Match, name: str) -> None:
        trace = match.trace
        facts = trace.facts
        first = min(match.results, key=facts.position)
        anchor = first.producer()
        assert anchor is not None and anchor.graph is not None
        self._earlier = [value for value in trace.tensors if facts.position(value) < facts.position(first)]
        inputs = [value for value in self._earlier if value not in trace.derivations]

        self.match = match
        self.name = name
        self.values: dict[ir.Value, ir.Value] = {}
        self.build = Builder(anchor, facts.names, prefix=name, deferred=True)
        self.sizes = RunTimeSizes(self.build, facts, [*inputs, *anchor.graph.inputs])
        self.arranger = Arranger(self.build, self.sizes, facts)
        self._facts = facts
        self._sources: dict[Source, LaidOut] = {value: LaidOut(value, trace.tensors[value].axes) for value in inputs}

    def emit(self) -> None:
        self._define_broadcast_sizes()
        self._add_fused_node()
        for old, tensor in self.match.results.items():
            new = self._value_for(tensor, self._facts.dtype(old))
            if new in self.values.values():  # each old value passes its name on, so two cannot share a new one
                new = self.arranger.add("Identity", new, axes=tensor.axes)
            self.values[old] = new

    def _define_broadcast_sizes(self) -> None:
        """Tracing takes token counts that meet to be equal, but on a run one of them may be 1 and broadcast.

        With the graph inputs x [b,N,D] and h_out [other,D], a caller can pass b = 1 and other = 2. So the node's token
        count is that of the streams, broadcast with each one that the graph's inputs let a caller choose apart from it.
        """
        shapes = self._facts.shapes
        streams = set(sources_of([self.match.x]))
        places: dict[Size, dict[Size, tuple[ir.Value, int]]] = collections.defaultdict(dict)
        for value, axes in self._sources.values():
            for axis, (traced, own) in enumerate(zip(layout.shape_of(axes), shapes.of(value) or (), strict=True)):
                if not isinstance(traced, int) and (value in streams or shapes.is_input_size(own)):
                    places[traced].setdefault(own, (value, axis))
        for traced, by_own_size in places.items():
            self.sizes.define_as_broadcast(traced, by_own_size)

    def _add_fused_node(self) -> None:
        signature = self.match.signature
        operator = signature.operator
        inputs = list(map(self._input, operator.inputs, self.match.inputs))
        self.node = self.build.insert(make_node(operator, inputs, self.match.attributes, self.name))
        for port, value in zip(operator.outputs, self.node.outputs, strict=True):
            value.name = self._facts.names.fresh(str(value.name))
            self.arranger.declare(value, self.match.dtype(port), signature.axes(port))
            self._sources[port] = LaidOut(value, signature.axes(port))

    def _input(self, port: schema.Port, argument: SymbolicTensor | np.ndarray) -> ir.Value:
        if isinstance(argument, np.ndarray):
            return self.arranger.constant(argument, ir.DataType.FLOAT, port.name)
        value = self._value_for(argument, self.match.dtype(port))
        if value.shape is None or value.dtype is None:
            self._facts.shapes.annotate(value)
        return value

    def _value_for(self, tensor: SymbolicTensor, dtype: ir.DataType) -> ir.Value:
        """A value that holds `tensor`, each cell of which is a sum of multiples of given cells, and a constant."""
        existing = self._existing_value(tensor, dtype)
        if existing is not None:
            return existing
        terms = list(map(_given_terms, tensor.flat()))
        if len(set(map(len, terms))) > 1:
            raise NoMatchError("builds its streams from sums of unequal length", reached=Reached.RECOGNISED)
        # One addend has the first term of every cell, the next has the second, and so on.
        addends = [self._addend(nth_terms, tensor.axes, dtype) for nth_terms in zip(*terms, strict=True)]
        constants = np.stack(np.broadcast_arrays(*map(_constant_part, tensor.flat())))
        if not addends:
            return self.arranger.expand(self._constant_by_cell(constants, tensor.axes, dtype), tensor.axes)
        if constants.any():
            addends.append(self._constant_by_cell(constants, tensor.axes, dtype))
        total = addends[0]
        for addend in addends[1:]:
            total = self.arranger.add("Add", total, addend, axes=tensor.axes)
        return total

    def _existing_value(self, tensor: SymbolicTensor, dtype: ir.DataType) -> ir.Value | None:
        cells = tensor.flat()
        for value in self._earlier:
            known = self.match.trace.tensors[value]
            is_same = known.axes == tensor.axes and known.holds(cells)
            if is_same and self._has_every_token(value, tensor.axes) and self._facts.dtype(value) == dtype:
                return value
        return None

    def _has_every_token(self, value: ir.Value, axes: Axes) -> bool:
        """Whether `value` has the shape of `axes` on every run, so that it needs no broadcast."""
        return self._facts.shapes.of(value) == self.sizes.proved_shape(axes)

    def _addend(self, terms: Sequence[tuple[Given, float]], axes: Axes, dtype: ir.DataType) -> ir.Value:
        """A value each cell of which is one of `terms`: a given cell times a number."""
        cells = [cell for cell, _ in terms]
        scales = np.array([scale for _, scale in terms])
        sources = {cell.source: self._source(cell.source) for cell in cells}
        value = self.arranger.pick(cells, sources, axes)
        if (scales != 1).any():
            wide = self.arranger.cast(value, axes, ir.DataType.FLOAT)
            value = self.arranger.add("Mul", wide, self._constant_by_cell(scales, axes, ir.DataType.FLOAT), axes=axes)
        return self.arranger.cast(value, axes, dtype)

    def _source(self, source: Source) -> LaidOut:
        if source not in self._sources:
            reason = "needs an input that is only computed after its first result"
            raise NoMatchError(reason, reached=Reached.RECOGNISED)
        value, axes = self._sources[source]
        if not self._has_every_token(value, axes):  # the old nodes would have broadcast it
            self._sources[source] = LaidOut(self.arranger.expand(value, axes), axes)
        return self._sources[source]

    def _constant_by_cell(self, by_cell: np.ndarray, axes: Axes, dtype: ir.DataType) -> ir.Value:
        """A constant that broadcasts against `axes`. `by_cell` has a number or a hidden vector for each cell."""
        if (by_cell == by_cell[0]).all():
            return self.arranger.constant(np.asarray(by_cell[0]), dtype)
        if any(len(axis) > 1 and layout.cell_shape((axis,)) != (1,) for axis in axes):
            raise NoMatchError("scales its streams or gates unevenly", reached=Reached.RECOGNISED)
        shape = layout.cell_shape(axes)
        return self.arranger.constant(by_cell.reshape(shape if by_cell.ndim == 1 else (*shape[:-1], -1)), dtype)


def _given_terms(cell: Poly) -> list[tuple[Given, float]]:
    return [(atom, coefficient) for (atom,), coefficient in cell.variable_terms() if isinstance(atom, Given)]


def _constant_part(cell: Poly) -> np.ndarray:
    """A number, or a hidden vector such as the sublayer's bias."""
    vectors = (c * atom.array.astype(float) for (atom,), c in cell.variable_terms() if isinstance(atom, Vector))
    return np.asarray(cell.offset + sum(vectors))
