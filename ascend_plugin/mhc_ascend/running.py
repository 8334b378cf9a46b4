"""`run`, `generate` and `compare`, made to take a compiled model as well.

Each opens the .om and hands the session to the CPU's command. A compiled model takes only certain shapes, so inputs
that the user leaves to be generated are chosen among those. The same goes for an ONNX model of fixed length.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import onnx_ir as ir

from mhc_ascend.session import Session, is_compiled
from mhc_ascend.shapes.fixing import FixLengthPass
from mhc_ascend.shapes.trial_inputs import choose_shapes, fixed_length_inputs
from mhc_graph_ops.commands import generate as generating
from mhc_graph_ops.commands import run as running
from mhc_graph_ops.commands.opening import open_session
from mhc_graph_ops.compare import Comparison, comparison
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import ModelSource
from mhc_graph_ops.io.text_files import text_folder
from mhc_graph_ops.passes.splitting import load_whole
from mhc_graph_ops.progress import progress
from mhc_graph_ops.runtime.fixed_length import FixedLength, may_have_fixed_length
from mhc_graph_ops.runtime.inputs import DEFAULT_LENGTH, required_inputs
from mhc_graph_ops.runtime.runner import Runner
from mhc_graph_ops.runtime.signature import signature_model

__all__ = ["compare", "generate", "run"]

_Command = TypeVar("_Command", bound=Callable[..., object])
_Model = ModelSource | Runner
_Options = dict[str, Any]  # keyword arguments of the CPU's command


def _standing_for(command: _Command) -> Callable[[Callable[..., object]], _Command]:
    """Gives a function the signature and the docstring of `command`."""
    return lambda function: cast(_Command, functools.wraps(command)(function))


@_standing_for(running.run)
def run(model: _Model, **options: Any) -> running.RunReport:
    _refuse_threads(model, options)
    with _opened(model) as opened:
        if not _limits_shapes(opened) or _has_own_inputs(options):
            return running.run(opened, **options)
        report = running.run(opened, **options | _first_trial(opened, options))
    return dataclasses.replace(report, generated=[array.name for array in report.inputs])


@_standing_for(generating.generate)
def generate(model: _Model, prompt: str, **options: Any) -> generating.GenerateReport:
    _refuse_threads(model, options)
    with _opened(model) as opened:
        if isinstance(opened, Session) and options.get("tokenizer") is None:
            options["tokenizer"] = text_folder(opened.path)
        return generating.generate(opened, prompt, **options)


@_standing_for(comparison.compare)
def compare(a: _Model, b: _Model | None = None, **options: Any) -> Comparison:
    with contextlib.ExitStack() as sessions:
        first = sessions.enter_context(_opened(a))
        second = None if b is None else sessions.enter_context(_opened(b))
        if not any(map(_limits_shapes, (first, second))):
            return comparison.compare(first, second, **options)
        if second is not None:
            return _compare_in_compiled_shapes(_loaded(first), _loaded(second), options)
        if _has_own_inputs(options):
            return comparison.compare(first, **options)
        trial = _first_trial(first, options)
        report = comparison.compare(first, **options | trial)
    return dataclasses.replace(report, generated=list(trial.get("inputs", report.generated)))


@contextlib.contextmanager
def _opened(model: _Model) -> Iterator[_Model]:
    """Any model but a compiled one is left as it is."""
    if not is_compiled(model):
        yield model
        return
    with progress("Loading the model"):
        session = Session(model)
    with session:
        yield session


def _refuse_threads(model: _Model, options: _Options) -> None:
    if is_compiled(model) and options.get("threads") is not None:
        raise MhcError("A compiled model runs on the NPU, and not on CPU threads. Leave out `threads`.")


def _limits_shapes(model: _Model | None) -> bool:
    return isinstance(model, Session) or may_have_fixed_length(model)


def _first_trial(model: _Model, options: _Options) -> _Options:
    """What `run` feeds, and so what saved outputs must have come from."""
    loaded = _loaded(model)
    graph = signature_model(loaded) if isinstance(loaded, Runner) else loaded
    return next(iter(_trials(graph, open_session(loaded, None), options.get("seed", 0)).values()))


def _has_own_inputs(options: _Options) -> bool:
    return bool(options.get("inputs") or options.get("input_shapes"))


def _loaded(side: _Model) -> ir.Model | Runner:
    return side if isinstance(side, Runner) else load_whole(side)


def _share_length(models: Sequence[ir.Model], sides: Sequence[ir.Model | Runner]) -> None:
    """Caches that grow have other shapes than fixed ones, so a model is fixed as the other side was."""
    lengths = [FixedLength.read(model.metadata_props) for model in models]
    for model, length, other, other_length in zip(models, lengths, sides[::-1], lengths[::-1], strict=True):
        if length is not None and other_length is None and isinstance(other, ir.Model):
            rows = next(iter(model.graph.inputs[0].shape or []), None)
            FixLengthPass(length, rows if isinstance(rows, int) else 1)(other)


def _compare_in_compiled_shapes(first: ir.Model | Runner, second: ir.Model | Runner, options: _Options) -> Comparison:
    reference, other = (signature_model(side) if isinstance(side, Runner) else side for side in (first, second))
    _share_length((reference, other), (first, second))
    if _has_own_inputs(options) or set(required_inputs(reference)) != set(required_inputs(other)):
        return comparison.compare(first, second, **options)
    compiled = next((side for side in (second, first) if isinstance(side, Session)), None)
    trials = _trials(reference, compiled or open_session(first, None), options.get("seed", 0))
    reports = []
    for step, trial in trials.items():
        report = comparison.compare(first, second, **options | trial)
        reports.append(dataclasses.replace(report, step=step or report.step, steps=[step] if step else report.steps))
        if not report.passed:
            break
    return dataclasses.replace(
        reports[0] if reports[-1].passed else reports[-1],
        generated=list(required_inputs(reference)),
        steps=[step for report in reports for step in report.steps],
        near_ties=sum(report.near_ties for report in reports),
    )


def _trials(model: ir.Model, runner: Runner, seed: int) -> dict[str, _Options]:
    """Inputs or shapes that reach each kind of code that ATC compiles, by description."""
    length = FixedLength.read(runner.get_modelmeta().custom_metadata_map)
    if length is not None:
        return {
            _describe(tokens): {"inputs": fixed_length_inputs(model, runner, length, tokens, seed)}
            for tokens in length.step_sizes
        }
    if not isinstance(runner, Session):
        return {"": {}}
    shapes: Mapping[str, Mapping[str, object]]
    if runner.gears:
        fixed = {value.name: tuple(value.shape) for value in runner.get_inputs()}
        numbers = dict.fromkeys([1, len(runner.gears)])
        shapes = {f"gear {number}": fixed | runner.gears[number - 1] for number in numbers}
    else:
        allowed = runner.allowed_shapes()
        several = choose_shapes(model, allowed, DEFAULT_LENGTH)
        single = choose_shapes(model, allowed, 1)
        shapes = {"": several} if several == single else {"several tokens": several, _describe(1): single}
    return {step: {"input_shapes": chosen} for step, chosen in shapes.items()}


def _describe(tokens: int) -> str:
    return "decoding one token" if tokens == 1 else f"a chunk of {tokens} tokens"
