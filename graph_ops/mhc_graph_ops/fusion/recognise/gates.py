"""Tells apart, in a traced site, the read of the streams, the read gates and the write gates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from mhc_graph_ops.fusion.findings import NoMatchError, Progress
from mhc_graph_ops.fusion.symbolic.algebra import AFFINE, FEATURE, GATED, Atom, Gate, Poly, Row, Sigmoid
from mhc_graph_ops.fusion.symbolic.steps import VIEWS
from mhc_graph_ops.fusion.symbolic.tracing import Trace, readers

__all__ = ["Gates", "find_gates", "sigmoid_in"]


class Gates(NamedTuple):
    """`read` and `write` are empty where the graph never uses them. `premix` is empty where h_in uses `read`."""

    h_in: Poly
    h_in_scale: float
    premix: list[Poly]
    read: list[Poly]
    write: list[Poly]


def find_gates(trace: Trace, streams: list[Atom], hc_eps: float) -> Gates:
    n, escaping = len(streams), list(_escaping(trace))
    spare = _in_traced_order([cell for cell in escaping if _is_gate(cell, Sigmoid)], trace)
    h_in, weights = _find_read(trace, streams, escaping, hc_eps, has_spare_gates=len(spare) >= 2 * n)
    if scale := _own_scale(weights):
        premix, read = [], [weight.scaled(1 / scale) for weight in weights]
    else:
        # Only the next sublayer uses these read gates, and after the last one nothing does.
        fitting = [gate for gate in spare if _is_gate(gate, Sigmoid, scale=1) and gate.offset == hc_eps]
        premix, read = weights, fitting[:n] if len(fitting) >= n and len(spare) >= 2 * n else []
    taken = set(map(sigmoid_in, read))
    write = [gate for gate in spare if sigmoid_in(gate) not in taken][:n]
    if len(write) < n and (write or any(map(_is_logit, escaping))):
        raise _missing(trace, f"has {len(write)} write gates of the form 2 * sigmoid, where it needs {n}")
    return Gates(h_in, scale or 1, premix, read, write)


def sigmoid_in(gate: Poly) -> Sigmoid:
    (((atom,), _),) = gate.variable_terms()
    assert isinstance(atom, Sigmoid)
    return atom


def _is_gate(cell: Poly, kind: type[Atom], scale: float | None = None) -> bool:
    sole = cell.sole_atom()
    return sole is not None and type(sole[0]) is kind and scale in (None, sole[1])


def _is_logit(cell: Poly) -> bool:
    return bool(cell.traits & AFFINE) and not cell.traits & FEATURE


def _own_scale(weights: list[Poly]) -> float:
    """s if each weight is s * sigmoid + a constant, and otherwise 0."""
    scales = {weight.variable_terms()[0][1] if _is_gate(weight, Sigmoid) else 0 for weight in weights}
    return scales.pop() if len(scales) == 1 else 0


def _are_given(weights: list[Poly]) -> bool:
    return all(_is_gate(weight, Gate) and not weight.offset for weight in weights)


def _escaping(trace: Trace) -> Iterator[Poly]:
    """The elements of every value that something outside the trace reads."""
    for value in trace.steps:
        if value.is_graph_output() or any(node.outputs[0] not in trace.steps for node in readers(value)):
            yield from trace.tensors[value].cells.flat


def _in_traced_order(gates: list[Poly], trace: Trace) -> list[Poly]:
    """One gate per sigmoid, in the order of their logits rather than of their readers."""
    by_sigmoid = {sigmoid_in(gate): gate for gate in gates}
    tensors = (tensor for tensor in trace.tensors.values() if _is_gate(tensor.cells.flat[0], Sigmoid))
    traced = (sigmoid_in(cell) for tensor in tensors for cell in tensor.cells.flat if _is_gate(cell, Sigmoid))
    return [by_sigmoid[atom] for atom in dict.fromkeys([*traced, *by_sigmoid]) if atom in by_sigmoid]


def _find_read(
    trace: Trace, streams: list[Atom], escaping: list[Poly], hc_eps: float, *, has_spare_gates: bool
) -> tuple[Poly, list[Poly]]:
    """h_in and each stream's weight in it: the site's own gates, or else gates from elsewhere, or else constants."""
    cells = [tensor.cells.flat[0] for tensor in trace.tensors.values()]
    gated = [(cell, w) for cell in cells if cell.traits == FEATURE | GATED and (w := _weights(cell, streams))]
    own = [(cell, weights) for cell, weights in gated if _own_scale(weights)]
    if own:
        # A sum that still lacks its epsilon is only on the way to h_in.
        return min(own, key=lambda read: read[1][0].offset != hc_eps * _own_scale(read[1]))
    for cell, weights in gated:
        if _are_given(weights):
            return cell, weights
    if not any(_is_gate(weight, Sigmoid) for _, weights in gated for weight in weights):
        rows = [t.cells.flat[0] for t in trace.tensors.values() if t.cells.size == 1 and t.flat()[0].traits == FEATURE]
        finished = [cell for cell in rows if len(cell.terms) == len(streams) or cell in escaping]
        for cell in [*finished, *(rows if has_spare_gates else ())]:
            if weights := _weights(cell, streams):
                return cell, weights
    raise _missing(trace, "has no h_in that sums the streams weighted by sigmoid + epsilon")


def _weights(cell: Poly, streams: list[Atom]) -> list[Poly]:
    """Empty unless `cell` is a weighted sum of the streams."""
    weights = dict.fromkeys(streams, Poly.number(0))
    for atoms, coefficient in cell.terms.items():
        rows, others = [a for a in atoms if isinstance(a, Row)], [a for a in atoms if not isinstance(a, Row)]
        if len(rows) != 1 or rows[0] not in weights or len(others) > 1 or any(a.traits != GATED for a in others):
            return []
        weights[rows[0]] += Poly.of(others[0], coefficient) if others else Poly.number(coefficient)
    return list(weights.values())


def _missing(trace: Trace, reason: str) -> NoMatchError:
    """Blames an operator that stopped the trace at a logit or a read gate, if there is one."""
    for refusal in trace.refusals.values():
        node = refusal.node
        if node is None or node.domain or node.op_type in VIEWS:
            continue
        cells = [trace.tensors[value].cells.flat[0] for value in node.inputs if value in trace.tensors]
        if any(_is_logit(cell) or _is_gate(cell, Sigmoid, scale=1) for cell in cells):
            return NoMatchError(refusal.reason, node, Progress.GATES)
    return NoMatchError(reason, progress=Progress.GATES)
