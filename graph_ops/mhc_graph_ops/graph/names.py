"""Unused names for new nodes and values."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import onnx_ir as ir

from mhc_graph_ops.graph.traversal import all_graphs

__all__ = ["Names"]


class Names:
    """Hands out names that no node or value of a model has, in any scope."""

    def __init__(self, model: ir.Model) -> None:
        self._taken: set[str | None] = set()
        self._counts: dict[str, Iterator[int]] = {}
        for graph in all_graphs(model):
            self._taken.update(graph.initializers, (value.name for value in graph.inputs))
            for node in graph:
                self._taken.update([node.name], (value.name for value in node.outputs))

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._counts.setdefault(wanted, itertools.count(1)))}"
        self._taken.add(name)
        return name
