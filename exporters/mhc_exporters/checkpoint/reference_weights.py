"""Weights for the check's reference, read by safetensors and dequantised in PyTorch.

This shares no code with the export's reader, so that a fault in either one shows as a difference.
"""

from __future__ import annotations

import safetensors
import torch
from torch import Tensor

from mhc_exporters.checkpoint.shards import Shards

__all__ = ["read_reference"]

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# The two float32 values in each byte, as one 64-bit item, which is several times as quick to look up.
_E2M1_PAIRS = torch.stack([_E2M1.repeat(16), _E2M1.repeat_interleave(16)], 1).view(torch.int64).flatten()
_FP4_BLOCK = (1, 32)


def read_reference(shards: Shards, name: str, item: int | None = None) -> Tensor:
    """A quantised weight comes in float32, and any other as it is stored. `item` picks one matrix of a stack."""
    part = ... if item is None else item
    codes = _read(shards, name)[part]
    scale_name = shards.scale_name(name)
    if scale_name is None:
        return codes
    scales = _read(shards, scale_name)[part]
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if codes.dtype == torch.float8_e4m3fn:
        values = codes.float()
        height, width = (shards.quantisation and shards.quantisation.block) or values.shape[-2:]
    else:
        pairs = _E2M1_PAIRS.index_select(0, codes.view(torch.uint8).flatten().int())
        values = pairs.view(torch.float32).reshape(*codes.shape[:-1], -1)
        height, width = _FP4_BLOCK
    *stack, rows, columns = values.shape
    values = torch.nn.functional.pad(values, (0, -columns % width)) if columns % width else values
    by_row = scales.reshape(*stack, -(-rows // height), -1)[..., torch.arange(rows) // height, :]
    values.unflatten(-1, (-1, width)).mul_(by_row[..., None])
    return values[..., :columns]


def _read(shards: Shards, name: str) -> Tensor:
    with safetensors.safe_open(shards.path_of(name), "pt") as file:
        return file.get_tensor(name)
