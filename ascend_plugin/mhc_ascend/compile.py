"""What `ascend compile` does: from a model, or a folder of stages, to .om files that hold the vendor's operators."""

from __future__ import annotations

import collections
import dataclasses
import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from mhc_ascend.atc_job import LOG, PLUGIN, AtcJob
from mhc_ascend.chips.names import Chip, find_chip
from mhc_ascend.delivery import FileDelivery, FolderDelivery, deliver_file
from mhc_ascend.device_memory import MemoryEstimate, estimate_memory
from mhc_ascend.prepare import Options, Report, adapt
from mhc_ascend.reference_data import ReferenceData, check_folder, run_on_cpu, write_reference_data
from mhc_ascend.shapes.fixing import length_pass
from mhc_ascend.shapes.planning import ShapePlan, plan_shapes
from mhc_ascend.shapes.settling import GivenShapes
from mhc_ascend.toolchain import atc
from mhc_ascend.toolchain.paths import output_stem, work_parent
from mhc_ascend.toolchain.plugin import Plugin, build_plugin
from mhc_ascend.toolchain.toolkit import find_toolkit
from mhc_graph_ops.io import ModelSource, PathLike, load, model_files
from mhc_graph_ops.io.saving import writing
from mhc_graph_ops.io.scratch import scratch_folder
from mhc_graph_ops.io.stages import Stages, is_staged, read_stages
from mhc_graph_ops.passes.splitting import join_stages
from mhc_graph_ops.progress import progress

__all__ = ["Compilation", "compile_model"]

_logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Compilation:
    check: Report
    passed: bool = False
    command: list[str] = dataclasses.field(default_factory=list)  # ATC's; with stages, that of the last
    steps: list[str] = dataclasses.field(default_factory=list)  # of a dry run: shell lines that do the same
    memory: list[MemoryEstimate] = dataclasses.field(default_factory=list)  # for each stage
    output: Path | None = None
    host: str | None = None  # the system and architecture that the output is tied to, if any
    expected_operators: dict[str, int] = dataclasses.field(default_factory=dict)  # each node once for each gear
    fused_operators: dict[str, int] = dataclasses.field(default_factory=dict)  # as counted in the output
    test_data: ReferenceData | None = None


def compile_model(
    model: ModelSource,
    output: PathLike,
    soc: str,
    *,
    like: str | None = None,
    cast: str | None = None,
    lower_unsupported: bool = False,
    strict: bool = False,
    no_hf32: bool = False,
    need_backward: bool = False,
    max_length: int | None = None,
    chunk_size: int | None = None,
    batch_size: int | None = None,
    input_shapes: GivenShapes | None = None,
    atc_arguments: Sequence[str] = (),
    test_data: PathLike | None = None,
    dry_run: bool = False,
    plugin: Plugin | None = None,
) -> Compilation:
    """Checks and prepares `model`, and has ATC compile it for the chip `soc`. A folder of stages gives a folder.

    `max_length` fixes a language model's caches. Otherwise `input_shapes` has sizes, ranges such as "1~8", or -1.
    `test_data` is a folder for inputs and CPU outputs. A dry run needs no CANN, and writes only those.
    `plugin` is one from `build_plugin`, which saves building it again.
    """
    chip = find_chip(soc, like)
    options = Options(cast, lower_unsupported, no_hf32, need_backward, strict)
    atc.require_arguments(atc_arguments)
    fixing = length_pass(max_length, chunk_size, batch_size)
    manifest = read_stages(model) if is_staged(model) else None
    models = [load(model)] if manifest is None else manifest.load()
    keep = [file for stage in models for file in model_files(model, stage)]
    if test_data is not None:
        check_folder(Path(test_data), keep, Path(output))
    if fixing is not None:
        models = [fixing(stage).model for stage in models]
    gears = atc.option_value(atc_arguments, "dynamic_dims")
    plans = plan_shapes(models, input_shapes or {}, gears)
    original = None if test_data is None else _whole_copy(models, manifest)  # a reference free of our own rewriting

    reports = [adapt(stage, chip, options, plan.shapes) for stage, plan in zip(models, plans, strict=True)]
    result = Compilation(_merged(reports))
    if not result.check.passed:
        return result
    if atc.sets_precision(atc_arguments):
        result.check.warnings.append("`atc_arguments` sets the precision mode. Most modes turn bfloat16 into float16.")
    result.memory = _estimate_memory(models, plans, chip)
    delivery = _delivery(model, output, keep, manifest, models, result.check)
    jobs = [
        AtcJob(models.pop(0), options, report, plan, file, atc_arguments)
        for report, plan, file in zip(reports, plans, delivery.files, strict=True)
    ]
    result.expected_operators = dict(sorted(sum((job.expected for job in jobs), collections.Counter()).items()))
    program = "atc" if dry_run else str(find_toolkit().atc)
    folder = work_parent(delivery.target) / f"{output_stem(delivery.target)}-atc"
    result.command = jobs[-1].command(program, folder)
    cpu_run = None if original is None else run_on_cpu(original, input_shapes or {}, gears)
    del original

    if dry_run:
        values = {"like": like, "max-length": max_length, "chunk-size": chunk_size, "batch-size": batch_size}
        flags = [*options.arguments(), *(f"--{name}={value}" for name, value in values.items() if value is not None)]
        result.steps = [shlex.join(["mhc-onnx", "ascend", "plugin", str(folder / PLUGIN)])]
        for job, plan, source in zip(jobs, plans, [model] if manifest is None else manifest.models, strict=True):
            # A stage lacks some of the inputs that settled its shapes.
            shapes = plan.shapes if input_shapes and manifest is not None else input_shapes or {}
            result.steps += job.shell_steps(_spell_path(source), [*flags, *_shape_flags(shapes)], folder)
        result.passed = True
    else:
        _run_jobs(jobs, program, plugin, delivery, result)
    if test_data is not None and cpu_run is not None:
        compiled = result.output or delivery.target
        size = _compiled_bytes(result, atc_arguments)
        result.test_data = write_reference_data(cpu_run, Path(test_data), compiled, size, result.check.renamed_inputs)
    return result


def _whole_copy(models: Sequence[ir.Model], manifest: Stages | None) -> ir.Model:
    return models[0].clone() if manifest is None else join_stages(dataclasses.replace(manifest, models=models))


def _merged(reports: Sequence[Report]) -> Report:
    """The stages' reports as one."""
    without_plugin = sum((collections.Counter(report.without_plugin) for report in reports), collections.Counter())
    return dataclasses.replace(
        reports[0],
        passed=all(report.passed for report in reports),
        nodes=[node for report in reports for node in report.nodes],
        obstacles=[obstacle for report in reports for obstacle in report.obstacles],
        without_plugin=dict(without_plugin),
        renamed_inputs={old: new for report in reports for old, new in report.renamed_inputs.items()},
        warnings=list(dict.fromkeys(warning for report in reports for warning in report.warnings)),
    )


def _delivery(
    source: ModelSource,
    output: PathLike,
    keep: Sequence[Path],
    manifest: Stages | None,
    prepared: Sequence[ir.Model],
    report: Report,
) -> FileDelivery | FolderDelivery:
    if manifest is None or not isinstance(source, str | os.PathLike):
        return FileDelivery(source, output, keep)
    # Preparing renames some inputs, and makes a constant of each that has a default.
    taken = {value.name for stage in prepared for value in stage.graph.inputs}
    renamed = [report.renamed_inputs.get(name, name) for name in manifest.inputs]
    inputs = [name for name in renamed if name in taken]
    return FolderDelivery(source, output, keep, dataclasses.replace(manifest, inputs=inputs))


def _spell_path(source: ModelSource) -> str:
    return str(Path(source).absolute()) if isinstance(source, str | os.PathLike) else "MODEL"


def _estimate_memory(models: Sequence[ir.Model], plans: Sequence[ShapePlan], chip: Chip) -> list[MemoryEstimate]:
    """The warning is logged now, since the report comes only after ATC has run."""
    estimates = [estimate_memory(model, plan.shapes, chip) for model, plan in zip(models, plans, strict=True)]
    index, largest = max(enumerate(estimates), key=lambda entry: entry[1].total)
    if not largest.fits:
        _logger.warning("%s", largest.warning(stage=index if len(models) > 1 else None))
    return estimates


def _shape_flags(shapes: Mapping[str, Sequence[object]]) -> list[str]:
    return [f"--input-shapes={name}:[{','.join(map(str, sizes))}]" for name, sizes in shapes.items()]


def _compiled_bytes(result: Compilation, atc_arguments: Sequence[str]) -> int:
    if result.output is not None:
        return result.output.stat().st_size
    has_external_weights = atc.option_value(atc_arguments, "external_weight") not in (None, "0")
    return 0 if has_external_weights else result.memory[0].weights


def _run_jobs(
    jobs: Sequence[AtcJob],
    program: str,
    plugin: Plugin | None,
    delivery: FileDelivery | FolderDelivery,
    result: Compilation,
) -> None:
    with writing(delivery.target), scratch_folder(work_parent(delivery.target)) as folder:
        environment = (plugin or build_plugin(folder / PLUGIN)).environment
        compiled = [job.run(program, environment, folder, delivery.log) for job in jobs]
        with progress("Listing the compiled operators"):
            listings = [atc.count_operators(program, file, environment, folder / LOG) for file in compiled]
        result.command = jobs[-1].command(program, folder)
        result.host = next(filter(None, map(AtcJob.host, jobs, compiled)), None)
        result.fused_operators = {name: sum(found[name] for found in listings) for name in result.expected_operators}
        result.passed = all(found >= job.expected for found, job in zip(listings, jobs, strict=True))
        result.output = delivery.target
        if not result.passed:
            # A model that may not be what was asked for is kept, but never in the place of an earlier one.
            result.output = delivery.target.with_suffix(".unconfirmed") / delivery.target.name
            deliver_file(folder / LOG, result.output.with_name(delivery.log.name))
        delivery.deliver(compiled, result.output)
