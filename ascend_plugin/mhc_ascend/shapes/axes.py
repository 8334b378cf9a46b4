"""The names that `mhc-onnx export` gives to a language model's dynamic axes."""

from __future__ import annotations

import re

from mhc_graph_ops.runtime.inputs.roles import tokens_per_entry

__all__ = ["BATCH", "NEW_TOKENS", "PAST_TOKENS", "TOTAL_TOKENS", "group_size"]

BATCH = "batch_size"
NEW_TOKENS = "sequence_length"
PAST_TOKENS = "past_sequence_length"
TOTAL_TOKENS = "total_sequence_length"

_GROUPS = re.compile(r"(past|total)_groups_of_\d+")


def group_size(axis: str) -> int | None:
    """4 for past_groups_of_4, the axis of a compressed cache. None for an axis of another kind."""
    return tokens_per_entry(axis) if _GROUPS.fullmatch(axis) else None
