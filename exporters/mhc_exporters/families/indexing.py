"""Picking rows and columns out of a batch, in ways that export as one Gather and tie the tracer to no length.

Counts are padded, summed and divided in int32. In int64, an Ascend A2 or A3 leaves those to its slow AI CPU.
"""

import torch
from torch import Tensor
from torch.nn import functional

__all__ = ["last_columns", "padding_last", "steps", "take_rows", "token_counts", "whole_groups"]


def steps(count: int, like: Tensor) -> Tensor:
    """0, 1, ... count - 1, on the device of `like`."""
    return torch.arange(count, device=like.device)


def take_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """result[b, i] = rows[b, indices[b, i]], for rows [B,L,D] and indices [B,I]."""
    batch, length, width = rows.shape
    return torch.embedding(rows.reshape(-1, width), indices + steps(batch, rows)[:, None] * length)


def last_columns(table: Tensor, count: int) -> Tensor:
    """Unlike a slice, this has a width that the tracer need not reason about."""
    return table.index_select(1, steps(count, table) + (table.shape[1] - count))


def token_counts(attention_mask: Tensor) -> Tensor:
    """The number of real tokens before each position, and then their total: [1,0,1] gives [0,1,1,2], in int32."""
    return functional.pad(attention_mask.int(), (1, 0)).cumsum(1, dtype=torch.int32)


def whole_groups(counts: Tensor, group_size: int) -> Tensor:
    """counts // group_size, as int64."""
    return (counts.int() // group_size).long()


def padding_last(attention_mask: Tensor) -> tuple[Tensor, Tensor]:
    """An order [B,S] that puts each row's real tokens first, and the order that undoes it.

    For the mask [0,1,0,1], they are [1,3,0,2] and [2,0,3,1].
    """
    slots = steps(attention_mask.shape[1], attention_mask).expand_as(attention_mask)
    so_far = attention_mask.cumsum(1, dtype=torch.int32).long()
    total = attention_mask.sum(1, keepdim=True)
    places = torch.where(attention_mask > 0, so_far - 1, total + slots - so_far)
    return slots.scatter(1, places, slots), places
