"""The texts that the check runs."""

from __future__ import annotations

import dataclasses
import itertools
import math

import numpy as np
import torch

from mhc_exporters.checkpoint.arrays import as_tensor
from mhc_exporters.checkpoint.layerwise.outline import Outline

__all__ = ["Text", "make_texts", "probe_streams"]

_LONGEST_TEXT = 8192
_LONGEST_STEP = 256
_TOKENS_PAST_THE_BUDGET = 64
# A few tokens of each text come in a second prefill, and then one at a time.
_LAST_STEPS = (13, 1, 1, 1)
_FIRST_STEPS = (1, 1)
# As powers of two. At the smallest, even the norms inside a sublayer show their epsilon.
_PROBE_EXPONENTS = {torch.float32: (-17, 4), torch.bfloat16: (-17, 4), torch.float16: (-12, 4)}


@dataclasses.dataclass(frozen=True)
class Text:
    """A batch. In its `probe_row`, every site gets random streams in place of those that the model made."""

    name: str
    ids: np.ndarray  # [B,S]
    mask: np.ndarray  # [B,S]
    step_lengths: tuple[int, ...]
    probe_row: int | None = None

    @property
    def steps(self) -> list[slice]:
        ends = itertools.accumulate(self.step_lengths, initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(ends)]

    @property
    def is_real(self) -> torch.Tensor:
        """Which entries of `unpadded` hold a token."""
        return self.unpadded(self.mask) > 0

    def unpadded(self, array: np.ndarray) -> torch.Tensor:
        """[B,S,...] with each row's real tokens first and zeros after them, which a causal model does not see."""
        tensor = as_tensor(array)
        if self.mask.all():
            return tensor
        result = torch.zeros_like(tensor)
        for row, mask in enumerate(torch.from_numpy(self.mask > 0)):
            result[row, : mask.sum()] = tensor[row, mask]
        return result


def make_texts(outline: Outline) -> list[Text]:
    """A batch with padding everywhere, and one text that is long enough for the indexers to leave something out."""
    config = outline.config
    window = outline.family.window(config)
    short = min(window + 2 * sum(_LAST_STEPS), _LONGEST_TEXT)
    mask = np.ones((4, short), np.int64)
    mask[0, : short // 3] = 0
    mask[1, short // 2 : short // 2 + 5] = 0
    mask[1, -2] = 0
    mask[2, -sum(_LAST_STEPS) - 3 : -sum(_LAST_STEPS) + 2] = 0
    padded = Text("padded batch", _ids(outline, mask), mask, _step_lengths(short, _FIRST_STEPS), probe_row=3)

    long = min(max(2 * window, outline.family.indexer_budget(config)) + _TOKENS_PAST_THE_BUDGET, _LONGEST_TEXT)
    mask = np.ones((1, long), np.int64)
    return [padded, Text("long text", _ids(outline, mask), mask, _step_lengths(long, ()))]


def probe_streams(outline: Outline, length: int, seed: int) -> np.ndarray:
    """Random streams [S,N,D] that differ from each other, with tokens from tiny to large."""
    rng = np.random.default_rng(seed)
    scales = np.exp2(rng.permutation(np.linspace(*_PROBE_EXPONENTS[outline.dtype], length))).astype(np.float32)
    shape = (length, outline.config.hc_mult, outline.config.hidden_size)
    return rng.standard_normal(shape, np.float32) * scales[:, None, None]


def _ids(outline: Outline, mask: np.ndarray) -> np.ndarray:
    """Random tokens after BOS and the other special ones, on which trained models have their largest activations."""
    config = outline.config
    ids = np.random.default_rng(0).integers(config.vocab_size, size=mask.shape)
    named = [getattr(config, f"{name}_token_id", None) for name in ("bos", "eos", "pad")]
    special = [token for tokens in named if tokens is not None for token in np.ravel(tokens)]
    special = [token for token in special if 0 <= token < config.vocab_size]
    for row, is_token in zip(ids, mask, strict=True):
        places = np.flatnonzero(is_token)[: len(special)]
        row[places] = special[: len(places)]
    return ids


def _step_lengths(length: int, first: tuple[int, ...]) -> tuple[int, ...]:
    prefill = length - sum(first) - sum(_LAST_STEPS)
    chunks = np.array_split(range(prefill), math.ceil(prefill / _LONGEST_STEP))
    return (*first, *map(len, chunks), *_LAST_STEPS)
