"""What `ascend check` and `ascend prepare` do. Neither needs CANN, and external weights stay on disk."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes import common

from mhc_ascend.chips.names import Chip, find_chip
from mhc_ascend.chips.standard_operators import count_without_plugin
from mhc_ascend.passes.ai_core import count_off_core, expand_experts_in_int32
from mhc_ascend.passes.annotating import annotate_and_fold_weights
from mhc_ascend.passes.atc_file import drop_omitted_ports, name_nodes, spell_out_domains
from mhc_ascend.passes.findings import CAST, LOWERED, NO_KERNEL, Findings, Verdict
from mhc_ascend.passes.inputs import FixInputSizesPass, RenameInputsPass, tie_constant_outputs
from mhc_ascend.passes.mhc_forms import SettleMhcNodesPass
from mhc_ascend.passes.new_opsets import LowerNewOpsetPass
from mhc_ascend.passes.old_opsets import raise_old_opset
from mhc_ascend.passes.standard_forms.ge_types import CheckGeTypesPass
from mhc_ascend.passes.standard_forms.rewriting import RewriteStandardFormsPass
from mhc_ascend.passes.unrolling import UnrollLoopsPass
from mhc_ascend.passes.vendor_nodes import WriteVendorNodesPass
from mhc_ascend.shapes.fixing import length_pass
from mhc_ascend.shapes.planning import plan_shapes
from mhc_ascend.shapes.settling import GivenShapes, SettledShapes
from mhc_graph_ops.commands.inspect import inspect
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import ModelSource, PathLike, model_files, refuse_overwriting, save
from mhc_graph_ops.io.saving import require_writable
from mhc_graph_ops.io.text_files import carry_text_folder
from mhc_graph_ops.passes.experts import require_disk_for_experts
from mhc_graph_ops.passes.functions import inline_functions
from mhc_graph_ops.passes.running import run_passes
from mhc_graph_ops.passes.splitting import load_whole
from mhc_graph_ops.progress import progress

__all__ = ["NO_KERNEL", "Options", "Report", "Verdict", "adapt", "check", "prepare", "write"]

_CAST_TYPES = {
    "bfloat16": ir.DataType.BFLOAT16,
    "float16": ir.DataType.FLOAT16,
    "bf16": ir.DataType.BFLOAT16,
    "fp16": ir.DataType.FLOAT16,
}
_MIN_LIFTED_VALUES = 64  # anything smaller is saved inside the .onnx


@dataclasses.dataclass(frozen=True)
class Options:
    cast: str | None = None  # the type in which float32 nodes may work
    lower_unsupported: bool = False
    no_hf32: bool = False
    need_backward: bool = False
    strict: bool = False  # fail unless there are mHC sites, and each reaches a kernel

    def __post_init__(self) -> None:
        if self.cast not in (None, *_CAST_TYPES):
            raise MhcError(f"`cast` is {self.cast!r}; it must be bfloat16 or float16.")

    @property
    def cast_type(self) -> ir.DataType | None:
        return None if self.cast is None else _CAST_TYPES[self.cast]

    def arguments(self) -> list[str]:
        """As the command line spells them."""
        chosen = {name.replace("_", "-"): value for name, value in dataclasses.asdict(self).items() if value}
        return [f"--{name}" if value is True else f"--{name}={value}" for name, value in chosen.items()]

    def vendor_flags(self) -> dict[str, bool]:
        """The attributes of the vendor's MhcPreSinkhorn that were asked for."""
        flags = {"enable_hf32": False} if self.no_hf32 else {}
        return flags | {"need_backward": True} if self.need_backward else flags


@dataclasses.dataclass(frozen=True)
class Report:
    passed: bool
    chip: Chip
    nodes: list[Verdict]
    opset: int  # of the ATC copy
    obstacles: list[str]  # whatever fails the check, apart from a node that has no kernel
    without_plugin: dict[str, int]  # by type, the nodes for which we know no ATC plugin
    renamed_inputs: dict[str, str]
    warnings: list[str]


def _adapting_passes(
    chip: Chip, options: Options, shapes: SettledShapes, findings: Findings
) -> list[ir.passes.PassBase]:
    """After each of these, the model still runs on CPU."""
    sizes = {name: [size.low if size.is_fixed else None for size in shape] for name, shape in shapes.items()}
    return [
        # One graph of plain nodes, at an opset from 15 to 18.
        FixInputSizesPass(sizes),
        inline_functions,  # GE ignores them
        expand_experts_in_int32,
        common.RemoveInitializersFromInputsPass(),  # GE takes such an input for a constant
        common.RemoveUnusedNodesPass(),
        raise_old_opset,
        UnrollLoopsPass(findings),
        annotate_and_fold_weights,
        LowerNewOpsetPass(findings),
        # Each node in a form that GE gets right. Lowering an mHC node adds standard ones, so it comes first.
        SettleMhcNodesPass(chip, options.cast_type, options.lower_unsupported, findings),
        RewriteStandardFormsPass(findings),
        CheckGeTypesPass(findings),
        # The graph's edges.
        tie_constant_outputs,
        common.LiftConstantsToInitializersPass(size_limit=_MIN_LIFTED_VALUES),
        common.LiftSubgraphInitializersToMainGraphPass(),  # GE finds a data file only from there
        RenameInputsPass(findings),
    ]


def _writing_passes(options: Options) -> list[ir.passes.PassBase]:
    """After these, the model is fit only to be saved."""
    return [
        common.RemoveUnusedNodesPass(),
        WriteVendorNodesPass(options.vendor_flags()),
        common.RemoveUnusedOpsetsPass(),
        drop_omitted_ports,
        common.NameFixPass(),  # also names omitted outputs, which GE would wire to every omitted input
        name_nodes,
    ]


def check(
    model: ModelSource,
    soc: str,
    *,
    like: str | None = None,
    cast: str | None = None,
    lower_unsupported: bool = False,
    strict: bool = False,
    input_shapes: GivenShapes | None = None,
    max_length: int | None = None,
    chunk_size: int | None = None,
    batch_size: int | None = None,
) -> Report:
    """Says what `prepare` would do with the same options for the chip `soc`, and writes nothing.

    `model` is a path, bytes, a model in memory or a folder of stages, and is never changed.
    """
    chip = find_chip(soc, like)
    options = Options(cast, lower_unsupported, strict=strict)
    loaded = load_whole(model)
    shapes = _settled(loaded, input_shapes, length_pass(max_length, chunk_size, batch_size))
    return adapt(loaded, chip, options, shapes)


def prepare(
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
    input_shapes: GivenShapes | None = None,
    max_length: int | None = None,
    chunk_size: int | None = None,
    batch_size: int | None = None,
) -> Report:
    """Writes the ATC copy of `model` for the chip `soc`, if the report says that it passed."""
    chip = find_chip(soc, like)
    options = Options(cast, lower_unsupported, no_hf32, need_backward, strict)
    require_writable(output)
    loaded = load_whole(model)
    refuse_overwriting([output], model_files(model, loaded))
    shapes = _settled(loaded, input_shapes, length_pass(max_length, chunk_size, batch_size))
    report = adapt(loaded, chip, options, shapes)
    if report.passed:
        write(loaded, output, options, alongside=lambda: carry_text_folder(model, output))
    return report


def adapt(model: ir.Model, chip: Chip, options: Options, shapes: SettledShapes | None = None) -> Report:
    """Rewrites `model` for the chip, as far as it can. The inputs take those sizes in `shapes` that are fixed."""
    if options.no_hf32 and chip.limits.always_hf32:
        raise MhcError(f"{chip.name} always multiplies by phi in HF32. Leave out `no_hf32`.")
    findings = Findings()
    with progress("Checking the model"):
        unfused = _unfused_sites(model) if options.strict else []
        run_passes(model, _adapting_passes(chip, options, shapes or {}, findings))
    obstacles = [*findings.obstacles, *unfused, *_model_obstacles(model, options, findings.verdicts)]
    return Report(
        passed=not obstacles and all(verdict.outcome != NO_KERNEL for verdict in findings.verdicts),
        chip=chip,
        nodes=findings.verdicts,
        opset=model.opset_imports[""],
        obstacles=obstacles,
        without_plugin=count_without_plugin(model),
        renamed_inputs=findings.renamed_inputs,
        warnings=[*findings.warnings, *_model_warnings(model, chip, options, findings.verdicts)],
    )


def write(model: ir.Model, output: PathLike, options: Options, alongside: Callable[[], None] | None = None) -> None:
    """Saves an adapted model as the ATC copy. `alongside` is as in `save`."""
    run_passes(model, _writing_passes(options))
    require_disk_for_experts(model, output)
    save(model, output, check=False, edit=spell_out_domains, alongside=alongside)


def _settled(model: ir.Model, given: GivenShapes | None, fixing: ir.passes.PassBase | None) -> SettledShapes:
    if fixing is not None:
        fixing(model)
    return plan_shapes([model], given, gears=None)[0].shapes if given else {}


def _unfused_sites(model: ir.Model) -> list[str]:
    """An obstacle if some mHC is still spelled in standard operators, whether or not fusion could take it."""
    found = inspect(model, inline_functions=True).findings
    if not found:
        return []
    return [
        f"`strict` asks that every site reach a kernel, and the mHC at '{found[0].node}' is made of standard "
        "operators. Run `mhc-onnx fuse`, which fuses it or says why it cannot."
    ]


def _model_obstacles(model: ir.Model, options: Options, verdicts: list[Verdict]) -> list[str]:
    obstacles = []
    if not model.graph.inputs:
        obstacles.append("The model has no input, and ATC needs one. Export it with its inputs.")
    for value in model.graph.inputs:
        if not isinstance(value.type, ir.TensorType):
            obstacles.append(
                f"Input '{value.name}' is not a tensor, and GE parses no other kind. Export it as tensors."
            )
    if options.strict and not verdicts:
        obstacles.append("`strict` asks for mHC nodes that reach a kernel, and the model has none.")
    lowered = sum(verdict.outcome == LOWERED for verdict in verdicts)
    if options.strict and lowered:
        obstacles.append(f"`strict` asks that every mHC node reach a kernel, and {lowered} would be lowered.")
    return obstacles


def _model_warnings(model: ir.Model, chip: Chip, options: Options, verdicts: list[Verdict]) -> list[str]:
    warnings = []
    if chip.like is not None:
        warnings.append(
            f"mhc-onnx does not know {chip.name}, and assumes the limits of {chip.like}. Past its real limits a kernel "
            "may give wrong numbers without an error, so compare the outputs with the CPU."
        )
    if not verdicts:
        warnings.append("The model has no mHC node. If it computes mHC, run `mhc-onnx fuse` first.")
    if options.cast_type is not None and any(verdict.outcome == CAST for verdict in verdicts):
        overflow = ", which overflows above 65504" if options.cast_type == ir.DataType.FLOAT16 else ""
        warnings.append(
            f"The streams are rounded to {options.cast_type.numpy().name}{overflow}. See what that costs with "
            "`mhc-onnx compare`."
        )
    if any(value.dtype == ir.DataType.BFLOAT16 for value in model.graph.inputs):
        warnings.append(
            "An input is bfloat16. GE parses that, but ATC's manual does not list it as an input type. If ATC refuses "
            "it, export in float16, or with a float32 input and a cast inside the model."
        )
    if not chip.limits.has_int64_arithmetic and (off_core := count_off_core(model)):
        counts = ", ".join(f"{op_type} ({count})" for op_type, count in off_core.items())
        warnings.append(
            f"In int64, these leave the AI Core for the slow AI CPU: {counts}. Compute them in int32. A DeepSeek-V4 or "
            "GLM-5.3 file from an earlier release needs only a new export."
        )
    return warnings
