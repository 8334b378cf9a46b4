"""GLM-5.3's text model: stand-ins for methods of its attention modules, and its layers with a cache."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, ClassVar
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from mhc_exporters.families.delta_rule import delta_rule
from mhc_exporters.families.family import Family, LayerInputs
from mhc_exporters.families.indexing import last_columns, padding_last, steps, take_rows, token_counts
from mhc_exporters.families.sliced_attention import attention_in_slices, token_slices
from mhc_exporters.families.tensor_cache import TensorCache

__all__ = ["Glm5Next", "expand_kv", "linear_attention"]

_MODELING = "transformers.models.glm5_next.modeling_glm5_next"
_LINEAR = "linear_attention"
_INDEXED = "indexed_attention"
_L2_NORM_EPS = 1e-6


class Glm5Next(Family):
    layers_return_pairs = True
    tiny_sizes: ClassVar[dict[str, Any]] = {
        "intermediate_size": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
        "num_key_value_heads": 2,
        "linear_head_dim": 8,
        "linear_num_heads": 2,
        "index_kpool": 4,
        "index_topk": 8,
        "layer_types": [_LINEAR, _INDEXED, _INDEXED],
        "indexer_types": ["full", "full", "shared"],
        "mlp_layer_types": ["dense", "sparse", "dense"],
    }

    def kind(self, config: Any, index: int) -> str:
        kind = f"{config.layer_types[index]}, {config.mlp_layer_types[index]}"
        if self.selection_width(config, index):
            return f"{kind}, taking a selection"
        is_shared = config.layer_types[index] == _INDEXED and config.indexer_types[index + 1 : index + 2] == ["shared"]
        return f"{kind}, giving its selection" if is_shared else kind

    def window(self, config: Any) -> int:
        return max(config.linear_conv_kernel_dim, config.index_kpool)

    def indexer_budget(self, config: Any) -> int:
        return config.index_topk if _INDEXED in config.layer_types else 0

    def selection_width(self, config: Any, index: int) -> int | None:
        if config.layer_types[index] != _INDEXED or config.indexer_types[index] != "shared":
            return None
        unfinished = config.index_kpool - 1 if config.index_kpool_always_select_tail else 0
        return config.index_topk // config.index_kpool * config.index_kpool + unfinished

    def run_layer(
        self, layer: Any, rotary: None, inputs: LayerInputs, cache: TensorCache
    ) -> tuple[Tensor, Tensor | None]:
        if layer.block_type == _LINEAR:
            mask = last_columns(inputs.attention_mask, inputs.streams.shape[1])
        else:
            mask = token_counts(inputs.attention_mask)
        return layer(inputs.streams, attention_mask=mask, cache=cache, prev_topk_indices=inputs.selected)

    @contextlib.contextmanager
    def in_slices(self, layer: Any) -> Iterator[None]:
        modeling = sys.modules[_MODELING]
        recur = modeling.chunk_kimi_delta_attention

        def recur_in_slices(*sequences: Tensor, g: Tensor, beta: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
            outputs = []
            options["output_final_state"] = True
            for part in token_slices(g.shape[1]):
                sliced = [sequence[:, part] for sequence in sequences]
                output, options["initial_state"] = recur(*sliced, g=g[:, part], beta=beta[:, part], **options)
                outputs.append(output)
            return torch.cat(outputs, 1), options["initial_state"]

        with (
            mock.patch.object(
                modeling, "eager_attention_forward", attention_in_slices(modeling.eager_attention_forward)
            ),
            mock.patch.object(modeling, "chunk_kimi_delta_attention", recur_in_slices),
        ):
            yield


def expand_kv(attention: Any, latent: Tensor, _rotary_key: Tensor) -> tuple[Tensor, Tensor]:
    """The original copies slices in place to append a rotary key, which this model's config forces to be empty."""
    key_width = attention.qk_nope_head_dim
    expanded = attention.kv_b_proj(latent[:, 0])
    heads = expanded.reshape(*expanded.shape[:2], attention.num_heads, key_width + attention.v_head_dim).transpose(1, 2)
    return heads[..., :key_width], heads[..., key_width:]


def linear_attention(
    attention: Any,
    hidden_states: Tensor,
    cache: TensorCache | None = None,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """One token at a time, where the original picks an algorithm by the length and unrolls it in chunks.

    With a cache, padding is skipped. Without one, it is taken in as zeros, as the original does.
    """
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask[:, :, None].to(hidden_states.dtype)
    if cache is None or attention_mask is None:
        return _recur(attention, hidden_states, cache or TensorCache({}, 0), None)
    order, places = padding_last(attention_mask)
    return take_rows(
        _recur(attention, take_rows(hidden_states, order), cache, attention_mask.sum(1, keepdim=True)), places
    )


def _recur(attention: Any, hidden_states: Tensor, cache: TensorCache, counts: Tensor | None) -> Tensor:
    """Only the first `counts` [B,1] tokens of each row change the states; all do if it is None."""
    batch, length, _width = hidden_states.shape
    heads = attention.num_heads
    width = attention.head_dim
    mixed = _convolve(attention, hidden_states, cache, counts).float().reshape(batch, length, 3, heads, width)
    query = _unit(mixed[:, :, 0]) * width**-0.5
    key = _unit(mixed[:, :, 1])
    decay = attention.forget_gate(hidden_states).exp()
    beta = attention.b_proj(hidden_states).sigmoid().float()
    if counts is not None:
        is_token = (steps(length, counts) < counts)[:, :, None]
        decay = torch.where(is_token[..., None], decay, 1.0)
        beta = torch.where(is_token, beta, 0.0)
    state = cache.past.get("recurrent_state")
    if state is None:
        state = mixed.new_zeros(batch, heads, width, width)
    cache.present["recurrent_state"], output = delta_rule(state, query, key, mixed[:, :, 2], decay, beta)

    gate = attention.g_b_proj(attention.g_a_proj(hidden_states)).reshape(batch, length, heads, width)
    return attention.o_proj(attention.o_norm(output.to(hidden_states.dtype), gate).flatten(2))


def _convolve(attention: Any, hidden_states: Tensor, cache: TensorCache, counts: Tensor | None) -> Tensor:
    """Query, key and value after the causal convolution, side by side."""
    from transformers.activations import ACT2FN

    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    mixed = torch.cat([project(hidden_states) for project in projections], -1)
    history = attention.conv_kernel_size - 1
    past = cache.past.get("conv_state")
    if past is None:
        past = mixed.new_zeros(mixed.shape[0], attention.conv_dim, history)
    pool = torch.cat([past.transpose(1, 2), mixed], 1)
    if counts is not None:
        cache.present["conv_state"] = take_rows(pool, steps(history, pool) + counts).transpose(1, 2)
    conv = attention.conv1d
    convolved = functional.conv1d(
        pool.transpose(1, 2).to(conv.weight.dtype), conv.weight, conv.bias, groups=conv.groups
    )
    return ACT2FN[attention.activation](convolved).to(hidden_states.dtype).transpose(1, 2)


def _unit(vectors: Tensor) -> Tensor:
    return vectors / ((vectors * vectors).sum(-1, keepdim=True) + _L2_NORM_EPS).sqrt()
