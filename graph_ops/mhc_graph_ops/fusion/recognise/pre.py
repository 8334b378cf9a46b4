"""Recognises MhcPreSinkhorn: from a Sinkhorn chain back to the streams, then forwards to all three gates."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir
import sympy

from mhc_graph_ops.analysis.sizes import Size
from mhc_graph_ops.fusion.findings import NoMatchError, Progress
from mhc_graph_ops.fusion.recognise.chains import Chain
from mhc_graph_ops.fusion.recognise.gates import find_gates, sigmoid_in
from mhc_graph_ops.fusion.recognise.projection import NEGLIGIBLE_EPSILON, read_norm, read_projection
from mhc_graph_ops.fusion.recognise.sinkhorn import Sinkhorn, match_sinkhorn
from mhc_graph_ops.fusion.recognise.site import Ports, Site, make_site
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import AFFINE, Poly
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.steps import CONTRACTIONS, RESHAPES, RMS_NORMS, VIEWS
from mhc_graph_ops.fusion.symbolic.tensors import Tensor
from mhc_graph_ops.fusion.symbolic.tracing import Trace
from mhc_graph_ops.ops import schema

__all__ = ["match_pre"]

_BETWEEN_STREAMS_AND_PROJECTION = (VIEWS - {"Expand", "Tile"}) | RMS_NORMS | {"Add", "Clip", "Div", "Mul"}
_MAX_WALK = 64
_MAX_ROOTS = 16


def match_pre(chain: Chain, facts: Facts) -> Site:
    best = NoMatchError(f"does not work on 2 to {schema.MAX_STREAMS} streams of a fixed width", chain.origin)

    def rank(refusal: NoMatchError) -> tuple[Progress, tuple[int, ...]]:
        is_foreign = refusal.progress is Progress.OPERATOR
        return refusal.progress, facts.position(refusal.node or chain.origin) if is_foreign else ()

    for trace, x in _readings(chain, facts):
        try:
            _trace_to_end(chain, trace)
            return _site(trace, x, match_sinkhorn(chain, trace, x.cells.size))
        except NoMatchError as refusal:
            best = max(best, refusal, key=rank)
            if refusal.progress is Progress.SINKHORN:  # which no other reading of the streams would change
                break
    raise best


def _readings(chain: Chain, facts: Facts) -> Iterator[tuple[Trace, Tensor]]:
    """Each distinct guess at which value holds the streams, and how. Tracing then proves or refutes it."""
    logits = facts.shape(facts.variables(chain.origin)[0])
    sizes = [size for size in reversed(logits) if isinstance(size, int) and size > 0]
    counts = dict.fromkeys(n for size in sizes for n in (size, math.isqrt(size)) if size in (n, n * n))
    tried = set()
    for root in (root for operand in _projected(chain, facts) for root in _roots(operand, facts)):
        for n in (n for n in counts if 2 <= n <= schema.MAX_STREAMS):
            for axes in layout.readings(facts.shapes.assumed(root) or (), n):
                if not _could_give(logits, axes, n):
                    continue
                trace = Trace(facts, _stored_type(root, facts))
                x = trace.pull_input(root, axes, copies=False)
                inputs = tuple((value, t.axes) for value, t in trace.tensors.items() if value not in trace.steps)
                if inputs not in tried:
                    tried.add(inputs)
                    yield trace, x


@functools.lru_cache(maxsize=1024)
def _could_give(logits: tuple[Size, ...], streams: layout.Axes, n: int) -> bool:
    """False if each token would have a number of logits that N streams cannot. Saves tracing most wrong guesses."""
    tokens = layout.size_of(layout.factors_of(streams, layout.Role.TOKEN))
    per_token = sympy.sympify(math.prod(logits)) / tokens
    return not per_token.is_number or per_token in range(1, n * (n + 2) + 1)


def _projected(chain: Chain, facts: Facts) -> Iterator[ir.Value]:
    """The operand of the nearest projection before the chain, then of the one before if the rank is low."""
    pending = facts.variables(chain.origin)
    for _, value in zip(range(_MAX_WALK), pending, strict=False):
        node = value.producer()
        if node is None or not facts.is_local(node) or not (variables := facts.variables(node)):
            continue
        if node.op_type in CONTRACTIONS and len(variables) > 1:
            reason = f"projects with '{variables[-1].name}', which is not a constant; make it an initializer only"
            raise NoMatchError(reason, node)
        if (operand := _operand_of_projection(value, facts)) is not None:
            yield from filter(None, (operand, _operand_of_projection(operand, facts)))
            return
        pending += [operand for operand in variables if operand not in pending]
    raise NoMatchError("takes logits that are not projected from the streams in this graph", chain.origin)


def _operand_of_projection(value: ir.Value, facts: Facts) -> ir.Value | None:
    node, products = value.producer(), CONTRACTIONS
    if node is not None and node.op_type == "ReduceSum" and node.inputs[0] is not None:
        node, products = node.inputs[0].producer(), {"Mul"}
    variables = facts.variables(node) if node is not None and node.op_type in products else []
    return variables[0] if len(variables) == 1 else None


def _roots(value: ir.Value, facts: Facts) -> list[ir.Value]:
    """The values that could be the streams, on the way back through the norm; the earliest first."""
    roots = [value]
    while len(roots) < _MAX_ROOTS and (node := value.producer()) is not None and facts.is_local(node):
        variables = facts.variables(node)
        is_sum = node.op_type == "Add" and len(variables) > 1
        if node.op_type not in _BETWEEN_STREAMS_AND_PROJECTION or not variables or is_sum:
            break
        # The norm's scale is the operand with more axes of size 1.
        value = min(variables, key=lambda operand: (facts.shapes.assumed(operand) or ()).count(1))
        roots.append(value)
    return roots[::-1]


def _stored_type(value: ir.Value, facts: Facts) -> ir.DataType | None:
    """The streams' type before they were widened for the gates."""
    for _ in range(_MAX_WALK):
        dtype, node = facts.shapes.dtype(value), value.producer()
        if dtype != ir.DataType.FLOAT or node is None or node.op_type not in {*RESHAPES, "Concat"}:
            break
        value = node.inputs[0] or value
    return dtype


def _trace_to_end(chain: Chain, trace: Trace) -> None:
    trace.push()
    results = chain.results()
    if any(value in trace.steps for value in results):
        return
    obstacle = trace.obstacle(results[0]) if results else None
    obstacle = obstacle or NoMatchError("takes logits that are not made from the streams alone", chain.origin)
    if obstacle.progress is Progress.OPERATOR:
        is_in_chain = trace.facts.position(obstacle.node or chain.origin) > trace.facts.position(chain.origin)
        raise NoMatchError(obstacle.reason, obstacle.node, Progress.SINKHORN if is_in_chain else Progress.OPERATOR)
    has_logits = any(tensor.cells.flat[0].traits & AFFINE for tensor in trace.tensors.values())
    progress = Progress.LOGITS if has_logits else Progress.STREAMS if len(trace.steps) > 4 else Progress.NONE
    raise NoMatchError(obstacle.reason, obstacle.node, progress)


def _site(trace: Trace, x: Tensor, sinkhorn: Sinkhorn) -> Site:
    streams = [atom for cell in x.flat() for (atom,) in cell.terms]
    read_norm(sinkhorn.logits, streams, layout.factors_of(x.axes, layout.Role.FEATURE)[0].size)
    gates = find_gates(trace, streams, sinkhorn.hc_eps)
    ports = Ports(schema.PRE_SINKHORN_PREMIX if gates.premix else schema.PRE_SINKHORN, trace, x.flat(), x.axes)
    unused = [Poly.number(0)] * ports.n
    logits = [[sigmoid_in(gate).argument for gate in group] or unused for group in (gates.read, gates.write)]
    projection = read_projection([*logits, sinkhorn.logits], streams, ports.width)
    notes = [projection.approximation, _compare_epsilons(gates.read, sinkhorn.hc_eps)]

    results = {name: tensor.flat() for name, tensor in ports.outputs.items()}
    multiples = dict(zip(sinkhorn.fingerprints, results["h_res"], strict=True))
    multiples |= {sigmoid_in(gate): new.scaled(0.5) for gate, new in zip(gates.write, results["h_post"], strict=False)}
    wholes = [
        (gates.h_in, results["h_in"][0].scaled(gates.h_in_scale)),
        *zip(gates.read, results.get("h_pre", ()), strict=False),
    ]

    def express(cell: Poly) -> Poly | None:
        whole = next((new for old, new in wholes if old.terms == cell.terms), None)
        sole = None if cell.offset else cell.sole_atom()
        return multiples[sole[0]].scaled(sole[1]) if sole is not None and sole[0] in multiples else whole

    inputs: list[Sequence[Poly] | np.ndarray] = [x.flat(), projection.phi, projection.alpha, projection.bias]
    attributes = {
        "hc_mult": ports.n,
        "num_iters": sinkhorn.num_iters,
        "hc_eps": sinkhorn.hc_eps,
        "norm_eps": projection.norm_eps,
    }
    site = make_site(ports, trace, [*inputs, gates.premix] if gates.premix else inputs, attributes, express)
    site.approximation = ", and ".join(filter(None, notes))
    return site


def _compare_epsilons(read_gates: list[Poly], hc_eps: float) -> str:
    epsilons = {gate.offset for gate in read_gates if not math.isclose(gate.offset, hc_eps, rel_tol=1e-14)}
    if not epsilons:
        return ""
    note = f"adds {min(epsilons):g} to the read gate but {hc_eps:g} in Sinkhorn, where the fused node has one hc_eps"
    if any(abs(epsilon - hc_eps) > NEGLIGIBLE_EPSILON for epsilon in epsilons):
        raise NoMatchError(note, progress=Progress.RECOGNISED)
    return note
