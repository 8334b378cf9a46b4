"""Decides whether a traced chain is our Sinkhorn normalisation, and with which parameters.

It runs our Sinkhorn on the fingerprints of the chain's exponentials, and looks for the chain's result among the passes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.recognise.chains import Chain, is_exponential
from mhc_graph_ops.fusion.recognise.exp_start import describe_difference, exp_starts
from mhc_graph_ops.fusion.recognise.projection import NEGLIGIBLE_EPSILON
from mhc_graph_ops.fusion.symbolic.algebra import Poly
from mhc_graph_ops.fusion.symbolic.fingerprints import PRIME, residue
from mhc_graph_ops.fusion.symbolic.tracing import Trace
from mhc_graph_ops.ops import schema

__all__ = ["Sinkhorn", "match_sinkhorn"]

_MAX_EPSILONS_TRIED = 4
_reciprocal = np.frompyfunc(lambda number: pow(number, -1, PRIME) if number else 0, 1, 1)


class Sinkhorn(NamedTuple):
    """Both lists are in the node's row-major order. `approximation` says how the chain differs, if it does."""

    logits: list[Poly]
    fingerprints: list[int]
    num_iters: int
    hc_eps: float
    approximation: str = ""


def match_sinkhorn(chain: Chain, results: list[ir.Value], trace: Trace, n: int) -> Sinkhorn:
    """`results` are the values of the chain that could be the finished matrix."""
    traced = [value for value in chain.passes if value in trace.derivations]
    logits = _logits(traced, trace, n)
    exponentials = np.array(list(logits), object).reshape(n, n)
    polynomials = np.fromiter(logits.values(), object).reshape(n, n)
    offsets = (trace.tensors[value].first.offset for value in traced)
    epsilons = list(itertools.islice(dict.fromkeys(e for e in offsets if e > 0), _MAX_EPSILONS_TRIED))
    search = _Search(chain, results, trace)
    # A chain that does its columns first is ours on the transposed logits.
    orders = ((0, 1), (1, 0))

    # 1. Ours exactly.
    for hc_eps, order in itertools.product([*epsilons, 0.0], orders):
        found = search.find_result(_our_passes(exponentials.transpose(order), residue(hc_eps)))
        if found is not None:
            return Sinkhorn(list(polynomials.transpose(order).flat), *found, hc_eps)
    departure = search.departure(traced)

    # 2. The near miss that starts from exp.
    for hc_eps, order in itertools.product([e for e in epsilons if e <= NEGLIGIBLE_EPSILON], orders):
        for start in exp_starts(polynomials.transpose(order)):
            found = search.find_result(_passes(start.fingerprints, residue(hc_eps), axes=(1, 0)))
            if found is not None:
                fingerprints, num_iters = found
                note = describe_difference(n, num_iters, hc_eps, start.shift_axes)
                return Sinkhorn(list(polynomials.transpose(order).flat), fingerprints, num_iters, hc_eps, note)
    raise departure


class _Search:
    """Looks for a chain's result among matrices of fingerprints, and remembers all that it was shown."""

    def __init__(self, chain: Chain, results: list[ir.Value], trace: Trace) -> None:
        self._chain = chain
        self._trace = trace
        self._results = {value: self._fingerprints(value) for value in results if value in trace.derivations}
        self._max_passes = min(max(chain.passes.values()), 2 * schema.MAX_ITERS + 1)
        self._seen: set[int] = set()

    def find_result(self, passes: Iterable[np.ndarray]) -> tuple[list[int], int] | None:
        """The matrix that holds the chain's result, and the number of iterations that lead to it."""
        for count, matrix in enumerate(itertools.islice(passes, self._max_passes), 1):
            fingerprints = list(matrix.flat)
            self._seen.update(fingerprints)
            for value, wanted in self._results.items():
                if not wanted or not wanted.issubset(fingerprints):
                    continue
                if count % 2 == 0:
                    return fingerprints, count // 2
                reason = f"ends Sinkhorn after {count} passes; the fused node makes them in pairs, so add or drop one"
                raise NoMatchError(reason, value.producer(), Reached.SINKHORN)
        return None

    def departure(self, traced: list[ir.Value]) -> NoMatchError:
        """Names the first normalisation after the last one that was among the matrices."""
        passes = self._chain.passes
        agreeing = [passes[value] for value in traced if (own := self._fingerprints(value)) and own <= self._seen]
        count = max(agreeing, default=0)
        culprit = next((value for value in traced if passes[value] > count), traced[-1])
        reason = (
            f"departs from Sinkhorn after {count} passes. The fused node takes a softmax, adds hc_eps, then divides by "
            "(sum + hc_eps) along the two axes in turn; check the axis and the epsilon here"
        )
        return NoMatchError(reason, culprit.producer(), Reached.SINKHORN)

    def _fingerprints(self, value: ir.Value) -> set[int]:
        """Empty unless each cell is a multiple of one atom."""
        atoms = [None if cell.offset else cell.sole_atom() for cell in self._trace.tensors[value].cells.flat]
        return {atom[0] for atom in atoms if atom} if all(atoms) else set()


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
        reason = f"normalises {len(logits)} logits per token, where {n} streams need {n * n}"
        raise NoMatchError(reason, reached=Reached.STREAMS)
    return logits


def _our_passes(exponentials: np.ndarray, epsilon: int) -> Iterator[np.ndarray]:
    """reference.sinkhorn modulo the prime: the row softmax, then the matrix after each further pass."""
    softmax = next(_passes(exponentials, 0, axes=(1,)))
    yield softmax
    yield from _passes(softmax + epsilon, epsilon, axes=(0, 1))


def _passes(matrix: np.ndarray, epsilon: int, axes: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Divides by `sum + epsilon` along `axes` in turn, without end."""
    for axis in itertools.cycle(axes):
        matrix = matrix * _reciprocal((matrix.sum(axis, keepdims=True) + epsilon) % PRIME) % PRIME
        yield matrix
