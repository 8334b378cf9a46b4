"""What `ascend compile` does: from an ONNX file to an .om that holds the vendor's fused operators."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shlex
import shutil
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from mhc_ascend.chips.limits import GE_TYPES
from mhc_ascend.chips.names import find_chip
from mhc_ascend.prepare import Options, Report, adapt, write
from mhc_ascend.toolchain import atc
from mhc_ascend.toolchain.input_shapes import InputShapes, resolve_shapes
from mhc_ascend.toolchain.plugin import SEARCH_PATH, build_plugin
from mhc_ascend.toolchain.reference_data import ReferenceData, write_reference_data
from mhc_ascend.toolchain.toolkit import find_toolkit, prepend
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import PathLike, atomic_output, load, model_files, refuse_overwriting
from mhc_graph_ops.io.saving import writing
from mhc_graph_ops.io.scratch import scratch_folder
from mhc_graph_ops.ops.nodes import mhc_nodes
from mhc_graph_ops.progress import progress

__all__ = ["Compilation", "compile_model"]

# ATC takes no other character in a path, and puts its _linux_aarch64 suffix before the first ".om" that it finds.
_REFUSED_IN_PATHS = re.compile(r"[^A-Za-z0-9_./\u4e00-\u9fa5-]|\.om")
_COPY, _PLUGIN, _WEIGHTS = "model.onnx", "plugin", "weight"


@dataclasses.dataclass
class Compilation:
    check: Report
    passed: bool = False
    command: list[str] = dataclasses.field(default_factory=list)
    steps: list[str] = dataclasses.field(default_factory=list)  # of a dry run: shell lines that do the same
    output: Path | None = None
    host: str | None = None  # the system and architecture that the output is tied to, if any
    fused_operators: dict[str, int] = dataclasses.field(default_factory=dict)  # as counted in the output
    test_data: ReferenceData | None = None


def compile_model(
    path: PathLike,
    output: PathLike,
    soc: str,
    options: Options,
    *,
    input_shapes: InputShapes | None = None,
    atc_arguments: Sequence[str] = (),
    test_data: PathLike | None = None,
    dry_run: bool = False,
) -> Compilation:
    """A dry run needs no CANN, and writes only the test data."""
    chip, model, target = find_chip(soc), load(path), _target(output)
    sources = model_files(path, model)
    refuse_overwriting([target, target.with_suffix(".atc.log")], sources)
    sizes = resolve_shapes(model, input_shapes or {})
    has_fixed_shapes = all(value.shape is not None and value.shape.is_static() for value in model.graph.inputs)
    result = Compilation(adapt(model, chip, options))
    if not result.check.passed:
        return result
    shapes = dict(zip((str(value.name) for value in model.graph.inputs), sizes, strict=True))
    program = "atc" if dry_run else str(find_toolkit().atc)

    def command_in(folder: Path) -> list[str]:
        stated = {} if has_fixed_shapes else shapes
        return atc.make_command(program, folder / _COPY, folder / _stem(target), chip, stated, atc_arguments)

    folder = _work_parent(target) / f"{_stem(target)}-atc"
    result.command = command_in(folder)
    if atc.option_value(atc_arguments, "precision_mode", "precision_mode_v2") is not None:
        result.check.warnings.append("--atc-args sets the precision mode. Most modes turn bfloat16 into float16.")
    if test_data is not None:
        result.test_data = write_reference_data(model, shapes, atc_arguments, Path(test_data), target, sources)
    if dry_run:
        result.passed, result.steps = True, _steps(result, path, folder, options)
        return result
    with writing(target), scratch_folder(folder.parent) as folder:
        environment = build_plugin(folder / _PLUGIN).environment
        write(model, folder / _COPY, options)
        result.command, needed = command_in(folder), {GE_TYPES[node.op_type] for node in mhc_nodes(model)}
        del model  # ATC needs the memory
        _run(result, environment, folder, target, needed)
    return result


def _target(output: PathLike) -> Path:
    """Refuses now what could not be written after hours of compiling."""
    target = Path(output if Path(output).suffix == ".om" else f"{Path(output)}.om").absolute()
    if Path(output).is_dir() or target.is_dir() or not os.access(target.parent, os.W_OK):
        raise MhcError(f"Cannot write '{output}'. Name a file, such as model.om, in a folder that you can write to.")
    return target


def _stem(target: Path) -> str:
    """The output's name as ATC takes it. External weights are named after it, so two outputs never share one."""
    stem = _REFUSED_IN_PATHS.sub("_", target.stem)
    return stem if stem == target.stem else f"{stem}-{zlib.crc32(bytes(target)):08x}"


def _work_parent(target: Path) -> Path:
    """Beside the output if ATC takes that path, as there must be room for the weights."""
    for folder in (target.parent.resolve(), Path(tempfile.gettempdir()).resolve()):
        if not _REFUSED_IN_PATHS.search(str(folder)):
            return folder
    raise MhcError(
        f"ATC takes neither '{target.parent}' nor '{folder}' as a folder. Set TMPDIR to a path of only letters, "
        "digits, Chinese and _-./, without '.om'."
    )


def _steps(result: Compilation, source: PathLike, folder: Path, options: Options) -> list[str]:
    prepare = [str(Path(source).absolute()), str(folder / _COPY), "--soc", result.check.chip.name, *options.arguments()]
    search_path = prepend(SEARCH_PATH, folder / _PLUGIN)[SEARCH_PATH]
    return [
        shlex.join(["mhc-onnx", "ascend", "plugin", str(folder / _PLUGIN)]),
        shlex.join(["mhc-onnx", "ascend", "prepare", *prepare]),
        f"{SEARCH_PATH}={shlex.quote(search_path)} {shlex.join(result.command)}",
    ]


def _run(result: Compilation, environment: dict[str, str], folder: Path, target: Path, needed: set[str]) -> None:
    log, stem = folder / "atc.log", _stem(target)
    with progress("Running ATC"):
        succeeded = atc.run_atc(result.command, environment, log)
    compiled = next((file for file in sorted(folder.glob("*.om")) if file.name.startswith(stem)), None)
    if not succeeded or compiled is None:
        cause = "It wrote no .om file." if succeeded else atc.explain(log.read_text(errors="replace"))
        raise MhcError(f"ATC failed. {cause} Its output is in '{_deliver(log, target.with_suffix('.atc.log'))}'.")
    with progress("Listing the compiled operators"):
        counts = atc.count_operators(result.command[0], compiled, environment, log)
    result.fused_operators = {name: counts[name] for name in sorted(needed)}
    result.passed = all(result.fused_operators.values())
    result.host = compiled.stem.removeprefix(stem).lstrip("_") or None
    if not result.passed:
        # A model that may not be what was asked for is kept, but never in the place of an earlier one.
        target = target.with_suffix(".unconfirmed") / target.name
        _deliver(log, target.with_suffix(".atc.log"))
    for file in (folder / _WEIGHTS).glob("*"):  # from --external_weight; the model is loaded with them beside it
        _deliver(file, target.with_name(_WEIGHTS) / file.name)
    result.output = _deliver(compiled, target)


def _deliver(source: Path, target: Path) -> Path:
    with contextlib.suppress(OSError):  # atomic_output then says what is wrong
        target.parent.mkdir(exist_ok=True)
    with atomic_output(target) as staged:
        shutil.move(source, staged)
    return target
