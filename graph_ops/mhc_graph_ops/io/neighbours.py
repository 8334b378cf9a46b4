"""Which files the models near an output depend on. A data file does not say who uses it, so they are searched for."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from mhc_graph_ops.io.loading import MAX_PROTO_BYTES
from mhc_graph_ops.io.protos import locations

__all__ = ["data_files_named_by", "data_files_near"]

# A model starts with its field ir_version, and one with external weights holds this key.
_FIRST_BYTE = b"\x08"
_LOCATION_KEY = b"\x0a\x08location"


def data_files_near(folders: Iterable[Path]) -> dict[Path, Path]:
    """The real path of each data file that a nearby model names, and one such model.

    A model's data lies in its folder or below. So the models are those in `folders`, under any name, such as that of
    a backup, and the .onnx files in every folder above.
    """
    own = {Path(os.path.realpath(folder)) for folder in folders}
    above = {parent for folder in own for parent in folder.parents} - own
    candidates = [file for folder in own for file in folder.glob("*")]
    candidates += [file for folder in above for file in folder.glob("*.onnx")]
    return {file: model for model in sorted(candidates) for file in data_files_named_by(model)}


def data_files_named_by(model: Path) -> set[Path]:
    """Their real paths, whether or not the model is sound. A file that is no readable model names none."""
    with contextlib.suppress(OSError, DecodeError, TypeError, ValueError):  # the last two: a location is no path
        if _may_have_data_files(model):
            proto = onnx.load(model, format="protobuf", load_external_data=False)
            names = {entry.value for _, entry in locations(proto)}
            return {Path(os.path.realpath(model.parent / name)) for name in names}
    return set()


def _may_have_data_files(file: Path) -> bool:
    """Spares parsing data files, and models that hold their weights themselves."""
    if not file.is_file() or not 0 < file.stat().st_size <= MAX_PROTO_BYTES:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content[:1] == _FIRST_BYTE and content.find(_LOCATION_KEY) >= 0
