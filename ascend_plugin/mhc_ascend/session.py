"""Running a compiled model on Ascend NPUs, with the interface of the CPU's Session."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self, TypeGuard, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from mhc_ascend.shapes.settling import SettledShapes
from mhc_ascend.toolchain.compiled_model import CompiledModel, Gear, ModelMetadata
from mhc_ascend.toolchain.device import Device, count_devices
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import PathLike
from mhc_graph_ops.io.stages import is_staged, past_of, read_stages
from mhc_graph_ops.runtime.decoder import PADDING_ANYWHERE
from mhc_graph_ops.runtime.fixed_length import FixedLength
from mhc_graph_ops.runtime.runner import ArgumentInfo, Runner
from mhc_graph_ops.runtime.stages import Pipeline

__all__ = ["Session", "is_compiled"]

T = TypeVar("T")


def is_compiled(source: object) -> TypeGuard[PathLike]:
    """Whether `source` names an .om file, or a folder of compiled stages."""
    return isinstance(source, str | os.PathLike) and all(file.suffix == ".om" for file in _files(source))


def _files(path: PathLike) -> list[Path]:
    return [Path(str(file)) for file in read_stages(path).models] if is_staged(path) else [Path(path)]


class Session:
    """Runs an .om file, or a folder of compiled stages, on Ascend NPUs. Threads that call `run` take turns.

    `devices` has the number of an NPU for each stage, and a file is one stage. By default they are 0, 1, 2 and so on.
    `close`, or leaving a `with` block, frees the NPUs at once. Otherwise that waits for the garbage collector.
    """

    rank = 0

    def __init__(self, model: PathLike, *, devices: Sequence[int] | None = None) -> None:
        if not is_compiled(model):
            raise MhcError("The model is neither an .om file nor a folder of them. Compile it with `ascend compile`.")
        self.path = Path(model)
        files = _files(model)
        for file in files:
            if not file.is_file():
                raise MhcError(f"There is no file '{file}'. Name the output of `mhc-onnx ascend compile`.")
        with contextlib.ExitStack() as undo:
            stages = {}
            for file, index in zip(files, _choose_devices(devices, len(files)), strict=True):
                stages[file] = CompiledModel(file, undo.enter_context(contextlib.closing(Device(index))))
            self._stages = list(stages.values())
            self._runner = _join(self.path, stages)
            self.gears = _whole_gears(self._stages, self._runner)
            self._metadata = ModelMetadata(_infer_metadata(self._runner, self.gears))
            self._close = weakref.finalize(self, undo.pop_all().close)

    def get_inputs(self) -> list[ArgumentInfo]:
        """An axis that differs between gears, or has a range, is None."""
        return list(self._runner.get_inputs())

    def get_outputs(self) -> list[ArgumentInfo]:
        """A model with gears states the shapes of its largest."""
        return list(self._runner.get_outputs())

    def get_overridable_initializers(self) -> list[ArgumentInfo]:
        """There are none, since compiling makes a constant of an input's default."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def allowed_shapes(self) -> SettledShapes:
        """The sizes that each input's axes were compiled for, in a model without gears."""
        shapes = {name: shape for stage in self._stages for name, shape in stage.allowed_shapes().items()}
        return {value.name: shapes[value.name] for value in self.get_inputs()}

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, ArrayLike]) -> list[np.ndarray]:
        """As onnxruntime's `run`; None asks for every output. bfloat16 arrays are those of ml_dtypes."""
        return [np.asarray(output) for output in self.run_on_device(output_names, feeds)]

    def run_on_device(self, output_names: Sequence[str] | None, feeds: Mapping[str, ArrayLike]) -> list[ArrayLike]:
        """As `run`, but the outputs stay on the NPU. Feed them to a later run, or fetch one with `np.asarray`."""
        return self._runner.run(output_names, feeds)

    def broadcast(self, value: T) -> T:
        """`value` itself: one process drives all the NPUs."""
        return value

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _choose_devices(devices: Sequence[int] | None, stages: int) -> Sequence[int]:
    count = count_devices()
    if devices is None:
        if stages > count:
            raise MhcError(
                f"The model needs one NPU for each stage, which makes {stages}, and pyACL sees {count}. Check "
                "`npu-smi info` and ASCEND_RT_VISIBLE_DEVICES, or split the model into fewer stages."
            )
        return range(stages)
    is_list = isinstance(devices, Sequence) and all(isinstance(index, int) and 0 <= index < count for index in devices)
    if not is_list or len(devices) != stages:
        raise MhcError(
            f"devices is {devices!r}. Give a list of {stages}, one for each stage, of numbers below {count}."
        )
    return devices


def _join(path: Path, stages: Mapping[Path, CompiledModel]) -> Runner:
    if not is_staged(path):
        return stages[path]
    manifest = dataclasses.replace(read_stages(path), models=list(stages))
    return Pipeline(manifest, lambda file: stages[Path(str(file))])


def _whole_gears(stages: Sequence[CompiledModel], whole: Runner) -> list[Gear]:
    """The gears in terms of the whole model's inputs. Stages that were compiled together list theirs in one order."""
    names = {value.name for value in whole.get_inputs()}
    together = zip(*(stage.gears for stage in stages if stage.gears), strict=False)
    return [{name: shape for gear in gears for name, shape in gear.items() if name in names} for gears in together]


def _infer_metadata(runner: Runner, gears: Sequence[Gear]) -> dict[str, str]:
    """An .om keeps no metadata, but a fixed length shows in its shapes.

    The mask has a fixed size, each cache comes back as large as it went in, and a run takes one token or one chunk.
    """
    inputs = {value.name: list(value.shape) for value in runner.get_inputs()}
    caches = {past: list(value.shape) for value in runner.get_outputs() if (past := past_of(value.name))}
    if not caches or any(None in shape or inputs.get(name) != shape for name, shape in caches.items()):
        return {}
    match inputs.get("attention_mask"), inputs.get("position_ids"):
        case [_, int(max_length)], [_, tokens]:
            step_sizes = {gear["position_ids"][1] for gear in gears} if tokens is None else {tokens}
        case _:
            return {}
    if 1 not in step_sizes or len(step_sizes) > 2:
        return {}
    chunk_size = max(size for size in step_sizes if isinstance(size, int))
    # Only a model that skips padding can be given a fixed length.
    return dict([PADDING_ANYWHERE]) | FixedLength(max_length, chunk_size).as_metadata()
