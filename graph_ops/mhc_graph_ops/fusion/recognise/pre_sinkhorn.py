"""Recognises MhcPreSinkhorn: from a Sinkhorn chain back to the streams, then forwards to all three gates."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.recognise.chains import Chain
from mhc_graph_ops.fusion.recognise.gates import find_gates
from mhc_graph_ops.fusion.recognise.match import Match, Signature, make_match
from mhc_graph_ops.fusion.recognise.outputs import PreOutputs
from mhc_graph_ops.fusion.recognise.projection import NEGLIGIBLE_EPSILON, read_norm, read_projection
from mhc_graph_ops.fusion.recognise.sinkhorn import Sinkhorn, match_sinkhorn
from mhc_graph_ops.fusion.recognise.streams import Reading, first_match, trace_to
from mhc_graph_ops.fusion.symbolic.algebra import Poly
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.ops import schema

__all__ = ["match_pre_sinkhorn"]


def match_pre_sinkhorn(chain: Chain, facts: Facts) -> Match:
    """Tries each reading of the streams. Raises the refusal of the one that got furthest."""
    results = chain.results()

    def match(reading: Reading, origin: ir.Node) -> Match:
        trace_to(results, origin, reading.trace)
        return _match(reading, match_sinkhorn(chain, results, reading.trace, reading.n))

    return first_match(chain.origin, facts, match)


def _match(reading: Reading, sinkhorn: Sinkhorn) -> Match:
    trace, x = reading
    read_norm(sinkhorn.logits, reading)  # a fault in the norm would otherwise be blamed on the gates
    gates = find_gates(reading, sinkhorn.hc_eps)
    projection = read_projection([*gates.logits(reading.n), sinkhorn.logits], reading)
    notes = [projection.approximation, sinkhorn.approximation, _compare_epsilons(gates.read, sinkhorn.hc_eps)]

    operator = schema.PRE_SINKHORN_PREMIX if gates.premix else schema.PRE_SINKHORN
    signature = Signature(operator, trace, x.flat(), x.axes)
    outputs = PreOutputs(signature, gates)
    for fingerprint, new in zip(sinkhorn.fingerprints, signature.outputs["h_res"].flat(), strict=True):
        outputs.add_atom(fingerprint, new)
    inputs: list[Sequence[Poly] | np.ndarray] = [x.flat(), projection.phi, projection.alpha, projection.bias]
    if gates.premix:
        inputs.append(gates.premix)
    attributes = {
        "hc_mult": reading.n,
        "num_iters": sinkhorn.num_iters,
        "hc_eps": sinkhorn.hc_eps,
        "norm_eps": projection.norm_eps,
    }
    match = make_match(signature, trace, inputs, attributes, outputs.express)
    match.approximation = ", and ".join(filter(None, notes))
    return match


def _compare_epsilons(read_gates: list[Poly], hc_eps: float) -> str:
    """Empty if the read gates add Sinkhorn's epsilon, and a note if they nearly do."""
    epsilons = {gate.offset for gate in read_gates if not math.isclose(gate.offset, hc_eps, rel_tol=1e-14)}
    if not epsilons:
        return ""
    note = f"adds {min(epsilons):g} to the read gate but {hc_eps:g} in Sinkhorn, where the fused node has one hc_eps"
    if any(abs(epsilon - hc_eps) > NEGLIGIBLE_EPSILON for epsilon in epsilons):
        raise NoMatchError(note, reached=Reached.RECOGNISED)
    return note
