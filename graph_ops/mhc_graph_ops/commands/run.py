"""What `mhc-onnx run` does: one run of a model on given or generated inputs."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.commands.opening import open_session
from mhc_graph_ops.io import ModelSource, PathLike, load, model_files
from mhc_graph_ops.io.stages import Stages, is_staged, read_stages
from mhc_graph_ops.io.tensor_files import save_arrays
from mhc_graph_ops.passes.splitting import join_stages
from mhc_graph_ops.progress import progress
from mhc_graph_ops.runtime.inputs import InputShapes, input_files, input_sources, make_inputs, read_inputs
from mhc_graph_ops.runtime.runner import Runner, rank_of
from mhc_graph_ops.runtime.session import Session
from mhc_graph_ops.runtime.signature import signature_model

__all__ = ["ArraySummary", "RunReport", "run"]


@dataclasses.dataclass(frozen=True)
class ArraySummary:
    name: str
    type: str
    shape: list[int] | None = None
    minimum: float | None = None  # these two are over the finite values
    maximum: float | None = None
    non_finite: int = 0


@dataclasses.dataclass(frozen=True)
class RunReport:
    inputs: list[ArraySummary]
    generated: list[str]
    axes: dict[str, int]
    outputs: list[ArraySummary]
    arrays: dict[str, Any] = dataclasses.field(repr=False, compare=False)  # the outputs themselves
    files: dict[str, Path]  # where each output went
    instruction_set: str | None  # None if our CPU kernels did not run it
    seconds: float
    rank: int  # under torchrun, only rank 0 has the outputs


def run(
    model: ModelSource | Runner,
    *,
    inputs: Mapping[str, np.ndarray] | Sequence[PathLike] | PathLike = (),
    input_shapes: InputShapes | None = None,
    output: PathLike | None = None,
    save_inputs: PathLike | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> RunReport:
    """Runs `model`, which may be an open session, once. The inputs that are not given are generated.

    `inputs` are arrays by name, or files: "NAME=FILE.npy", an .npz, or a folder of .npy files. `output` and
    `save_inputs` are each an .npz or a folder. For a folder of stages under torchrun, rank 0 collects the outputs,
    every cache included, and alone saves them.
    """
    whole, runnable = _read(model)
    files = input_sources(inputs)
    given = inputs if isinstance(inputs, Mapping) else read_inputs(whole, files)
    names = [value.name or "" for value in whole.graph.outputs]
    keep = [*model_files(model, whole), *input_files(files)]
    session = open_session(runnable, threads)
    feeds = make_inputs(whole, given, input_shapes, seed, session)
    del whole, runnable  # the session has its own copy of the weights
    if rank_of(session) != 0:
        names = []
        output = None
        save_inputs = None
    with progress("Running"):
        start = time.perf_counter()
        results = session.run(names, feeds.arrays)
        seconds = time.perf_counter() - start
    outputs = dict(zip(names, results, strict=True)) if names else {}
    if save_inputs is not None:
        keep += save_arrays(feeds.arrays, save_inputs, keep=keep).values()
    return RunReport(
        inputs=[_summarise(name, array) for name, array in feeds.arrays.items()],
        generated=feeds.generated,
        axes=feeds.axes,
        outputs=[_summarise(name, array) for name, array in outputs.items()],
        arrays=outputs,
        files={} if output is None else save_arrays(outputs, output, keep=keep),
        instruction_set=session.instruction_set if isinstance(session, Session) else None,
        seconds=seconds,
        rank=rank_of(session),
    )


def _read(model: ModelSource | Runner) -> tuple[ir.Model, ir.Model | Stages | Runner]:
    """The whole model, from which inputs are made, and what to run. No file is parsed twice."""
    if isinstance(model, Runner):
        return signature_model(model), model
    if is_staged(model):
        stages = read_stages(model)
        stages = dataclasses.replace(stages, models=stages.load())
        return join_stages(stages), stages
    whole = load(model)
    return whole, whole


def _summarise(name: str, array: object) -> ArraySummary:
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        return ArraySummary(name, "not numeric")
    finite = array[np.isfinite(array)]
    low = float(finite.min()) if finite.size else None
    high = float(finite.max()) if finite.size else None
    return ArraySummary(name, array.dtype.name, list(array.shape), low, high, array.size - finite.size)
