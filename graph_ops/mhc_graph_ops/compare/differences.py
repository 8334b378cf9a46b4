"""What is reported of two arrays: how far apart they are, and what is wrong if they do not agree."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops.schema import format_shape

__all__ = ["Bounds", "Difference", "judged_by_bounds", "judged_by_tokens", "summarise"]

_POLYGRAPHY_DEFAULT = 1e-5
_VALUES_AT_ONCE = 2**17


@dataclasses.dataclass(frozen=True)
class Bounds:
    """A user's own tolerances, which replace the rule."""

    atol: float
    rtol: float

    @classmethod
    def given(cls, atol: float | None, rtol: float | None) -> Bounds | None:
        for name, value in (("atol", atol), ("rtol", rtol)):
            if value is not None and not 0 <= value < math.inf:
                raise MhcError(f"{name} is {value}; it must be finite and not negative.")
        if atol is None and rtol is None:
            return None
        return cls(*(_POLYGRAPHY_DEFAULT if value is None else value for value in (atol, rtol)))


@dataclasses.dataclass(frozen=True)
class Difference:
    """One value in two runs. The errors are over the numbers that are finite on both sides."""

    name: str
    problem: str | None  # None if the two agree
    compared: int = 0  # numbers, less those that are NaN on both sides
    max_error: float = 0
    mean_error: float = 0
    relative_error: float = 0  # max_error over the largest number
    atol: float = 0  # only if given
    rtol: float = 0  # as given, or else the tolerance for `token_error`
    token_error: float | None = None  # of the token that is nearest to failing, or farthest past it


def summarise(name: str, expected: np.ndarray, actual: np.ndarray) -> Difference:
    """The figures, and the problems that no tolerance excuses."""
    if expected.shape != actual.shape:
        return Difference(name, f"shapes {format_shape(expected.shape)} and {format_shape(actual.shape)}")
    finite = one_sided = both_nan = overflowed = 0
    worst = total = largest = 0.0
    for ours, theirs in _pieces(expected, actual):
        is_finite = np.isfinite(ours) & np.isfinite(theirs)
        is_nan_twice = np.isnan(ours) & np.isnan(theirs)
        finite += int(is_finite.sum())
        both_nan += int(is_nan_twice.sum())
        one_sided += int((~is_finite & ~is_nan_twice & (ours != theirs)).sum())
        overflowed += int(np.isposinf(ours).sum())
        with np.errstate(over="ignore"):
            errors = np.abs(ours[is_finite] - theirs[is_finite])
            total += float(errors.sum())
        worst = max(worst, float(errors.max(initial=0)))
        largest = max(largest, float(np.abs(ours[is_finite]).max(initial=0)))
    problem = None
    if one_sided:
        problem = f"{one_sided} of {expected.size} values are NaN or infinite on one side only"
    elif both_nan:
        problem = f"{both_nan} of {expected.size} values are NaN on both sides"
    elif overflowed or (expected.size and not finite):
        # Among finite values, minus infinity is a mask, and it lies in the same places on both sides.
        problem = f"{overflowed or expected.size} of {expected.size} values are infinite on both sides"
    relative = worst / (largest or worst or 1)
    return Difference(name, problem, expected.size - both_nan, worst, total / max(finite, 1), relative)


def judged_by_bounds(summary: Difference, expected: np.ndarray, actual: np.ndarray, bounds: Bounds) -> Difference:
    """As in Polygraphy, a value is wrong when its error exceeds both the absolute and the relative bound."""
    summary = dataclasses.replace(summary, atol=bounds.atol, rtol=bounds.rtol)
    if summary.problem:
        return summary
    wrong = 0
    for ours, theirs in _pieces(expected, actual):
        with np.errstate(over="ignore", invalid="ignore"):
            errors = np.abs(ours - theirs)
            wrong += int(((errors > bounds.atol) & (errors > bounds.rtol * np.abs(ours))).sum())
    problem = f"{wrong} of {expected.size} values are out of tolerance" if wrong else None
    return dataclasses.replace(summary, problem=problem)


def judged_by_tokens(summary: Difference, errors: np.ndarray, tolerances: np.ndarray | float) -> Difference:
    if summary.problem or not errors.size:
        return summary
    tolerances = np.broadcast_to(tolerances, errors.shape).ravel()
    errors = errors.ravel()
    worst = (errors / tolerances).argmax()
    wrong = int((errors > tolerances).sum())
    return dataclasses.replace(
        summary,
        problem=f"{wrong} of {errors.size} rows are out of tolerance" if wrong else None,
        rtol=float(tolerances[worst]),
        token_error=float(errors[worst]) if np.isfinite(errors[worst]) else None,
    )


def _pieces(expected: np.ndarray, actual: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Both in float64, a little at a time, so that memory does not grow with the arrays."""
    ours = expected.reshape(-1)
    theirs = actual.reshape(-1)
    for start in range(0, ours.size, _VALUES_AT_ONCE):
        piece = slice(start, start + _VALUES_AT_ONCE)
        yield ours[piece].astype(np.float64), theirs[piece].astype(np.float64)
