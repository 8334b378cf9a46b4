"""The steps of the check: run the graph, run the reference on each row, and keep each layer's worst token."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mhc_exporters.checkpoint.measures import (
    Measure,
    measure_choice,
    measure_output,
)
from mhc_exporters.checkpoint.report import Check
from mhc_exporters.checkpoint.source import Checkpoint
from mhc_exporters.checkpoint.whole.boundaries import EMBEDDING, HEAD, HEAD_INPUT, part_ending_at
from mhc_exporters.checkpoint.whole.check.graph_run import GraphRun, Row
from mhc_exporters.checkpoint.whole.check.parts import LOGITS, Part, find_parts
from mhc_exporters.checkpoint.whole.check.reference_run import Trace, run_exactly, run_with_rounding
from mhc_exporters.checkpoint.whole.check.sites import measure_sites
from mhc_exporters.checkpoint.whole.check.texts import make_texts
from mhc_exporters.checkpoint.whole.loading import load_reference
from mhc_exporters.checkpoint.whole.padding import Padding
from mhc_graph_ops.io import load
from mhc_graph_ops.progress import progress

__all__ = ["check_export"]


def check_export(checkpoint: Checkpoint, path: Path, padding: Padding) -> list[Check]:
    """A row for the embedding, one for each layer, and one for the head."""
    with progress("Running the export", announce=True):
        graph = load(path)
        parts = find_parts(graph)
        run = GraphRun(graph, parts, padding)
        rows = [row for text in make_texts(checkpoint.config.get_text_config(), padding) for row in run.rows(text)]
        weights = run.weights
        del run  # onnxruntime's copies of the weights go before the reference's come
    verdicts: dict[str, _Verdict] = collections.defaultdict(_Verdict)
    with progress("Checking against PyTorch", len(rows), announce=True) as advance:
        model = load_reference(checkpoint)
        for row in rows:
            _judge_row(model, parts, row, weights, getattr(torch, checkpoint.dtype), verdicts)
            advance(1)
    tokens = sum(len(row.steps) for row in rows)
    return [verdict.as_check(name, tokens) for name, verdict in verdicts.items()]


class _Verdict:
    """The token that is nearest to failing, or farthest past it, among all the measures of one layer."""

    def __init__(self) -> None:
        self.near_ties = 0
        self._value = ""
        self._error = -1.0
        self._tolerance = 1.0

    def add(self, measure: Measure, steps: list[str]) -> None:
        worst = int((measure.errors / measure.tolerances).argmax())
        error = float(measure.errors[0, worst])
        tolerance = float(measure.tolerances[0, worst])
        if error / tolerance > self._error / self._tolerance:
            self._value = f"{measure.value}, {steps[worst]}"
            self._error = error
            self._tolerance = tolerance

    def as_check(self, name: str, tokens: int) -> Check:
        passed = self._error <= self._tolerance
        return Check(name, self._value, tokens, self._error, self._tolerance, passed, self.near_ties)


@torch.no_grad()
def _judge_row(
    model: Any,
    parts: dict[str, Part],
    row: Row,
    weights: dict[str, Tensor],
    dtype: torch.dtype,
    verdicts: dict[str, _Verdict],
) -> None:
    exact = run_exactly(model, parts, row)
    rounded = run_with_rounding(model, parts, row, dtype)
    previous = None
    for end, part in parts.items():
        verdict = verdicts[part_ending_at(end) or HEAD]
        steps = [row.steps[token] for token in row.with_logits] if end == LOGITS else row.steps
        verdict.add(_measure_value(end, row.values[end], exact, rounded, previous, dtype), steps)
        for measure in measure_sites(part, exact.sites[end], weights, dtype):
            verdict.add(measure, row.steps)
        on_near_tie = torch.zeros_like(row.ids, dtype=torch.bool)
        for index, routing in enumerate(exact.routings[end]):
            scores = [trace.routings[end][index].scores for trace in rounded]
            measure = measure_choice(routing.chosen, routing.scores, scores, dtype)
            verdict.add(measure, row.steps)
            on_near_tie |= (measure.errors > 0) & (measure.errors <= measure.tolerances)
        verdict.near_ties += int(on_near_tie.sum())
        previous = row.values[end]


def _measure_value(
    end: str, actual: Tensor, exact: Trace, rounded: list[Trace], previous: Tensor | None, dtype: torch.dtype
) -> Measure:
    name = {LOGITS: "logits", HEAD_INPUT: "input"}.get(end, "output")
    is_residual = end not in (EMBEDDING, HEAD_INPUT, LOGITS) and previous is not None and previous.shape == actual.shape
    noisy = [trace.values[end] for trace in rounded]
    return measure_output(name, actual, exact.values[end], noisy, dtype, previous if is_residual else None)
