"""Finds the first site at which two runs part, and what is to blame."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from mhc_graph_ops.compare.differences import Difference
from mhc_graph_ops.compare.replay import Observation, changes
from mhc_graph_ops.compare.report import Cause, Divergence, SiteErrors

__all__ = ["SiteResult", "first_divergence", "site_errors"]


@dataclasses.dataclass(frozen=True)
class SiteResult:
    seen: Observation
    streams: Mapping[str, Difference]  # by port: x, h_in, h_out and y
    own: Sequence[Difference]  # from the replay
    faint: Sequence[Difference] = ()  # from the replay on faint streams
    wrong_choices: Sequence[Difference] = ()  # in its sublayer


def site_errors(index: int, result: SiteResult) -> SiteErrors:
    def error(port: str) -> float | None:
        return result.streams[port].relative_error if port in result.streams else None

    own = max((difference.relative_error for difference in result.own), default=None)
    return SiteErrors(index, result.seen.site.name, error("x"), error("h_in"), error("h_out"), error("y"), own)


def first_divergence(results: Sequence[SiteResult]) -> Divergence | None:
    for index, result in enumerate(results):
        if blame := _blame(result):
            return Divergence(index, result.seen.site.name, *blame)
    return None


def _blame(result: SiteResult) -> tuple[Cause, str] | None:
    parted = {port for port, difference in result.streams.items() if difference.problem}
    if "x" in parted:
        return "before", "The cause lies before it: the streams already differ when they arrive."
    if fault := _own_fault(result, parted):
        return "site", f"The site itself is the cause: {fault}, while the streams that arrive agree."
    if result.wrong_choices:
        name = result.wrong_choices[0].name
        return "sublayer", f"Its sublayer is the cause: '{name}' chooses otherwise, and not on a near tie."
    if not parted:
        return None
    if "h_out" in parted and "h_in" not in parted:
        return "sublayer", "Its sublayer is the cause: h_in agrees, and h_out does not."
    if not result.own:
        return "unknown", "The cause cannot be told: the two models do not share the names of its inputs."
    return "site", "The site itself is the cause: its results differ, while the streams that arrive agree."


def _own_fault(result: SiteResult, parted: Collection[str]) -> str | None:
    weights, attributes = changes(result.seen)
    can_fail = result.seen.is_conclusive or bool(parted)
    wrong = [difference.name for difference in result.own if difference.problem and can_fail]
    if attributes or (weights and (wrong or parted)):
        return _differ(weights + attributes)
    if wrong:
        gates = [name for name in wrong if name not in ("h_in", "y")]
        return _differ(list(dict.fromkeys(gates or wrong)))
    if any(difference.problem for difference in result.faint):
        return "its gates differ on faint streams, as they would with another norm_eps"
    return None


def _differ(names: list[str]) -> str:
    return f"its {' and '.join(names)} differ{'s' * (len(names) == 1)}"
