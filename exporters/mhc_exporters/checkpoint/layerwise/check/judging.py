"""How far each of a site's values is from PyTorch's, and how far it may be."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from mhc_exporters.checkpoint.layerwise.check.following import Choice, Expected
from mhc_exporters.checkpoint.layerwise.check.sections import Observed
from mhc_exporters.checkpoint.layerwise.check.texts import Text
from mhc_exporters.checkpoint.rounding import OWN_ERROR_FACTOR, token_errors, usual_tolerance

__all__ = ["Measure", "judge_site", "near_ties", "once_rounded", "sublayer_output"]

# Gates are float32 in a model of any type, and lie between 0 and 2.
_GATE_TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True)
class Measure:
    """The worst token's error in one value."""

    value: str
    error: float
    tolerance: float
    depends_on_rounding: bool = False  # if so, PyTorch's own error may justify a wider tolerance

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def judge_site(
    text: Text, observed: Observed, exact: Expected, rounded: Expected | None, dtype: torch.dtype
) -> Iterator[Measure]:
    """`rounded` is the same run of PyTorch with every result rounded to `dtype`, where that was made."""
    is_real = text.is_real
    ours = {role: text.unpadded(observed.values[role]) for role in exact.values}
    for role in ("h_post", "h_res"):
        yield Measure(role, _worst((ours[role] - exact.values[role]).abs()[is_real]), _GATE_TOLERANCE)
    yield once_rounded("h_in", ours["h_in"], exact.values["h_in"], is_real)
    for number, choice in enumerate(exact.choices):
        own = 0.0 if rounded is None else _worst(_gaps(choice, choice.scores, rounded.choices[number].scores)[is_real])
        tolerance = max(usual_tolerance(dtype) / 2, OWN_ERROR_FACTOR * own)
        yield Measure("a top-k choice", _worst(_gaps(choice, choice.best, choice.picked)[is_real]), tolerance, True)
    yield sublayer_output("h_out", ours["h_out"], exact.values["h_out"], rounded and rounded.values["h_out"], is_real)
    yield once_rounded("y", ours["y"], exact.values["y"], is_real)


def once_rounded(name: str, ours: Tensor, exact: Tensor, is_real: Tensor) -> Measure:
    """For a value that is computed in float32 and then rounded, and so may be off by one step of its type."""
    tolerance = max(torch.finfo(ours.dtype).eps, usual_tolerance(torch.float32))
    return Measure(name, _worst(token_errors(ours, exact.to(ours.dtype))[is_real]), tolerance)


def sublayer_output(name: str, ours: Tensor, exact: Tensor, rounded: Tensor | None, is_real: Tensor) -> Measure:
    own = 0.0 if rounded is None else _worst(token_errors(rounded, exact)[is_real])
    tolerance = usual_tolerance(ours.dtype)
    if own < torch.inf:
        tolerance = max(tolerance, OWN_ERROR_FACTOR * own)
    return Measure(name, _worst(token_errors(ours, exact)[is_real]), tolerance, depends_on_rounding=True)


def near_ties(text: Text, exact: Expected) -> int:
    """How many tokens picked something else than PyTorch did."""
    differs = torch.zeros_like(text.is_real)
    for choice in exact.choices:
        differs |= (choice.best != choice.picked).flatten(2).any(2)
    return int(differs[text.is_real].sum())


def _gaps(choice: Choice, first: Tensor, second: Tensor) -> Tensor:
    """Differences between scores, as shares of the token's largest. An entry that is masked on both sides has none."""
    largest = choice.scores.nan_to_num(neginf=0).abs().amax(3, keepdim=True)
    return torch.where(first == second, 0, (first - second).abs() / largest)


def _worst(errors: Tensor) -> float:
    return float(errors.nan_to_num(torch.inf, torch.inf).max())
