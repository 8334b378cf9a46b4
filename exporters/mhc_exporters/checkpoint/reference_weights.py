"""Weights for the check's reference, read by safetensors and dequantised in PyTorch.

This shares no code with the export's reader, so that a fault in either one shows as a difference.
"""

from __future__ import annotations

import functools
from typing import Any

import safetensors
import torch
from torch import Tensor

from mhc_exporters.checkpoint.shards import Shards

__all__ = ["ReferenceReader", "read_reference"]

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# The two float32 values in each byte, as one 64-bit item, which is several times as quick to look up.
_E2M1_PAIRS = torch.stack([_E2M1.repeat(16), _E2M1.repeat_interleave(16)], 1).view(torch.int64).flatten()
_FP4_BLOCK = (1, 32)


def read_reference(shards: Shards, name: str) -> Tensor:
    """A quantised weight comes in float32. Any other comes as it is stored, mapped from its file."""
    return ReferenceReader(shards).read(name)


class ReferenceReader:
    """Keeps open the shards that it has read."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._open: Any = functools.cache(lambda path: safetensors.safe_open(path, "pt"))

    def read(self, name: str, item: int | None = None, out: Tensor | None = None) -> Tensor:
        """`item` picks one matrix of a stack. `out` takes the values, which is quicker than new memory is."""
        part = ... if item is None else item
        codes = self._tensor(name)[part]
        scale_name = self._shards.scale_name(name)
        if scale_name is None:
            return codes if out is None else out.copy_(codes)
        scales = self._tensor(scale_name)[part]
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        *stack, rows, columns = codes.shape
        is_fp8 = codes.dtype == torch.float8_e4m3fn
        values = torch.empty(*stack, rows, columns if is_fp8 else 2 * columns) if out is None else out
        if is_fp8:
            values.copy_(codes)
            height, width = (self._shards.quantisation and self._shards.quantisation.block) or (rows, columns)
        else:
            indices = codes.view(torch.uint8).flatten().int()
            torch.index_select(_E2M1_PAIRS, 0, indices, out=values.view(-1).view(torch.int64))
            height, width = _FP4_BLOCK
        by_row = scales.reshape(*stack, -(-rows // height), -1)[..., torch.arange(rows) // height, :]
        if values.shape[-1] % width:
            values.mul_(by_row[..., torch.arange(values.shape[-1]) // width])
        else:
            values.unflatten(-1, (-1, width)).mul_(by_row[..., None])
        return values

    def _tensor(self, name: str) -> Tensor:
        return self._open(self._shards.path_of(name)).get_tensor(name)
