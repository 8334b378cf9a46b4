"""Inputs and CPU outputs with which to test a compiled model on an NPU, for those who use ais_bench."""

from __future__ import annotations

import dataclasses
import itertools
import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from mhc_ascend.shapes.planning import ShapePlan, plan_shapes
from mhc_ascend.shapes.settling import GivenShapes
from mhc_ascend.shapes.trial_inputs import choose_shapes, fixed_length_inputs
from mhc_ascend.toolchain.ais_bench import AisBenchRun
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import refuse_overwriting
from mhc_graph_ops.io.saving import writing
from mhc_graph_ops.io.tensor_files import save_arrays
from mhc_graph_ops.progress import progress
from mhc_graph_ops.runtime.fixed_length import FixedLength
from mhc_graph_ops.runtime.inputs import make_inputs
from mhc_graph_ops.runtime.session import Session

__all__ = ["CpuRun", "ReferenceData", "check_folder", "run_on_cpu", "write_reference_data"]

_INPUTS = "inputs"
_EXPECTED = "expected"
_RESULTS = "npu"


@dataclasses.dataclass(frozen=True)
class ReferenceData:
    inputs: list[Path]  # raw, in the model's order
    expected: list[Path]
    ais_bench: list[str] | None  # the command that runs the compiled model on them
    why_no_ais_bench: str | None
    earlier: Path | None  # where an earlier run's files were moved to


@dataclasses.dataclass(frozen=True)
class CpuRun:
    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    plan: ShapePlan


def check_folder(folder: Path, keep: Sequence[Path], compiled: Path) -> None:
    """Refuses, before hours of compiling, a folder that cannot be written, or in which a model's file would move."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise MhcError(f"Cannot write test data in '{folder}'. Name a folder that you can write to.")
    replaced = [folder / name for name in (_INPUTS, _EXPECTED, _RESULTS)]
    refuse_overwriting(replaced, keep)
    for path in replaced:
        if Path(os.path.realpath(compiled)).is_relative_to(os.path.realpath(path)):
            raise MhcError(
                f"The test data needs '{path}' for itself, so '{compiled}' cannot go there. Name another output."
            )


def run_on_cpu(model: ir.Model, given: GivenShapes, gears: str | None) -> CpuRun:
    """The inputs' shapes are among those that the model is compiled for: with gears, the first."""
    (plan,) = plan_shapes([model], given, gears)
    length = FixedLength.read(model.metadata_props)
    with progress("Running the model on CPU"):
        session = Session(model)
        if length is None:
            shapes = choose_shapes(model, plan.in_gear(0) if plan.gears else plan.shapes)
            inputs = make_inputs(model, shapes=shapes, runner=session).arrays
        else:
            inputs = fixed_length_inputs(model, session, length, length.chunk_size, seed=0)
        results = session.run(None, inputs)
    names = [str(value.name) for value in model.graph.outputs]
    return CpuRun(inputs, dict(zip(names, results, strict=True)), plan)


def write_reference_data(
    run: CpuRun, folder: Path, compiled: Path, model_bytes: int, renamed: Mapping[str, str]
) -> ReferenceData:
    """The files have the model's own names, and the command has those of the ATC copy, which `renamed` gives."""
    with writing(folder):
        earlier = _set_earlier_files_aside(folder)
        save_arrays(run.inputs, folder / _INPUTS)  # for `mhc-onnx compare`
        input_files = list(save_arrays(run.inputs, folder / _INPUTS, raw=True).values())
        expected = list(save_arrays(run.outputs, folder / _EXPECTED, raw=True).values())
        for file in input_files:  # ais_bench refuses a file that others can write to
            file.chmod(file.stat().st_mode & ~(stat.S_IWGRP | stat.S_IWOTH))
    plan = run.plan
    is_fixed = all(size.is_fixed for shape in plan.shapes.values() for size in shape)
    bench = AisBenchRun(
        compiled,
        model_bytes,
        [file.absolute() for file in input_files],
        folder.absolute() / _RESULTS,
        {renamed.get(name, name): array for name, array in run.inputs.items()},
        run.outputs,
        "gears" if plan.gears else "fixed" if is_fixed else "ranges",
        list(plan.stated_shapes(renamed)),
    )
    obstacle = next(bench.obstacles(), None)
    if obstacle is None:
        return ReferenceData(input_files, expected, bench.command(), None, earlier)
    return ReferenceData(input_files, expected, None, f"ais_bench takes no {obstacle}.", earlier)


def _set_earlier_files_aside(folder: Path) -> Path | None:
    """An earlier NPU run would pass for one of this model. It may have taken hours, so it is kept, with its inputs."""
    found = [name for name in (_INPUTS, _EXPECTED, _RESULTS) if os.path.lexists(folder / name)]
    if not found:
        return None
    candidates = (folder / f"earlier-{number}" for number in itertools.count(1))
    aside = next(path for path in candidates if not os.path.lexists(path))
    aside.mkdir()
    for name in found:
        (folder / name).rename(aside / name)
    return aside
