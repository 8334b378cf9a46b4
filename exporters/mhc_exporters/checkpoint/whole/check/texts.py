"""The texts that the check runs, and the steps in which the graph takes them in."""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

import numpy as np

from mhc_exporters.checkpoint.whole.padding import Padding, windows

__all__ = ["Text", "make_texts"]

_USUAL_PROMPT = 40
_LONGEST_PROMPT = 600
_PAST_THE_WINDOW = 7
_SECOND_PROMPT = 13
_DECODED_TOKENS = 6


@dataclasses.dataclass(frozen=True)
class Text:
    ids: np.ndarray  # [B,slots]
    mask: np.ndarray
    steps: list[tuple[str, int]]  # for each, words for the report and its number of slots


def make_texts(config: Any, padding: Padding) -> list[Text]:
    prompt = _prompt_length(config)
    steps = [("in the prefill", prompt), ("in a second prefill", _SECOND_PROMPT)]
    steps += [("when decoding", 1)] * _DECODED_TOKENS
    mask = np.ones((4, prompt + _SECOND_PROMPT + _DECODED_TOKENS), np.int64)
    if padding is not Padding.UNSUPPORTED:
        mask[1, : prompt // 2] = 0  # on the left of both prompts
        mask[1, prompt : prompt + 3] = 0
        mask[2, 2 : prompt - 2] = 0  # in the middle, and in place of a decoded token
        mask[2, -3] = 0
        mask[3, prompt // 3 : prompt] = 0  # on the right of both prompts
        mask[3, prompt + 5 : prompt + _SECOND_PROMPT] = 0
    alone = np.ones((1, _DECODED_TOKENS), np.int64)
    from_empty = [("when decoding from an empty cache", 1)] * _DECODED_TOKENS
    return [Text(_ids(config, mask), mask, steps), Text(_ids(config, alone), alone, from_empty)]


def _ids(config: Any, mask: np.ndarray) -> np.ndarray:
    """Random tokens. Each row starts with BOS, where trained models have their largest activations."""
    ids = np.random.default_rng(len(mask)).integers(config.vocab_size, size=mask.shape)
    bos = getattr(config, "bos_token_id", None)
    if isinstance(bos, int) and 0 <= bos < config.vocab_size:
        ids[np.arange(len(mask)), mask.argmax(1)] = bos
    return ids


def _prompt_length(config: Any) -> int:
    """Long enough to overflow the sliding window, where that is cheap, and within the model's context."""
    wanted = [window + _PAST_THE_WINDOW for window in windows(config)]
    length = max([_USUAL_PROMPT, *(length for length in wanted if length <= _LONGEST_PROMPT)])
    room = getattr(config, "max_position_embeddings", sys.maxsize) - _SECOND_PROMPT - _DECODED_TOKENS
    return max(min(length, room), 6)
