"""Putting a finished model and its data file in the place of an earlier one, without harm to any other model."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import functools
import itertools
import operator
import os
import stat
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import onnx

from mhc_graph_ops.io.neighbours import data_files_named_by, data_files_near
from mhc_graph_ops.io.protos import locations

__all__ = ["move", "move_folder", "put_in_place", "unused_data_name"]

# For renameat2.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def put_in_place(
    staged: Path,
    data_name: str | None,
    target: Path,
    spared: Collection[Path] = (),
    alongside: Callable[[], None] | None = None,
) -> None:
    """Moves the model `staged`, and the data file beside it, to `target`.

    The data file gets an unused name and the .onnx moves last, so no model ever points at other weights than its own.
    The earlier model's data is then deleted, unless it is among `spared` or another model may use it.
    `alongside` is called once the model is there, while other writers still wait.
    """
    with _one_at_a_time(target.parent):
        earlier = data_files_named_by(target)
        is_link = target.is_symlink()
        _restrict_like(staged, [target])
        if data_name is not None and staged.with_name(data_name).exists():
            _restrict_like(staged.with_name(data_name), [target, *earlier])
            _move_with_data(staged, staged.with_name(data_name), target)
        else:
            move(staged, target)
        if not is_link:  # only the link was replaced, and the model that it led to keeps its data
            with contextlib.suppress(OSError):  # the model is written; a leftover file is only waste
                _delete_unused(earlier.difference(spared), target)
        if alongside is not None:
            alongside()


def _move_with_data(staged: Path, data: Path, target: Path) -> None:
    placed = target.with_name(unused_data_name(target))
    if placed.name != data.name:
        _point_at(staged, placed.name)
    try:
        move(data, placed)
        move(staged, target)
    finally:
        if staged.exists() and not data.exists():  # stopped in between, so no model uses it
            placed.rename(data)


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


def move_folder(source: Path, target: Path) -> None:
    """Puts the folder `source` in `target`'s place. An earlier one ends up in `source`'s parent."""
    with _one_at_a_time(target.parent):
        if not target.exists():
            source.rename(target)
            return
        _restrict_like(source, [target])
        if _exchange(source, target):
            return
        earlier = source.with_name(f"{source.name}.earlier")
        try:
            target.rename(earlier)
            source.rename(target)
        finally:
            if earlier.exists() and source.exists():
                earlier.rename(target)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, so that no kill finds neither in place. NFS, for one, cannot do that."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    return swap is not None and swap(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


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


def _delete_unused(files: set[Path], target: Path) -> None:
    """Deletes those of `files` that are named after `target`, unless a model nearby or a link beside it uses them."""
    folder = target.parent.resolve()
    own = {file for file in files if file.parent == folder and file.name.startswith(target.name)}
    if not own:
        return
    linked = {Path(os.path.realpath(file)) for file in folder.iterdir() if file.is_symlink()}
    for file in own.difference(linked, data_files_near([folder]), [folder / target.name]):
        file.unlink(missing_ok=True)
