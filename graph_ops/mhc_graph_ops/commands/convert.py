"""`fuse` and `lower`, from file to file."""

from __future__ import annotations

import collections
import dataclasses
import time
from collections.abc import Callable

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.fusion import Finding, fuse_model
from mhc_graph_ops.garbage_collection import collecting_rarely
from mhc_graph_ops.graph.traversal import all_nodes, all_tensors
from mhc_graph_ops.io import CheckerError, ModelSource, PathLike, model_files, refuse_overwriting, save
from mhc_graph_ops.io.stages import is_staged
from mhc_graph_ops.io.text_files import carry_text_folder
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.definitions import detach_functions
from mhc_graph_ops.passes import functions, lowering
from mhc_graph_ops.passes.experts import require_disk_for_experts
from mhc_graph_ops.passes.splitting import load_whole

__all__ = ["Census", "ConversionReport", "fuse", "lower"]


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

    def convert(model: ir.Model) -> list[Finding]:
        if inline_functions:
            functions.inline_functions(model)
        return fuse_model(model, approximate=approximate)

    return _convert(source, target, convert, check)


def lower(source: ModelSource, target: PathLike, *, check: bool = True) -> ConversionReport:
    """Writes `source` to `target`, which may be the same file, with no `ai.mhc` nodes and no functions.

    Experts are expanded to the model's type as they are written, so the output can be several times the input's size.
    """

    def convert(model: ir.Model) -> list[Finding]:
        lowering.lower_model(model)
        require_disk_for_experts(model, target)
        return []

    return _convert(source, target, convert, check)


def _census(model: ir.Model) -> Census:
    operators = collections.Counter(node.op_type for node in all_nodes(model))
    size = sum(tensor.nbytes for tensor in all_tensors(model))
    return Census(dict(sorted(operators.items())), operators.total(), size, model.opset_imports.get(""))


@collecting_rarely()
def _convert(
    source: ModelSource, target: PathLike, convert: Callable[[ir.Model], list[Finding]], check: bool
) -> ConversionReport:
    start = time.perf_counter()
    model = load_whole(source)
    if is_staged(source):  # a single file may be replaced in place, but not one stage by the whole model
        refuse_overwriting([target], model_files(source, model))
    detach_functions(model)
    before = _census(model)
    findings = convert(model)
    after = _census(model)
    functions.attach_functions(model)
    try:
        save(model, target, check=check, alongside=lambda: carry_text_folder(source, target))
    except CheckerError as error:
        raise MhcError(f"{error} If the input has the same fault, correct it there or pass `check=False`.") from error
    return ConversionReport(before, after, findings, time.perf_counter() - start)
