"""The steps of a whole export: estimate, load, trace, fuse, write and check."""

from __future__ import annotations

import time
from pathlib import Path

from mhc_exporters.checkpoint.report import Check, CheckFailedError, ExportReport, failed_path
from mhc_exporters.checkpoint.source import Checkpoint
from mhc_exporters.checkpoint.whole.checking import check_export
from mhc_exporters.checkpoint.whole.loading import open_checkpoint
from mhc_exporters.checkpoint.whole.signature import trace_step
from mhc_exporters.checkpoint.whole.steps import Step
from mhc_exporters.export.exporting import finish
from mhc_graph_ops.io import save

__all__ = ["export_whole"]


def export_whole(checkpoint: Checkpoint, path: Path, *, check: bool, check_memory: bool) -> ExportReport:
    start = time.monotonic()
    opened = open_checkpoint(checkpoint.source, checkpoint.dtype, checkpoint.trust_remote_code)
    model = opened.load()
    graph = trace_step(Step(model).eval(), path.parent)
    sites = finish(graph)
    facts = (model.config.model_type, checkpoint.dtype, opened.parameters, checkpoint.is_quantised)
    report = ExportReport(*facts, len(graph.graph), sites, [], {}, {"tracing": time.monotonic() - start})

    def verify(staged: Path) -> None:
        for old in check_export(model, staged):
            report.checks.append(Check("head", old.name, old.tokens, old.error, old.tolerance, old.passed))
        if not all(result.passed for result in report.checks):
            save(graph, failed_path(path))
            raise CheckFailedError(report, failed_path(path))

    save(graph, path, verify=verify if check else None)
    return report
