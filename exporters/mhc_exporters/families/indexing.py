"""Picking rows out of a batch, in a way that exports as one Gather."""

import torch
from torch import Tensor

__all__ = ["steps", "take_rows"]


def steps(count: int, like: Tensor) -> Tensor:
    """0, 1, ... count - 1, on the device of `like`."""
    return torch.arange(count, device=like.device)


def take_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """result[b, i] = rows[b, indices[b, i]], for rows [B,L,D] and indices [B,I]."""
    batch, length, width = rows.shape
    return torch.embedding(rows.reshape(-1, width), indices + steps(batch, rows)[:, None] * length)
