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
_E2M1_PAIRS = torch.stack([_E2M1.repeat(16), _E2M1.repeat_interleave(16)], 1)
_FP4_BLOCK = (1, 32)


def read_reference(shards: Shards, name: str) -> Tensor:
    """A quantised weight comes in float32. Any other comes in its stored type, mapped from its file."""
    codes = _read(shards, name)
    scale_name = shards.scale_name(name)
    if scale_name is None:
        return codes
    scales = _read(shards, scale_name)
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if codes.dtype == torch.float8_e4m3fn:
        values = codes.float()
        height, width = (shards.quantisation and shards.quantisation.block) or values.shape[-2:]
    else:
        values = torch.embedding(_E2M1_PAIRS, codes.view(torch.uint8).int()).flatten(-2)
        height, width = _FP4_BLOCK
    *stack, rows, columns = values.shape
    values = torch.nn.functional.pad(values, (0, -columns % width)) if columns % width else values
    by_row = scales.reshape(*stack, -(-rows // height), -1)[..., torch.arange(rows) // height, :]
    values.unflatten(-1, (-1, width)).mul_(by_row[..., None])
    return values[..., :columns]


def _read(shards: Shards, name: str) -> Tensor:
    with safetensors.safe_open(shards.path_of(name), "pt") as file:
        return file.get_tensor(name)
