"""DeepSeek-V4 with a cache. Its attention takes memory in proportion to the text, and skips padding anywhere."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from mhc_exporters.families.family import Family, LayerInputs
from mhc_exporters.families.indexing import last_columns, padding_last, steps, take_rows, token_counts
from mhc_exporters.families.sliced_attention import attention_in_slices, token_slices
from mhc_exporters.families.tensor_cache import TensorCache

__all__ = ["DeepseekV4"]

_MODELING = "transformers.models.deepseek_v4.modeling_deepseek_v4"
_SPARSE = "compressed_sparse_attention"
# Each query of a block is scored against the keys of the whole block, so a larger one wastes arithmetic.
_QUERIES_IN_A_BLOCK = 32
_INDEXER_HEADS_AT_ONCE = 16


class DeepseekV4(Family):
    tiny_sizes: ClassVar[dict[str, Any]] = {
        "head_dim": 16,
        "partial_rotary_factor": 0.5,
        "o_groups": 2,
        "o_lora_rank": 8,
        "sliding_window": 5,
        "index_topk": 2,
        "compress_rates": {_SPARSE: 4, "heavily_compressed_attention": 8},
        "layer_types": ["sliding_attention", _SPARSE, "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
    }

    def kind(self, config: Any, index: int) -> str:
        return f"{config.layer_types[index]}, {config.mlp_layer_types[index]}"

    def window(self, config: Any) -> int:
        return max(config.sliding_window, *config.compress_rates.values())

    def indexer_budget(self, config: Any) -> int:
        return config.index_topk * config.compress_rates[_SPARSE] if _SPARSE in config.layer_types else 0

    def rotary_embedding(self, decoder: Any) -> Any:
        return decoder.rotary_emb

    def run_layer(self, layer: Any, rotary: Any, inputs: LayerInputs, cache: TensorCache) -> tuple[Tensor, None]:
        rope = layer.self_attn.rope_layer_type
        angles = rotary(inputs.streams, position_ids=inputs.position_ids, layer_type=rope)
        with contextlib.ExitStack() as undo:
            attend = functools.partial(_attention, layer.self_attn)
            undo.enter_context(mock.patch.object(layer.self_attn, "forward", attend))
            # The compressor then returns the indices that it selected, in place of a mask over all entries.
            undo.enter_context(mock.patch(f"{_MODELING}.build_selection_mask", lambda indices, _length: indices))
            undo.enter_context(mock.patch(f"{_MODELING}.DeepseekV4IndexerScorer.forward", _indexer_scores))
            streams = layer(
                inputs.streams,
                input_ids=inputs.input_ids,
                attention_mask=inputs.attention_mask,
                position_ids=inputs.position_ids,
                cache=cache,
                position_embeddings=angles,
            )
        return streams, None

    @contextlib.contextmanager
    def in_slices(self, layer: Any) -> Iterator[None]:
        modeling = sys.modules[_MODELING]
        score = modeling.DeepseekV4IndexerScorer.forward

        def score_in_slices(scorer: Any, query: Tensor, keys: Tensor, hidden: Tensor) -> Tensor:
            parts = token_slices(query.shape[1])
            return torch.cat([score(scorer, query[:, part], keys, hidden[:, part]) for part in parts], 1)

        with (
            mock.patch.object(
                modeling, "eager_attention_forward", attention_in_slices(modeling.eager_attention_forward)
            ),
            mock.patch.object(modeling.DeepseekV4IndexerScorer, "forward", score_in_slices),
        ):
            yield


class _Keys(NamedTuple):
    """Keys, which are also the values. The S queries are cut into G equal groups, each with keys of its own."""

    rows: Tensor  # [B,G,K,head_dim]
    is_visible: Tensor  # [B,S,K]


def _attention(
    attention: Any,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: TensorCache,
) -> tuple[Tensor, None]:
    """Works on each row's real tokens, moved to its front, so that the window counts no padding."""
    rotate = sys.modules[_MODELING].apply_rotary_pos_emb
    length = hidden_states.shape[1]
    counts = last_columns(token_counts(attention_mask), length + 1)
    order, places = padding_last(last_columns(attention_mask, length))
    # The last token is repeated until the blocks are equal: 70 tokens become 3 blocks of 24.
    blocks = (length + _QUERIES_IN_A_BLOCK - 1) // _QUERIES_IN_A_BLOCK
    block_size = (length + blocks - 1) // blocks
    slots = steps(blocks * block_size, order)
    order = order.index_select(1, torch.where(slots < length, slots, length - 1))

    cos, sin = (take_rows(table, order) for table in position_embeddings)
    latent = attention.q_a_norm(attention.q_a_proj(hidden_states))
    query = attention.q_b_proj(take_rows(latent, order)).unflatten(2, (attention.num_heads, attention.head_dim))
    query = rotate(attention.q_b_norm(query), cos, sin, unsqueeze_dim=2)
    key = take_rows(attention.kv_norm(attention.kv_proj(hidden_states)), order)
    key = rotate(key[:, None], cos, sin)[:, 0]

    sources = [_window(key, counts, blocks, block_size, attention.sliding_window - 1, cache)]
    if attention.compressor is not None:
        entries, choice = attention.compressor(hidden_states, latent, position_ids, counts, cache)
        is_indexed = attention.compressor.indexer is not None
        sources.append(
            _selected(entries[:, 0], choice, order) if is_indexed else _Keys(entries, take_rows(choice, order))
        )
    output = _attend(query, sources, attention.sinks, attention.scaling)

    output = rotate(output, cos, -sin, unsqueeze_dim=2)
    output = attention.o_a_proj(output.flatten(2).unflatten(2, (attention.config.o_groups, -1)))
    return attention.o_b_proj(take_rows(output.flatten(2), places)), None


def _window(key: Tensor, counts: Tensor, blocks: int, block_size: int, history: int, cache: TensorCache) -> _Keys:
    """For each block of queries, its own keys and the `history` before them. The cache keeps the last `history`."""
    batch, _, width = key.shape
    past = cache.past["key"][:, 0] if "key" in cache.past else key.new_zeros(batch, history, width)
    pool = torch.cat([past, key], 1)
    seen = counts[:, :1]
    cache.present["key"] = take_rows(pool, steps(history, key) + (counts[:, -1:] - seen))[:, None]

    span = steps(history + block_size, key)
    sources = steps(blocks, key)[:, None] * block_size + span
    is_filled = sources >= (history - seen)[:, :, None]
    ahead = span - steps(block_size, key)[:, None]
    is_visible = is_filled[:, :, None, :] & ((ahead >= 0) & (ahead <= history))
    rows = pool.index_select(1, sources.flatten()).reshape(batch, blocks, history + block_size, width)
    return _Keys(rows, is_visible.flatten(1, 2))


def _selected(entries: Tensor, indices: Tensor, order: Tensor) -> _Keys:
    """For each query, the compressed entries that the indexer chose. `indices` has the best first, and -1 for none."""
    batch, count, width = entries.shape
    kept = torch.sym_min(count, indices.shape[2])
    indices = take_rows(indices, order).index_select(2, steps(kept, indices))
    is_entry = indices >= 0
    sources = torch.where(is_entry, indices, 0) + steps(batch, indices)[:, None, None] * count
    return _Keys(torch.embedding(entries.reshape(-1, width), sources), is_entry)


def _attend(query: Tensor, sources: list[_Keys], sinks: Tensor, scaling: float) -> Tensor:
    """One softmax over all the sources and each head's sink, for a query [B,S,H,head_dim]."""
    batch, length, heads, width = query.shape
    logits = []
    for rows, is_visible in sources:
        scores = query.reshape(batch, rows.shape[1], -1, width) @ rows.transpose(2, 3)
        scores = scores.reshape(batch, length, heads, rows.shape[2]).float() * scaling
        logits.append(scores + torch.where(is_visible, 0.0, -torch.inf)[:, :, None])
    weights = torch.cat([*logits, sinks[:, None].expand(batch, length, heads, 1)], 3).softmax(3).to(query.dtype)

    outputs = []
    for (rows, _), part in zip(sources, weights.split([*(keys.rows.shape[2] for keys in sources), 1], 3), strict=False):
        outputs.append((part.reshape(batch, rows.shape[1], -1, rows.shape[2]) @ rows).reshape_as(query))
    return functools.reduce(torch.add, outputs)


def _indexer_scores(scorer: Any, query: Tensor, keys: Tensor, hidden_states: Tensor) -> Tensor:
    """A few heads at a time. The original holds [B,S,H,entries] three times over."""
    batch, length, _, width = query.shape
    keys = keys.float().transpose(1, 2)
    weights = scorer.weights_proj(hidden_states).float() * (scorer.weights_scaling * scorer.softmax_scale)
    parts = []
    for queries, factors in zip(
        query.float().split(_INDEXER_HEADS_AT_ONCE, 2), weights.split(_INDEXER_HEADS_AT_ONCE, 2), strict=True
    ):
        matches = (queries.reshape(batch, -1, width) @ keys).relu()
        parts.append(factors[:, :, None] @ matches.reshape(batch, length, queries.shape[2], keys.shape[2]))
    return functools.reduce(torch.add, parts)[:, :, 0]
