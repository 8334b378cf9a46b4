"""The one guard against an output that would take the place of a file that is still needed."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io.loading import PathLike
from mhc_graph_ops.io.neighbours import data_files_near
from mhc_graph_ops.io.origin import data_files
from mhc_graph_ops.io.stages import MANIFEST, is_staged, read_stages

__all__ = ["model_files", "refuse_overwriting"]

_REMEDY = "Name another output."


def model_files(source: object, model: ir.Model) -> list[Path]:
    """The files that `model` was loaded from, its data files included. `source` is what was given to load it."""
    own = [Path(source)] if isinstance(source, str | os.PathLike) else []
    if is_staged(source):
        stages = [stage for stage in read_stages(source).models if isinstance(stage, Path)]
        own = [Path(source, MANIFEST), *stages]
    return [*own, *sorted(data_files(model))]


def refuse_overwriting(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    """`outputs` are the files and folders that are about to be replaced whole. One is refused if it is, or holds:

    1. one of `inputs`, under any name: "./a.onnx" is "a.onnx", and so is a link to it;
    2. the data file of another model, as "b.onnx.data" is in `fuse a.onnx b.onnx.data`;
    3. the manifest of a folder of stages, without the rest of that folder.
    """
    existing = [Path(output) for output in outputs if os.path.exists(output)]  # noqa: PTH110 (Path's can raise)
    needed = [Path(file) for file in inputs]
    for output in existing:
        if output.name == MANIFEST:
            raise MhcError(f"Cannot write '{output}': that would overwrite the manifest of its folder. {_REMEDY}")
        for file in needed:
            if _is_or_holds(output, file):
                raise MhcError(f"Cannot write '{output}': that would overwrite the input '{file}'. {_REMEDY}")
    # The search reads other models, which replacing an earlier .onnx file is too common to pay for.
    suspects = [output for output in existing if output.suffix != ".onnx"]
    for file, model in data_files_near(output.parent for output in suspects).items():
        for output in suspects:
            if _is_or_holds(output, file) and not _is_or_holds(output, model):
                raise MhcError(f"Cannot write '{output}': that would overwrite the weights of '{model}'. {_REMEDY}")


def _is_or_holds(output: Path, file: Path) -> bool:
    real = Path(os.path.realpath(file))
    return os.path.exists(real) and any(map(output.samefile, (real, *real.parents)))  # noqa: PTH110
