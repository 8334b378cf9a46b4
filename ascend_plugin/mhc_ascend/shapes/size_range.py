"""The sizes that one axis may have, as ATC spells them: 8, a range such as 1~8, or -1 for any size."""

from __future__ import annotations

import dataclasses
import re

from mhc_graph_ops.errors import MhcError

__all__ = ["ANY_SIZE", "SizeRange"]

_SPELLING = re.compile(r"(\d{1,18})(?:~(\d{1,18}))?", re.ASCII)


@dataclasses.dataclass(frozen=True)
class SizeRange:
    low: int
    high: int | None  # None if there is no limit

    @classmethod
    def parse(cls, size: int | str) -> SizeRange:
        text = str(size).strip()
        if text == "-1":
            return ANY_SIZE
        match = _SPELLING.fullmatch(text)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise MhcError(f"{size!r} is not a size. Give a number, a range such as 1~8, or -1 for any size.")
        return cls(int(match[1]), int(match[2] or match[1]))

    def __str__(self) -> str:
        if self.high is None:
            return "-1"
        return str(self.low) if self.is_fixed else f"{self.low}~{self.high}"

    @property
    def is_fixed(self) -> bool:
        """To ATC, which refuses a plain 0, an empty axis is the range 0~0."""
        return self.low == self.high != 0

    def nearest(self, size: int) -> int:
        return max(self.low, size if self.high is None else min(size, self.high))

    def overlaps(self, other: SizeRange) -> bool:
        return self.nearest(other.low) == other.nearest(self.low)


ANY_SIZE = SizeRange(0, None)
