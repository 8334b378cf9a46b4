"""The verdict on one step: one run of the reference and one of the other side, on the same inputs."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from mhc_graph_ops.compare import rule
from mhc_graph_ops.compare.differences import Bounds, Difference, judged_by_bounds, judged_by_tokens, summarise
from mhc_graph_ops.compare.divergence import SiteResult, first_divergence, site_errors
from mhc_graph_ops.compare.judging import Evidence, Judgement, judge
from mhc_graph_ops.compare.pairing import Pairing
from mhc_graph_ops.compare.precision import narrowest
from mhc_graph_ops.compare.probing import probe_sites
from mhc_graph_ops.compare.replay import Observation, own_differences
from mhc_graph_ops.compare.report import Comparison
from mhc_graph_ops.compare.subjects import Arrays

__all__ = ["Run", "compare_runs"]


@dataclasses.dataclass(frozen=True)
class Run:
    feeds: Arrays
    values: Arrays  # the outputs, and whatever else was watched


def compare_runs(pairing: Pairing, ours: Run, theirs: Run, bounds: Bounds | None, *, probe: bool) -> Comparison:
    """`ours.values` may be replaced. With `probe`, unfused sites are tried on faint streams too."""
    outputs = {
        name: theirs.values[their_name]
        for name, their_name in pairing.outputs.items()
        if name in ours.values and their_name in theirs.values
    }
    types = [pairing.reference.precision, *(array.dtype.name for array in outputs.values())]
    precision = narrowest(types if pairing.other is None else [*types, pairing.other.precision])
    skipped, missing = _uncompared(pairing, ours.values, outputs)

    observations = _observe(pairing, ours.values, theirs.values, outputs, precision)
    streams = [list(pairing.streams(seen)) for seen in observations]
    values = {name: array.reshape(ours.values[name].shape) for site in streams for _, name, array in site} | outputs
    faint = _probe(pairing, ours, theirs, observations) if probe and bounds is None else [[] for _ in observations]

    summaries = {name: summarise(name, ours.values[name], array) for name, array in values.items()}
    differences = dict(summaries)
    judgement = Judgement({}, {})
    if bounds is None:
        evidence = _evidence(pairing, ours.values, theirs.values, values, streams)
        judgement = judge(pairing.reference, ours.feeds, ours.values, evidence, precision)
        for name, found in judgement.values.items():
            differences[name] = judged_by_tokens(differences[name], found.errors, found.tolerances)
    else:
        for name, array in values.items():
            differences[name] = judged_by_bounds(differences[name], ours.values[name], array, bounds)

    wrong_choices = _wrong_choices(pairing, judgement)
    results = [
        SiteResult(
            seen,
            {port: differences[name] for port, name, _ in reversed(streams[index])},  # Pre's x, not Post's
            own_differences(seen),
            faint[index],
            [difference for site, difference in wrong_choices if site == index],
        )
        for index, seen in enumerate(observations)
    ]
    divergence = first_divergence(results)
    if divergence or wrong_choices:  # an output that only inherited the fault must not be shown as agreeing
        for name in set(outputs).intersection(judgement.drift):
            differences[name] = judged_by_tokens(
                summaries[name], judgement.drift[name].errors, judgement.drift[name].tolerances
            )
    judged = [differences[name] for name in outputs]
    outputs_agree = any(output.compared for output in judged) and not any(output.problem for output in judged)
    inside_agrees = bounds is not None or not (divergence or wrong_choices)
    return Comparison(
        passed=outputs_agree and inside_agrees and not missing,
        outputs=judged,
        skipped=skipped,
        missing=missing,
        precision=precision,
        near_ties=judgement.near_ties,
        wrong_choices=[difference for _, difference in wrong_choices],
        sites=[site_errors(index, result) for index, result in enumerate(results)],
        divergence=divergence,
        site_tolerance=rule.usual_tolerance(precision) if results and bounds is None else None,
    )


def _evidence(
    pairing: Pairing, ours: Arrays, theirs: Arrays, values: Arrays, streams: list[list[tuple[str, str, np.ndarray]]]
) -> Evidence:
    comparable = {name: array for name, array in values.items() if array.shape == ours[name].shape}
    seen = [(port, name, array) for site in streams for port, name, array in site if name in comparable]
    shapes = {name: array.shape for port, name, array in seen if port in ("x", "y")}
    shapes |= {name: ours[name].shape for name in pairing.stream_outputs()}
    return Evidence(
        comparable,
        streams={name for port, name, _ in seen if port == "y"},
        choices=pairing.chosen(ours, theirs),
        token_widths={name: math.prod(shape[-2:]) for name, shape in shapes.items()},
    )


def _uncompared(pairing: Pairing, ours: Arrays, outputs: Arrays) -> tuple[list[str], list[str]]:
    """Every output that is not compared, and those among them that the other side should have had."""
    their_names = [] if pairing.other is None else pairing.other.outputs
    only_theirs = [name for name in their_names if name not in pairing.outputs.values()]
    only_ours = [name for name in pairing.outputs if name not in outputs]
    return only_ours + only_theirs, [name for name in only_ours if name in ours and ours[name].size]


def _observe(pairing: Pairing, ours: Arrays, theirs: Arrays, outputs: Arrays, precision: str) -> list[Observation]:
    """No sites if they were matched by names that two exports share by chance, such as add_12.

    That shows as streams that are unrelated, between models whose outputs agree.
    """
    observations = pairing.observe(ours, theirs)
    by_name = [seen for seen in observations if seen.counterpart_pre is None]
    pairs = [
        (seen.at_counterpart[role], seen.at_site[role])
        for seen in by_name
        for role in seen.at_counterpart
        if role[1] in ("x", "y")
    ]
    if not any(a.size and rule.length_errors(a.ravel(), b.ravel()) > rule.MOST_EXCUSED for a, b in pairs):
        return observations
    usual = rule.usual_tolerance(precision)
    outputs_agree = all(
        array.shape == ours[name].shape and (rule.token_errors(array, ours[name]) <= usual).all()
        for name, array in outputs.items()
    )
    return [] if outputs_agree else observations


def _probe(pairing: Pairing, ours: Run, theirs: Run, observations: list[Observation]) -> list[list[Difference]]:
    if pairing.other is None:
        return []
    if pairing.reference_leads:
        return probe_sites(pairing.other, theirs.feeds, theirs.values, observations)
    return probe_sites(pairing.reference, ours.feeds, ours.values, observations)


def _wrong_choices(pairing: Pairing, judgement: Judgement) -> list[tuple[int | None, Difference]]:
    """Each with the index of the site that it lies in."""
    wrong = []
    for choice, found in judgement.choices.items():
        if found.is_wrong.any():
            summary = Difference(choice.node.name or str(choice.indices.name), None, found.errors.size)
            wrong.append((pairing.site_around(choice), judged_by_tokens(summary, found.errors, found.tolerances)))
    return wrong
