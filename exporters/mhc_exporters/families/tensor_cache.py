"""One layer's KV cache as tensors alone, so that it can be a graph's inputs and outputs.

transformers' caches also keep lengths in Python and write in place; a trace freezes both at the example's values.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mhc_exporters.families.indexing import steps, take_rows, whole_groups

__all__ = ["TensorCache"]


class TensorCache:
    """Offers the methods that deepseek_v4's and glm5_next's layers call. It reads `past` and fills `present`.

    A state that `past` lacks starts empty. `total_length` counts past and new tokens, padding included.
    """

    def __init__(self, past: Mapping[str, Tensor], total_length: int) -> None:
        self.past = past
        self.present: dict[str, Tensor] = {}
        # For each state that grows: its axis, and how many tokens make one entry.
        self.growth: dict[str, tuple[int, int]] = {}
        self._total_length = total_length

    def update(self, key: Tensor, value: Tensor, layer_idx: int, **_: Any) -> tuple[Tensor, Tensor]:
        """Only keys are kept: glm5_next's values have no width."""
        self.growth["key"] = (2, 1)
        self.present["key"] = torch.cat([self.past["key"], key], 2) if "key" in self.past else key
        return self.present["key"], value

    def get_compression_tail(self, layer_idx: int, name: str = "indexer") -> Tensor | None:
        return self.past.get(f"{name}_tail")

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
        self.present[f"{name}_tail"] = tail
        self.growth[f"{name}_key"] = (1, group_size)
        past = self.past.get(f"{name}_key")
        if past is not None:
            seen = attention_mask.index_select(1, steps(1, states) + (attention_mask.shape[1] - query_length - 1))
            kept = whole_groups(seen, group_size)
            entries = steps((self._total_length + group_size - 1) // group_size, states)[None]
            pool = torch.cat([past, states], 1)
            sources = torch.where(entries < kept, entries, entries - kept + past.shape[1])
            states = take_rows(pool, torch.where(sources < pool.shape[1], sources, 0))
        self.present[f"{name}_key"] = states
        return states
