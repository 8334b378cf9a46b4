"""Reads phi, alpha, bias and norm_eps off logits that are affine in the RMS-normalised streams.

Each logit must be `sum of c * Dot(stream) * Power(mean square + epsilon, -0.5), plus a constant`. The Dots hold a row
of phi, c is alpha, and the constant is the bias.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.recognise.streams import Reading
from mhc_graph_ops.fusion.symbolic.algebra import Atom, Dot, Poly, Power, SquareSum

__all__ = ["NEGLIGIBLE_EPSILON", "NOT_NORMALISED", "Norm", "Projection", "norms_in", "read_norm", "read_projection"]

# Larger than this, a misplaced epsilon is a different model rather than a different habit.
NEGLIGIBLE_EPSILON = 1e-4
NOT_NORMALISED = "has logits that are not a projection of the streams divided by their RMS"


class Projection(NamedTuple):
    phi: np.ndarray
    alpha: np.ndarray
    bias: np.ndarray
    norm_eps: float
    approximation: str


class Norm(NamedTuple):
    """`scale / sqrt(mean square + eps)`. `approximation` says how the site's differs from that, if it does."""

    scale: float
    eps: float
    approximation: str = ""


class _Term(NamedTuple):
    coefficient: float
    dot: Dot
    norm: Power


def read_projection(groups: Sequence[Sequence[Poly]], reading: Reading) -> Projection:
    """`groups` are the read, write and mixing logits."""
    logits = [logit for group in groups for logit in group]
    norm = read_norm(logits, reading)
    alpha = []
    rows = []
    for group in groups:
        # A factor that the whole group shares becomes its alpha, so that phi keeps its bits.
        coefficients = {c for logit in group for _, c in logit.variable_terms()}
        is_shared = len(coefficients) == 1
        alpha.append(coefficients.pop() if is_shared else 1.0)
        rows += [_row_of_phi(logit, reading, with_coefficients=not is_shared) for logit in group]
    bias = np.array([logit.offset for logit in logits])
    return Projection(np.stack(rows), np.array(alpha) * norm.scale, bias, norm.eps, norm.approximation)


def read_norm(logits: Sequence[Poly], reading: Reading) -> Norm:
    """The one norm that all of `logits` are under."""
    streams = reading.streams
    terms = [term for logit in logits for term in _terms(logit)]
    if any(term.dot.row not in streams for term in terms):
        raise NoMatchError("projects something other than the streams", reached=Reached.PROJECTION)
    norms = {term.norm for term in terms}
    if len(norms) != 1:
        reason = "has logits under more than one norm; the fused node normalises all of a token's streams together"
        raise NoMatchError(reason, reached=Reached.NORM)
    return _read_power(norms.pop(), reading)


def norms_in(logit: Poly) -> set[Power | None]:
    """The norm of each term of `logit`, and None for a term that is not a projection under one norm."""
    pairs = [_dot_and_norm(atoms) for atoms, _ in logit.variable_terms()]
    return {None if pair is None else pair[1] for pair in pairs}


def _row_of_phi(logit: Poly, reading: Reading, *, with_coefficients: bool) -> np.ndarray:
    streams = reading.streams
    row = np.zeros((reading.n, int(reading.width)))
    for coefficient, dot, _ in _terms(logit):
        factor = np.float64(coefficient if with_coefficients else 1)
        row[streams.index(dot.row)] += math.prod(dot.vectors, start=factor)
    return row.reshape(-1)


def _terms(logit: Poly) -> Iterator[_Term]:
    for atoms, coefficient in logit.variable_terms():
        pair = _dot_and_norm(atoms)
        if pair is None:
            raise NoMatchError(NOT_NORMALISED, reached=Reached.PROJECTION)
        yield _Term(coefficient, *pair)


def _dot_and_norm(atoms: tuple[Atom, ...]) -> tuple[Dot, Power] | None:
    match atoms:
        case (Dot() as dot, Power() as norm) | (Power() as norm, Dot() as dot):
            return dot, norm
    return None


def _read_power(norm: Power, reading: Reading) -> Norm:
    # 1. Ours: (mean square + eps) ** -0.5.
    if norm.exponent == -0.5:
        gain, eps = _read_mean_square(norm.base, reading)
        return Norm(gain**-0.5, eps)
    # 2. A near miss: 1 / (sqrt(mean square) + eps).
    root, coefficient = norm.base.sole_atom() or (None, 0.0)
    if norm.exponent == -1 and isinstance(root, Power) and root.exponent == 0.5:
        gain, inner_eps = _read_mean_square(root.base, reading)
        scale = coefficient * math.sqrt(gain)
        if scale > 0 and 0 < (outer_eps := norm.base.offset / scale) <= NEGLIGIBLE_EPSILON:
            note = f"adds the norm's epsilon ({outer_eps:g}) outside the root, where the fused node adds it inside"
            return Norm(1 / scale, inner_eps + outer_eps**2, note)
    reason = "scales its logits by something other than 1 / sqrt(mean square + epsilon)"
    raise NoMatchError(reason, reached=Reached.NORM)


def _read_mean_square(poly: Poly, reading: Reading) -> tuple[float, float]:
    """(g, e) such that `poly` is g * (mean square + e)."""
    terms = poly.variable_terms()
    rows = [atoms[0].row for atoms, _ in terms if len(atoms) == 1 and isinstance(atoms[0], SquareSum)]
    weights = {c for _, c in terms}
    if len(rows) != len(terms) or sorted(rows) != sorted(reading.streams) or len(weights) != 1 or min(weights) <= 0:
        raise NoMatchError("does not take the mean square over all of a token's streams alike", reached=Reached.NORM)
    if poly.offset < 0:
        raise NoMatchError("has a negative epsilon in its norm", reached=Reached.NORM)
    gain = weights.pop() * reading.n * int(reading.width)
    return gain, poly.offset / gain
