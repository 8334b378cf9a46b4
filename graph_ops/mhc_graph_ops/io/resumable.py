"""Writing a model so large that an interruption must not lose the work.

Until it is finished, it lies in the folder OUT.onnx.partial, with a journal of how many of its parts are written.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import saving
from mhc_graph_ops.io.placing import put_in_place
from mhc_graph_ops.io.streaming import disk_bytes
from mhc_graph_ops.io.weight_writing import ALIGNMENT, MIN_EXTERNAL_BYTES
from mhc_graph_ops.progress import progress

__all__ = ["PartialOutput", "partial_output"]

_MARKER = "mhc-onnx.lock"
_JOURNAL = "journal.json"
_WEIGHTS = "weights"
_MODEL = "model"
# Putting weights inside the .onnx takes four times their size in memory.
_MAX_EMBEDDED_BYTES = 2**28


@contextlib.contextmanager
def partial_output(target: Path) -> Iterator[PartialOutput]:
    """Yields the folder for `target`, which no other process may use meanwhile. It stays while it holds any work."""
    folder = target.with_name(f"{target.name}.partial")
    with saving.writing(target):
        if os.path.lexists(folder) and not (folder / _MARKER).exists():
            raise MhcError(
                f"'{folder}' is in the way, and is not an unfinished export. Move it, or name another output."
            )
        folder.mkdir(mode=0o700, exist_ok=True)
        with (folder / _MARKER).open("a") as marker:
            try:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise MhcError(
                    f"Another process is writing '{target}'. Wait for it, or name another output."
                ) from error
            try:
                yield PartialOutput(folder, target)
            finally:
                if not (folder / _JOURNAL).exists():
                    shutil.rmtree(folder)


class PartialOutput:
    """Files that a caller keeps in `notes` last for as long as the written weights do."""

    def __init__(self, folder: Path, target: Path) -> None:
        self.folder = folder
        self.notes = folder / "notes"
        self.staged = folder / _MODEL
        self._target = target

    def require_room(self, total_bytes: int) -> None:
        """What an earlier run has written is either kept or written over, so it counts as room."""
        weights = self.folder / _WEIGHTS
        saving.require_free_disk(
            self._target, total_bytes - (weights.stat().st_blocks * 512 if weights.exists() else 0)
        )

    def write(self, model: ir.Model, parts: Sequence[Sequence[ir.Value]], sources: Iterable[Path]) -> int:
        """Writes `model` to `staged`, with its weights in the order of `parts`. They come from the files `sources`.

        Returns how many parts an earlier run had written. The model is left pointing at the new data file.
        """
        placed = self._place(parts)
        ir.save(model, self.folder / f"{_MODEL}.new", format="protobuf")
        identity = _identity(self.folder / f"{_MODEL}.new", sources)
        done = self._parts_written(identity)
        if not done:
            self._start_again()
        remaining = [tensor for part in placed[done:] for tensor in part.values()]
        self.require_room(sum(disk_bytes(tensor) for part in placed for tensor in part.values()))
        (self.folder / f"{_MODEL}.new").replace(self.staged)

        description = f"Writing weights, resuming after {done} of {len(parts)} parts" if done else "Writing weights"
        total = sum(tensor.nbytes for tensor in remaining)
        with (self.folder / _WEIGHTS).open("r+b") as file, progress(description, total, announce=True) as advance:
            for count, part in enumerate(placed[done:], done + 1):
                for offset, tensor in part.items():
                    file.seek(offset)
                    tensor.tofile(file)  # type: ignore[attr-defined]
                    advance(tensor.nbytes)
                file.flush()
                os.fsync(file.fileno())
                with saving.atomic_output(self.folder / _JOURNAL) as journal:
                    journal.write_text(json.dumps({"identity": identity, "parts": count}))
        saving.run_checker(self.staged, self._target)
        return done

    def publish(self, model: ir.Model, target: Path) -> None:
        """Moves the written model to `target`. A small one becomes a single file."""
        is_small = (self.folder / _WEIGHTS).stat().st_size <= _MAX_EMBEDDED_BYTES
        if is_small:
            ir.save(ir.external_data.load_to_model(model), self.staged, format="protobuf")
        put_in_place(self.staged, None if is_small else _WEIGHTS, target)
        (self.folder / _JOURNAL).unlink()

    def _place(self, parts: Sequence[Sequence[ir.Value]]) -> list[dict[int, ir.TensorProtocol]]:
        """Points each large weight at its place in the data file. Returns, for each part, what goes at each offset."""
        placed: list[dict[int, ir.TensorProtocol]] = []
        end = 0
        for part in parts:
            placed.append({})
            for value in part:
                tensor = value.const_value
                if tensor is not None and tensor.nbytes >= MIN_EXTERNAL_BYTES:
                    offset = math.ceil(end / ALIGNMENT) * ALIGNMENT
                    placed[-1][offset] = tensor
                    value.const_value = _external(tensor, self.folder, _WEIGHTS, offset)
                    end = offset + tensor.nbytes
        return placed

    def _parts_written(self, identity: str) -> int:
        try:
            journal = json.loads((self.folder / _JOURNAL).read_bytes())
        except (FileNotFoundError, ValueError):
            return 0
        return journal["parts"] if journal["identity"] == identity and (self.folder / _WEIGHTS).exists() else 0

    def _start_again(self) -> None:
        # The journal goes first, so that it never vouches for other weights.
        (self.folder / _JOURNAL).unlink(missing_ok=True)
        (self.folder / _WEIGHTS).write_bytes(b"")
        shutil.rmtree(self.notes, ignore_errors=True)
        self.notes.mkdir()


def _external(tensor: ir.TensorProtocol, folder: Path, file: str, offset: int) -> ir.ExternalTensor:
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        file, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or "", base_dir=folder
    )


def _identity(graph_file: Path, sources: Iterable[Path]) -> str:
    """Changes with the graph, with the layout of the data file, and with any file that weights come from."""
    digest = hashlib.sha256(graph_file.read_bytes())
    for path in sorted(source.resolve() for source in sources):
        status = path.stat()
        digest.update(repr((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()
