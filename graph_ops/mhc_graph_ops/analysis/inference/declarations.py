"""Fills the gaps that inference leaves with the shapes that the file declares in its value_info."""

from __future__ import annotations

import operator

import onnx_ir as ir

from mhc_graph_ops.analysis.broadcasts import Broadcasts
from mhc_graph_ops.analysis.inference.context import simplified
from mhc_graph_ops.analysis.sizes import Dim, invented_symbols, is_plain, to_size

__all__ = ["Declarations"]


class Declarations:
    """A file's word is taken unless it is stale.

    People make a model's inputs dynamic by editing them, which leaves the old sizes in the value_info. So once the
    file declares 16 for a size that follows an input, it is no longer believed where it says 16. Its other numbers
    then only count for values of which inference knows nothing.
    """

    def __init__(self, broadcasts: Broadcasts) -> None:
        self._broadcasts = broadcasts
        self._stale_sizes: set[Dim] = set()
        self._symbols_in_use: set[str] = set()

    def merge(self, inferred: ir.Shape | None, declared: ir.Shape | None) -> ir.Shape | None:
        if declared is not None and self._stale_sizes.intersection(declared):
            declared = ir.Shape([None if dim in self._stale_sizes else dim for dim in declared])
        if inferred is None:
            return declared
        is_comparable = declared is not None and len(declared) == len(inferred)
        others = declared.dims if declared is not None and is_comparable else [ir.SymbolicDim(None)] * len(inferred)
        dims = list(map(self._choose, map(simplified, inferred.dims), others))
        return inferred if all(map(operator.is_, dims, inferred.dims)) else ir.Shape(dims)

    def note_symbols(self, shape: ir.Shape | None) -> None:
        """Call it with each value's final shape."""
        for dim in shape or ():
            self._symbols_in_use.update(invented_symbols(dim))

    def _choose(self, inferred: Dim, declared: Dim) -> Dim:
        # 1. A number that inference found needs no help: 8, declared as "width", is 8.
        if isinstance(inferred, int):
            return inferred if 0 <= inferred < 2**63 else declared
        # 2. A declared number fills a gap, unless the file is stale: NonZero's count, declared as 5, is 5.
        if isinstance(declared, int):
            if self._follows_an_input(inferred):
                self._stale_sizes.add(declared)
            if not self._stale_sizes:
                return declared
            declared = ir.SymbolicDim(None)
        # 3. An expression that is of no use gives way: Min(p, 4096), declared as "p", is p.
        if not is_plain(inferred):
            return declared
        # 4. A symbol that ties this value to earlier ones stays: p, declared as "unk__7", is p.
        if declared.value is None or self._symbols_in_use.issuperset(invented_symbols(inferred)):
            return inferred
        # 5. The file may say which side of a broadcast wins: [p] + [q], declared as [q], is [q].
        members = self._broadcasts.members(to_size(inferred))
        if len(members) > 1:
            return declared if to_size(declared) in members else inferred
        # 6. A symbol that is new gives way to the file's name: NonZero's count, declared as "hits", is hits.
        return declared

    def _follows_an_input(self, dim: ir.SymbolicDim) -> bool:
        if dim.value is None:
            return False
        if not invented_symbols(dim):
            return True
        if not is_plain(dim):
            return False
        assumed = self._broadcasts.assume(to_size(dim))
        return not isinstance(assumed, int) and not invented_symbols(assumed)
