"""Atomic writing: a kill or a full disk leaves the input and any earlier output whole."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.graph.traversal import all_tensors
from mhc_graph_ops.io.loading import PathLike
from mhc_graph_ops.io.norm_forms import protect_epsilons
from mhc_graph_ops.io.origin import data_files, data_stamps, require_unchanged, was_loaded_from
from mhc_graph_ops.io.overwriting import refuse_overwriting
from mhc_graph_ops.io.placing import move, put_in_place, unused_data_name
from mhc_graph_ops.io.scratch import scratch_folder
from mhc_graph_ops.io.serializing import to_proto
from mhc_graph_ops.io.streaming import disk_bytes
from mhc_graph_ops.io.training import lost_training_values, training_info
from mhc_graph_ops.io.transpose_forms import separate_transposes
from mhc_graph_ops.io.weight_writing import embed_remaining_weights, write_weights

__all__ = [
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

_logger = logging.getLogger(__name__)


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
    edit: Callable[[onnx.ModelProto], None] | None = None,
    verify: Callable[[Path], None] | None = None,
    alongside: Callable[[], None] | None = None,
) -> None:
    """Writes `model`, with its weights in a data file if asked to, if any are or were external, or if they are large.

    `edit` makes last changes that onnx-ir cannot express. The finished file must pass `onnx.checker` (unless `check`
    is off) and `verify` before it takes `path`'s place. `alongside` then writes what belongs with it, before any other
    writer gets its turn.
    """
    target = Path(path)
    sources = data_files(model)
    refuse_overwriting([target], sources)
    training = _training_info_to_keep(model, target)
    protect_epsilons(model)
    separate_transposes(model)
    size = sum(tensor.nbytes for tensor in all_tensors(model))
    with writing(target), scratch_beside(path) as folder:
        staged = folder / target.name
        data_name = unused_data_name(target) if external_data or sources or size > _MAX_EMBEDDED_BYTES else None
        try:
            require_free_disk(target, sum(map(disk_bytes, all_tensors(model))))
            proto = to_proto(model) if data_name is None else write_weights(model, folder / data_name, size)
            proto.training_info.extend(training)
            embed_remaining_weights(proto)
        finally:
            require_unchanged(data_stamps(model))  # if a read has failed, this is the better explanation
        if edit is not None:
            edit(proto)
        onnx.save(proto, staged, format="protobuf")
        del proto  # the checker makes its own copy
        if check:
            run_checker(staged, target)
        if verify is not None:
            verify(staged)
        spared = () if was_loaded_from(model, target) else sources
        put_in_place(staged, data_name, target, spared, alongside)


def _training_info_to_keep(model: ir.Model, target: Path) -> list[onnx.TrainingInfoProto]:
    lost = lost_training_values(model)
    if not lost:
        return training_info(model)
    cause = f"The model's training_info uses '{lost[0]}', which '{target}' no longer has"
    if was_loaded_from(model, target):
        raise MhcError(f"{cause}. Name another output, so that the input keeps its training_info.")
    _logger.warning("%s, so only the input has the training_info.", cause)
    return []


def require_free_disk(target: Path, needed: int) -> None:
    free = shutil.disk_usage(target.parent).free
    if needed > free:
        raise MhcError(
            f"Writing '{target}' takes {needed / 2**30:,.1f} GiB of disk, and {free / 2**30:,.1f} GiB is free there. "
            "Free some, or choose a folder on a larger disk."
        )


def run_checker(staged: Path, target: Path) -> None:
    # Given a path, the checker's shape inference leaves external weights on disk.
    try:
        onnx.checker.check_model(staged, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise CheckerError(
            f"'{target}' was not written, as it would fail onnx.checker: {first_line(error)}."
        ) from error
