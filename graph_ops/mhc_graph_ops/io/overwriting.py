"""The one guard against an output that would take the place of a file that is still needed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io.loading import PathLike
from mhc_graph_ops.io.neighbours import data_files_near
from mhc_graph_ops.io.origin import data_files
from mhc_graph_ops.io.stages import MANIFEST, is_staged, read_stages

__all__ = ["model_files", "refuse_overwriting"]

# What all the names of one file have in common, or None if there is no such file.
_Identity = tuple[int, int] | None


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
    existing = {_identity(output): Path(output) for output in outputs if _identity(output) is not None}
    for output in existing.values():
        if output.name == MANIFEST:
            raise _refusal(output, "the manifest of its folder")
    for file in inputs:
        for output in _holders(file, existing):
            raise _refusal(output, f"the input '{file}'")
    # The search reads other models, which replacing an earlier .onnx file is too common to pay for.
    suspects = {identity: output for identity, output in existing.items() if output.suffix != ".onnx"}
    for file, model in data_files_near(output.parent for output in suspects.values()).items():
        for output in _holders(file, suspects) - _holders(model, suspects):
            raise _refusal(output, f"the weights of '{model}'")


def _refusal(output: Path, what: str) -> MhcError:
    return MhcError(f"Cannot write '{output}': that would overwrite {what}. Name another output.")


def _holders(file: PathLike, outputs: Mapping[_Identity, Path]) -> set[Path]:
    """Those of `outputs` that are `file`, or a folder above it."""
    if _identity(file) is None:
        return set()
    real = Path(file).resolve()
    return {outputs[identity] for identity in map(_identity, (real, *real.parents)) if identity in outputs}


def _identity(path: PathLike) -> _Identity:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
