"""The files that a model was loaded from. Its weights are read long after its graph, so they must stay as they were."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.traversal import all_tensors

__all__ = ["Stamps", "data_files", "data_stamps", "note_origin", "require_unchanged", "stamp", "was_loaded_from"]

# Each file's size and time of writing, or None if it is gone. Not its inode, which some mounts do not keep steady.
Stamps = Mapping[Path, tuple[int, int] | None]

_DATA = "mhc.data_files"
_OWN_FILE = "mhc.file"


def stamp(files: Iterable[Path]) -> Stamps:
    return {file: _stamp(file) for file in files}


def note_origin(model: ir.Model, path: Path | None, data: Stamps) -> None:
    model.meta[_OWN_FILE] = None if path is None else path.resolve()
    model.meta[_DATA] = data
    for tensor in _external(model):  # these go on into clones and stages, and the model's own notes do not
        tensor.meta[_DATA] = {Path(tensor.location): data[Path(tensor.location)]}


def was_loaded_from(model: ir.Model, path: Path) -> bool:
    return model.meta.get(_OWN_FILE) == Path(os.path.realpath(path))


def data_files(model: ir.Model) -> set[Path]:
    """The files that hold the model's weights, or held them when it was loaded."""
    paths = {tensor.path for tensor in _external(model)}
    return {Path(path).resolve() for path in paths} | set(data_stamps(model))


def data_stamps(model: ir.Model) -> Stamps:
    """Of the data files as they were on loading."""
    stamps = dict(model.meta.get(_DATA, {}))
    for tensor in _external(model):
        stamps.update(tensor.meta.get(_DATA, {}))
    return stamps


def require_unchanged(stamps: Stamps) -> None:
    for file, earlier in stamps.items():
        if _stamp(file) != earlier:
            raise MhcError(f"'{file}' changed while it was being read. Let whatever writes it finish, and try again.")


def _external(model: ir.Model) -> list[ir.ExternalTensor]:
    return [tensor for tensor in all_tensors(model) if isinstance(tensor, ir.ExternalTensor)]


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns
