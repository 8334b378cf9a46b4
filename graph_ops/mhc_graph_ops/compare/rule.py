"""The one rule for "agrees". `compare`, `export(verify=True)` and the check of a checkpoint all judge by it.

1. Values are judged token by token, where a token is a row along the last axis. See `token_errors`.
2. A token may be off by the usual tolerance of its type, or by a few times what rounding alone does to it in the
   reference. See `tolerances`.
3. Gates are float32 in a model of any type, so on equal streams they are held to `GATE_TOLERANCE`.
4. A top-k may choose otherwise only on a near tie. See `choice_errors`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator

import ml_dtypes
import numpy as np

from mhc_graph_ops.io.tensor_files import is_float

__all__ = [
    "COLUMN_SUM_TOLERANCE",
    "GATE_TOLERANCE",
    "LOWEST_UNMASKED",
    "MOST_EXCUSED",
    "choice_errors",
    "choice_tolerances",
    "column_sum_errors",
    "gate_errors",
    "length_errors",
    "token_errors",
    "tolerances",
    "usual_tolerance",
    "weighted_sum_tolerance",
]

GATE_TOLERANCE = 1e-4
COLUMN_SUM_TOLERANCE = 2e-6
# Unrelated tokens are 1.4 apart, and a token of zeros is 1 from any other. Rounding never excuses that much.
MOST_EXCUSED = 0.5

# In 16 bits, eight roundings.
_USUAL_TOLERANCES = {"float32": 2e-5, "float16": 2**-8, "bfloat16": 2**-5}
_ROUNDING_FACTOR = 4.0
# The largest of many random errors is about this many times their root mean square.
_PEAK_FACTOR = 4.0
# The usual tolerance is for a sublayer's many roundings. What only passes through a layer is rounded a few times.
_SHARE_FOR_PASSING_THROUGH = 0.25
_TYPICAL_QUANTILE = 0.75
# Masks are filled with -1e4, -1e9 or the lowest float, which says nothing of the size of the other values.
LOWEST_UNMASKED = -1e3
# Fewer values than this can all be near zero by chance.
_FEWEST_TELLING_VALUES = 16
_VALUES_AT_ONCE = 2**17
_TINY = float(np.finfo(np.float32).tiny)


def usual_tolerance(dtype: str) -> float:
    """`dtype` is the narrowest type that either side computes in, by NumPy's name."""
    return _USUAL_TOLERANCES[dtype]


def weighted_sum_tolerance(dtype: str) -> float:
    """For `length_errors` of h_in or y from our nodes, which compute in float32 and round once."""
    return max(float(ml_dtypes.finfo(dtype).eps), usual_tolerance("float32"))


def tolerances(usual: float | np.ndarray, rounding_errors: Iterable[np.ndarray]) -> np.ndarray:
    """`rounding_errors` are those of the reference's runs with rounding. One that is not finite excuses nothing."""
    excused = (np.nan_to_num(errors, nan=0, posinf=0) * _ROUNDING_FACTOR for errors in rounding_errors)
    return np.minimum(functools.reduce(np.maximum, excused, np.array(usual)), MOST_EXCUSED)


def token_errors(actual: np.ndarray, expected: np.ndarray, layer_input: np.ndarray | None = None) -> np.ndarray:
    """Each token's error, which is the largest of three:

    1. Its distance from the expected token, as a share of that one's length.
    2. The root mean square of its values' errors, each as a share of that value, or of the token's typical value if
       that is larger. [20000, 9, 9] is within 0.06% of [20000, 1, 1] by length, and fails here.
    3. A quarter of the largest of those errors, so that one wrong value is not lost among 100,000.

    With `layer_input`, sizes are those of what a residual layer added to it. The error is infinite at a NaN, and
    wherever integers differ.
    """
    if not is_float(expected.dtype):
        return np.where(np.atleast_1d(actual != expected).any(-1), np.inf, 0.0)
    actual_rows = _rows(actual)
    expected_rows = _rows(expected)
    input_rows = None if layer_input is None else _rows(layer_input)
    blocks = list(_blocks(expected_rows.shape))

    def added(block: tuple[slice, slice]) -> np.ndarray:
        values = _finite(expected_rows[block])
        return values if input_rows is None else np.abs(values - _finite(input_rows[block]))

    # Below its smallest normal number, float16 has fewer and fewer digits.
    smallest = float(np.finfo(np.float16).tiny) if np.float16 in (actual.dtype, expected.dtype) else _TINY
    errors = np.zeros(len(expected_rows))
    for block, typical in zip(blocks, _typical_sizes(map(added, blocks), smallest), strict=True):
        sizes = np.abs(_finite(expected_rows[block]))
        scales = np.maximum(np.abs(added(block)), typical[:, None])
        if input_rows is not None:
            passed_through = np.maximum(sizes, np.abs(_finite(input_rows[block])))
            scales = np.maximum(scales, _SHARE_FOR_PASSING_THROUGH * passed_through)
        distances = _distances(actual_rows[block], expected_rows[block])
        shares = distances / scales
        by_length = _norms(distances) / np.maximum(_norms(sizes), typical)
        by_value = _norms(shares) / np.sqrt(shares.shape[1])
        errors[block[0]] = np.max([errors[block[0]], by_length, by_value, shares.max(1) / _PEAK_FACTOR], 0)
    return errors.reshape(expected.shape[:-1])


def length_errors(actual: np.ndarray, expected: np.ndarray, shortest: np.ndarray | float = 0) -> np.ndarray:
    """The first of `token_errors`' three alone, for a value that is one weighted sum of values known to agree."""
    lengths = np.maximum(_norms(_finite(expected)), np.maximum(shortest, _TINY))
    return _norms(_distances(actual, expected)) / lengths


def gate_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Each row's largest error. Gates lie between 0 and 2, so it is absolute; for MhcPre's raw logits, relative."""
    return (_distances(actual, expected) / np.maximum(np.abs(_finite(expected)), 1)).max(-1, initial=0)


def column_sum_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """For a flat h_res. Sinkhorn leaves each column's sum at about 1 - hc_eps, whatever small errors its logits had.

    So the mean of those sums shows an hc_eps of 1e-5 in place of 1e-6, which moves no gate by its tolerance.
    """
    sums = np.array([gates.sum(-1, np.float64) for gates in (actual, expected)])
    return _distances(sums[0], sums[1]) / np.sqrt(expected.shape[-1])


def choice_errors(chosen: np.ndarray, scores: np.ndarray, *, in_order: bool = False) -> np.ndarray:
    """How far the scores of what a top-k chose fall short of the best ones, as a share of the best.

    `chosen` is [...,k] and `scores` is [...,candidates]. With scores [9, 5.01, 5], choosing the first and the last
    is off by 0.001: a near tie, in bfloat16. Among equal scores, any choice is right. With `in_order`, `chosen`
    must also have the best first.
    """
    scores = scores.astype(np.float64)
    best = np.sort(scores)[..., : -chosen.shape[-1] - 1 : -1]
    taken = np.take_along_axis(scores, chosen, -1)
    if not in_order:
        taken = np.sort(taken)[..., ::-1]
    sizes = np.abs(_finite(best))
    return (_distances(taken, best) / np.maximum(np.maximum(sizes, sizes[..., :1]), _TINY)).max(-1, initial=0)


def choice_tolerances(dtype: str, scores: np.ndarray, rounded_scores: Iterable[np.ndarray]) -> np.ndarray:
    """For `choice_errors`. `rounded_scores` are from the reference's runs with rounding."""
    best = np.maximum(np.abs(_finite(scores.max(-1, keepdims=True))), _TINY)
    is_candidate = scores > LOWEST_UNMASKED
    noise = (np.where(is_candidate, _distances(rounded, scores) / best, 0).max(-1) for rounded in rounded_scores)
    # Scores of 4.01, 4.02 and 4.03 are not all near ties just because they share an offset.
    lowest = np.where(is_candidate, scores, np.inf).min(-1)
    spread = np.nan_to_num(_distances(scores.max(-1), lowest) / best[..., 0], posinf=1)
    return tolerances(usual_tolerance(dtype) / 2 * np.clip(spread, _TINY, 1), noise)


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(int(np.prod(array.shape[:-1])), array.shape[-1] if array.ndim else 1)


def _blocks(shape: tuple[int, ...]) -> Iterator[tuple[slice, slice]]:
    """Pieces that are small enough to widen to float64. A very long row is judged in stretches."""
    rows, width = shape
    rows_at_once = max(_VALUES_AT_ONCE // max(width, 1), 1)
    for row in range(0, rows, rows_at_once):
        for column in range(0, width, _VALUES_AT_ONCE):
            yield slice(row, row + rows_at_once), slice(column, column + _VALUES_AT_ONCE)


def _typical_sizes(blocks: Iterable[np.ndarray], smallest: float) -> list[np.ndarray]:
    """For each block, the size that three quarters of each row's values stay under, zeros and masks aside."""
    sizes = []
    counts = []
    for values in blocks:
        is_telling = (values != 0) & (values > LOWEST_UNMASKED)
        count = is_telling.sum(1)
        ordered = np.sort(np.where(is_telling, np.abs(values), np.inf))
        ranks = (_TYPICAL_QUANTILE * np.maximum(count - 1, 0)).astype(np.intp)
        sizes.append(np.where(count > 0, ordered[np.arange(len(values)), ranks], 0))
        counts.append(count)
    known = np.concatenate([np.zeros(0), *(size[size > 0] for size in sizes)])
    median = float(np.median(known)) if known.size else 0.0
    return [
        np.maximum(size, np.where(count < _FEWEST_TELLING_VALUES, max(median, smallest), smallest))
        for size, count in zip(sizes, counts, strict=True)
    ]


def _finite(values: np.ndarray) -> np.ndarray:
    wide = values.astype(np.float64)
    return np.where(np.isfinite(wide), wide, 0)


def _distances(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Equal infinities are 0 apart. A NaN is infinitely far from everything."""
    actual = actual.astype(np.float64)
    expected = expected.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        distances = np.where(actual == expected, 0, np.abs(actual - expected))
    return np.where(np.isnan(distances), np.inf, distances)


def _norms(rows: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.sqrt(np.square(rows).sum(-1))
