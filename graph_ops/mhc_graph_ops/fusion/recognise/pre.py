"""Recognises MhcPre: the norm, the projection, the read and the two gates of a site, whatever its mixing step is.

The node's third output is N * N logits, as they are. They take the place of whichever logits the rest of the site
still needs, so the mixing step may be anything that works on that many, or be missing.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.recognise.gates import ReadAndWrite, find_gates, sigmoid_in
from mhc_graph_ops.fusion.recognise.match import Match, Signature, make_match
from mhc_graph_ops.fusion.recognise.outputs import PreOutputs
from mhc_graph_ops.fusion.recognise.projection import NOT_NORMALISED, norms_in, read_norm, read_projection
from mhc_graph_ops.fusion.recognise.reads import PossibleRead
from mhc_graph_ops.fusion.recognise.streams import Reading, first_match, follows_norm, trace_to
from mhc_graph_ops.fusion.symbolic.algebra import Poly
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.tracing import Trace
from mhc_graph_ops.ops import schema

__all__ = ["PreMatch", "match_pre"]


class PreMatch(NamedTuple):
    match: Match
    mixing_logits: list[ir.Value]  # the old values at which the mixing step begins; none if the site does not mix


def match_pre(read: PossibleRead, facts: Facts) -> PreMatch:
    """Tries each reading from each origin. Raises the refusal of the one that got furthest."""
    if not any(follows_norm(origin, facts) for origin in read.origins):  # which takes no tracing to see
        raise NoMatchError(NOT_NORMALISED, reached=Reached.PROJECTION)
    refusals = []
    for origin in read.origins:
        try:
            return first_match(origin, facts, _match)
        except NoMatchError as refusal:
            refusals.append(refusal)
    raise max(refusals, key=lambda refusal: refusal.reached)


def _match(reading: Reading, origin: ir.Node) -> PreMatch:
    trace, x = reading
    trace_to(origin.outputs, origin, trace)
    logits = trace.tensors[trace.facts.variables(origin)[0]].flat()
    if not all(logit.is_logit() for logit in logits):
        raise NoMatchError("takes something other than logits", origin, Reached.LOGITS)
    read_norm(logits, reading)  # a fault in the norm would otherwise be blamed on the gates
    gates = find_gates(reading, hc_eps=None)
    if gates.premix or not gates.write:
        raise NoMatchError("does not have both a read gate and a write gate of its own", reached=Reached.LOGITS)

    signature = Signature(schema.PRE, trace, x.flat(), x.axes)
    outputs = PreOutputs(signature, gates)
    mixing_values = _logits_still_needed(trace, outputs, sigmoid_in(gates.read[0]).argument)
    mixing = _mixing_logits([cell for value in mixing_values for cell in trace.tensors[value].flat()], gates)
    for logit, new in zip(mixing, signature.outputs["h_res"].flat(), strict=False):
        outputs.add_cell(logit, new)
    padding = [Poly.number(0)] * (reading.n**2 - len(mixing))
    projection = read_projection([*gates.logits(reading.n), mixing + padding], reading)

    inputs = (x.flat(), projection.phi, projection.alpha, projection.bias)
    attributes = {"hc_eps": _read_epsilon(gates), "norm_eps": projection.norm_eps}
    match = make_match(signature, trace, inputs, attributes, outputs.express)
    match.approximation = projection.approximation
    return PreMatch(match, [value for value in mixing_values if value in match.results])


def _logits_still_needed(trace: Trace, outputs: PreOutputs, read_logit: Poly) -> list[ir.Value]:
    """Goes back from all that leaves the trace, except h_in and h_post, as far as logits under the site's norm."""
    norm = norms_in(read_logit)
    needed: set[ir.Value] = set()
    found = []
    for value, derivation in reversed(trace.derivations.items()):
        leaves = trace.is_read_outside(value)
        cells = trace.tensors[value].flat()
        if not (leaves or value in needed) or all(outputs.express(cell) is not None for cell in cells):
            continue
        if all(cell.is_logit() and norms_in(cell) == norm for cell in cells):
            found.append(value)
        else:
            needed.update(derivation.operation.operands)
    return found[::-1]


def _mixing_logits(needed: list[Poly], gates: ReadAndWrite) -> list[Poly]:
    """Those of `needed` that the node is to give. If it has no room for a gate's own logit, old nodes compute that."""
    room = len(gates.read) ** 2
    logits = {logit.key(): logit for logit in needed}
    if len(logits) > room:
        for gate in gates.read + gates.write:
            for factor in (1, -1, 0.5):  # as Sigmoid, Exp and Tanh take it
                logits.pop(sigmoid_in(gate).argument.scaled(factor).key(), None)
    if len(logits) > room:
        reason = f"projects {len(logits)} logits for its mixing step, where the fused nodes project {room}"
        raise NoMatchError(reason, reached=Reached.RECOGNISED)
    return list(logits.values())


def _read_epsilon(gates: ReadAndWrite) -> float:
    epsilon = gates.read[0].offset
    if epsilon < 0 or not all(math.isclose(gate.offset, epsilon, rel_tol=1e-14) for gate in gates.read):
        reason = "has read gates that are not a sigmoid plus one epsilon, the same for all and not negative"
        raise NoMatchError(reason, reached=Reached.GATES)
    return epsilon
