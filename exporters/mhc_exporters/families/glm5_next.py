"""Stand-ins for methods of glm5_next's attention modules."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mhc_exporters.families.delta_rule import delta_rule
from mhc_exporters.families.tensor_cache import TensorCache

__all__ = ["expand_kv", "linear_attention"]

_L2_NORM_EPS = 1e-6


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
    """One token at a time, where the original picks an algorithm by the length and unrolls it in chunks."""
    cache = cache or TensorCache({}, 0, None)
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask[:, :, None].to(hidden_states.dtype)
    batch, length, _width = hidden_states.shape
    heads, width = attention.num_heads, attention.head_dim

    mixed = _convolve(attention, hidden_states, cache).float().reshape(batch, length, 3, heads, width)
    query, key, value = _unit(mixed[:, :, 0]) * width**-0.5, _unit(mixed[:, :, 1]), mixed[:, :, 2]
    decay = attention.forget_gate(hidden_states).exp()
    beta = attention.b_proj(hidden_states).sigmoid().float()
    state = cache.read(attention.layer_idx, "recurrent_state")
    if state is None:
        state = mixed.new_zeros(batch, heads, width, width)
    state, output = delta_rule(state, query, key, value, decay, beta)
    cache.write(attention.layer_idx, "recurrent_state", state)

    gate = attention.g_b_proj(attention.g_a_proj(hidden_states)).reshape(batch, length, heads, width)
    return attention.o_proj(attention.o_norm(output.to(hidden_states.dtype), gate).flatten(2))


def _convolve(attention: Any, hidden_states: Tensor, cache: TensorCache) -> Tensor:
    """Query, key and value after the causal convolution, side by side."""
    from transformers.activations import ACT2FN

    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    mixed = torch.cat([project(hidden_states) for project in projections], -1).transpose(1, 2)
    history, conv = attention.conv_kernel_size - 1, attention.conv1d
    past = cache.read(attention.layer_idx, "conv_state")
    if past is None:
        past = mixed.new_zeros(mixed.shape[0], attention.conv_dim, history)
    padded = torch.cat([past, mixed], 2)
    cache.write(attention.layer_idx, "conv_state", padded[:, :, mixed.shape[2] :])
    convolved = functional.conv1d(padded.to(conv.weight.dtype), conv.weight, conv.bias, groups=attention.conv_dim)
    return ACT2FN[attention.activation](convolved).to(hidden_states.dtype).transpose(1, 2)


def _unit(vectors: Tensor) -> Tensor:
    return vectors / ((vectors * vectors).sum(-1, keepdim=True) + _L2_NORM_EPS).sqrt()
