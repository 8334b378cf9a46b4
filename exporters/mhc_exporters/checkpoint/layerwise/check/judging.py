"""How far each of a site's values is from PyTorch's, and how far it may be."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from mhc_exporters.checkpoint.layerwise.check.following import Expected
from mhc_exporters.checkpoint.layerwise.check.sections import Observed
from mhc_exporters.checkpoint.layerwise.check.texts import Text
from mhc_exporters.checkpoint.measures import (
    Measure,
    measure_choice,
    measure_gate,
    measure_output,
    measure_weighted_sum,
)
from mhc_exporters.checkpoint.report import Check

__all__ = ["WorstToken", "judge_site", "may_be_rounding", "summarise", "worst_token"]


@dataclasses.dataclass(frozen=True)
class WorstToken:
    """The token that is nearest to failing in one value, or farthest past it."""

    value: str
    error: float
    tolerance: float
    depends_on_rounding: bool  # if so, PyTorch's own error may justify a wider tolerance
    near_ties: int = 0

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def worst_token(measure: Measure, text: Text, where: str, *, depends_on_rounding: bool = False) -> WorstToken:
    errors = measure.errors[text.is_real].nan_to_num(torch.inf, torch.inf)
    tolerances = measure.tolerances.expand_as(measure.errors)[text.is_real]
    worst = (errors / tolerances).argmax()
    return WorstToken(f"{measure.value} ({where})", float(errors[worst]), float(tolerances[worst]), depends_on_rounding)


def judge_site(
    text: Text, where: str, observed: Observed, exact: Expected, rounded: Sequence[Expected]
) -> Iterator[WorstToken]:
    """In the order in which the values are computed. `rounded` are runs of PyTorch under Rounding, if any were made."""
    ours = {role: text.unpadded(observed.values[role]) for role in exact.values}
    dtype = ours["h_out"].dtype
    for role in ("h_post", "h_res"):
        for measure in measure_gate(role, ours[role], exact.values[role], is_sinkhorn=role == "h_res"):
            yield worst_token(measure, text, where)
    yield worst_token(measure_weighted_sum("h_in", ours["h_in"], exact.values["h_in"]), text, where)

    for number, choice in enumerate(exact.choices):
        noisy = [run.choices[number].scores for run in rounded]
        measure = measure_choice(choice.chosen, choice.scores, noisy, dtype)
        near_ties = (measure.errors > 0) & (measure.errors <= measure.tolerances) & text.is_real
        worst = worst_token(measure, text, where, depends_on_rounding=True)
        yield dataclasses.replace(worst, near_ties=int(near_ties.sum()))

    noisy = [run.values["h_out"] for run in rounded]
    measure = measure_output("h_out", ours["h_out"], exact.values["h_out"], noisy, dtype)
    yield worst_token(measure, text, where, depends_on_rounding=True)
    yield worst_token(measure_weighted_sum("y", ours["y"], exact.values["y"]), text, where)


def may_be_rounding(found: Sequence[WorstToken]) -> bool:
    """Whether it is worth more runs of PyTorch, to see how far rounding alone moves the values that failed."""
    failed = [worst for worst in found if not worst.passed]
    return bool(failed) and all(worst.depends_on_rounding and worst.error < torch.inf for worst in failed)


def summarise(name: str, found: Sequence[WorstToken], tokens: int) -> Check:
    """Names the first value that failed, since later ones may only follow from it, or else the nearest to failing."""
    nearest = max(found, key=lambda worst: worst.error / worst.tolerance)
    shown = next((worst for worst in found if not worst.passed), nearest)
    near_ties = sum(worst.near_ties for worst in found)
    return Check(name, shown.value, tokens, shown.error, shown.tolerance, shown.passed, near_ties)
