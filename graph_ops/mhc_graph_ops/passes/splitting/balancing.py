"""Chooses the cuts, so that the largest stage is as small as it can be."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence

__all__ = ["Part", "balance", "fewest_stages"]

# What lies between two places where the model can be cut: the bytes of each of its weights, under a key. Parts that
# share a weight have the same key for it, and a stage with both holds it once.
Part = Mapping[int, int]


def fewest_stages(parts: Sequence[Part], limit: int) -> int:
    """How many stages of `limit` bytes the parts take. No single part may be larger."""
    count = 0
    start = 0
    while start < len(parts):
        start = _fill(parts, start, limit)
        count += 1
    return count


def balance(parts: Sequence[Part], count: int) -> list[int]:
    """The index of the first part of each of `count` stages."""
    starts = [0]
    # The limit is found anew for what remains, so that ten equal parts in four stages are 3+3+2+2 and not 3+3+3+1.
    for remaining in range(count, 1, -1):
        rest = parts[starts[-1] :]
        taken = _fill(rest, 0, _lowest_limit(rest, remaining))
        starts.append(starts[-1] + min(taken, len(rest) - (remaining - 1)))
    return starts


def _lowest_limit(parts: Sequence[Part], count: int) -> int:
    sizes = [sum(part.values()) for part in parts]
    limits = range(max(sizes), sum(sizes) + 1)
    return limits[bisect.bisect_left(limits, True, key=lambda limit: fewest_stages(parts, limit) <= count)]


def _fill(parts: Sequence[Part], start: int, limit: int) -> int:
    """The index of the first part that does not fit in a stage that begins at `start`."""
    held: set[int] = set()
    size = 0
    for index in range(start, len(parts)):
        size += sum(nbytes for key, nbytes in parts[index].items() if key not in held)
        if size > limit and index > start:
            return index
        held.update(parts[index])
    return len(parts)
