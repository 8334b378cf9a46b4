"""Decides whether a traced chain is exactly our Sinkhorn normalisation, and with which parameters."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.recognise.chains import Chain, is_exponential
from mhc_graph_ops.fusion.symbolic.algebra import Poly
from mhc_graph_ops.fusion.symbolic.fingerprints import PRIME, residue
from mhc_graph_ops.fusion.symbolic.tracing import Trace
from mhc_graph_ops.ops import schema

__all__ = ["Sinkhorn", "match_sinkhorn"]

_MAX_EPSILONS_TRIED = 4
_reciprocal = np.frompyfunc(
    lambda number: pow(number, PRIME - 2, PRIME) if not number else pow(number, -1, PRIME), 1, 1
)


class Sinkhorn(NamedTuple):
    """Both lists are in the node's row-major order."""

    logits: list[Poly]
    fingerprints: list[int]
    num_iters: int
    hc_eps: float


def match_sinkhorn(chain: Chain, trace: Trace, n: int) -> Sinkhorn:
    traced = [value for value in chain.passes if value in trace.derivations]
    results = [value for value in chain.results() if value in trace.derivations]
    logits = _logits(traced, trace, n)
    offsets = (trace.tensors[value].first.offset for value in traced)
    epsilons = [*itertools.islice(dict.fromkeys(e for e in offsets if e > 0), _MAX_EPSILONS_TRIED), 0.0]
    wanted = [(value, atoms) for value in results if (atoms := _fingerprints(value, trace))]
    passes = min(max(chain.passes.values()), 2 * schema.MAX_ITERS + 1)
    followed: set[int] = set()
    natural = np.arange(n * n).reshape(n, n)
    for hc_eps, order in itertools.product(epsilons, (natural, natural.T)):
        start = np.array(list(logits), object)[order]
        for count, matrix in enumerate(itertools.islice(_iterates(start, residue(hc_eps)), passes), 1):
            fingerprints = list(matrix.flat)
            followed.update(fingerprints)
            for value in (value for value, atoms in wanted if atoms.issubset(fingerprints)):
                if count % 2 == 0:
                    ordered = list(logits.values())
                    return Sinkhorn([ordered[i] for i in order.flat], fingerprints, count // 2, hc_eps)
                reason = f"ends Sinkhorn after {count} passes; the fused node makes them in pairs, so add or drop one"
                raise NoMatchError(reason, value.producer(), reached=Reached.SINKHORN)
    raise _departure(chain, traced, trace, followed)


def _logits(traced: list[ir.Value], trace: Trace, n: int) -> dict[int, Poly]:
    """The chain's logits, keyed by the fingerprints of their exponentials."""
    logits: dict[int, Poly] = {}
    for value in traced:
        node = value.producer()
        if node is not None and len(logits) < n * n and is_exponential(node, trace.facts):
            operation = trace.derivations[value].operation
            for cell in trace.tensors[operation.operands[0]].cells.flat:
                logits.update(cell.scaled(operation.growth).exponentiated_logits())
    if len(logits) != n * n:
        raise NoMatchError(
            f"normalises {len(logits)} logits per token, where {n} streams need {n * n}", reached=Reached.STREAMS
        )
    return logits


def _fingerprints(value: ir.Value, trace: Trace) -> set[int]:
    """Empty unless each element is a multiple of one atom."""
    atoms = [None if cell.offset else cell.sole_atom() for cell in trace.tensors[value].cells.flat]
    return {atom[0] for atom in atoms if atom} if all(atoms) else set()


def _iterates(exponentials: np.ndarray, epsilon: int) -> Iterator[np.ndarray]:
    """reference.sinkhorn modulo the prime: the row softmax, then the matrix after each further pass."""
    matrix = exponentials * _reciprocal(exponentials.sum(1, keepdims=True) % PRIME) % PRIME
    yield matrix
    matrix = matrix + epsilon
    for axis in itertools.cycle((0, 1)):
        matrix = matrix * _reciprocal((matrix.sum(axis, keepdims=True) + epsilon) % PRIME) % PRIME
        yield matrix


def _departure(chain: Chain, traced: list[ir.Value], trace: Trace, followed: set[int]) -> NoMatchError:
    """Names the first normalisation after the last one that is still ours."""
    agreeing = [chain.passes[v] for v in traced if (atoms := _fingerprints(v, trace)) and atoms <= followed]
    passes = max(agreeing, default=0)
    culprit = next((value for value in traced if chain.passes[value] > passes), traced[-1])
    return NoMatchError(
        f"departs from Sinkhorn after {passes} passes. The fused node takes a softmax, adds hc_eps, then divides by "
        "(sum + hc_eps) along the two axes in turn; check the axis and the epsilon here",
        culprit.producer(),
        reached=Reached.SINKHORN,
    )
