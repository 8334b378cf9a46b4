"""Giving each row the logits of its own text, wherever its padding lies.

A sliding window counts slots, so padding between two tokens pushes them apart. For such a model the step closes the
gaps, runs the model, and puts the results back in the given order. With `.` for padding and `|` after the past:

    given   a . b . | . c . d
    run     . . a b | c d . .
"""

from __future__ import annotations

import enum
import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mhc_exporters.checkpoint.whole.boundaries import EMBEDDING, at_boundaries

__all__ = ["Padding", "Reordering", "padding_of", "windows"]


class Padding(enum.Enum):
    MASKED = enum.auto()  # the mask and position_ids are enough, as in Llama and GPT-2
    REORDERED = enum.auto()  # distances are counted in slots, as in Mistral's window and MPT's ALiBi
    UNSUPPORTED = enum.auto()  # each slot has its own embedding, as in BART's decoder, so no order can be right


def padding_of(model: Any) -> Padding:
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    if not takes_positions and _embeds_slots(model):
        return Padding.UNSUPPORTED
    return Padding.MASKED if takes_positions and not windows(model.config.get_text_config()) else Padding.REORDERED


def windows(config: Any) -> list[int]:
    """The sizes of the model's attention windows. Configs call them `sliding_window`, `window_size` and so on."""
    if set(getattr(config, "layer_types", None) or ()) == {"full_attention"}:
        return []
    return [size for name, size in config.to_dict().items() if "window" in name and type(size) is int and size > 0]


@torch.no_grad()
def _embeds_slots(model: Any) -> bool:
    """Whether a text's first token reaches the first layer as something else when padding comes before it."""
    seen: dict[str, Tensor] = {}
    mask = torch.tensor([[1, 0], [0, 1]])
    with at_boundaries(model, seen.setdefault):
        model(input_ids=torch.full_like(mask, 2), attention_mask=mask, position_ids=0 * mask, use_cache=False)
    embedded = seen.get(EMBEDDING)
    return embedded is not None and embedded.shape[:2] == mask.shape and not embedded[0, 0].equal(embedded[1, 1])


class Reordering:
    """The order that closes the gaps of one step. It takes no sort, which ONNX has only as TopK."""

    def __init__(self, attention_mask: Tensor, past_length: int, new_length: int) -> None:
        slots = torch.arange(attention_mask.shape[1])
        is_token = attention_mask != 0
        is_past = slots < past_length
        tokens_so_far = is_token.cumsum(1, dtype=torch.int32).long()  # in int64 it would leave an NPU's AI Core
        padding_before = slots - tokens_so_far
        past_padding = (~is_token & is_past).long().sum(1, keepdim=True)
        all_tokens = is_token.long().sum(1, keepdim=True)
        padding_places = torch.where(is_past, padding_before, padding_before + all_tokens)
        places = torch.where(is_token, past_padding + tokens_so_far - 1, padding_places)
        sources = torch.zeros_like(places).scatter(1, places, slots.expand_as(places))

        # Unlike slices, these have widths that the tracer need not reason about.
        new_slots = torch.arange(new_length) + past_length
        self._past_sources = sources.index_select(1, torch.arange(past_length))
        self._new_sources = sources.index_select(1, new_slots) - past_length
        self._new_places = places.index_select(1, new_slots)
        self._past_length = past_length
        self.attention_mask = attention_mask.gather(1, sources)

    def new_tokens(self, given: Tensor) -> Tensor:
        """Takes [B,S]."""
        return given.gather(1, self._new_sources)

    def past_state(self, given: Tensor) -> Tensor:
        """Takes [B,heads,past,D]."""
        return _take_slots(given, self._past_sources)

    def restore_tokens(self, reordered: Tensor) -> Tensor:
        """Takes [B,S,D]."""
        return _take_slots(reordered[:, None], self._new_places - self._past_length)[:, 0]

    def present_state(self, given_past: Tensor, reordered: Tensor) -> Tensor:
        """The past as it was given, and after it the new entries of `reordered`, [B,heads,past+S,D]."""
        return torch.cat([given_past, _take_slots(reordered, self._new_places)], 2)


def _take_slots(states: Tensor, slots: Tensor) -> Tensor:
    """states[b, h, slots[b, s]], as one Gather of whole rows. `torch.gather` would need an index for each number."""
    batch, heads, length, width = states.shape
    starts = torch.arange(batch * heads).reshape(batch, heads, 1) * length
    return functional.embedding(starts + slots[:, None], states.reshape(-1, width))
