"""Reads phi, alpha, bias and norm_eps off logits that are affine in the RMS-normalised streams."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mhc_graph_ops.fusion.findings import NoMatchError, Progress
from mhc_graph_ops.fusion.symbolic.algebra import Atom, Dot, Energy, Poly, Power

__all__ = ["NEGLIGIBLE_EPSILON", "Projection", "read_norm", "read_projection"]

# Larger than this, a misplaced epsilon is a different model rather than a different habit.
NEGLIGIBLE_EPSILON = 1e-4


class Projection(NamedTuple):
    phi: np.ndarray
    alpha: np.ndarray
    bias: np.ndarray
    norm_eps: float
    approximation: str


def read_projection(groups: Sequence[Sequence[Poly]], streams: Sequence[Atom], width: int) -> Projection:
    """`groups` are the read, write and mixing logits. A shared factor becomes alpha, so that phi keeps its bits."""
    logits = [logit for group in groups for logit in group]
    scale, norm_eps, approximation = read_norm(logits, streams, width)
    phi, alpha = np.zeros((len(logits), len(streams), width)), []
    rows = iter(phi)
    for group in groups:
        terms = [[(_split(atoms)[0], c) for atoms, c in logit.variable_terms()] for logit in group]
        coefficients = {c for logit in terms for _, c in logit}
        shared = coefficients.pop() if len(coefficients) == 1 else None
        alpha.append(1.0 if shared is None else shared)
        for logit, row in zip(terms, rows, strict=False):
            for dot, c in logit:
                row[streams.index(dot.row)] += math.prod(dot.vectors, start=np.float64(c if shared is None else 1))
    bias = np.array([logit.offset for logit in logits])
    return Projection(phi.reshape(len(logits), -1), np.array(alpha) * scale, bias, norm_eps, approximation)


def read_norm(logits: Sequence[Poly], streams: Sequence[Atom], width: int) -> tuple[float, float, str]:
    """(s, e, note) such that the logits' norm is s / sqrt(mean square + e); the note says so if only nearly."""
    terms = [_split(atoms) for logit in logits for atoms, _ in logit.variable_terms()]
    if any(dot.row not in streams for dot, _ in terms):
        raise NoMatchError("projects something other than the streams", progress=Progress.PROJECTION)
    norms = {norm for _, norm in terms}
    if len(norms) != 1:
        raise NoMatchError(
            "has logits under more than one norm; the fused node normalises all of a token's streams together",
            progress=Progress.NORM,
        )
    return _read_power(norms.pop(), streams, width)


def _split(atoms: tuple[Atom, ...]) -> tuple[Dot, Power]:
    dots, norms = ([atom for atom in atoms if isinstance(atom, kind)] for kind in (Dot, Power))
    if len(atoms) != 2 or len(dots) != 1 or len(norms) != 1:
        raise NoMatchError(
            "has logits that are not a projection of the streams divided by their RMS", progress=Progress.PROJECTION
        )
    return dots[0], norms[0]  # type: ignore[return-value]


def _read_power(norm: Power, streams: Sequence[Atom], width: int) -> tuple[float, float, str]:
    root = norm.base.sole_atom()
    if norm.exponent == -1 and root is not None and isinstance(root[0], Power) and root[0].exponent == 0.5:
        gain, inner_eps = _read_mean_square(root[0].base, streams, width)
        scale = root[1] * math.sqrt(gain)
        if scale > 0 and 0 < (outer_eps := norm.base.offset / scale) <= NEGLIGIBLE_EPSILON:
            note = f"adds the norm's epsilon ({outer_eps:g}) outside the root, where the fused node adds it inside"
            return 1 / scale, inner_eps + outer_eps**2, note
    if norm.exponent != -0.5:
        raise NoMatchError(
            "scales its logits by something other than 1 / sqrt(mean square + epsilon)", progress=Progress.NORM
        )
    gain, norm_eps = _read_mean_square(norm.base, streams, width)
    return gain**-0.5, norm_eps, ""


def _read_mean_square(poly: Poly, streams: Sequence[Atom], width: int) -> tuple[float, float]:
    """(g, e) such that `poly` is g * (mean square + e)."""
    terms = poly.variable_terms()
    rows = [atoms[0].row for atoms, _ in terms if len(atoms) == 1 and isinstance(atoms[0], Energy)]
    weights = {c for _, c in terms}
    if len(rows) != len(terms) or sorted(rows) != sorted(streams) or len(weights) != 1 or min(weights) <= 0:
        raise NoMatchError("does not take the mean square over all of a token's streams alike", progress=Progress.NORM)
    if poly.offset < 0:
        raise NoMatchError("has a negative epsilon in its norm", progress=Progress.NORM)
    gain = weights.pop() * len(streams) * width
    return gain, poly.offset / gain
