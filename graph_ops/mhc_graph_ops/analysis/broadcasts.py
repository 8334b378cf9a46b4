"""What is proved, and what may be assumed, where two dynamic sizes meet in a broadcast.

The sum of [p,8] and [q,8] has p rows if q is 1, and q rows if p is 1. All that is proved is that it has "p broadcast
with q" rows, so that size gets a symbol of its own. Nearly always p and q are equal, and that is the assumption.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir
import sympy

from mhc_graph_ops.analysis.sizes import Size, invented_symbols, to_size

__all__ = ["Broadcasts"]


class Broadcasts:
    def __init__(self) -> None:
        self._symbols: dict[frozenset[Size], Size] = {}
        self._members: dict[Size, frozenset[Size]] = {}
        self._assumptions: dict[Size, Size] = {}

    def join(self, sizes: Iterable[Size]) -> Size:
        """The size of an axis on which `sizes` meet.

        1. A fixed size other than 1 wins, since the rest must equal it or be 1: p and 8 give 8.
        2. A dynamic size that meets only itself and 1 stays: p, p and 1 give p.
        3. Different dynamic sizes give a symbol, the same one whenever they meet: p and q give _b0, and so do
           _b0 and q.
        """
        dynamic = []
        for size in sizes:
            if not isinstance(size, int):
                dynamic.append(size)
            elif size != 1:
                return size
        if len(set(dynamic)) <= 1:
            return dynamic[0] if dynamic else 1
        members = frozenset().union(*map(self.members, dynamic))
        if members not in self._symbols:
            symbol = to_size(ir.SymbolicDim(f"_b{len(self._symbols)}"))
            self._symbols[members] = symbol
            self._members[symbol] = members
            self._assumptions[symbol] = min(map(self.assume, dynamic), key=_age)
        return self._symbols[members]

    def members(self, size: Size) -> frozenset[Size]:
        """The sizes that were broadcast to give `size`, or else `size` alone."""
        return self._members.get(size) or frozenset([size])

    def assume(self, size: Size) -> Size:
        """What `size` is if all sizes that meet are equal. The oldest stands for them, as the most is known of it."""
        if isinstance(size, int) or not self._assumptions:
            return size
        assumed = sympy.sympify(size.xreplace(self._assumptions))
        return int(assumed) if assumed.is_Integer else assumed


def _age(size: Size) -> int:
    """Higher for a size that inference had to invent later; -1 for one made of the file's own names."""
    return max((int(symbol[2:]) for symbol in invented_symbols(size)), default=-1)
