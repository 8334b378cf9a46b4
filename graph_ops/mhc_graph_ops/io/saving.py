"""Atomic writing: a kill or a full disk leaves the input and any earlier output whole."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.graph.traversal import all_graphs, all_tensors
from mhc_graph_ops.io.loading import PathLike, data_files, was_loaded_from
from mhc_graph_ops.io.overwriting import refuse_overwriting
from mhc_graph_ops.io.placing import move, put_in_place, unused_data_name
from mhc_graph_ops.io.scratch import scratch_folder
from mhc_graph_ops.io.streaming import disk_bytes, streamed
from mhc_graph_ops.progress import progress

__all__ = [
    "ALIGNMENT",
    "MIN_EXTERNAL_BYTES",
    "CheckerError",
    "atomic_output",
    "require_free_disk",
    "require_writable",
    "run_checker",
    "save",
    "scratch_beside",
    "writing",
]

# Leaves room under protobuf's 2 GiB for the graph itself.
_MAX_EMBEDDED_BYTES = 3 * 2**29
# Shape inference reads small tensors, and only finds them inside the .onnx.
MIN_EXTERNAL_BYTES = 1024
# Lets runtimes map large weights instead of copying them.
ALIGNMENT = 4096


class CheckerError(MhcError):
    """`onnx.checker` rejected a model, so it was not written."""


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    """Reports any failure of the file system as one to write `target`."""
    try:
        yield
    except OSError as error:
        raise MhcError(
            f"Cannot write '{target}': {error.strerror or first_line(error)}. "
            "Choose an existing folder that you can write to and that has room."
        ) from error


@contextlib.contextmanager
def scratch_beside(path: PathLike) -> Iterator[Path]:
    """A private folder where `path` will be. A path that cannot be written is refused at once, before any work."""
    target = Path(path)
    with writing(target):
        if os.fspath(path).endswith("/") or (target.exists() and not target.is_file()):
            raise MhcError(f"Cannot write '{path}': it is a folder or a special file. Name an output file.")
        if target.exists() and not os.access(target, os.W_OK):
            raise MhcError(f"Cannot write '{target}': it is read-only. Name another file, or change its permissions.")
    with contextlib.ExitStack() as stack:
        with writing(target):
            folder = stack.enter_context(scratch_folder(target.parent))
        yield folder


def require_writable(path: PathLike) -> None:
    with scratch_beside(path):
        pass


@contextlib.contextmanager
def atomic_output(path: PathLike) -> Iterator[Path]:
    """Yields a path to write, in a private folder beside `path`. If the block succeeds, it replaces `path`."""
    target = Path(path)
    with writing(target), scratch_beside(path) as folder:
        staged = folder / target.name
        yield staged
        if target.exists():
            shutil.copymode(target, staged)
        move(staged, target)


def save(
    model: ir.Model,
    path: PathLike,
    *,
    check: bool = True,
    external_data: bool = False,
    verify: Callable[[Path], None] | None = None,
) -> None:
    """Writes `model`, with its weights in a data file if asked to, if any are or were external, or if they are large.

    The finished file must pass `onnx.checker` (unless `check` is off) and `verify` before it takes `path`'s place.
    """
    target = Path(path)
    sources = data_files(model)
    refuse_overwriting([target], sources)
    size = sum(tensor.nbytes for tensor in all_tensors(model))
    with writing(target), scratch_beside(path) as folder:
        require_free_disk(target, sum(map(disk_bytes, all_tensors(model))))
        staged = folder / target.name
        data_name = unused_data_name(target) if external_data or sources or size > _MAX_EMBEDDED_BYTES else None
        _write(model, staged, data_name, size)
        if check:
            run_checker(staged, target)
        if verify is not None:
            verify(staged)
        put_in_place(staged, data_name, target, spared=() if was_loaded_from(model, target) else sources)


def require_free_disk(target: Path, needed: int) -> None:
    free = shutil.disk_usage(target.parent).free
    if needed > free:
        raise MhcError(
            f"Writing '{target}' takes {needed / 2**30:,.1f} GiB of disk, and {free / 2**30:,.1f} GiB is free there. "
            "Free some, or choose a folder on a larger disk."
        )


def _write(model: ir.Model, path: Path, data_name: str | None, size: int) -> None:
    with progress("Writing weights", size) as advance, _keeping_holes(model):
        ir.save(
            model,
            path,
            format="protobuf",
            external_data=data_name,
            size_threshold_bytes=MIN_EXTERNAL_BYTES,
            convert_attributes=True,
            alignment=ALIGNMENT,
            callback=lambda tensor, _: advance(tensor.nbytes),
        )


@contextlib.contextmanager
def _keeping_holes(model: ir.Model) -> Iterator[None]:
    weights = (value for graph in all_graphs(model) for value in graph.initializers.values())
    external = {value: value.const_value for value in weights if isinstance(value.const_value, ir.ExternalTensor)}
    try:
        for value, tensor in external.items():
            value.const_value = streamed(tensor)
        yield
    finally:
        for value, tensor in external.items():
            value.const_value = tensor


def run_checker(staged: Path, target: Path) -> None:
    # Given a path, the checker's shape inference leaves external weights on disk.
    try:
        onnx.checker.check_model(staged, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CheckerError(
            f"'{target}' was not written, as it would fail onnx.checker: {first_line(error)}."
        ) from error
