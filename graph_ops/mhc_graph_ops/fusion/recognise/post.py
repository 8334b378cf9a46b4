"""Recognises MhcPost on its own: N rows, each a gated sum of the same N streams and one more row."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Progress
from mhc_graph_ops.fusion.recognise.site import Ports, Site, make_site
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import FEATURE, Gate, Poly, Row
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.steps import CONTRACTIONS, RESHAPES, VIEWS, describe
from mhc_graph_ops.fusion.symbolic.tracing import Trace, blaming, readers
from mhc_graph_ops.ops import schema

__all__ = ["Outline", "anchors", "find_outlines", "match_post"]

_SUMS = {"Add", "Concat", "ReduceMean", "ReduceSum", "Sub", "Sum"}
_MAX_PRODUCTS = schema.MAX_STREAMS * (schema.MAX_STREAMS + 2)
_MAX_TRAILING_VIEWS = 8


class Outline(NamedTuple):
    """A value that is a sum of `products`, with `lengths` for the axes that were summed over."""

    products: frozenset[ir.Node]
    lengths: frozenset[int]

    def stream_counts(self) -> list[int]:
        count = len(self.products)
        unrolled = (n for n in range(count) if count in (n + 1, n * (n + 1), n * n + 1, 2 * n))
        counts = [*(self.lengths if count > 1 else ()), *(length - 1 for length in self.lengths), *unrolled]
        return [n for n in dict.fromkeys(counts) if 2 <= n <= schema.MAX_STREAMS]


class _Term(NamedTuple):
    gate: Gate
    scale: float
    row: Poly


def find_outlines(graph: ir.Graph, facts: Facts) -> dict[ir.Value, Outline]:
    """The values that are, by their operators alone, sums of products."""
    outlines: dict[ir.Value, Outline] = {}
    for node in graph:
        variables, op = facts.variables(node), node.op_type
        parts = [outlines[value] for value in variables if value in outlines]
        if op in CONTRACTIONS | {"Mul"} and len(variables) > 1:
            outline = Outline(frozenset([node]), _summed_lengths(node, facts))
        elif variables and len(parts) == len(variables) and op in VIEWS | _SUMS | {"Div", "Einsum", "Mul", "Neg"}:
            lengths = _summed_lengths(node, facts).union(*(part.lengths for part in parts))
            outline = Outline(frozenset().union(*(part.products for part in parts)), lengths)
        elif op in ("Einsum", "MatMul", "Mul") and variables:  # perhaps the write gate times a constant bias
            outline = Outline(frozenset(), frozenset())
        else:
            continue
        if len(outline.products) <= _MAX_PRODUCTS:
            outlines.update(dict.fromkeys(node.outputs, outline))
    return outlines


def anchors(outlines: dict[ir.Value, Outline]) -> dict[ir.Value, Outline]:
    """The values at which a Post could end."""
    ends = _SUMS | CONTRACTIONS
    return {v: o for v, o in outlines.items() if v.producer().op_type in ends and o.stream_counts()}  # type: ignore[union-attr]


def _summed_lengths(node: ir.Node, facts: Facts) -> frozenset[int]:
    if node.op_type not in CONTRACTIONS | {"ReduceMean", "ReduceSum"}:
        return frozenset()
    try:
        with blaming(node):
            step = describe(node.outputs[0], facts)
            own, result = facts.shape(step.operands[0]), facts.shape(node.outputs[0])
    except NoMatchError:
        return frozenset()
    assert step.labels is not None
    kept = dict(zip(step.labels[-1], result, strict=False))
    sizes = (size for label, size in zip(step.labels[0], own, strict=False) if kept.get(label, 1) == 1)
    return frozenset(size for size in sizes if isinstance(size, int) and 1 < size <= schema.MAX_STREAMS + 1)


def match_post(y: ir.Value, outlines: dict[ir.Value, Outline], ends: dict[ir.Value, Outline], facts: Facts) -> Site:
    shape, rounding = facts.shape(y), list(_trailing_cast(y, facts))
    best = NoMatchError("mixes something that does not hold N streams of a fixed count", y.producer())
    for n in outlines[y].stream_counts():
        for axes in layout.readings(shape, n):
            trace = Trace(facts, facts.shapes.dtype([y, *rounding][-1]))
            try:
                rows = trace.pull_sum(y, axes, outlines, ends).flat()
                for value in rounding:
                    trace.follow(value)
                return _site(trace, rows, axes, is_one_product=len(outlines[y].products) == 1)
            except NoMatchError as refusal:
                best = max(best, refusal, key=lambda error: error.progress)
    raise best


def _trailing_cast(y: ir.Value, facts: Facts) -> Iterator[ir.Value]:
    """The views that lead from y to its rounding, if that is all that becomes of it."""
    path: list[ir.Value] = []
    for _ in range(_MAX_TRAILING_VIEWS):
        nodes = list(readers(y))
        if y.is_graph_output() or len(nodes) != 1 or not facts.is_local(nodes[0]):
            return
        if nodes[0].op_type not in RESHAPES | {"Transpose"}:
            return
        before, y = facts.shapes.dtype(y), nodes[0].outputs[0]
        path.append(y)
        if facts.shapes.dtype(y) != before:
            yield from path if facts.shapes.dtype(y) in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) else ()
            return


def _site(trace: Trace, rows: list[Poly], axes: layout.Axes, *, is_one_product: bool) -> Site:
    n, order = len(rows), {value: i for i, value in enumerate(trace.tensors)}
    terms = [_terms(row, order) for row in rows]
    if any(len(row) != n + 1 for row in terms):
        reason = f"gives a stream {len(terms[0])} gated terms; the fused node has one per stream and one for h_out"
        raise NoMatchError(reason, progress=Progress.TERMS)
    columns = list(zip(*terms, strict=True))
    if any(term.row.terms != column[0].row.terms for column in columns for term in column):
        raise NoMatchError(
            "does not mix the same streams into every output; check the axis of its sum", progress=Progress.GATES
        )
    if len({term.gate for column in columns for term in column}) < n * (n + 1):
        raise NoMatchError(
            "uses one gate in several places; check the axes that its gates are spread on", progress=Progress.GATES
        )
    write = columns.pop(_write_column(columns))
    if is_one_product and write[0].gate.source is columns[0][0].gate.source:
        raise NoMatchError("is a plain product of matrices, such as attention over N + 1 keys")
    x = [column[0].row for column in columns]
    ports = Ports(schema.POST, trace, x, axes)
    h_res = [Poly.of(term.gate, term.scale) for column in columns for term in column]
    h_post = [Poly.of(term.gate, term.scale) for term in write]
    results = list(zip(rows, ports.outputs["y"].flat(), strict=True))

    def express(cell: Poly) -> Poly | None:
        return next((new for old, new in results if old.terms == cell.terms), None)

    return make_site(ports, trace, [x, h_res, [write[0].row], h_post], {}, express)


def _terms(row: Poly, order: dict[ir.Value, int]) -> list[_Term]:
    """The row as gate times source, in an order that puts the same source at the same place in every row."""
    sources: dict[Gate, Poly] = collections.defaultdict(lambda: Poly.number(0))
    for atoms, coefficient in row.terms.items():
        gates, others = [a for a in atoms if type(a) is Gate], [a for a in atoms if a.traits == FEATURE]
        if len(atoms) != 2 or len(gates) != 1 or len(others) != 1:
            raise NoMatchError("adds a term that is not one gate times one stream or h_out", progress=Progress.STREAMS)
        sources[gates[0]] += Poly.of(others[0], coefficient)
    ranked = []
    for gate, source in sources.items():
        rows = sorted((order[a.source], a.index, c) for (a,), c in source.terms.items() if isinstance(a, Row))
        if not rows or not rows[0][2]:
            raise NoMatchError("has a gate that weights no stream", progress=Progress.STREAMS)
        scale = rows[0][2]
        ranked.append(((rows[0][:2], order[gate.source], gate.index), _Term(gate, scale, source.scaled(1 / scale))))
    return [term for _, term in sorted(ranked, key=lambda pair: pair[0])]


def _write_column(columns: list[tuple[_Term, ...]]) -> int:
    """Any choice is exact. The odd one out, by where its gates and its row come from, needs no extra nodes."""
    origins = [(column[0].gate.source, next(iter(column[0].row.terms))[0]) for column in columns]
    gates = collections.Counter(gate for gate, _ in origins)
    rows = collections.Counter(getattr(row, "source", None) for _, row in origins)
    kinship = [gates[gate] + rows[getattr(row, "source", None)] for gate, row in origins]
    return min(reversed(range(len(columns))), key=kinship.__getitem__)
