"""One side of a comparison: a model, a folder of stages or an open session, and how to watch it run."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.compare.precision import precision_of
from mhc_graph_ops.io import ModelSource, load
from mhc_graph_ops.io.stages import Stages, is_staged, read_stages
from mhc_graph_ops.passes.functions import inline_functions
from mhc_graph_ops.passes.splitting import join_stages
from mhc_graph_ops.progress import progress
from mhc_graph_ops.runtime.runner import Runner
from mhc_graph_ops.runtime.session import Session
from mhc_graph_ops.runtime.signature import signature_model

__all__ = ["Arrays", "Subject", "expose", "run_by_name"]

Arrays = dict[str, np.ndarray]

_OLDEST_EDITABLE_OPSET = 11  # the first with GatherElements


class Subject:
    """`model` is the whole graph. For an open session it has inputs and outputs, and no nodes."""

    def __init__(self, source: ModelSource | Runner, threads: int | None) -> None:
        self.threads = threads
        self._runner = source if isinstance(source, Runner) else None
        self._stages: Stages | None = None
        if isinstance(source, Runner):
            self.model = signature_model(source)
        elif is_staged(source):
            stages = read_stages(source)
            self._stages = dataclasses.replace(stages, models=stages.load())
            self.model = join_stages(self._stages)
        else:
            self.model = load(source)
            inline_functions(self.model)  # so that the sites inside them can be watched
        self.outputs = [value.name or "" for value in self.model.graph.outputs]
        self.precision = precision_of(self.model)

    @property
    def has_graph(self) -> bool:
        return self._runner is None

    @property
    def can_be_edited(self) -> bool:
        """Whether it can be run again with the nodes that a rerun adds."""
        return self.has_graph and self.model.opset_imports.get("", 0) >= _OLDEST_EDITABLE_OPSET

    def open(self, watched: Iterable[ir.Value] = ()) -> Runner:
        """A session whose outputs are the model's own and the `watched` values."""
        if self._runner is not None:
            return self._runner
        names = list(dict.fromkeys([*self.outputs, *(value.name or "" for value in watched)]))
        with progress("Loading the model"):
            if self._stages is None:
                model = self.model.clone()
                expose(model, names)
                return Session(model, threads=self.threads)
            models = self._stages.load()
            missing = set(names).difference(value.name for model in models for value in model.graph.outputs)
            for model in models:  # each value comes from the first stage that has it
                missing -= expose(model, sorted(missing))
            return Session(Stages(self._stages.inputs, names, models), threads=self.threads, distributed=False)


def expose(model: ir.Model, names: Iterable[str]) -> set[str]:
    """Makes outputs of those values in `names` that the main graph has, and returns their names."""
    values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
    found = [name for name in names if name in values]
    model.graph.outputs.extend([values[name] for name in found if not values[name].is_graph_output()])
    return set(found)


def run_by_name(runner: Runner, feeds: Mapping[str, np.ndarray]) -> Arrays:
    names = [output.name for output in runner.get_outputs()]
    with progress("Running"):
        return dict(zip(names, map(_as_numbers, runner.run(names, feeds)), strict=True))


def _as_numbers(result: object) -> np.ndarray:
    """Text becomes checksums, and a sequence or a map one row of all that it holds, so that every output is judged."""
    if isinstance(result, np.ndarray) and not result.dtype.hasobject:
        return result
    if isinstance(result, np.ndarray):
        return np.array([zlib.crc32(str(text).encode()) for text in result.flat], np.int64).reshape(result.shape)
    if isinstance(result, dict):
        return np.array([result[key] for key in sorted(result)])
    parts = [_as_numbers(item).ravel() for item in result] if isinstance(result, list) else []
    return np.concatenate(parts) if parts else np.zeros(0)
