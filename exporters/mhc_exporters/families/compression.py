"""Compressed and indexed attention with no Python decision that depends on a length.

Each public function stands in for transformers' function of the same name. `attention_mask` is transformers'
compression mask: [B,L+1], the number of real tokens before each position. A token's rank counts real tokens only.
"""

from typing import Any

import torch
from torch import Tensor

from mhc_exporters.families.indexing import last_columns, steps, take_rows, whole_groups
from mhc_graph_ops.errors import MhcError

__all__ = ["prepare_compression_groups", "select_compression_indices", "select_indexer_tokens", "select_topk_indices"]


def _last_counts(attention_mask: Tensor, length: int) -> Tensor:
    """The count before the `length` new tokens, and after each."""
    if attention_mask.dim() != 2:
        raise MhcError("Packed sequences (cu_seq_lens_q) cannot be exported. Pass a padded batch and its mask.")
    return last_columns(attention_mask, length + 1).long()


def _positions(counts: Tensor, ranks: Tensor) -> Tensor:
    """Where the tokens of `ranks` [B,R] are, with `counts` starting from zero; -1 for a rank that no token has."""
    length = counts.shape[1] - 1
    before, after = counts[:, :-1], counts[:, 1:]
    # Column `length` stays at -1. Padding is written to the column after it, which nothing reads.
    table = counts.new_full((counts.shape[0], length + 2), -1)
    table = table.scatter(1, torch.where(after > before, before, length + 1), steps(length, counts).expand_as(before))
    return table.gather(1, torch.where((ranks >= 0) & (ranks < length), ranks, length))


def prepare_compression_groups(
    states: Tensor,
    attention_mask: Tensor,
    group_size: int,
    overlap_groups: int = 0,
    tail: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """The groups [B,G,span,D] that the new tokens may complete, and the unfinished one [B,span,D] to keep."""
    batch, length, width = states.shape
    span = (1 + overlap_groups) * group_size
    counts = _last_counts(attention_mask, length)
    seen = counts[:, :1]
    past_groups = whole_groups(seen, group_size)
    if tail is None:
        tail = states.new_zeros(batch, span, width)

    # A group's slots are numbered from the start of `tail`. The last group asked for is the next tail.
    candidates = (length + group_size - 1) // group_size
    next_tail = whole_groups(counts[:, -1:], group_size) - past_groups
    groups = torch.cat([steps(candidates, states).expand(batch, -1), next_tail], 1)
    slots = (groups[:, :, None] * group_size + steps(span, states)).flatten(1)
    new_ranks = slots + ((past_groups - overlap_groups) * group_size - seen)
    sources = torch.where(new_ranks < 0, slots, _positions(counts - seen, new_ranks) + (span + 1))
    pool = torch.cat([tail, states.new_zeros(batch, 1, width), states], 1)
    windows = take_rows(pool, sources).reshape(batch, candidates + 1, span, width)
    return windows[:, :-1], windows[:, -1]


def select_topk_indices(scores: Tensor, budget: int, deterministic: bool = False) -> Tensor:
    """Always `budget` indices, -1 where there are too few entries. ONNX gives a tie to the lower index."""
    best, indices = torch.cat([scores, scores.new_full((*scores.shape[:-1], budget), -torch.inf)], -1).topk(budget)
    return torch.where(best == -torch.inf, -1, indices)


def select_compression_indices(
    scores: Tensor, attention_mask: Tensor, budget: int, group_size: int, include_tail: bool = True, **_: Any
) -> Tensor:
    """glm5_next's: the positions of the tokens in each query's best complete groups, and in its unfinished one."""
    counts = _last_counts(attention_mask, scores.shape[1])[:, :, None]
    visible = torch.where(counts[:, 1:] > counts[:, :-1], counts[:, 1:], 0)
    complete = whole_groups(visible, group_size)
    scores = scores.masked_fill(steps(scores.shape[-1], scores) >= complete, -torch.inf)
    groups = select_topk_indices(scores, budget // group_size)
    ranks = (groups[..., None] * group_size + steps(group_size, scores)).flatten(2)
    if include_tail and group_size > 1:
        unfinished = complete * group_size + steps(group_size - 1, scores)
        ranks = torch.cat([ranks, torch.where(unfinished < visible, unfinished, -1)], -1)
    return _positions(attention_mask.long(), ranks.flatten(1)).reshape_as(ranks)


def select_indexer_tokens(scores: Tensor, attention_mask: Tensor, budget: int, **_: Any) -> Tensor:
    return select_compression_indices(scores, attention_mask, budget, group_size=1)
