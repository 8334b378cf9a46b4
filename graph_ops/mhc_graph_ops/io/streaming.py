"""Tensors that are read and written a piece at a time, so that none has to fit in memory.

A hole is a stretch of a sparse file that reads as zeros and takes no disk. A piece that lies in one is never read,
and becomes a hole in the file that is written.
"""

from __future__ import annotations

import dataclasses
import errno
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.errors import MhcError

__all__ = ["PIECE_BYTES", "FileRange", "Piece", "StreamedTensor", "disk_bytes", "streamed"]

PIECE_BYTES = 2**25


@dataclasses.dataclass(frozen=True)
class FileRange:
    path: Path
    offset: int
    nbytes: int

    @classmethod
    def of(cls, tensor: ir.ExternalTensor) -> FileRange:
        return cls(Path(tensor.path), tensor.offset or 0, tensor.nbytes)

    def part(self, start: int, nbytes: int) -> FileRange:
        """Up to `nbytes` of this range, from its byte `start` on."""
        return FileRange(self.path, self.offset + start, min(nbytes, self.nbytes - start))

    def read(self) -> np.ndarray:
        """The bytes, as uint8."""
        content = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        if len(content) < self.nbytes:
            raise MhcError(f"'{self.path}' was cut off while it was being read. Restore it and try again.")
        return content

    def is_hole(self) -> bool:
        with self.path.open("rb", buffering=0) as file:
            try:
                return file.seek(self.offset, os.SEEK_DATA) >= self.offset + self.nbytes
            except OSError as error:
                # ENXIO says that no data follows. A file system that does not know of holes gives another error.
                return error.errno == errno.ENXIO and file.seek(0, os.SEEK_END) >= self.offset + self.nbytes


@dataclasses.dataclass(frozen=True)
class Piece:
    """`read` returns an array of `nbytes` bytes, of any type and shape. None stands for a hole."""

    nbytes: int
    read: Callable[[], np.ndarray] | None

    @classmethod
    def computed(cls, nbytes: int, read: Callable[[], np.ndarray], sources: Iterable[FileRange]) -> Piece:
        """A piece that `read` makes of `sources`, in such a way that zeros give zeros."""
        return cls(nbytes, None if all(source.is_hole() for source in sources) else read)

    def content(self) -> np.ndarray:
        """The bytes, as uint8."""
        if self.read is None:
            return np.zeros(self.nbytes, np.uint8)
        content = np.ascontiguousarray(self.read()).reshape(-1).view(np.uint8)
        assert len(content) == self.nbytes
        return content


class StreamedTensor(ir.LazyTensor):
    """A tensor whose bytes are those of its pieces, in order."""

    def __init__(self, pieces: Iterable[Piece], dtype: ir.DataType, shape: Sequence[int], name: str | None = None):
        super().__init__(self._whole, dtype, ir.Shape(shape), name=name)
        self.pieces = list(pieces)
        assert sum(piece.nbytes for piece in self.pieces) == self.nbytes

    def _whole(self) -> ir.TensorProtocol:
        content = np.concatenate([np.zeros(0, np.uint8), *(piece.content() for piece in self.pieces)])
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(content, self.dtype, shape=self.shape, name=self.name)
        return ir.Tensor(content.view(self.dtype.numpy()).reshape(self.shape.numpy()), self.dtype, name=self.name)

    def tofile(self, file: BinaryIO) -> None:
        for piece in self.pieces:
            if piece.read is None:
                file.seek(piece.nbytes, os.SEEK_CUR)
            else:
                file.write(piece.content().data)
        file.flush()
        if file.tell() > os.fstat(file.fileno()).st_size:  # seeking alone does not lengthen a file
            file.truncate()


def streamed(tensor: ir.ExternalTensor) -> StreamedTensor:
    """The same tensor, as one that keeps its holes when it is written."""
    whole = FileRange.of(tensor)
    parts = [whole.part(start, PIECE_BYTES) for start in range(0, whole.nbytes, PIECE_BYTES)]
    pieces = [Piece.computed(part.nbytes, part.read, [part]) for part in parts]
    copy = StreamedTensor(pieces, tensor.dtype, tensor.shape.numpy(), tensor.name)
    copy.doc_string = tensor.doc_string
    copy.metadata_props.update(tensor.metadata_props)
    return copy


def disk_bytes(tensor: ir.TensorProtocol) -> int:
    """How much disk it takes to write the tensor."""
    if isinstance(tensor, ir.ExternalTensor):
        tensor = streamed(tensor)
    if isinstance(tensor, StreamedTensor):
        return sum(piece.nbytes for piece in tensor.pieces if piece.read is not None)
    return tensor.nbytes
