"""Recognises MhcPost on its own: N outputs, each a gated sum of the same N streams and one more row.

With two streams, the traced outputs must form this table, in which every gate is a different one:

    y0 = g0 * x0 + g1 * x1 + g2 * h
    y1 = g3 * x0 + g4 * x1 + g5 * h

One column is then the write, with h_out and h_post, and the others are x and h_res.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.recognise.match import Match, Signature, make_match
from mhc_graph_ops.fusion.recognise.sums import Sums
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import FEATURE, GivenRow, GivenScalar, Poly, Source
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.operations import RESHAPES
from mhc_graph_ops.fusion.symbolic.tensors import SymbolicTensor
from mhc_graph_ops.fusion.symbolic.tracing import Trace, readers
from mhc_graph_ops.graph.types import NARROW_TYPES
from mhc_graph_ops.ops import schema

__all__ = ["match_post"]

_MAX_VIEWS_BEFORE_ROUNDING = 8


class _Term(NamedTuple):
    """`scale * gate * row`. The row may be a sum, such as the sublayer's output and its bias."""

    scale: float
    gate: GivenScalar
    row: Poly


class _Column(NamedTuple):
    """A row, and its term in each output."""

    row: Poly
    terms: Sequence[_Term]

    @property
    def gates(self) -> list[Poly]:
        return [Poly.of(term.gate, term.scale) for term in self.terms]

    @property
    def gate_source(self) -> Source:
        return self.terms[0].gate.source

    @property
    def row_source(self) -> Source | None:
        (atom,) = next(iter(self.row.terms))
        return atom.source if isinstance(atom, GivenRow) else None


def match_post(y: ir.Value, sums: Sums, facts: Facts) -> Match:
    """Tries each way in which `y` could hold streams. Raises the refusal of the reading that got furthest."""
    shape = facts.shape(y)
    rounding = _path_to_rounding(y, facts)
    stream_type = facts.shapes.dtype(rounding[-1] if rounding else y)
    furthest = NoMatchError("mixes something that does not hold N streams of a fixed count", y.producer())
    for n in sums.all[y].stream_counts():
        for axes in layout.readings(shape, n):
            trace = Trace(facts, stream_type)
            try:
                outputs = trace.pull_sum(y, axes, sums.all, sums.ends)
                for value in rounding:
                    trace.follow(value)
                return _match(trace, outputs, is_one_product=len(sums.all[y].products) == 1)
            except NoMatchError as refusal:
                furthest = max(furthest, refusal, key=lambda error: error.reached)
    raise furthest


def _path_to_rounding(y: ir.Value, facts: Facts) -> list[ir.Value]:
    """The views that lead from y to its cast to 16 bits, if that is all that becomes of it. The node can then round."""
    path: list[ir.Value] = []
    value = y
    for _ in range(_MAX_VIEWS_BEFORE_ROUNDING):
        nodes = list(readers(value))
        if value.is_graph_output() or len(nodes) != 1:
            break
        if not facts.is_local(nodes[0]) or nodes[0].op_type not in RESHAPES | {"Transpose"}:
            break
        value = nodes[0].outputs[0]
        path.append(value)
        dtype = facts.shapes.dtype(value)
        if dtype != facts.shapes.dtype(y):
            return path if dtype in NARROW_TYPES else []
    return []


def _match(trace: Trace, outputs: SymbolicTensor, *, is_one_product: bool) -> Match:
    columns = _columns(outputs.flat(), trace)
    write = columns.pop(_write_column(columns))
    if is_one_product and write.gate_source is columns[0].gate_source:
        raise NoMatchError("is a plain product of matrices, such as attention over N + 1 keys")
    x = [column.row for column in columns]
    h_res = [gate for column in columns for gate in column.gates]
    signature = Signature(schema.POST, trace, x, outputs.axes)
    pairs = list(zip(outputs.flat(), signature.outputs["y"].flat(), strict=True))

    def express(cell: Poly) -> Poly | None:
        return next((new for old, new in pairs if old.terms == cell.terms), None)

    return make_match(signature, trace, [x, h_res, [write.row], write.gates], {}, express)


def _columns(outputs: Sequence[Poly], trace: Trace) -> list[_Column]:
    """The N + 1 columns of the table, if the outputs form one."""
    n = len(outputs)
    order: dict[Source, int] = {value: index for index, value in enumerate(trace.tensors)}
    table = [_terms(output, order) for output in outputs]
    if any(len(terms) != n + 1 for terms in table):
        reason = f"gives a stream {len(table[0])} gated terms; the fused node has one per stream and one for h_out"
        raise NoMatchError(reason, reached=Reached.TERMS)
    columns = [_Column(terms[0].row, terms) for terms in zip(*table, strict=True)]
    if any(term.row.terms != column.row.terms for column in columns for term in column.terms):
        reason = "does not mix the same streams into every output; check the axis of its sum"
        raise NoMatchError(reason, reached=Reached.GATES)
    if len({term.gate for terms in table for term in terms}) < n * (n + 1):
        reason = "uses one gate in several places; check the axes that its gates are spread on"
        raise NoMatchError(reason, reached=Reached.GATES)
    return columns


def _terms(output: Poly, order: Mapping[Source, int]) -> list[_Term]:
    """One output's terms, sorted by where their rows come from, so that a row has the same place in every output."""
    placed = []
    for gate, weighted in _rows_by_gate(output).items():
        rows = [(order[a.source], a.index, c) for (a,), c in weighted.terms.items() if isinstance(a, GivenRow)]
        source, index, scale = min(rows, default=(0, 0, 0.0))
        if not scale:
            raise NoMatchError("has a gate that weights no stream", reached=Reached.STREAMS)
        place = (source, index, order[gate.source], gate.index)
        placed.append((place, _Term(scale, gate, weighted.scaled(1 / scale))))
    return [term for _, term in sorted(placed, key=lambda pair: pair[0])]


def _rows_by_gate(output: Poly) -> dict[GivenScalar, Poly]:
    """Factors the gates out: `g * h + g * bias` becomes {g: h + bias}."""
    weighted: dict[GivenScalar, Poly] = collections.defaultdict(lambda: Poly.number(0))
    for atoms, coefficient in output.terms.items():
        gates = [atom for atom in atoms if isinstance(atom, GivenScalar)]
        rows = [atom for atom in atoms if atom.traits == FEATURE]
        if len(atoms) != 2 or len(gates) != 1 or len(rows) != 1:
            raise NoMatchError("adds a term that is not one gate times one stream or h_out", reached=Reached.STREAMS)
        weighted[gates[0]] += Poly.of(rows[0], coefficient)
    return weighted


def _write_column(columns: Sequence[_Column]) -> int:
    """The column whose gates and row share their sources with the fewest others; of several, the last.

    Any choice is exact, but with this one x and h_res are whole tensors already, and need no Concat or Gather.
    """
    gate_sources = collections.Counter(column.gate_source for column in columns)
    row_sources = collections.Counter(column.row_source for column in columns)
    shared = [gate_sources[column.gate_source] + row_sources[column.row_source] for column in columns]
    return min(reversed(range(len(columns))), key=shared.__getitem__)
