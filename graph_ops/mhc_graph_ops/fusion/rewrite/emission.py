"""Builds the nodes that replace a site: the fused node, and the layout changes around it."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis.sizes import Size, quotient, substitute
from mhc_graph_ops.fusion.findings import NoMatchError, Progress
from mhc_graph_ops.fusion.recognise.site import Site
from mhc_graph_ops.fusion.rewrite.draft import Draft
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import Gate, Vector
from mhc_graph_ops.fusion.symbolic.layout import Axes, Factor, Role
from mhc_graph_ops.fusion.symbolic.tensors import Tensor
from mhc_graph_ops.ops.nodes import make_node

__all__ = ["Replacement"]

_INT64 = ir.DataType.INT64


class Replacement(Draft):
    """`values` maps each old value to the new one that takes its place; `layouts` is kept for the check."""

    def __init__(self, site: Site, name: str) -> None:
        trace, facts = site.trace, site.trace.facts
        first = min(site.results, key=facts.position)
        self._earlier = [value for value in trace.tensors if facts.position(value) < facts.position(first)]
        inputs = [value for value in self._earlier if value not in trace.steps]
        super().__init__(facts, name, [*inputs, *(first.graph.inputs if first.graph else ())])
        self.site, self.anchor = site, first.producer()
        self.layouts: dict[ir.Value, Axes] = {}
        self.values: dict[ir.Value, ir.Value] = {}
        self._sources: dict[Any, tuple[ir.Value, Axes]] = {v: (v, trace.tensors[v].axes) for v in inputs}
        self._token_counts: dict[Size, Size] = {}  # the proved size that each traced one stands for

    def build(self) -> None:
        site, operator = self.site, self.site.ports.operator
        self._settle_token_counts()
        inputs = [
            self.constant(argument, ir.DataType.FLOAT, port.name)
            if isinstance(argument, np.ndarray)
            else self._tensor(argument, site.stream_type if port.has_stream_type else ir.DataType.FLOAT)
            for port, argument in zip(operator.inputs, site.inputs, strict=True)
        ]
        for value in inputs:
            if value.shape is None or value.dtype is None:
                self.facts.shapes.annotate(value)
        self.node = make_node(operator, inputs, site.attributes, self.name)
        self.nodes.append(self.node)
        for port, value in zip(operator.outputs, self.node.outputs, strict=True):
            axes, dtype = site.ports.axes(port), site.stream_type if port.has_stream_type else ir.DataType.FLOAT
            value.name = self.facts.names.fresh(str(value.name))
            self.facts.shapes.annotate(value, dtype, self.shape_of(axes))
            self._sources[port], self.layouts[value] = (value, axes), axes
        for old, tensor in site.results.items():
            new = self._tensor(tensor, self._dtype(old))
            is_taken = new in self.values.values()
            self.values[old] = self._step("Identity", [new], tensor.axes) if is_taken else new

    def _settle_token_counts(self) -> None:
        """Tracing takes sizes that meet to be equal, but on a run some may be 1 and broadcast.

        The count is the streams' own, broadcast with any that the graph's inputs let a caller choose apart from it.
        """
        x = self.site.inputs[0]
        assert isinstance(x, Tensor)
        shapes = self.facts.shapes
        streams = {atom.source for cell in x.flat() for term in cell.terms for atom in term if isinstance(atom, Gate)}
        claims: dict[Size, dict[Size, tuple[ir.Value, int]]] = collections.defaultdict(dict)
        for value, axes in self._sources.values():
            for axis, (traced, own) in enumerate(zip(layout.shape_of(axes), shapes.of(value) or (), strict=True)):
                if not isinstance(traced, int) and (value in streams or shapes.is_input_size(own)):
                    claims[traced].setdefault(own, (value, axis))
        for traced, places in claims.items():
            count = shapes.broadcast(places)
            self._token_counts[traced] = count
            if count not in places:  # no input is sure to have it, so a vector of that length is made to be measured
                joint = self.constant([0], _INT64)
                so_far: Size = 1
                for own, (value, axis) in places.items():
                    so_far = shapes.broadcast([so_far, own])
                    length = self.add("Shape", [value], _INT64, [1], start=axis, end=axis + 1)
                    joint = self.add("Expand", [joint, length], _INT64, [so_far])
                self.measurable = [*self.measurable, joint]

    def shape_of(self, axes: Axes) -> tuple[Size, ...]:
        """The proved shape of a new value with this layout."""
        return tuple(substitute(size, self._token_counts) for size in layout.shape_of(axes))

    def _is_proved(self, value: ir.Value, axes: Axes) -> bool:
        return self.facts.shapes.of(value) == self.shape_of(axes)

    def _dtype(self, value: ir.Value) -> ir.DataType:
        dtype = self.facts.shapes.dtype(value)
        assert dtype is not None
        return dtype

    def _step(self, op_type: str, inputs: Sequence[ir.Value], axes: Axes, **attributes: Any) -> ir.Value:
        dtype = ir.DataType(attributes.get("to", self._dtype(inputs[0])))
        result = self.add(op_type, inputs, dtype, self.shape_of(axes), **attributes)
        self.layouts[result] = axes
        return result

    def _cast(self, value: ir.Value, axes: Axes, dtype: ir.DataType) -> ir.Value:
        return value if self._dtype(value) == dtype else self._step("Cast", [value], axes, to=int(dtype))

    def _tensor(self, tensor: Tensor, dtype: ir.DataType) -> ir.Value:
        """A value that holds `tensor`, each element of which is a sum of given elements and a constant."""
        axes, cells = tensor.axes, tensor.flat()
        for value in self._earlier:
            known = self.site.trace.tensors[value]
            is_ready = self._is_proved(value, axes) and self._dtype(value) == dtype
            if is_ready and known.axes == axes and all(a.terms == b.terms for a, b in zip(known.flat(), cells)):  # noqa: B905
                return value
        terms = [[(atoms[0], c) for atoms, c in cell.variable_terms() if isinstance(atoms[0], Gate)] for cell in cells]
        if len({len(row) for row in terms}) > 1:
            raise NoMatchError("builds its streams from sums of unequal length", progress=Progress.RECOGNISED)
        parts = [self._scaled(part, tensor, dtype) for part in zip(*terms, strict=True)]
        offsets = [
            cell.offset + sum(c * a.array.astype(float) for (a,), c in cell.variable_terms() if isinstance(a, Vector))
            for cell in cells
        ]
        if not parts or any(map(np.any, offsets)):
            offset = self._spread(np.stack(np.broadcast_arrays(*offsets)), axes, dtype)
            parts.append(offset if parts else self._step("Expand", [offset, self.sizes(self.shape_of(axes))], axes))
        total = parts[0]
        for part in parts[1:]:
            total = self._step("Add", [total, part], axes)
        return total

    def _scaled(self, terms: Sequence[tuple[Gate, float]], tensor: Tensor, dtype: ir.DataType) -> ir.Value:
        value, scales = self._pick([atom for atom, _ in terms], tensor.axes), np.array([c for _, c in terms])
        if (scales != 1).any():
            wide = self._cast(value, tensor.axes, ir.DataType.FLOAT)
            value = self._step("Mul", [wide, self._spread(scales, tensor.axes, ir.DataType.FLOAT)], tensor.axes)
        return self._cast(value, tensor.axes, dtype)

    def _spread(self, per_cell: np.ndarray, axes: Axes, dtype: ir.DataType) -> ir.Value:
        """A constant with one number or hidden vector per element, shaped to broadcast against `axes`."""
        if (per_cell == per_cell[0]).all():
            return self.constant(per_cell[0], dtype)
        if any(len(axis) > 1 and layout.cell_shape((axis,)) != (1,) for axis in axes):
            raise NoMatchError("scales its streams or gates unevenly", progress=Progress.RECOGNISED)
        shape = layout.cell_shape(axes)
        return self.constant(per_cell.reshape(shape if per_cell.ndim == 1 else (*shape[:-1], -1)), dtype)

    def _source(self, source: Any) -> tuple[ir.Value, Axes]:
        if source not in self._sources:
            raise NoMatchError(
                "needs an input that is only computed after its first result", progress=Progress.RECOGNISED
            )
        value, axes = self._sources[source]
        if not self._is_proved(value, axes):  # the old nodes would have broadcast it
            self._sources[source] = self._step("Expand", [value, self.sizes(self.shape_of(axes))], axes), axes
        return self._sources[source]

    def _pick(self, atoms: Sequence[Gate], axes: Axes) -> ir.Value:
        """The given elements `atoms`, in the layout `axes`."""
        sources = {atom.source: self._source(atom.source) for atom in atoms}
        counts = [math.prod(layout.cell_shape(own)) for _, own in sources.values()]
        starts = dict(zip(sources, np.cumsum([0, *counts]).tolist(), strict=False))
        indices = [starts[atom.source] + atom.index for atom in atoms]
        strided = _with_strides(axes, indices) if len(sources) == 1 and len(atoms) == counts[0] else None
        if strided is not None:
            value, own = sources[atoms[0].source]
            return self._rearrange(value, _in_order(own), strided)
        tokens = layout.token_axes(axes)
        features = tuple((factor,) for factor in layout.factors_of(axes, Role.FEATURE))

        def listed(count: int) -> Axes:
            return (*tokens, layout.small(count), *features)

        types = {self._dtype(value) for value, _ in sources.values()}
        dtype = types.pop() if len(types) == 1 else ir.DataType.FLOAT
        parts = [
            self._cast(self._rearrange(value, _in_order(own), _in_order(listed(count))), listed(count), dtype)
            for (value, own), count in zip(sources.values(), counts, strict=True)
        ]
        value = parts[0] if len(parts) == 1 else self._step("Concat", parts, listed(sum(counts)), axis=len(tokens))
        if indices != list(range(sum(counts))):
            table = self.constant(indices, _INT64, "indices")
            value = self._step("Gather", [value, table], listed(len(indices)), axis=len(tokens))
        return self._rearrange(value, _in_order(listed(len(indices))), _in_order(axes))

    def _rearrange(self, value: ir.Value, source: Axes, target: Axes) -> ir.Value:
        """Reshapes and transposes. In both layouts a factor's stride says which digit of its role it is."""
        factors = layout.factors_of((*source, *target))
        before, after = ([p for f in layout.factors_of(axes) for p in _pieces(f, factors)] for axes in (source, target))
        if len(before) != len(after) or set(before) != set(after):
            raise NoMatchError(
                "shares a gate or a row between tokens; the fused node takes one per token",
                progress=Progress.RECOGNISED,
            )
        if before != after:
            # Axes of size 1 stay where they are, so that a plain transpose needs no reshape around it.
            whole = sorted(source, key=repr) == sorted(target, key=repr)
            own, wanted = (source, target) if whole else (tuple((p,) for p in side) for side in (before, after))
            unused = list(enumerate(own))
            order = [unused.pop([axis for _, axis in unused].index(axis))[0] for axis in wanted]
            value = self._step("Transpose", [self._reshape(value, own)], wanted, perm=order)
        return self._reshape(value, target)

    def _reshape(self, value: ir.Value, axes: Axes) -> ir.Value:
        current, shape = self.facts.shapes.of(value) or (), self.shape_of(axes)
        if current == shape:
            return value
        target = [
            size if isinstance(size, int) else 0 if current[i : i + 1] == (size,) else -1
            for i, size in enumerate(shape)
        ]
        # A -1 beside a copied size is undefined when there are no tokens.
        if target.count(-1) == 0 or sum(size <= 0 for size in target) == 1:
            return self._step("Reshape", [value, self.sizes(target)], axes)
        return self._step("Reshape", [value, self.sizes(shape)], axes, allowzero=1)


def _in_order(axes: Axes) -> Axes:
    strided = _with_strides(axes, range(math.prod(layout.cell_shape(axes))))
    assert strided is not None
    return strided


def _with_strides(axes: Axes, indices: Sequence[int]) -> Axes | None:
    """`axes` with strides on its small factors that yield `indices`, if those are a mere transposition."""
    sizes = [factor.size for factor in layout.factors_of(axes, Role.SMALL)]
    strides = [indices[math.prod(sizes[i + 1 :])] for i in range(len(sizes))]
    expected = np.tensordot(strides, np.indices(sizes), 1).reshape(-1).tolist() if sizes else [0]
    if list(indices) != expected or sorted(indices) != list(range(len(indices))):
        return None
    remaining = iter(strides)
    return tuple(
        tuple(f._replace(stride=next(remaining)) if f.role is Role.SMALL else f for f in axis) for axis in axes
    )


def _pieces(factor: Factor, others: Sequence[Factor]) -> list[Factor]:
    """`factor`, cut wherever another factor of its role begins."""
    for other in others:
        inner = quotient(other.stride, factor.stride) if other.role is factor.role else None
        if inner is None or inner in (1, factor.size):
            continue
        if layout.divides(factor.stride, other.stride) and layout.divides(inner, factor.size):
            outer = Factor(factor.role, quotient(factor.size, inner), other.stride)
            return [*_pieces(outer, others), *_pieces(factor._replace(size=inner), others)]
    return [factor]
