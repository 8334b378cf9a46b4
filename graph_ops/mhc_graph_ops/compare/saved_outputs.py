"""Outputs that another run left on disk: one of ours, or ais_bench's on an NPU."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import PathLike
from mhc_graph_ops.io.tensor_files import BFLOAT16, file_stems, is_float, read_named, read_npy, read_raw

__all__ = ["check_exists", "read_saved_outputs"]


def check_exists(path: PathLike) -> None:
    if not Path(path).exists():
        raise MhcError(f"'{path}' does not exist. Name the folder or .npz that holds the saved outputs.")


def read_saved_outputs(
    path: PathLike, outputs: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, Path]]:
    """Those of a model's `outputs` that an .npz or a folder holds, and the file of each.

    Raw files take the type and shape of ours.
    """
    if Path(path).is_dir():
        files = _find_files(Path(path), list(outputs))
        arrays = {name: _read(file, outputs[name]) for name, file in files.items()}
    else:
        arrays = {name: array for name, array in read_named(path, outputs).items() if name in outputs}
        files = dict.fromkeys(arrays, Path(path))
    return {name: _numeric(name, array, outputs[name]) for name, array in arrays.items()}, files


def _find_files(folder: Path, names: list[str]) -> dict[str, Path]:
    """A file is named after its output or, as ais_bench has it, ends in _INDEX and may lie in a dated subfolder.

    No kind of file goes before another: an old y.npy must not stand in for the NPU's newer x_0.bin.
    """
    files = _tensor_files(folder, "*") + _tensor_files(folder, "[0-9]*/*")
    stems = file_stems(names)
    unnamed = [file for file in files if file.stem not in stems.values()]
    found = {
        name: [file for file in files if file.stem == stems[name]]
        + [file for file in unnamed if file.stem.endswith(f"_{index}")]
        for index, name in enumerate(names)
    }
    for name, candidates in found.items():
        if len(candidates) > 1:
            raise MhcError(
                f"Both '{candidates[0]}' and '{candidates[1]}' could hold the output '{name}'. "
                "Name a folder with the outputs of one run on one sample."
            )
    return {name: candidates[0] for name, candidates in found.items() if candidates}


def _tensor_files(folder: Path, pattern: str) -> list[Path]:
    return sorted(file for file in folder.glob(pattern) if file.suffix in (".npy", ".bin") and file.is_file())


def _read(file: Path, like: np.ndarray) -> np.ndarray:
    return read_npy(file) if file.suffix == ".npy" else read_raw(file, like.dtype, like.shape)


def _numeric(name: str, array: np.ndarray, like: np.ndarray) -> np.ndarray:
    if like.dtype == BFLOAT16 and array.dtype == np.uint16:
        return array.view(BFLOAT16)
    if not is_float(array.dtype) and array.dtype.kind not in "biu":
        raise MhcError(f"The saved output '{name}' has type {array.dtype.name}. Save it as {like.dtype.name}.")
    return array
