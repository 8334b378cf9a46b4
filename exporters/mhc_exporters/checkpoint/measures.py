"""Errors token by token, each beside its tolerance."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

__all__ = [
    "Measure",
    "measure_choice",
    "measure_output",
    "measure_small_channels",
    "token_errors",
    "tolerances",
    "usual_tolerance",
]

_USUAL_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}
# A token that is past the usual tolerance may still be this many times as far off as rounding alone takes it.
_OWN_ERROR_FACTOR = 4.0
# The usual tolerance is for a sublayer's many roundings. What only passes through a layer is rounded a few times.
_SHARE_FOR_PASSING_THROUGH = 0.25
_TYPICAL_QUANTILE = 0.75
_TOKENS_AT_ONCE = 64


@dataclasses.dataclass(frozen=True)
class Measure:
    value: str  # what was compared, in the report's words
    errors: Tensor  # [B,S]
    tolerances: Tensor


def usual_tolerance(dtype: torch.dtype) -> float:
    """For `token_errors` of one sublayer's output. In 16 bits, it is eight roundings."""
    return _USUAL_TOLERANCES[dtype]


def token_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """For [B,S,...], each token's distance as a share of its expected length; infinite where either is not finite."""
    errors = []
    for ours, theirs in zip(actual.split(_TOKENS_AT_ONCE, 1), expected.split(_TOKENS_AT_ONCE, 1), strict=True):
        wanted = theirs.flatten(2).double()
        length = wanted.norm(dim=2).clamp(min=torch.finfo(torch.float32).tiny)
        errors.append((ours.flatten(2).double() - wanted).norm(dim=2) / length)
    return torch.cat(errors, 1).nan_to_num(torch.inf, torch.inf)


def tolerances(usual: float, own_errors: Iterable[Tensor]) -> Tensor:
    """`own_errors` are those of the reference's runs with rounding. One that is not finite excuses nothing."""
    allowed = (_OWN_ERROR_FACTOR * errors.nan_to_num(0, 0) for errors in own_errors)
    return functools.reduce(torch.maximum, allowed, torch.tensor(usual))


def measure_output(value: str, actual: Tensor, exact: Tensor, rounded: Sequence[Tensor], dtype: torch.dtype) -> Measure:
    own_errors = (token_errors(values, exact) for values in rounded)
    return Measure(value, token_errors(actual, exact), tolerances(usual_tolerance(dtype), own_errors))


def measure_small_channels(
    value: str, actual: Tensor, exact: Tensor, rounded: Sequence[Tensor], layer_input: Tensor | None, dtype: torch.dtype
) -> Measure:
    """A layer's error in each channel, as a share of what the layer added there. All are [B,S,channels].

    Trained models carry a few channels that are thousands of times the rest. If [20000, 1, 1] comes out as
    [20000, 9, 9], the token is off by only 0.06% of its length.
    """
    added = exact.abs() if layer_input is None else (exact - layer_input).abs()
    typical = added.kthvalue(math.ceil(_TYPICAL_QUANTILE * added.shape[2]), dim=2, keepdim=True).values
    scales = added.maximum(typical.clamp(min=torch.finfo(torch.float32).tiny)).double()
    if layer_input is not None:
        scales = scales.maximum(_SHARE_FOR_PASSING_THROUGH * torch.maximum(exact.abs(), layer_input.abs()))

    def errors(values: Tensor) -> Tensor:
        return ((values - exact) / scales).square().mean(2).sqrt().nan_to_num(torch.inf, torch.inf)

    limits = tolerances(usual_tolerance(dtype), map(errors, rounded))
    return Measure(f"{value}, channel by channel", errors(actual), limits)


def measure_choice(chosen: Tensor, scores: Tensor, rounded: Sequence[Tensor], usual: float) -> Measure:
    """How far the scores of what a top-k chose fall short of the best ones. Rounding may explain that, on a near tie.

    `chosen` is [B,S,groups,k], and the scores are [B,S,groups,candidates]. One that is ruled out scores -inf.
    """
    best = scores.topk(chosen.shape[-1]).values
    taken = scores.gather(-1, chosen).sort(descending=True).values
    largest = best.nan_to_num(neginf=0).abs().flatten(2).amax(2).clamp(min=torch.finfo(torch.float32).tiny)
    shortfall = torch.where(best == taken, 0, best - taken).abs().flatten(2).amax(2) / largest
    noise = ((values - scores).nan_to_num(0, 0, 0).abs().flatten(2).amax(2) / largest for values in rounded)
    return Measure("a top-k choice", shortfall.nan_to_num(torch.inf, torch.inf), tolerances(usual, noise))
