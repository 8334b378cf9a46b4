"""The one way to add nodes to a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.graph.editing import replace_value
from mhc_graph_ops.graph.names import Names

__all__ = ["Attribute", "Builder"]

Attribute: TypeAlias = int | float | str | Sequence[int] | Sequence[float] | ir.TensorProtocol | ir.Attr


class Builder:
    """Adds nodes in front of `anchor`, each under a name that the model does not have yet.

        build = Builder(node, names)
        doubled = build.add("Add", node.inputs[0], node.inputs[0])
        build.replace_anchor([doubled])

    New names start with `prefix`, or else with the anchor's name. `infer` is called on each node from `add`, to give
    its results a type and a shape; `analysis.infer_node` does that. A `deferred` builder leaves the graph alone until
    `commit`, so that a rewrite can be checked first, and thrown away with `discard`.
    """

    def __init__(
        self,
        anchor: ir.Node,
        names: Names,
        *,
        prefix: str | None = None,
        infer: Callable[[ir.Node], None] | None = None,
        deferred: bool = False,
    ) -> None:
        assert anchor.graph is not None
        self.anchor = anchor
        self.nodes: list[ir.Node] = []
        self.initializers: list[ir.Value] = []
        self._graph = anchor.graph
        self._names = names
        self._prefix = prefix or anchor.name or anchor.op_type
        self._infer = infer
        self._deferred = deferred

    def insert(self, node: ir.Node) -> ir.Node:
        """Adds a finished node, such as one with several outputs. Whatever has a name already keeps it."""
        if node.name is None:
            node.name = self._names.fresh(f"{self._prefix}/{node.op_type}")
        for value in node.outputs:
            if value.name is None:
                value.name = self._names.fresh(f"{node.name}/output")
        self.nodes.append(node)
        if not self._deferred:
            self._graph.insert_before(self.anchor, node)
        return node

    def add(self, op_type: str, *inputs: ir.Value | None, **attributes: Attribute) -> ir.Value:
        """Adds a standard operator with one output, and returns that output."""
        node = self.insert(ir.node(op_type, inputs, attributes))
        if self._infer is not None:
            self._infer(node)
        return node.outputs[0]

    def constant(self, array: np.ndarray) -> ir.Value:
        tensor = ir.tensor(array)
        value = self.add("Constant", value=tensor)
        value.dtype = tensor.dtype
        return self.declare(value, array.shape)

    def integers(self, *values: int) -> ir.Value:
        """An int64 vector, as shapes and axes are."""
        return self.constant(np.array(values, np.int64))

    def scalar(self, number: float, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        return self.constant(np.array(number, dtype.numpy()))

    def initializer(self, array: np.ndarray, name: str) -> ir.Value:
        """A weight, which unlike a Constant node can go to the model's data file."""
        tensor = ir.Tensor(array, name=self._names.fresh(f"{self._prefix}/{name}"))
        value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        self.initializers.append(value)
        if not self._deferred:
            self._graph.register_initializer(value)
        return value

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        """`value` as `dtype`, with no new node if it has that type."""
        if value.dtype == dtype:
            return value
        result = self.add("Cast", value, to=int(dtype))
        result.dtype = dtype
        result.shape = value.shape
        return result

    @staticmethod
    def declare(value: ir.Value, shape: Sequence[int | ir.SymbolicDim | None]) -> ir.Value:
        """States a shape that inference cannot find from one node."""
        value.shape = ir.Shape(shape)
        return value

    def replace_anchor(self, results: Sequence[ir.Value]) -> None:
        """Removes the anchor. `results`, which this builder made, take over its outputs' names and readers."""
        for old, new in zip(self.anchor.outputs, results, strict=True):
            if old.name:
                replace_value(old, new)
        self._graph.remove(self.anchor, safe=True)

    def commit(self, *, in_function: bool = False) -> None:
        """Puts a deferred builder's work in the graph. A function has no initializers, so there they become nodes."""
        assert self._deferred
        if in_function:
            constants = [ir.node("Constant", [], {"value": v.const_value}, outputs=[v]) for v in self.initializers]
            self.nodes[:0] = constants
        else:
            for value in self.initializers:
                self._graph.register_initializer(value)
        self._graph.insert_before(self.anchor, self.nodes)
        self._deferred = False

    def discard(self) -> None:
        """Throws a deferred builder's work away, so that the graph's values no longer count it among their readers."""
        assert self._deferred
        for node in self.nodes:
            node.resize_inputs(0)
