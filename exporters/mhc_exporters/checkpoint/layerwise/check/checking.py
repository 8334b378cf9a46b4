"""The check from the embedding to the head. It stops at the first layer that fails, and can be resumed."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from mhc_exporters.checkpoint.layerwise.check import judging
from mhc_exporters.checkpoint.layerwise.check.following import Expected, follow
from mhc_exporters.checkpoint.layerwise.check.judging import WorstToken
from mhc_exporters.checkpoint.layerwise.check.reference import Reference
from mhc_exporters.checkpoint.layerwise.check.sections import Flow, Observed, Section, Sections, run_section
from mhc_exporters.checkpoint.layerwise.check.texts import Text, make_texts, probe_streams
from mhc_exporters.checkpoint.layerwise.outline import Outline
from mhc_exporters.checkpoint.layerwise.weights import Weights
from mhc_exporters.checkpoint.measures import measure_output, measure_weighted_sum
from mhc_exporters.checkpoint.report import Check
from mhc_exporters.checkpoint.rounding import roundings
from mhc_graph_ops.io import atomic_output, load
from mhc_graph_ops.progress import progress
from mhc_graph_ops.runtime.decoder import KEEP_INPUT
from mhc_graph_ops.runtime.session import Session

__all__ = ["check_layers"]

_SITE_NAMES = ("attention site", "MLP site")
# The head sees this many tokens from each end of each row, so that its memory does not grow with the text.
_HEAD_TOKENS = 4
_NOTE = "check.npz"


@torch.no_grad()
def check_layers(path: Path, outline: Outline, weights: Weights, notes: Path | None = None) -> list[Check]:
    """Checks the model in the file `path`. In the folder `notes`, it keeps what it needs to resume."""
    checker = _Checker(Sections(load(path)), outline, weights)
    checks = checker.resume(notes / _NOTE) if notes and (notes / _NOTE).exists() else checker.start()
    remaining = outline.layers[len(checks) - outline.has_embedding :]
    resuming = "" if remaining == outline.layers else f", resuming at layer {remaining.start}"
    with progress(f"Checking against transformers{resuming}", len(remaining), announce=True) as advance:
        for index in remaining:
            if not all(check.passed for check in checks):
                return checks
            checks.append(checker.layer(index))
            if notes and checks[-1].passed and index + 1 in remaining and checker.can_resume_at(index + 1):
                checker.note(notes / _NOTE, checks)
            advance(1)
        if outline.has_head and checks[-1].passed:
            checks.append(checker.head())
    return checks


@dataclasses.dataclass
class _Run:
    """One text on its way through the model."""

    text: Text
    options: list[dict[str, Any]]  # for each of transformers' layers
    streams: np.ndarray  # as the export made them
    flow: Flow = dataclasses.field(default_factory=dict)
    selected: Any = None  # what transformers' last layer passed on beside the streams


class _Checker:
    def __init__(self, sections: Sections, outline: Outline, weights: Weights) -> None:
        self._sections = sections
        self._outline = outline
        self._reference = Reference(outline, weights)
        self._dtype = ir.DataType[{torch.float32: "FLOAT"}.get(outline.dtype, str(outline.dtype)[6:].upper())].numpy()
        self._runs = [
            _Run(text, self._reference.start(text.unpadded(text.ids))[1], np.empty(0)) for text in make_texts(outline)
        ]
        self._tokens = sum(int(run.text.mask.sum()) for run in self._runs)

    def start(self) -> list[Check]:
        if not self._outline.has_embedding:
            for run in self._runs:
                shape = (*run.text.ids.shape, self._outline.config.hc_mult, self._outline.config.hidden_size)
                run.streams = np.random.default_rng(0).standard_normal(shape, np.float32).astype(self._dtype)
            return []
        found = []
        for run, observed in zip(self._runs, self._observe(self._sections.embedding(), seed=0), strict=True):
            text = run.text
            expected = self._reference.start(text.unpadded(text.ids))[0]
            measure = measure_weighted_sum("the streams", text.unpadded(observed.values["y"]), expected)
            found.append(judging.worst_token(measure, text, text.name))
        return [judging.summarise("embedding", found, self._tokens)]

    def layer(self, index: int) -> Check:
        first = 2 * (index - self._outline.layers.start)
        by_site = [self._observe(self._sections.site(number), seed=number) for number in (first, first + 1)]
        layer = self._reference.layer(index)
        found = []
        with self._outline.family.in_slices(layer):
            for run, *observed in zip(self._runs, *by_site, strict=True):
                found += self._judge_layer(layer, index, run, observed)
        return judging.summarise(f"layer {index}", found, self._tokens)

    def head(self) -> Check:
        """On the first tokens of each row, BOS among them, and on the last."""
        rows = [row[mask > 0] for run in self._runs for row, mask in zip(run.streams, run.text.mask, strict=True)]
        probe = probe_streams(self._outline, 2 * _HEAD_TOKENS, seed=0).astype(self._dtype)
        streams = np.stack([*(np.concatenate([row[:_HEAD_TOKENS], row[-_HEAD_TOKENS:]]) for row in rows), probe])
        mask = np.ones(streams.shape[:2], np.int64)
        text = Text("first and last tokens", mask, mask, (streams.shape[1],))
        logits, last = map(text.unpadded, self._run_head(streams))
        # Asked for its last logits, the graph must give the same as it does among all of them.
        with_last = torch.cat([logits[:, :-1], last], 1) if last.shape[1] == 1 else torch.full_like(logits, torch.nan)
        wide = text.unpadded(streams).float()
        exact = self._reference.logits(wide)

        def judge(rounded: list[torch.Tensor]) -> list[WorstToken]:
            results = {"the logits": logits, "the last logits": with_last}
            measures = [measure_output(name, ours, exact, rounded, ours.dtype) for name, ours in results.items()]
            return [judging.worst_token(measure, text, text.name, depends_on_rounding=True) for measure in measures]

        found = judge([])
        if judging.may_be_rounding(found):
            rounded = []
            for rounding in roundings(self._outline.dtype):
                with rounding:
                    rounded.append(self._reference.logits(wide))
            found = judge(rounded)
        return judging.summarise("head", found, mask.size)

    def can_resume_at(self, index: int) -> bool:
        return self._outline.family.selection_width(self._outline.config, index) is None

    def note(self, file: Path, checks: list[Check]) -> None:
        with atomic_output(file) as staged:
            rows = json.dumps([dataclasses.asdict(check) for check in checks])
            np.savez(staged, *(run.streams.view(np.uint8) for run in self._runs), checks=rows)

    def resume(self, file: Path) -> list[Check]:
        with np.load(file) as note:
            for number, run in enumerate(self._runs):
                run.streams = note[f"arr_{number}"].view(self._dtype)
            return [Check(**row) for row in json.loads(str(note["checks"]))]

    def _observe(self, section: Section, seed: int) -> list[Observed]:
        """Takes every text through the section."""
        session = Session(section.model, threads=torch.get_num_threads(), low_memory=True)
        results = []
        for run in self._runs:
            streams = run.streams
            if section.streams is not None:
                if run.text.probe_row is not None:
                    streams = streams.copy()
                    streams[run.text.probe_row] = probe_streams(self._outline, streams.shape[1], seed)
                run.flow[section.streams] = [streams[:, step] for step in run.text.steps]
            observed = run_section(section, session, run.text, run.flow)
            observed.values["x"] = streams
            run.streams = observed.values["y"]
            run.flow.pop(section.watched["y"], None)  # the next section takes it from `streams`
            results.append(observed)
        return results

    def _run_head(self, streams: np.ndarray) -> list[np.ndarray]:
        """All the logits, and then the last ones alone."""
        section = self._sections.head()
        session = Session(section.model, threads=torch.get_num_threads(), low_memory=True)
        names = [section.watched["logits"]]
        feeds = {str(section.streams): streams}
        return [session.run(names, feeds | keep)[0].copy() for keep in ({}, {KEEP_INPUT: np.ones(1, np.int64)})]

    def _judge_layer(self, layer: Any, index: int, run: _Run, observed: list[Observed]) -> list[WorstToken]:
        text = run.text
        options = run.options[index] | ({} if run.selected is None else {"prev_topk_indices": run.selected})
        exact, run.selected = follow(layer, options, text, observed)

        def judge(rounded: list[list[Expected]]) -> list[WorstToken]:
            found: list[WorstToken] = []
            for site, name in enumerate(_SITE_NAMES):
                noisy = [sites[site] for sites in rounded]
                found += judging.judge_site(text, f"{name}, {text.name}", observed[site], exact[site], noisy)
            return found

        found = judge([])
        rounded = []
        for rounding in roundings(self._outline.dtype):
            if not judging.may_be_rounding(found):
                break
            with rounding.sparing_angles(layer), rounding:
                sites, _ = follow(layer, options, text, observed)
            rounded.append([Expected({"h_out": site.values["h_out"]}, site.choices) for site in sites])
            found = judge(rounded)
        return found
