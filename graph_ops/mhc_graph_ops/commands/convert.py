"""`fuse` and `lower`. Each takes a model in any form that Session does, and writes one file."""

from __future__ import annotations

import collections
import dataclasses
import time
from collections.abc import Sequence

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.fusion import Finding, FusePass
from mhc_graph_ops.garbage_collection import collecting_rarely
from mhc_graph_ops.graph.traversal import all_nodes, all_tensors
from mhc_graph_ops.io import CheckerError, ModelSource, PathLike, model_files, refuse_overwriting, save
from mhc_graph_ops.io.stages import is_staged
from mhc_graph_ops.io.text_files import carry_text_folder
from mhc_graph_ops.ops import schema
from mhc_graph_ops.passes import functions
from mhc_graph_ops.passes.experts import expand_experts, require_disk_for_experts
from mhc_graph_ops.passes.gate_types import restore_gate_types
from mhc_graph_ops.passes.lowering import lower_all_nodes
from mhc_graph_ops.passes.running import run_passes
from mhc_graph_ops.passes.splitting import load_whole

__all__ = ["LOWERING_PASSES", "Census", "ConversionReport", "fuse", "fusing_passes", "lower"]

LOWERING_PASSES = (
    functions.inline_functions,  # the next two do not look inside functions
    lower_all_nodes,
    expand_experts,
)


@dataclasses.dataclass(frozen=True)
class Census:
    """A model's contents, without the definitions of our nodes."""

    operators: dict[str, int]
    nodes: int
    weight_bytes: int
    opset: int | None


@dataclasses.dataclass(frozen=True)
class ConversionReport:
    before: Census
    after: Census
    findings: list[Finding]
    seconds: float

    @property
    def fully_fused(self) -> bool:
        """Whether the result has mHC nodes, and no site was left alone."""
        has_nodes = any(op_type in schema.OPERATORS for op_type in self.after.operators)
        return has_nodes and all(finding.verdict != "left" for finding in self.findings)


def fuse(
    source: ModelSource,
    target: PathLike,
    *,
    approximate: bool = False,
    inline_functions: bool = False,
    check: bool = True,
) -> ConversionReport:
    """Writes `source` to `target`, which may be the same file, with every mHC site as `ai.mhc` nodes.

    `approximate` also fuses sites whose epsilons are only nearly ours. `inline_functions` first inlines the model's
    local functions, which hide weights and shapes from the sites in them. `check=False` skips `onnx.checker`.
    """
    fusion = FusePass(approximate=approximate)
    passes = [*fusing_passes(fusion, inline_functions), functions.attach_functions]
    report = _convert(source, target, passes, check, repair=restore_gate_types)
    return dataclasses.replace(report, findings=fusion.findings)


def fusing_passes(fusion: FusePass, inline_functions: bool) -> list[ir.passes.PassBase]:
    """The passes that decide what `fuse` finds. `inspect` runs them too."""
    return [functions.inline_functions if inline_functions else functions.drop_definitions, fusion]


def lower(source: ModelSource, target: PathLike, *, check: bool = True) -> ConversionReport:
    """Writes `source` to `target`, which may be the same file, with no `ai.mhc` nodes and no functions.

    Experts are expanded to the model's type as they are written, so the output can be several times the input's size.
    """
    return _convert(source, target, LOWERING_PASSES, check)


def _census(whole: ir.Model) -> Census:
    others = [function for function in whole.functions.values() if function.domain != schema.DOMAIN]
    model = ir.Model(whole.graph, ir_version=whole.ir_version, functions=others)
    operators = collections.Counter(node.op_type for node in all_nodes(model))
    size = sum(tensor.nbytes for tensor in all_tensors(model))
    return Census(dict(sorted(operators.items())), operators.total(), size, model.opset_imports.get(""))


@collecting_rarely()
def _convert(
    source: ModelSource,
    target: PathLike,
    passes: Sequence[ir.passes.PassBase],
    check: bool,
    repair: ir.passes.PassBase | None = None,
) -> ConversionReport:
    start = time.perf_counter()
    model = load_whole(source, repair)
    if is_staged(source):  # a single file may be replaced in place, but not one stage by the whole model
        refuse_overwriting([target], model_files(source, model))
    before = _census(model)
    run_passes(model, passes)
    after = _census(model)
    require_disk_for_experts(model, target)
    try:
        save(model, target, check=check, alongside=lambda: carry_text_folder(source, target))
    except CheckerError as error:
        raise MhcError(f"{error} If the input has the same fault, correct it there or pass `check=False`.") from error
    return ConversionReport(before, after, [], time.perf_counter() - start)
