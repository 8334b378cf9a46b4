"""`split`: from a fused model to a folder of stages."""

from __future__ import annotations

import dataclasses
import fractions
import os
import re
import time

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.garbage_collection import collecting_rarely
from mhc_graph_ops.graph.traversal import all_tensors
from mhc_graph_ops.io import CheckerError, ModelSource, PathLike, model_files
from mhc_graph_ops.io.stage_saving import check_target, save_stages
from mhc_graph_ops.io.text_files import text_folder
from mhc_graph_ops.passes.splitting import Stage, load_whole, split_model
from mhc_graph_ops.progress import progress

__all__ = ["SplitReport", "StageSummary", "split"]

_UNITS = {"": 1, "b": 1}
_UNITS |= {f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)}
_UNITS |= {f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)}


@dataclasses.dataclass(frozen=True)
class StageSummary:
    file: str  # in the folder
    first_site: int
    last_site: int
    nodes: int
    weight_bytes: int
    received: list[str]  # the inputs that earlier stages write


@dataclasses.dataclass(frozen=True)
class SplitReport:
    stages: list[StageSummary]
    tokenizer: bool  # whether the model had one, which the folder now has too
    seconds: float


@collecting_rarely()
def split(
    source: ModelSource,
    target: PathLike,
    *,
    stages: int | None = None,
    max_size: int | str | None = None,
    check: bool = True,
) -> SplitReport:
    """Cuts a fused model at its streams, and writes the stages to the folder `target`.

    Give the number of `stages`, or the `max_size` of one stage's weights, in bytes or as text such as "56GiB".
    `source` may be a folder of stages itself. `check=False` skips `onnx.checker`.
    """
    start = time.perf_counter()
    if (stages is None) == (max_size is None):
        raise MhcError("Give either the number of stages or the largest size of one, and not both.")
    if stages is not None and (not isinstance(stages, int) or stages < 1):
        raise MhcError(f"The number of stages is {stages!r}; it must be a whole number from 1 up.")
    max_bytes = None if max_size is None else _bytes(max_size)
    paths = [source] if isinstance(source, str | os.PathLike) else []
    with progress("Cutting the model"):
        model = load_whole(source)
        text = next((folder for folder in map(text_folder, paths) if folder.is_dir()), None)
        check_target(target, model_files(source, model), text)
        parts = split_model(model, count=stages, max_bytes=max_bytes)
    try:
        files = save_stages(
            [part.model for part in parts],
            target,
            inputs=[value.name or "" for value in model.graph.inputs],
            outputs=[value.name or "" for value in model.graph.outputs],
            text=text,
            check=check,
        )
    except CheckerError as error:
        raise MhcError(f"{error} If the input has the same fault, correct it there or pass `check=False`.") from error
    return SplitReport(list(map(_summarise, parts, files)), text is not None, time.perf_counter() - start)


def _bytes(size: int | str) -> int:
    match = re.fullmatch(r"(\d{1,30}(?:\.\d{1,30})?) ?([a-z]*)", str(size).strip().lower())
    if match is None or match[2] not in _UNITS:
        raise MhcError(f"{size!r} is not a size. Give bytes, or a number with a unit, such as 56GiB or 500MB.")
    return int(fractions.Fraction(match[1]) * _UNITS[match[2]])


def _summarise(stage: Stage, file: str) -> StageSummary:
    size = sum(tensor.nbytes for tensor in all_tensors(stage.model))
    return StageSummary(file, stage.sites[0], stage.sites[-1], len(stage.model.graph), size, stage.received)
