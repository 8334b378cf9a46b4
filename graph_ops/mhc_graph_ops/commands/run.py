"""What `mhc-onnx run` does: one run of a model on given or generated inputs."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mhc_graph_ops.io import PathLike, model_files
from mhc_graph_ops.io.tensor_files import save_arrays
from mhc_graph_ops.passes.splitting import load_whole
from mhc_graph_ops.progress import progress
from mhc_graph_ops.runtime.inputs import Inputs, Shapes, input_files, make_inputs, read_inputs
from mhc_graph_ops.runtime.session import Session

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
    files: dict[str, Path]  # where each output went
    instruction_set: str
    seconds: float
    rank: int  # under torchrun, only rank 0 has the outputs


def run(
    path: PathLike,
    *,
    inputs: Sequence[str] = (),
    input_shapes: Shapes | None = None,
    output: PathLike | None = None,
    save_inputs: PathLike | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> RunReport:
    """`inputs` are as `read_inputs` takes them; `output` and `save_inputs` are each an .npz or a folder.

    For a folder of stages under torchrun, rank 0 collects the outputs, every cache included, and alone saves them.
    """
    feeds, names, keep = _prepare(path, inputs, input_shapes, seed)
    with progress("Loading the model"):
        session = Session(path, threads=threads)
    if session.rank != 0:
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
        files={} if output is None else save_arrays(outputs, output, keep=keep),
        instruction_set=session.instruction_set,
        seconds=seconds,
        rank=session.rank,
    )


def _prepare(
    path: PathLike, sources: Sequence[str], shapes: Shapes | None, seed: int
) -> tuple[Inputs, list[str], list[PathLike]]:
    """The feeds, the names of the outputs, and the files that must not be overwritten."""
    model = load_whole(path)
    feeds = make_inputs(model, read_inputs(model, sources), shapes, seed)
    names = [value.name or "" for value in model.graph.outputs]
    return feeds, names, [*model_files(path, model), *input_files(sources)]


def _summarise(name: str, array: Any) -> ArraySummary:
    if not isinstance(array, np.ndarray) or array.dtype.hasobject:
        return ArraySummary(name, "not numeric")
    finite = array[np.isfinite(array)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (None, None)
    return ArraySummary(name, array.dtype.name, list(array.shape), low, high, array.size - finite.size)
