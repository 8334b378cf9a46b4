"""A tensor as it lies in a file, quantised or not, and the values that it stands for."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.io.streaming import PIECE_BYTES, FileRange, Piece

__all__ = ["StoredTensor"]


@functools.cache
def _values_by_byte(dtype: ir.DataType) -> np.ndarray:
    """For each of the 256 bytes, the float32 values in it. Of two 4-bit codes, the low one comes first."""
    codes = np.arange(256, dtype=np.uint8)[:, None]
    if dtype.bitwidth == 4:
        codes = np.concatenate([codes & 15, codes >> 4], axis=1)
    return codes.view(dtype.numpy()).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """`shape` counts values, not bytes.

    A quantised tensor is a matrix, or a stack of them. Each value is its code times the scale of its `block` of rows
    and columns. The last block of a row or a column may be partial: 200 rows in blocks of 128 have two scales.
    """

    data: FileRange
    dtype: ir.DataType
    shape: tuple[int, ...]
    scales: StoredTensor | None = None
    block: tuple[int, int] = (1, 1)
    skipped_rows: int = 0  # of the first block, in a matrix that was cut out of a larger one

    @property
    def sources(self) -> list[FileRange]:
        return [self.data] if self.scales is None else [self.data, self.scales.data]

    def rows(self, start: int, stop: int) -> StoredTensor:
        """A stretch of the first axis."""
        stop = min(stop, self.shape[0])
        row_bytes = self.data.nbytes // self.shape[0]
        data = self.data.part(start * row_bytes, (stop - start) * row_bytes)
        part = dataclasses.replace(self, data=data, shape=(stop - start, *self.shape[1:]))
        if self.scales is None:
            return part
        first, skipped = divmod(start + self.skipped_rows, self._rows_per_scale)
        scales = self.scales.rows(first, math.ceil((stop + self.skipped_rows) / self._rows_per_scale))
        return dataclasses.replace(part, scales=scales, skipped_rows=skipped)

    def item(self, index: int) -> StoredTensor:
        """One matrix of a stack."""
        scales = None if self.scales is None else self.scales.item(index)
        return dataclasses.replace(self.rows(index, index + 1), shape=self.shape[1:], scales=scales)

    def read(self, dtype: ir.DataType) -> np.ndarray:
        """The values, rounded once to `dtype`."""
        content = self.data.read()
        if self.dtype.is_floating_point() and self.dtype.bitwidth <= 8:
            values = _values_by_byte(self.dtype).take(content, axis=0).reshape(self.shape)
        else:
            values = content.view(self.dtype.numpy()).reshape(self.shape)
        with np.errstate(over="ignore", invalid="ignore"):
            if self.scales is not None:
                self._scale(values, self.scales.read(ir.DataType.FLOAT))
            return values.astype(dtype.numpy(), copy=False)

    def pieces(self, dtype: ir.DataType) -> list[Piece]:
        """The values in `dtype`, a few rows at a time."""
        parts = [self]
        if self.shape and self.data.nbytes:
            # Sized for the float32 values that a conversion goes through.
            step = max(PIECE_BYTES // (4 * math.prod(self.shape[1:])), 1)
            parts = [self.rows(start, start + step) for start in range(0, self.shape[0], step)]
        return [part.piece(dtype) for part in parts]

    def piece(self, dtype: ir.DataType) -> Piece:
        """All the values in `dtype`."""
        nbytes = math.prod(self.shape) * dtype.bitwidth // 8
        return Piece.computed(nbytes, functools.partial(self.read, dtype), self.sources)

    @property
    def _rows_per_scale(self) -> int:
        return self.block[0] if len(self.shape) == 2 else 1

    def _scale(self, values: np.ndarray, scales: np.ndarray) -> None:
        height, width = self.block
        scales = scales.repeat(height, axis=-2)[..., self.skipped_rows :, :][..., : self.shape[-2], :]
        whole, rest = divmod(self.shape[-1], width)
        blocks = values[..., : whole * width].reshape(*self.shape[:-1], whole, width)  # a view
        blocks *= scales[..., :whole, None]
        if rest:
            values[..., -rest:] *= scales[..., -1:]
