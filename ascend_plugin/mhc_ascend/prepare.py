"""What `ascend check` and `ascend prepare` do. Neither needs CANN, and external weights stay on disk."""

from __future__ import annotations

import collections
import dataclasses

import onnx_ir as ir
from onnx_ir.passes.common import RemoveInitializersFromInputsPass, RemoveUnusedNodesPass

from mhc_ascend.chips.kernel_check import Problem, check_sizes, find_cautions, find_problems, needs_only_a_cast
from mhc_ascend.chips.names import Chip, Family, find_chip
from mhc_ascend.chips.standard_operators import count_without_plugin
from mhc_ascend.passes.layout import rename_inputs, write_atc_copy
from mhc_ascend.passes.mhc_forms import cast_streams, fix_shape, write_attributes
from mhc_ascend.passes.opset import annotate, lower_opset
from mhc_ascend.passes.standard_forms import rewrite_standard_forms
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.fusion import fold_weights
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.io import PathLike, load, model_files, refuse_overwriting
from mhc_graph_ops.ops.nodes import mhc_nodes
from mhc_graph_ops.passes.experts import expand_experts, require_disk_for_experts
from mhc_graph_ops.passes.functions import inline_functions
from mhc_graph_ops.passes.lowering import lower_nodes
from mhc_graph_ops.passes.opset import raise_opset
from mhc_graph_ops.progress import progress

__all__ = ["CAST_TYPES", "NO_KERNEL", "Options", "Report", "Verdict", "adapt", "check", "prepare", "write"]


CAST_TYPES = {"bf16": ir.DataType.BFLOAT16, "fp16": ir.DataType.FLOAT16}

KERNEL, CAST, LOWERED, NO_KERNEL = "kernel", "kernel, with casts", "lowered", "no kernel"


@dataclasses.dataclass(frozen=True)
class Options:
    cast: str | None = None  # a key of CAST_TYPES
    lower_unsupported: bool = False
    no_hf32: bool = False
    need_backward: bool = False

    def arguments(self) -> list[str]:
        """As the command line spells them."""
        chosen = {name.replace("_", "-"): value for name, value in dataclasses.asdict(self).items() if value}
        return [f"--{name}" if value is True else f"--{name}={value}" for name, value in chosen.items()]

    def vendor_flags(self) -> dict[str, bool]:
        """The attributes of the vendor's MhcPreSinkhorn that were asked for."""
        flags = {"enable_hf32": False} if self.no_hf32 else {}
        return flags | {"need_backward": True} if self.need_backward else flags


@dataclasses.dataclass(frozen=True)
class Verdict:
    name: str | None
    op_type: str
    outcome: str
    problems: list[Problem]


@dataclasses.dataclass(frozen=True)
class Report:
    passed: bool
    chip: Chip
    nodes: list[Verdict]
    opset: int
    obstacles: list[str]  # outside the mHC nodes
    without_plugin: dict[str, int]
    renamed_inputs: dict[str, str]
    warnings: list[str]


def check(path: PathLike, soc: str) -> Report:
    chip = find_chip(soc)
    return adapt(load(path), chip, Options())


def prepare(path: PathLike, output: PathLike, soc: str, options: Options) -> Report:
    """Writes the ATC copy, if the report says that the model passed."""
    chip, model = find_chip(soc), load(path)
    refuse_overwriting([output], model_files(path, model))
    report = adapt(model, chip, options)
    if report.passed:
        write(model, output, options)
    return report


def adapt(model: ir.Model, chip: Chip, options: Options) -> Report:
    """Rewrites `model` for the chip, as far as it can. The result is still a model that runs on CPU."""
    if options.no_hf32 and chip.family is Family.ASCEND_950:
        raise MhcError(f"{chip.name} always multiplies by phi in HF32. Leave out --no-hf32.")
    with progress("Checking the model"):
        obstacles = _normalise(model)
        verdicts, cautions = _settle_nodes(model, chip, options)
        passed = not obstacles and all(verdict.outcome != NO_KERNEL for verdict in verdicts)
        if not obstacles:
            rewrite_standard_forms(model)
    renamed = rename_inputs(model)
    warnings = [f"{caution} (Nodes: {count}.)" for caution, count in cautions.items()]
    warnings += _model_warnings(model, verdicts, options)
    return Report(
        passed, chip, verdicts, model.opset_imports[""], obstacles, count_without_plugin(model), renamed, warnings
    )


def write(model: ir.Model, output: PathLike, options: Options) -> None:
    """Saves an adapted model as the ATC copy."""
    for node in mhc_nodes(model):
        write_attributes(node, options.vendor_flags())
    require_disk_for_experts(model, output)
    write_atc_copy(model, output)


def _normalise(model: ir.Model) -> list[str]:
    inline_functions(model)  # GE ignores them
    expand_experts(model)
    RemoveInitializersFromInputsPass()(model)  # GE takes such an input for a constant
    RemoveUnusedNodesPass()(model)
    raise_opset(model)
    fold_weights(model)
    annotate(model)
    for node in mhc_nodes(model):
        check_sizes(node)
    if not model.graph.inputs:
        return ["The model has no input, and ATC needs one. Export it with its inputs."]
    return lower_opset(model)


def _outcome(problems: list[Problem], options: Options) -> str:
    if not problems:
        return KERNEL
    if options.cast and needs_only_a_cast(problems):
        return CAST
    return LOWERED if options.lower_unsupported else NO_KERNEL


def _settle_nodes(model: ir.Model, chip: Chip, options: Options) -> tuple[list[Verdict], collections.Counter[str]]:
    problems = {node: find_problems(node, chip) for node in mhc_nodes(model)}
    verdicts = {
        node: Verdict(node.name, node.op_type, _outcome(found, options), found) for node, found in problems.items()
    }
    kept = [node for node, verdict in verdicts.items() if verdict.outcome in (KERNEL, CAST)]
    cautions = collections.Counter(caution for node in kept for caution in find_cautions(node, chip))
    lower_nodes(model, [node for node, verdict in verdicts.items() if verdict.outcome == LOWERED])
    names = Names(model)
    for node in kept:
        is_cast = verdicts[node].outcome == CAST
        fix_shape(cast_streams(node, CAST_TYPES[str(options.cast)], names) if is_cast else node, names)
    return list(verdicts.values()), cautions


def _model_warnings(model: ir.Model, verdicts: list[Verdict], options: Options) -> list[str]:
    warnings = []
    if not verdicts:
        warnings.append("The model has no mHC node. If it computes mHC, run `mhc-onnx fuse` first.")
    if any(verdict.outcome == CAST for verdict in verdicts):
        overflow = ", which overflows above 65504" if options.cast == "fp16" else ""
        warnings.append(
            f"The streams are rounded to {options.cast}{overflow}. See what that costs with `mhc-onnx compare`."
        )
    if any(value.dtype == ir.DataType.BFLOAT16 for value in model.graph.inputs):
        warnings.append(
            "An input is bfloat16. GE parses that, but ATC's manual does not list it as an input type. If ATC refuses "
            "it, export in float16, or with a float32 input and a cast inside the model."
        )
    return warnings
