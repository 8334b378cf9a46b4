"""How far apart two arrays are, and whether that is too far."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io.tensor_files import is_float
from mhc_graph_ops.ops.schema import format_shape

__all__ = ["DEFAULT_TOLERANCES", "Difference", "Tolerance", "measure"]

# Shares of a row's largest value, by the narrowest type that the models compute in. Narrowest first.
DEFAULT_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-4}
_POLYGRAPHY_DEFAULT = 1e-5


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """The user's `atol` and `rtol` if either is given, and otherwise `share` of a row's largest value."""

    share: float
    atol: float | None = None
    rtol: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("atol", self.atol), ("rtol", self.rtol)):
            if value is not None and not 0 <= value < math.inf:
                raise MhcError(f"{name} is {value}; it must be finite and not negative.")

    @property
    def is_default(self) -> bool:
        return self.atol is None and self.rtol is None

    def bounds(self, scale: float, dtype: np.dtype) -> tuple[float, float]:
        if self.is_default:
            return (self.share * scale if is_float(dtype) else 0.0), 0.0
        atol, rtol = (_POLYGRAPHY_DEFAULT if value is None else value for value in (self.atol, self.rtol))
        return atol, rtol


@dataclasses.dataclass(frozen=True)
class Difference:
    """Errors are over the values that are finite on both sides."""

    name: str
    problem: str | None  # None if the two agree
    compared: int = 0  # values, less those that are NaN on both sides
    max_error: float = 0
    mean_error: float = 0
    relative_error: float = 0  # max_error over the largest value
    atol: float = 0
    rtol: float = 0


def measure(name: str, expected: np.ndarray, got: np.ndarray, tolerance: Tolerance) -> Difference:
    """As in Polygraphy, a value is wrong when its error exceeds both the absolute and the relative bound."""
    if expected.shape != got.shape:
        return Difference(name, f"shapes {format_shape(expected.shape)} and {format_shape(got.shape)}")
    with np.errstate(over="ignore", invalid="ignore"):
        a, b = expected.astype(np.float64), got.astype(np.float64)
        finite, both_nan = np.isfinite(a) & np.isfinite(b), np.isnan(a) & np.isnan(b)
        one_sided = np.count_nonzero(~finite & ~both_nan & (a != b))
        error, size = np.abs(a[finite] - b[finite]), np.abs(a[finite])
    # Masks are filled with the lowest float, which says nothing of the size of the other values.
    counted = np.atleast_1d(np.where(finite & (np.abs(a) < _fill_size(expected.dtype)), np.abs(a), 0))
    rows = counted.max(-1, keepdims=True, initial=0)
    largest, typical = float(rows.max(initial=0)), float(np.median(rows[rows > 0])) if rows.any() else 0.0
    atol, rtol = tolerance.bounds(typical, expected.dtype)
    # A language model has a few tokens far larger than the rest. Those get more room, and must not give it to all.
    room = np.maximum(rows / typical, 1) if tolerance.is_default and typical else np.ones_like(rows)
    allowed = atol * np.broadcast_to(room, counted.shape).reshape(a.shape)[finite]
    wrong = np.count_nonzero((error > allowed) & (error > rtol * size))
    problem = None
    if one_sided:
        problem = f"{one_sided} of {a.size} values are NaN or infinite on one side only"
    elif both_nan.any():
        problem = f"{np.count_nonzero(both_nan)} of {a.size} values are NaN on both sides"
    elif (overflowed := np.count_nonzero(np.isposinf(a))) or (a.size and not finite.any()):
        # Among finite values, minus infinity is a mask, and it lies in the same places on both sides.
        problem = f"{overflowed or a.size} of {a.size} values are infinite on both sides"
    elif wrong:
        problem = f"{wrong} of {a.size} values are out of tolerance"
    worst, mean = (float(error.max()), float(error.mean())) if error.size else (0.0, 0.0)
    compared = a.size - int(np.count_nonzero(both_nan))
    return Difference(name, problem, compared, worst, mean, worst / (largest or worst or 1), atol, rtol)


def _fill_size(dtype: np.dtype) -> float:
    return float(np.finfo(np.float16).max) if dtype == np.float16 else 1e38
