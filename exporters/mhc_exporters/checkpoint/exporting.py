"""The whole way: accept, estimate, load, trace, fuse, check, and only then write."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from mhc_exporters.checkpoint.whole.checking import Check, check_export
from mhc_exporters.checkpoint.whole.loading import Checkpoint, available_memory, open_checkpoint
from mhc_exporters.checkpoint.whole.signature import trace_step
from mhc_exporters.checkpoint.whole.steps import step_class
from mhc_exporters.export.exporting import finish
from mhc_exporters.export.log_filters import quiet
from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.fusion import Finding
from mhc_graph_ops.io import save, scratch_beside
from mhc_graph_ops.progress import progress

__all__ = ["CheckFailedError", "ExportReport", "estimate_memory", "export_checkpoint"]

_GIB = 2**30


@dataclasses.dataclass(frozen=True)
class ExportReport:
    model_type: str
    dtype: str
    parameters: int
    dequantised: bool
    estimated_bytes: int
    nodes: int
    sites: list[Finding]
    checks: list[Check]


class CheckFailedError(MhcError):
    """The exported model disagrees with PyTorch, so it was not written."""

    def __init__(self, report: ExportReport) -> None:
        failed = "; ".join(check.name for check in report.checks if not check.passed)
        super().__init__(f"Nothing was written: the {report.model_type} export differs from PyTorch in {failed}.")
        self.report = report


def export_checkpoint(
    source: str | os.PathLike[str],
    path: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    check: bool = True,
    check_memory: bool = True,
) -> ExportReport:
    """Writes the causal language model in the folder or hub repository `source`, fused and with a KV cache."""
    with scratch_beside(path) as scratch, quiet():
        checkpoint = open_checkpoint(os.fspath(source), dtype, trust_remote_code)
        _refuse_overwriting(checkpoint, Path(path))
        needed = estimate_memory(checkpoint, check)
        if check_memory and needed > available_memory():
            raise MhcError(
                f"Exporting {checkpoint.parameters:,} parameters in {checkpoint.dtype} needs about "
                f"{needed / _GIB:,.1f} GiB of memory, and {available_memory() / _GIB:,.1f} GiB is free. Use a larger "
                "machine or fewer layers (num_hidden_layers in config.json), or pass --no-memory-check to try anyway."
            )
        with progress("Loading weights"):
            model = checkpoint.load()
        graph = _trace(model, scratch)
        sites = finish(graph)
        facts = (model.config.model_type, checkpoint.dtype, checkpoint.parameters, checkpoint.is_quantised, needed)
        report = ExportReport(*facts, len(graph.graph), sites, checks=[])

        def verify(staged: Path) -> None:
            report.checks.extend(check_export(model, staged))
            if not all(result.passed for result in report.checks):
                raise CheckFailedError(report)

        save(graph, path, verify=verify if check else None)
    return report


def estimate_memory(checkpoint: Checkpoint, check: bool) -> int:
    """Peak bytes. The weights are held twice while written; the check was measured at up to three float32 copies."""
    width = getattr(torch, checkpoint.dtype).itemsize
    return 2 * _GIB + checkpoint.parameters * (2 * width + (12 if check else 0))


def _refuse_overwriting(checkpoint: Checkpoint, path: Path) -> None:
    if path.exists() and path.suffix != ".onnx" and path.parent.resolve() == Path(checkpoint.source).resolve():
        raise MhcError(f"'{path}' is part of the checkpoint. Name another output file.")


def _trace(model: Any, scratch: Path) -> ir.Model:
    try:
        return trace_step(step_class(model)(model).eval(), scratch)
    except MhcError:
        raise
    except Exception as error:  # the model's own code may raise anything
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise MhcError(
            f"{model.config.model_type} cannot be traced with a cache: {first_line(cause)}. "
            "Export it from Python, with mhc_onnx.torch.export."
        ) from error
