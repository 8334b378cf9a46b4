"""The modules that are traced: the embedding, one layer, and the head."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from mhc_exporters.families.family import Family, LayerInputs
from mhc_exporters.families.tensor_cache import TensorCache

__all__ = ["TracedEmbedding", "TracedHead", "TracedLayer"]

# Each stretch of the vocabulary becomes a weight of its own, so that the whole head is never transposed or widened.
_HEAD_ROWS_AT_ONCE = 8192


class TracedEmbedding(nn.Module):
    def __init__(self, embed_tokens: nn.Module, stream_count: int) -> None:
        super().__init__()
        self.embed_tokens = embed_tokens
        self.stream_count = stream_count

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"streams": self.embed_tokens(inputs["input_ids"]).unsqueeze(2).expand(-1, -1, self.stream_count, -1)}


class TracedLayer(nn.Module):
    """A state of the cache comes in as "past.NAME" and goes out as "present.NAME"."""

    def __init__(self, family: Family, layer: nn.Module, rotary: nn.Module | None) -> None:
        super().__init__()
        self.family = family
        self.layer = layer
        self.rotary = rotary

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs, cache = self.advance(inputs)
        return outputs | {f"present.{name}": state for name, state in cache.present.items()}

    def advance(self, inputs: dict[str, Tensor]) -> tuple[dict[str, Tensor], TensorCache]:
        past = {name.removeprefix("past."): state for name, state in inputs.items() if name.startswith("past.")}
        cache = TensorCache(past, inputs["attention_mask"].shape[1])
        text = (inputs["input_ids"], inputs["attention_mask"], inputs["position_ids"])
        layer_inputs = LayerInputs(inputs["streams"], *text, inputs.get("selected"))
        streams, selected = self.family.run_layer(self.layer, self.rotary, layer_inputs, cache)
        return {"streams": streams} if selected is None else {"streams": streams, "selected": selected}, cache


class TracedHead(nn.Module):
    def __init__(self, hc_head: nn.Module, norm: nn.Module, lm_head: Any) -> None:
        super().__init__()
        self.hc_head = hc_head
        self.norm = norm
        self.lm_head = lm_head

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        hidden = self.norm(self.hc_head(inputs["streams"]))
        weight = self.lm_head.weight
        starts = range(0, len(weight), _HEAD_ROWS_AT_ONCE)
        return {"logits": torch.cat([hidden @ weight[start : start + _HEAD_ROWS_AT_ONCE].T for start in starts], 2)}
