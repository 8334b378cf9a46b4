"""Adding a few standard nodes to a graph, each with a name of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.graph.editing import replace_value
from mhc_graph_ops.graph.names import Names

__all__ = ["Builder"]


class Builder:
    """Inserts nodes in front of `anchor`, named after it."""

    def __init__(self, anchor: ir.Node, names: Names) -> None:
        self._anchor, self._names = anchor, names

    def insert(self, node: ir.Node) -> ir.Node:
        assert self._anchor.graph is not None
        node.name = self._names.fresh(f"{self._anchor.name or self._anchor.op_type}/{node.op_type}")
        for value in node.outputs:
            value.name = self._names.fresh(f"{node.name}/output")
        self._anchor.graph.insert_before(self._anchor, node)
        return node

    def add(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.insert(ir.node(op_type, inputs, attributes)).outputs[0]

    def integers(self, *values: int) -> ir.Value:
        return self.add("Constant", value=ir.tensor(np.array(values, np.int64)))

    def replace_anchor(self, results: Sequence[ir.Value]) -> None:
        """Removes the anchor; `results`, which this builder made, take its outputs' names and readers."""
        assert self._anchor.graph is not None
        for old, new in zip(self._anchor.outputs, results, strict=True):
            if old.name:
                replace_value(old, new)
        self._anchor.graph.remove(self._anchor, safe=True)
