"""Choosing the next token from its logits, by the same steps and in the same order as transformers."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Sequence

import numpy as np

from mhc_graph_ops.errors import MhcError

__all__ = ["Sampling", "require_count"]


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The defaults are those of transformers. A `temperature` of 0 is greedy, and a `top_k` of 0 keeps every token."""

    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        require_count("top_k", self.top_k, least=0)
        if not _is_number(self.temperature) or self.temperature < 0:
            raise MhcError(f"temperature is {self.temperature!r}; it must be a number from 0 up.")
        if not _is_number(self.top_p) or not 0 <= self.top_p <= 1:
            raise MhcError(f"top_p is {self.top_p!r}; it must be a number from 0 to 1.")
        if not _is_number(self.repetition_penalty) or self.repetition_penalty <= 0:
            raise MhcError(f"repetition_penalty is {self.repetition_penalty!r}; it must be a number above 0.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0

    def choose(self, logits: np.ndarray, earlier: Sequence[int], random: np.random.Generator) -> int:
        """`logits` is [vocabulary], and `earlier` is every token so far, with the prompt's."""
        if self.is_greedy:
            return int(self._penalised(logits, earlier).argmax())
        return int(random.choice(len(logits), p=self.probabilities(logits, earlier)))

    def probabilities(self, logits: np.ndarray, earlier: Sequence[int]) -> np.ndarray:
        scores = self._penalised(logits, earlier)
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf
            weights = np.exp((scores - scores.max()) / self.temperature)
        if 0 < self.top_k < len(scores):
            weights[scores < np.partition(scores, -self.top_k)[-self.top_k]] = 0
        if self.top_p < 1:
            candidates = np.flatnonzero(weights)
            rising = candidates[np.argsort(weights[candidates], kind="stable")]
            is_in_tail = weights[rising].cumsum() <= (1 - self.top_p) * weights.sum()
            is_in_tail[-1] = False
            weights[rising[is_in_tail]] = 0
        return weights / weights.sum()

    def _penalised(self, logits: np.ndarray, earlier: Sequence[int]) -> np.ndarray:
        scores = logits.astype(np.float64)
        if self.repetition_penalty != 1:
            tokens = np.array(earlier, np.int64)
            seen = scores[tokens]
            scores[tokens] = np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
        return scores


def require_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise MhcError(f"{name} is {value!r}; it must be a whole number from {least} up.")


def _is_number(value: object) -> bool:
    return not isinstance(value, bool) and isinstance(value, numbers.Real) and math.isfinite(value)
