"""The commonest near miss of Sinkhorn: `exp`, and then divisions by `sum + eps` along the two axes in turn.

Ours starts from `softmax + eps`. On mild logits the two agree to about eps. On sharp ones, an entry can be far smaller
than eps in theirs and never is in ours, and later passes scale that difference up.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mhc_graph_ops.fusion.symbolic.algebra import Poly
from mhc_graph_ops.ops import reference

__all__ = ["ExpStart", "describe_difference", "exp_starts"]

_SHARP_DEVIATION = 8
_SHARP_MATRICES = 2000


class ExpStart(NamedTuple):
    """The fingerprints of exp(logits - their maximum over `shift_axes`). With no axes, nothing is subtracted."""

    shift_axes: tuple[int, ...]
    fingerprints: np.ndarray


def exp_starts(logits: np.ndarray) -> Iterator[ExpStart]:
    """Each usual start, for a square of polynomials. The maximum matters here, because beside eps it cannot cancel.

    A column's maximum is not among them: the first pass is along the rows, so it would not cancel without eps either.
    """
    for axes in ((), (1,), (0, 1)):
        fingerprints = np.empty(logits.shape, object)
        for place in np.ndindex(logits.shape):
            group = logits[tuple(slice(None) if axis in axes else index for axis, index in enumerate(place))]
            logit: Poly = logits.item(place)
            exponent = logit - Poly.maximum(group.flat) if axes else logit
            ((atom,),) = exponent.exp().terms
            fingerprints[place] = int(atom)
        yield ExpStart(axes, fingerprints)


@functools.lru_cache(maxsize=16)
def describe_difference(n: int, num_iters: int, eps: float, shift_axes: tuple[int, ...]) -> str:
    """A note for the report. A site's own weights may give mild logits on every probe, so sharp ones are tried here."""
    logits = np.random.default_rng(0).normal(0, _SHARP_DEVIATION, (_SHARP_MATRICES, n, n))
    shift = logits.max(tuple(axis + 1 for axis in shift_axes), keepdims=True) if shift_axes else 0
    theirs = np.exp(logits - shift)
    for axis in (2, 1) * num_iters:
        theirs = theirs / (theirs.sum(axis, keepdims=True) + eps)
    error = np.abs(reference.sinkhorn(logits, num_iters, eps).reshape(theirs.shape) - theirs).max()
    return (
        f"starts Sinkhorn from exp, where the fused node starts from softmax + {eps:g} (on sharp logits, of standard "
        f"deviation {_SHARP_DEVIATION}, that changes h_res by up to {error:.2g})"
    )
