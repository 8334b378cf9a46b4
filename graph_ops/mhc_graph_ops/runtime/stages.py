"""Runs the stages of a split model one after another, as if they were the whole model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io.stages import Stages, check_wiring
from mhc_graph_ops.runtime.runner import Metadata, Runner

__all__ = ["Argument", "OpenStage", "Pipeline", "Signature", "Wiring", "require_inputs"]


@dataclasses.dataclass(frozen=True)
class Argument:
    """An input or output. Unlike onnxruntime's NodeArg, whose fields it has, it can be sent to another process."""

    name: str
    type: str
    shape: list[int | str | None]


OpenStage = Callable[[Path | ir.Model], Runner]


def require_inputs(inputs: Iterable[Argument], feeds: Collection[str]) -> None:
    # An optional input may be left out.
    missing = [value.name for value in inputs if value.name not in feeds and not value.type.startswith("optional")]
    if missing:
        raise MhcError(f"These inputs are missing: {', '.join(sorted(missing))}. Add them to the feeds.")


@dataclasses.dataclass(frozen=True)
class Signature:
    inputs: list[Argument]
    defaults: list[Argument]  # the inputs that may be left out
    outputs: list[Argument]

    @classmethod
    def of(cls, runner: Runner) -> Signature:
        sides = (runner.get_inputs(), runner.get_overridable_initializers(), runner.get_outputs())
        return cls(*([Argument(value.name, value.type, list(value.shape)) for value in side] for side in sides))

    @property
    def reads(self) -> list[str]:
        return [value.name for value in self.inputs + self.defaults]

    @property
    def writes(self) -> list[str]:
        return [value.name for value in self.outputs]


class Wiring:
    """The names that each stage reads and writes, and the signature of the whole model."""

    def __init__(self, stages: Stages, signatures: Sequence[Signature]) -> None:
        self.reads = [signature.reads for signature in signatures]
        self.writes = [signature.writes for signature in signatures]
        check_wiring(stages, self.reads, self.writes)
        self.whole = Signature(
            _in_order(stages.inputs, [signature.inputs for signature in signatures]),
            _in_order(stages.inputs, [signature.defaults for signature in signatures]),
            _in_order(stages.outputs, [signature.outputs for signature in signatures]),
        )
        # What each stage takes from earlier ones.
        self.carried = [set(names).difference(stages.inputs) for names in self.reads]

    def check_names(self, output_names: Iterable[str], feeds: Iterable[str]) -> None:
        for name in sorted(set(feeds).difference(self.whole.reads)):
            raise MhcError(f"The model has no input '{name}'. Leave it out of the feeds.")
        for name in sorted(set(output_names).difference(self.whole.writes)):
            raise MhcError(f"The model has no output '{name}'. Ask for those that get_outputs lists.")

    def plan(self, output_names: Iterable[str]) -> list[list[str]]:
        """For each stage, the outputs that it must compute. A stage with none need not run."""
        wanted = set(output_names)
        plan = []
        for index in reversed(range(len(self.writes))):
            names = [name for name in self.writes[index] if name in wanted]
            if names:
                wanted |= self.carried[index]
            plan.append(names)
        return plan[::-1]

    def run_stage(self, index: int, stage: Runner, names: list[str], values: Mapping[str, Any]) -> dict[str, Any]:
        feeds = {name: values[name] for name in self.reads[index] if name in values}
        return dict(zip(names, stage.run(names, feeds), strict=True))


def _in_order(names: Sequence[str], lists: Iterable[list[Argument]]) -> list[Argument]:
    by_name = {value.name: value for values in lists for value in values}
    return [by_name[name] for name in names if name in by_name]


class Pipeline:
    """All the stages, in this process."""

    def __init__(self, stages: Stages, open_stage: OpenStage) -> None:
        self._stages = [open_stage(model) for model in stages.models]
        self._wiring = Wiring(stages, [Signature.of(stage) for stage in self._stages])

    def get_inputs(self) -> list[Argument]:
        return list(self._wiring.whole.inputs)

    def get_overridable_initializers(self) -> list[Argument]:
        return list(self._wiring.whole.defaults)

    def get_outputs(self) -> list[Argument]:
        return list(self._wiring.whole.outputs)

    def get_modelmeta(self) -> Metadata:
        return self._stages[0].get_modelmeta()  # every stage has that of the whole model

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        wiring = self._wiring
        wanted = list(output_names or wiring.whole.writes)
        require_inputs(wiring.whole.inputs, feeds)
        wiring.check_names(wanted, feeds)
        values = dict(feeds)
        for index, names in enumerate(wiring.plan(wanted)):
            if names:
                values |= wiring.run_stage(index, self._stages[index], names, values)
            # Otherwise the streams of every cut would be held at once.
            for name in wiring.carried[index].difference(wanted, *wiring.carried[index + 1 :]):
                values.pop(name, None)
        return [values[name] for name in wanted]
