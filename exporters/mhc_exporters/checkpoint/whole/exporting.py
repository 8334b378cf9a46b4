"""The steps of a whole export: estimate, load, trace, fuse, write and check."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import onnx_ir as ir

from mhc_exporters.checkpoint.last_logits import add_logits_to_keep
from mhc_exporters.checkpoint.report import CheckFailedError, ExportReport, failed_path
from mhc_exporters.checkpoint.source import Checkpoint
from mhc_exporters.checkpoint.whole.cached_model import refuse_other_layers
from mhc_exporters.checkpoint.whole.check.checking import check_export
from mhc_exporters.checkpoint.whole.loading import load_model
from mhc_exporters.checkpoint.whole.memory import require_memory
from mhc_exporters.checkpoint.whole.padding import Padding
from mhc_exporters.checkpoint.whole.tracing import drop_boundary_outputs, trace_model
from mhc_exporters.checkpoint.whole.unused import count_left_over, count_unread
from mhc_exporters.export.finishing import finish
from mhc_graph_ops.io import save
from mhc_graph_ops.progress import progress

__all__ = ["export_whole"]


def export_whole(checkpoint: Checkpoint, path: Path, *, check: bool, check_memory: bool) -> ExportReport:
    """Writes the model to `path`. One that fails its check goes to `failed_path(path)`, with a CheckFailedError."""
    started = time.monotonic()
    refuse_other_layers(checkpoint.config.get_text_config())
    parameters = checkpoint.outline().num_parameters()
    if check_memory:
        require_memory(parameters, checkpoint.dtype, check)
    with progress("Loading weights", announce=True):
        loaded = load_model(checkpoint)
    unused = count_left_over(checkpoint, loaded)
    with progress("Tracing", announce=True):
        graph, padding = trace_model(loaded.model)
    unused += count_unread(checkpoint, loaded.model, graph)
    with progress("Fusing and optimising", announce=True):
        sites = finish(graph)
    drop_boundary_outputs(graph)
    add_logits_to_keep(graph)
    if padding is not Padding.UNSUPPORTED:
        graph.metadata_props["mhc.padding"] = "anywhere"

    report = ExportReport(
        model_type=checkpoint.config.model_type,
        dtype=checkpoint.dtype,
        parameters=parameters,
        dequantised=checkpoint.is_quantised,
        nodes=len(graph.graph),
        sites=sites,
        checks=[],
        unused=dict(unused),
        seconds={"tracing": time.monotonic() - started, "writing": 0.0, "checking": 0.0},
    )
    try:
        _write(graph, path, report, checkpoint if check else None, padding)
    except CheckFailedError as error:
        save(graph, error.path)
        raise
    return report


def _write(graph: ir.Model, path: Path, report: ExportReport, reference: Checkpoint | None, padding: Padding) -> None:
    """Adds the checks, if there is a `reference`, and the times to `report`."""
    started = time.monotonic()
    with contextlib.ExitStack() as writing:
        writing.enter_context(progress("Writing", announce=True))

        def verify(staged: Path) -> None:
            writing.close()
            written = time.monotonic()
            report.seconds["writing"] = written - started
            if reference is None:
                return
            report.checks.extend(check_export(reference, staged, padding))
            report.seconds["checking"] = time.monotonic() - written
            if not all(check.passed for check in report.checks):
                raise CheckFailedError(report, failed_path(path))

        save(graph, path, verify=verify)
