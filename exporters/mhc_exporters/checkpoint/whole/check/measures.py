"""Errors token by token, each beside its tolerance."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mhc_exporters.checkpoint.rounding import OWN_ERROR_FACTOR, token_errors, usual_tolerance

__all__ = ["Measure", "measure_choice", "measure_output", "measure_small_channels", "tolerances"]

# The usual tolerance is for a sublayer's many roundings. What only passes through a layer is rounded a few times.
_SHARE_FOR_PASSING_THROUGH = 0.25
_TYPICAL_QUANTILE = 0.75


@dataclasses.dataclass(frozen=True)
class Measure:
    value: str  # what was compared, in the report's words
    errors: Tensor  # [1,tokens]
    tolerances: Tensor


def tolerances(usual: float, own_errors: Iterable[Tensor]) -> Tensor:
    """`own_errors` are those of the reference's runs with rounding. One that is not finite excuses nothing."""
    return (OWN_ERROR_FACTOR * torch.stack(list(own_errors)).nan_to_num(0, 0).amax(0)).clamp(min=usual)


def measure_output(value: str, actual: Tensor, exact: Tensor, rounded: Sequence[Tensor], dtype: torch.dtype) -> Measure:
    own_errors = (token_errors(values, exact) for values in rounded)
    return Measure(value, token_errors(actual, exact), tolerances(usual_tolerance(dtype), own_errors))


def measure_small_channels(
    actual: Tensor, exact: Tensor, rounded: Sequence[Tensor], layer_input: Tensor, dtype: torch.dtype
) -> Measure:
    """A layer's error in each channel, as a share of what the layer added there. All are [1,L,channels].

    Trained models carry a few channels that are thousands of times the rest. If [20000, 1, 1] comes out as
    [20000, 9, 9], the token is off by only 0.06% of its length.
    """
    added = (exact - layer_input).abs()
    typical = added.quantile(_TYPICAL_QUANTILE, dim=2, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    passing_through = _SHARE_FOR_PASSING_THROUGH * torch.maximum(exact.abs(), layer_input.abs())
    scales = added.maximum(typical).maximum(passing_through).double()

    def errors(values: Tensor) -> Tensor:
        return ((values - exact) / scales).square().mean(2).sqrt().nan_to_num(torch.inf, torch.inf)

    limits = tolerances(usual_tolerance(dtype), map(errors, rounded))
    return Measure("output, channel by channel", errors(actual), limits)


def measure_choice(chosen: Tensor, scores: Tensor, rounded: Sequence[Tensor], dtype: torch.dtype) -> Measure:
    """How far the chosen experts' scores fall short of the best ones. Rounding may explain that, on a near tie.

    `chosen` is [1,L,groups,k], and the scores are [1,L,groups,experts].
    """
    best = scores.topk(chosen.shape[-1]).values
    taken = scores.gather(-1, chosen).sort(descending=True).values
    largest = best.abs().flatten(2).amax(2).clamp(min=torch.finfo(torch.float32).tiny)
    shortfall = (best - taken).abs().flatten(2).amax(2) / largest
    # An expert that is ruled out has a score of -inf in both.
    noise = ((values - scores).nan_to_num(0, 0, 0).abs().flatten(2).amax(2) / largest for values in rounded)
    errors = shortfall.nan_to_num(torch.inf, torch.inf)
    return Measure("choice of experts", errors, tolerances(torch.finfo(dtype).eps, noise))
