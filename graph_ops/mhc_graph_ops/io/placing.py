"""Putting a finished model and its data file in the place of an earlier one, without harm to any other model."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import itertools
import mmap
import operator
import os
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

import onnx

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io.loading import MAX_PROTO_BYTES, data_files, load
from mhc_graph_ops.io.protos import locations

__all__ = ["move", "put_in_place", "unused_data_name"]


def put_in_place(staged: Path, data_name: str | None, target: Path, spared: Collection[Path] = ()) -> None:
    """Moves the model `staged`, and the data file beside it, to `target`.

    The data file gets an unused name and the .onnx moves last, so no model ever points at other weights than its own.
    The earlier model's data is then deleted, unless it is among `spared` or another model may use it.
    """
    with _one_at_a_time(target.parent):
        earlier = _data_files_of(target)
        if data_name is not None and staged.with_name(data_name).exists():
            data = staged.with_name(data_name)
            name = unused_data_name(target)
            if name != data_name:
                _point_at(staged, name)
            _restrict_like(data, [target, *earlier])
            move(data, target.with_name(name))
        _restrict_like(staged, [target])
        move(staged, target)
        for file in earlier.difference(spared):
            is_its_own = file.name.startswith(target.name) and file.parent == target.parent.resolve()
            with contextlib.suppress(OSError):  # the model is written; a leftover file is only waste
                if is_its_own and not _may_be_used(file):
                    file.unlink()


def unused_data_name(target: Path) -> str:
    names = itertools.chain([f"{target.name}.data"], (f"{target.name}.{i}.data" for i in itertools.count(1)))
    return next(name for name in names if not os.path.lexists(target.with_name(name)))


def move(source: Path, target: Path) -> None:
    """A rename that a power cut does not undo."""
    with _opened(source) as descriptor:
        os.fsync(descriptor)
    source.replace(target)
    with _opened(target.parent) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    """Two writers would otherwise pick the same unused name, and one's graph would get the other's weights."""
    with _opened(folder) as descriptor:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _data_files_of(path: Path) -> set[Path]:
    """A link is replaced, and the model that it leads to keeps its data."""
    if path.is_symlink():
        return set()
    try:
        return data_files(load(path))
    except MhcError:
        return set()


def _restrict_like(file: Path, earlier: list[Path]) -> None:
    """Gives `file` only the permissions that all of the earlier files had."""
    modes = [stat.S_IMODE(path.stat().st_mode) for path in earlier if path.exists()]
    if modes:
        file.chmod(functools.reduce(operator.and_, modes))


def _point_at(path: Path, data_name: str) -> None:
    """Changes the name of the data file in the model at `path`, and nothing else."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    for _, entry in locations(model):
        entry.value = data_name
    path.write_bytes(model.SerializeToString())


def _may_be_used(data_file: Path) -> bool:
    """By a link or a model of any name beside it, such as a backup, or by an .onnx file in a folder above."""
    beside = [file for file in data_file.parent.iterdir() if file != data_file]
    if any(file.is_symlink() and Path(os.path.realpath(file)) == data_file for file in beside):
        return True
    if any(_is_model_with(file, data_file.name) for file in beside):
        return True
    above = data_file.parent.parents
    return any(
        _is_model_with(file, data_file.relative_to(folder)) for folder in above for file in folder.glob("*.onnx")
    )


def _is_model_with(file: Path, location: str | Path) -> bool:
    if not file.is_file() or not 0 < file.stat().st_size <= MAX_PROTO_BYTES:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        starts_with_ir_version = content[0] == 0x08
        return starts_with_ir_version and content.find(os.fsencode(location)) >= 0
