"""What `ascend compile` does: from a model, or a folder of stages, to .om files that hold the vendor's operators."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from mhc_ascend.chips.limits import GE_TYPES
from mhc_ascend.chips.names import Chip, find_chip
from mhc_ascend.delivery import FileDelivery, FolderDelivery, deliver_file
from mhc_ascend.device_memory import MemoryEstimate, estimate_memory
from mhc_ascend.prepare import Options, Report, adapt, write
from mhc_ascend.reference_data import ReferenceData, check_folder, run_on_cpu, write_reference_data
from mhc_ascend.shapes.fixing import length_pass
from mhc_ascend.shapes.planning import ShapePlan, plan_shapes
from mhc_ascend.shapes.settling import GivenShapes
from mhc_ascend.toolchain import atc
from mhc_ascend.toolchain.atc_errors import explain
from mhc_ascend.toolchain.paths import output_stem, work_parent
from mhc_ascend.toolchain.plugin import SEARCH_PATH, Plugin, build_plugin
from mhc_ascend.toolchain.toolkit import find_toolkit, prepend
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import ModelSource, PathLike, load, model_files
from mhc_graph_ops.io.saving import writing
from mhc_graph_ops.io.scratch import scratch_folder
from mhc_graph_ops.io.stages import Stages, is_staged, read_stages
from mhc_graph_ops.ops.nodes import mhc_nodes
from mhc_graph_ops.passes.splitting import join_stages
from mhc_graph_ops.progress import progress

__all__ = ["Compilation", "compile_model"]

_COPY = "model.onnx"
_PLUGIN = "plugin"
_LOG = "atc.log"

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


@dataclasses.dataclass
class _Job:
    """One run of ATC."""

    source: str  # for the printed steps
    model: ir.Model | None  # dropped once it is written, as ATC needs the memory
    options: Options
    plan: ShapePlan
    report: Report
    target: Path
    expected: collections.Counter[str] = dataclasses.field(init=False)  # the fused operators in a good output

    def __post_init__(self) -> None:
        assert self.model is not None
        types = [GE_TYPES[node.op_type] for node in mhc_nodes(self.model)]
        self.expected = collections.Counter(types * max(len(self.plan.gears), 1))  # GE copies the graph for each gear

    def command(self, program: str, folder: Path, extra: Sequence[str]) -> list[str]:
        if self.plan.gears and atc.option_value(extra, "dynamic_dims") is None:
            extra = [f"--dynamic_dims={';'.join(','.join(map(str, gear)) for gear in self.plan.gears)}", *extra]
        shapes = self.plan.stated_shapes(self.report.renamed_inputs)
        stem = folder / output_stem(self.target)
        return atc.make_command(program, folder / _COPY, stem, self.report.chip, shapes, extra)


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
    fixing = length_pass(max_length, chunk_size, batch_size)
    manifest = read_stages(model) if is_staged(model) else None
    models = [load(model)] if manifest is None else manifest.load()
    keep = [file for stage in models for file in model_files(model, stage)]
    if test_data is not None:
        check_folder(Path(test_data), keep)
    if fixing is not None:
        models = [fixing(stage).model for stage in models]
    gears = atc.option_value(atc_arguments, "dynamic_dims")
    plans = plan_shapes(models, input_shapes or {}, gears)
    # The expected outputs must not depend on our own rewriting.
    original = None if test_data is None else _whole_copy(models, manifest)

    reports = [adapt(stage, chip, options, plan.shapes) for stage, plan in zip(models, plans, strict=True)]
    result = Compilation(_merged(reports))
    if not result.check.passed:
        return result
    if atc.sets_precision(atc_arguments):
        result.check.warnings.append("`atc_arguments` sets the precision mode. Most modes turn bfloat16 into float16.")
    delivery = _delivery(model, output, keep, manifest, models, result.check)
    sources = [_spell_path(source) for source in ([model] if manifest is None else manifest.models)]
    jobs = list(map(_Job, sources, models, itertools.repeat(options), plans, reports, delivery.files))
    result.expected_operators = dict(sorted(sum((job.expected for job in jobs), collections.Counter()).items()))
    result.memory = _estimate_memory(models, plans, chip)
    del models

    program = "atc" if dry_run else str(find_toolkit().atc)
    folder = work_parent(delivery.target) / f"{output_stem(delivery.target)}-atc"
    result.command = jobs[-1].command(program, folder, atc_arguments)
    cpu_run = None
    if original is not None:
        (whole_plan,) = plan_shapes([original], input_shapes or {}, gears)
        cpu_run = run_on_cpu(original, whole_plan)
    del original
    if dry_run:
        values = {"like": like, "max-length": max_length, "chunk-size": chunk_size, "batch-size": batch_size}
        flags = [*options.arguments(), *(f"--{name}={value}" for name, value in values.items() if value is not None)]
        result.steps = _steps(jobs, folder, flags, atc_arguments)
        result.passed = True
    else:
        _compile(jobs, program, atc_arguments, plugin, delivery, result)
    if test_data is not None and cpu_run is not None:
        compiled = result.output or delivery.target
        size = _compiled_bytes(result, atc_arguments)
        result.test_data = write_reference_data(
            cpu_run, Path(test_data), compiled, size, whole_plan, result.check.renamed_inputs
        )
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


def _steps(jobs: Sequence[_Job], folder: Path, flags: Sequence[str], atc_arguments: Sequence[str]) -> list[str]:
    search_path = prepend(SEARCH_PATH, folder / _PLUGIN)[SEARCH_PATH]
    steps = [shlex.join(["mhc-onnx", "ascend", "plugin", str(folder / _PLUGIN)])]
    for job in jobs:
        prepare = [job.source, str(folder / _COPY), "--soc", job.report.chip.name, *flags]
        steps.append(shlex.join(["mhc-onnx", "ascend", "prepare", *prepare]))
        steps.append(
            f"{SEARCH_PATH}={shlex.quote(search_path)} {shlex.join(job.command('atc', folder, atc_arguments))}"
        )
    return steps


def _compiled_bytes(result: Compilation, atc_arguments: Sequence[str]) -> int:
    if result.output is not None:
        return result.output.stat().st_size
    has_external_weights = atc.option_value(atc_arguments, "external_weight") not in (None, "0")
    return 0 if has_external_weights else result.memory[0].weights


def _compile(
    jobs: Sequence[_Job],
    program: str,
    atc_arguments: Sequence[str],
    plugin: Plugin | None,
    delivery: FileDelivery | FolderDelivery,
    result: Compilation,
) -> None:
    with writing(delivery.target), scratch_folder(work_parent(delivery.target)) as folder:
        environment = (plugin or build_plugin(folder / _PLUGIN)).environment
        compiled = []
        listed: collections.Counter[str] = collections.Counter()
        result.passed = True
        for job in jobs:
            result.command = job.command(program, folder, atc_arguments)
            compiled.append(_run_job(job, result.command, environment, folder, delivery.log))
            with progress("Listing the compiled operators"):
                counts = atc.count_operators(program, compiled[-1], environment, folder / _LOG)
            listed += counts
            result.passed &= counts >= job.expected
            result.host = compiled[-1].stem.removeprefix(output_stem(job.target)).lstrip("_") or result.host
        result.fused_operators = {name: listed[name] for name in result.expected_operators}
        result.output = delivery.target
        if not result.passed:
            # A model that may not be what was asked for is kept, but never in the place of an earlier one.
            result.output = delivery.target.with_suffix(".unconfirmed") / delivery.target.name
            deliver_file(folder / _LOG, result.output.with_name(delivery.log.name))
        delivery.deliver(compiled, result.output)


def _run_job(job: _Job, command: Sequence[str], environment: Mapping[str, str], folder: Path, kept_log: Path) -> Path:
    """Returns the .om file, to whose name ATC may have added the host."""
    assert job.model is not None
    write(job.model, folder / _COPY, job.options)
    job.model = None
    earlier_output = (folder / _LOG).stat().st_size if (folder / _LOG).exists() else 0
    with progress(f"Running ATC for {job.target.name}"):
        succeeded = atc.run_atc(command, environment, folder / _LOG)
    compiled = next(iter(sorted(folder.glob(f"{output_stem(job.target)}*.om"))), None)
    if not succeeded or compiled is None:
        own_output = (folder / _LOG).read_bytes()[earlier_output:].decode(errors="replace")
        cause = "It wrote no .om file." if succeeded else explain(own_output)
        raise MhcError(f"ATC failed. {cause} Its output is in '{deliver_file(folder / _LOG, kept_log)}'.")
    return compiled
