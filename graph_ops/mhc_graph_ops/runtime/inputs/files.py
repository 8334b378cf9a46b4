"""Reading the inputs that a user gives as files."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import PathLike
from mhc_graph_ops.io.tensor_files import read_named, read_npy
from mhc_graph_ops.runtime.inputs.roles import required_inputs

__all__ = ["input_files", "input_sources", "read_inputs"]


def input_sources(inputs: Mapping[str, np.ndarray] | Sequence[PathLike] | PathLike) -> list[str]:
    """A command's `inputs` as the sources that `read_inputs` takes. Arrays by name have none."""
    if isinstance(inputs, Mapping):
        return []
    return [os.fspath(file) for file in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]


def _split(source: str) -> tuple[str | None, Path]:
    name, equals, file = source.partition("=")
    return (name, Path(file)) if equals and not Path(source).exists() else (None, Path(source))


def input_files(sources: Iterable[str]) -> list[Path]:
    """Every file that `read_inputs` reads."""
    paths = [path for _, path in map(_split, sources)]
    return [file for path in paths for file in (path.glob("*.npy") if path.is_dir() else [path])]


def read_inputs(model: ir.Model, sources: Iterable[str]) -> dict[str, np.ndarray]:
    """Each source is NAME=FILE.npy, an .npz, a folder of .npy files, or an .npy that is named after its input.

    For a model with one input, an .npy may have any name.
    """
    names = [value.name or "" for value in model.graph.inputs]
    required = list(required_inputs(model))
    arrays: dict[str, np.ndarray] = {}
    for name, path in map(_split, sources):
        if name is None and path.suffix == ".npy":
            name = required[0] if len(required) == 1 and path.stem not in names else path.stem
        found = read_named(path, names) if name is None else {name: read_npy(path)}
        if not found:
            raise MhcError(f"'{path}' holds no arrays. Name an .npz, an .npy, or a folder of .npy files.")
        arrays |= found
    return arrays
