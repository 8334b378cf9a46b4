"""A mixture of experts in which no shape depends on the routing."""

from typing import Any

import torch
from torch import Tensor

from mhc_exporters.families.indexing import steps

__all__ = ["forward"]


def forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Sorts the tokens into equal blocks, each for one expert, and multiplies all blocks at once.

    transformers' own exportable form, `batched_mm`, copies an expert's weights for every token sent to it: 300 MB
    per token of DeepSeek-V4. Here a prompt of any length needs at most two blocks per expert and twice the arithmetic,
    and a single token still touches only its own experts.
    """
    count, top_k = experts.num_experts, top_k_index.shape[1]
    chosen = top_k_index.reshape(-1)
    choices = chosen.shape[0]
    size = (choices + count - 1) // count
    blocks = _smaller(choices, 2 * count)

    queue_lengths = (chosen[:, None] == steps(count, chosen)).cumsum(0, dtype=torch.int32).long()
    place_in_queue = queue_lengths.gather(1, chosen[:, None])[:, 0] - 1
    blocks_used = torch.div(queue_lengths[-1] + (size - 1), size, rounding_mode="trunc")
    ends = blocks_used.cumsum(0, dtype=torch.int32).long()
    slots = (ends - blocks_used).index_select(0, chosen) * size + place_in_queue
    # Spare blocks go to the last expert and spare slots to the first token. Nothing reads their results.
    owners = (steps(blocks, chosen)[:, None] >= ends[:-1]).long().sum(1)
    tokens = torch.div(steps(choices, chosen), top_k, rounding_mode="trunc")
    sources = chosen.new_zeros(blocks * size).scatter(0, slots, tokens)

    inputs = hidden_states.index_select(0, sources).reshape(blocks, size, experts.hidden_dim)
    inner = experts._apply_gate(_linear(inputs, experts.gate_up_proj.index_select(0, owners)))
    outputs = _linear(inner, experts.down_proj.index_select(0, owners)).reshape(-1, experts.hidden_dim)
    weighted = torch.embedding(outputs, slots.reshape(-1, top_k)).float() * top_k_weights[:, :, None]
    return weighted.sum(1).to(hidden_states.dtype)


def _smaller(size: Any, limit: int) -> Any:
    """The legacy exporter traces sizes as tensors, and `min` would keep only the example's outcome."""
    return size.clamp(max=limit) if isinstance(size, Tensor) else torch.sym_min(size, limit)


def _linear(inputs: Tensor, weights: Tensor) -> Tensor:
    """Transposes the activations, since the weights are far larger."""
    return torch.bmm(weights, inputs.transpose(1, 2)).transpose(1, 2)
