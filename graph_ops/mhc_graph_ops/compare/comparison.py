"""Runs two models on the same inputs, or one model beside outputs that it is given, and reports how they differ."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mhc_graph_ops.compare import feeding
from mhc_graph_ops.compare.differences import Bounds, Difference
from mhc_graph_ops.compare.pairing import Pairing
from mhc_graph_ops.compare.plot import check_can_plot, save_plot
from mhc_graph_ops.compare.report import Comparison
from mhc_graph_ops.compare.saved_outputs import check_exists, read_saved_outputs
from mhc_graph_ops.compare.step import Run, compare_runs
from mhc_graph_ops.compare.subjects import Subject, run_by_name
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import ModelSource, PathLike, model_files
from mhc_graph_ops.runtime.inputs import (
    Inputs,
    InputShapes,
    continuations,
    input_files,
    input_sources,
    make_inputs,
    read_inputs,
)
from mhc_graph_ops.runtime.runner import Runner

__all__ = ["compare"]


def compare(
    a: ModelSource | Runner,
    b: ModelSource | Runner | None = None,
    *,
    against: PathLike | Mapping[str, np.ndarray] | None = None,
    inputs: Mapping[str, np.ndarray] | PathLike | Sequence[PathLike] = (),
    input_shapes: InputShapes | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    plot: PathLike | None = None,
) -> Comparison:
    """Compares model `a`, the reference, with model `b` or with the outputs in `against`.

    A model may be an open session, or a folder of stages, which all run in this process. `against` is a folder, an
    .npz, or arrays by name. `inputs` are arrays by name, or files as `run` takes them; the others are generated.
    `atol` and `rtol` replace the rule for "agrees", and judge the outputs alone. `plot` names a picture to draw.
    """
    if (b is None) == (against is None):
        raise MhcError("Give either a second model or the saved outputs to compare against, and not both.")
    bounds = Bounds.given(atol, rtol)
    files = input_sources(inputs)
    if plot is not None:
        check_can_plot(plot, input_files(files))
    pairing = _pair(Subject(a, threads), None if b is None else Subject(b, threads))
    if plot is not None and pairing.other is not None:
        check_can_plot(plot, [*model_files(a, pairing.reference.model), *model_files(b, pairing.other.model)])
    given = inputs if isinstance(inputs, Mapping) else read_inputs(pairing.reference.model, files)
    if against is None:
        report = _compare_models(pairing, given, input_shapes, bounds, seed)
    else:
        report = _compare_with_outputs(pairing, against, given, input_shapes, bounds, seed)
    if plot is not None:
        save_plot(report, plot)
    return report


def _pair(first: Subject, second: Subject | None) -> Pairing:
    """The rule runs the reference again, with edits. An open session cannot be edited, so it takes the other part."""
    if second is not None and second.has_graph and not first.has_graph and set(first.outputs) == set(second.outputs):
        return Pairing(second, first)
    return Pairing(first, second)


def _compare_with_outputs(
    pairing: Pairing,
    against: PathLike | Mapping[str, np.ndarray],
    given: Mapping[str, np.ndarray],
    shapes: InputShapes | None,
    bounds: Bounds | None,
    seed: int,
) -> Comparison:
    if not isinstance(against, Mapping):
        check_exists(against)
    reference = pairing.reference
    runner = reference.open(pairing.watched(reference))
    feeds = make_inputs(reference.model, given, shapes, seed, runner)
    ours = Run(feeds.arrays, run_by_name(runner, feeds.arrays))
    del runner
    if isinstance(against, Mapping):
        theirs = {name: np.asarray(array) for name, array in against.items()}
        files: dict[str, Path] = {}
    else:
        outputs = {name: ours.values[name] for name in reference.outputs if name in ours.values}
        theirs, files = read_saved_outputs(against, outputs)
        del outputs
    report = compare_runs(pairing, ours, Run({}, theirs), bounds, probe=False)
    untried = feeding.untried([feeds.arrays])
    return dataclasses.replace(report, generated=feeds.generated, axes=feeds.axes, untried=untried, files=files)


@dataclasses.dataclass(frozen=True)
class _ReferenceRun:
    our_inputs: Inputs
    their_inputs: Inputs
    ours: Run


def _compare_models(
    pairing: Pairing, given: Mapping[str, np.ndarray], shapes: InputShapes | None, bounds: Bounds | None, seed: int
) -> Comparison:
    """The two are opened one after the other, so that only one has its weights in memory."""
    assert pairing.other is not None
    steps = _run_reference(pairing, given, shapes, seed)
    runner = pairing.other.open(pairing.watched(pairing.other))
    their_runs = _run_other(runner, steps)
    del runner

    reports: list[Comparison] = []
    for name, step in steps.items():
        theirs = their_runs.pop(name)
        if isinstance(theirs, Run):
            report = compare_runs(pairing, step.ours, theirs, bounds, probe=not reports)
        else:
            report = Comparison(False, [Difference(output, str(theirs)) for output in pairing.outputs], [], [])
        generated = step.our_inputs.generated + step.their_inputs.generated
        axes = step.their_inputs.axes | step.our_inputs.axes
        reports.append(dataclasses.replace(report, step=name, generated=generated, axes=axes))
        if not report.passed:
            break
    return dataclasses.replace(
        reports[0] if reports[-1].passed else reports[-1],
        steps=[report.step for report in reports],
        near_ties=sum(report.near_ties for report in reports),
        untried=feeding.untried([step.ours.feeds | step.their_inputs.arrays for step in steps.values()]),
    )


def _run_reference(
    pairing: Pairing, given: Mapping[str, np.ndarray], shapes: InputShapes | None, seed: int
) -> dict[str, _ReferenceRun]:
    """Runs it on the inputs, and then on what those leave untried: a second row, and a cache that is not empty."""
    assert pairing.other is not None
    model = pairing.reference.model
    other = pairing.other.model
    are_sizes_free = not given and not shapes
    if are_sizes_free:
        shapes = feeding.fixed_shapes(model, other)
    runner = pairing.reference.open(pairing.watched(pairing.reference))
    first = make_inputs(model, given, shapes, seed, runner)

    def run(inputs: Inputs) -> _ReferenceRun:
        their_inputs = feeding.for_other(inputs, other, seed)
        feeds = feeding.rounded_for(inputs.arrays, their_inputs.arrays)
        return _ReferenceRun(inputs, their_inputs, Run(feeds, run_by_name(runner, feeds)))

    first_step = run(first)
    later = {}
    # Some models take only one row, one token after a past, or few positions. The report names the steps that ran.
    with contextlib.suppress(MhcError):
        batched = make_inputs(model, None, feeding.two_rows(model, first), seed, runner) if are_sizes_free else first
        if batched.axes != first.axes and feeding.can_take(other, batched):
            later["a batch of two"] = run(batched)
    with contextlib.suppress(MhcError):
        prompt = later["a batch of two"].our_inputs if later else first
        for name, inputs in continuations(model, prompt, seed, runner).items():
            if feeding.can_take(other, inputs):
                later[name] = run(inputs)
    return {"the first inputs" if later else "the inputs": first_step} | later


def _run_other(runner: Runner, steps: Mapping[str, _ReferenceRun]) -> dict[str, Run | MhcError]:
    """Failing on the first inputs is the user's to mend. Failing to decode, where the reference can, is a verdict."""
    runs: dict[str, Run | MhcError] = {}
    for name, step in steps.items():
        try:
            runs[name] = Run(step.their_inputs.arrays, run_by_name(runner, step.their_inputs.arrays))
        except MhcError as error:
            if not runs:
                raise
            runs[name] = error
    return runs
