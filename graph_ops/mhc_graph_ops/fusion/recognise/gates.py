"""Tells apart, in a traced site, the read of the streams, the read gates and the write gates."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.recognise.streams import Reading
from mhc_graph_ops.fusion.symbolic.algebra import AFFINE, FEATURE, GATED, Atom, GivenRow, GivenScalar, Poly, Sigmoid
from mhc_graph_ops.fusion.symbolic.operations import VIEWS
from mhc_graph_ops.fusion.symbolic.tracing import Trace

__all__ = ["ReadAndWrite", "find_gates", "sigmoid_in"]


class ReadAndWrite(NamedTuple):
    """`read` and `write` are empty where the graph never uses them. `premix` is empty where h_in uses `read`."""

    h_in: Poly
    h_in_scale: float  # 1 / N, say, where the site takes a mean over the streams and not a sum
    premix: list[Poly]
    read: list[Poly]
    write: list[Poly]

    def logits(self, n: int) -> list[list[Poly]]:
        """Those of the read gates and those of the write gates; zeros for gates that are not used."""
        unused = [Poly.number(0)] * n
        return [[sigmoid_in(gate).argument for gate in gates] or unused for gates in (self.read, self.write)]


class _Read(NamedTuple):
    """A weighted sum of the streams."""

    h_in: Poly
    weights: list[Poly]

    @property
    def scale(self) -> float:
        """s if each weight is s * sigmoid + a constant, and otherwise 0."""
        scales = {weight.variable_terms()[0][1] if _is_gate(weight, Sigmoid) else 0 for weight in self.weights}
        return scales.pop() if len(scales) == 1 else 0


def find_gates(reading: Reading, hc_eps: float | None) -> ReadAndWrite:
    """The read gates are those in h_in, and the write gates are the other sigmoids that leave the trace.

    `hc_eps` is Sinkhorn's epsilon, if that is known. It only helps to choose between several reads.
    """
    trace = reading.trace
    n = reading.n
    leaving = list(_leaving_cells(trace))
    sigmoids = _in_traced_order([cell for cell in leaving if _is_gate(cell, Sigmoid)], trace)
    both_gates_leave = len(sigmoids) >= 2 * n
    found = _find_read(reading, leaving, hc_eps, both_gates_leave=both_gates_leave)
    if found.scale:
        premix = []
        read = [weight.scaled(1 / found.scale) for weight in found.weights]
    else:
        # Only the next sublayer uses these read gates, and after the last one nothing does.
        premix = found.weights
        fitting = [gate for gate in sigmoids if _is_gate(gate, Sigmoid, scale=1) and gate.offset == hc_eps]
        read = fitting[:n] if len(fitting) >= n and both_gates_leave else []
    taken = set(map(sigmoid_in, read))
    write = [gate for gate in sigmoids if sigmoid_in(gate) not in taken][:n]
    if len(write) < n and (write or any(map(_has_logit, leaving)) or _maker_of_foreign_gates(reading)):
        raise _missing(reading, f"has {len(write)} write gates of the form 2 * sigmoid, where it needs {n}")
    return ReadAndWrite(found.h_in, found.scale or 1, premix, read, write)


def sigmoid_in(gate: Poly) -> Sigmoid:
    (((atom,), _),) = gate.variable_terms()
    assert isinstance(atom, Sigmoid)
    return atom


def _is_gate(cell: Poly, kind: type[Atom], scale: float | None = None) -> bool:
    """Whether `cell` is a multiple of one atom of this kind, plus a constant."""
    sole = cell.sole_atom()
    return sole is not None and type(sole[0]) is kind and scale in (None, sole[1])


def _has_logit(cell: Poly) -> bool:
    return bool(cell.traits & AFFINE) and not cell.traits & FEATURE


def _leaving_cells(trace: Trace) -> Iterator[Poly]:
    """The cells of every value that something outside the trace reads."""
    for value in trace.derivations:
        if trace.is_read_outside(value):
            yield from trace.tensors[value].cells.flat


def _in_traced_order(gates: list[Poly], trace: Trace) -> list[Poly]:
    """One gate per sigmoid, in the order of their logits rather than of their readers."""
    by_sigmoid = {sigmoid_in(gate): gate for gate in gates}
    tensors = (tensor for tensor in trace.tensors.values() if _is_gate(tensor.first, Sigmoid))
    traced = (sigmoid_in(cell) for tensor in tensors for cell in tensor.cells.flat if _is_gate(cell, Sigmoid))
    return [by_sigmoid[atom] for atom in dict.fromkeys([*traced, *by_sigmoid]) if atom in by_sigmoid]


def _find_read(reading: Reading, leaving: list[Poly], hc_eps: float | None, *, both_gates_leave: bool) -> _Read:
    tensors = reading.trace.tensors.values()
    streams = reading.streams
    gated = _reads([tensor.first for tensor in tensors if tensor.first.traits == FEATURE | GATED], streams)
    # 1. The site's own gates. In `(gate * x).sum() + eps * x.sum()`, the first sum is only on the way to h_in.
    own = [read for read in gated if read.scale]
    if own and hc_eps is None:
        return max(own, key=lambda read: read.weights[0].offset > 0)
    if own and hc_eps is not None:
        return min(own, key=lambda read: read.weights[0].offset != hc_eps * read.scale)
    # 2. Gates from an earlier sublayer.
    for read in gated:
        if all(_is_gate(weight, GivenScalar) and not weight.offset for weight in read.weights):
            return read
    # 3. Constants, as in the first site of a model with premix, which may read just one stream.
    if not any(_is_gate(weight, Sigmoid) for read in gated for weight in read.weights):
        rows = [tensor.first for tensor in tensors if tensor.cells.size == 1 and tensor.first.traits == FEATURE]
        finished = [cell for cell in rows if len(cell.terms) == len(streams) or cell in leaving]
        for read in _reads(finished + rows if both_gates_leave else finished, streams):
            return read
    raise _missing(reading, "has no h_in that sums the streams weighted by sigmoid + epsilon")


def _reads(cells: list[Poly], streams: list[Atom]) -> list[_Read]:
    """Those of `cells` that are weighted sums of the streams."""
    return [_Read(cell, weights) for cell in cells if (weights := _weights(cell, streams))]


def _weights(cell: Poly, streams: list[Atom]) -> list[Poly]:
    """Each stream's weight in `cell`; empty unless that is a weighted sum of the streams."""
    weights = dict.fromkeys(streams, Poly.number(0))
    for atoms, coefficient in cell.terms.items():
        rows = [atom for atom in atoms if isinstance(atom, GivenRow)]
        others = [atom for atom in atoms if not isinstance(atom, GivenRow)]
        if len(rows) != 1 or rows[0] not in weights or len(others) > 1 or any(a.traits != GATED for a in others):
            return []
        weights[rows[0]] += Poly.of(others[0], coefficient) if others else Poly.number(coefficient)
    return list(weights.values())


def _maker_of_foreign_gates(reading: Reading) -> ir.Node | None:
    """The first node that turns N logits, or their sigmoids, into other gates that are used: a Softmax or an Exp, say.

    The walk goes back from all that leaves the trace. It ends at sigmoids, so the Exp in 1 / (1 + exp(-z)) is not met.
    """
    trace = reading.trace
    needed: set[ir.Value] = set()
    maker = None
    for value, derivation in reversed(trace.derivations.items()):
        result = trace.tensors[value].first
        if not (value in needed or trace.is_read_outside(value)) or _is_gate(result, Sigmoid):
            continue
        needed.update(derivation.operation.operands)
        operands = [trace.tensors[operand] for operand in derivation.operation.operands if operand in trace.tensors]
        cells = [operand.first for operand in operands if operand.cells.size == reading.n]
        if result.traits == GATED and any(cell.is_logit() or _is_gate(cell, Sigmoid) for cell in cells):
            maker = value.producer()
    return maker


def _missing(reading: Reading, reason: str) -> NoMatchError:
    """Blames the operator that stands where a gate's sigmoid should, if there is one."""
    trace = reading.trace
    maker = _maker_of_foreign_gates(reading)
    if maker is not None:
        return NoMatchError("makes read or write gates, which are sigmoids in the fused nodes", maker, Reached.GATES)
    for refusal in trace.refusals.values():
        node = refusal.node
        if node is None or node.domain or node.op_type in VIEWS:
            continue
        # The mixing logits are not at fault here, whatever becomes of them.
        tensors = [trace.tensors[value] for value in node.inputs if value in trace.tensors]
        cells = [tensor.first for tensor in tensors if tensor.cells.size != reading.n**2]
        if any(_has_logit(cell) or _is_gate(cell, Sigmoid, scale=1) for cell in cells):
            return NoMatchError(refusal.reason, node, Reached.GATES)
    return NoMatchError(reason, reached=Reached.GATES)
