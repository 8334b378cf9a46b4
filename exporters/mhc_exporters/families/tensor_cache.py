"""A KV cache whose whole state is tensors, so that it can be a graph's inputs and outputs.

transformers' caches also keep lengths in Python and write in place; a trace freezes both at the example's values.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mhc_exporters.families.indexing import steps, take_rows

__all__ = ["States", "TensorCache"]

# By layer index (as text), then by the name of the state.
States = dict[str, dict[str, Tensor]]


class TensorCache:
    """Offers the methods that deepseek_v4's and glm5_next's layers call. It reads `past` and fills `present`.

    A state that `past` lacks starts empty. `total_length` counts past and new tokens, padding included. With a
    `window`, keys have a fixed `window - 1` slots, and the mask hides those that no token has filled yet.
    """

    def __init__(self, past: Mapping[str, Mapping[str, Tensor]], total_length: int, window: int | None) -> None:
        self._past, self._total_length, self._window = past, total_length, window
        self.present: States = {}
        # For each state that grows: its axis, and how many tokens make one entry.
        self.growth: dict[tuple[str, str], tuple[int, int]] = {}

    def read(self, layer_idx: int, name: str) -> Tensor | None:
        return self._past.get(str(layer_idx), {}).get(name)

    def write(self, layer_idx: int, name: str, state: Tensor) -> Tensor:
        self.present.setdefault(str(layer_idx), {})[name] = state
        return state

    def update(self, key: Tensor, value: Tensor, layer_idx: int, **_: Any) -> tuple[Tensor, Tensor]:
        """Only keys are kept: deepseek_v4's values are its keys, and glm5_next's have no width."""
        past = self.read(layer_idx, "key")
        if self._window is None:
            self.growth[str(layer_idx), "key"] = (2, 1)
            return self.write(layer_idx, "key", key if past is None else torch.cat([past, key], 2)), value
        if past is None:
            past = key.new_zeros(*key.shape[:2], self._window - 1, key.shape[3])
        keys = torch.cat([past, key], 2)
        self.write(layer_idx, "key", keys.index_select(2, steps(self._window - 1, key) + key.shape[2]))
        return keys, keys

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> Tensor | None:
        return self.read(layer_idx, f"{name}_tail")

    def update_compressed_states(
        self,
        states: Tensor,
        layer_idx: int,
        attention_mask: Tensor,
        query_length: int,
        *,
        group_size: int,
        tail: Tensor,
        name: str = "indexer",
        **_: Any,
    ) -> Tensor:
        """Each row keeps its complete groups and takes the new ones after them. Later entries are never attended."""
        self.write(layer_idx, f"{name}_tail", tail)
        self.growth[str(layer_idx), f"{name}_key"] = (1, group_size)
        past = self.read(layer_idx, f"{name}_key")
        if past is None:
            return self.write(layer_idx, f"{name}_key", states)
        seen = attention_mask.index_select(1, steps(1, states) + (attention_mask.shape[1] - query_length - 1))
        kept = seen // group_size
        entries = steps((self._total_length + group_size - 1) // group_size, states)[None]
        pool = torch.cat([past, states], 1)
        sources = torch.where(entries < kept, entries, entries - kept + past.shape[1])
        sources = torch.where(sources < pool.shape[1], sources, 0)
        return self.write(layer_idx, f"{name}_key", take_rows(pool, sources))
