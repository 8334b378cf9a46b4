"""New nodes that can still be thrown away, because no graph holds them yet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import sympy

from mhc_graph_ops.analysis.sizes import Size, quotient
from mhc_graph_ops.fusion.findings import NoMatchError, Progress
from mhc_graph_ops.fusion.symbolic.facts import Facts

__all__ = ["Draft"]

_INT64 = ir.DataType.INT64


class Draft:
    """Typed, shaped and named nodes that are in no graph yet. Sizes known at run time come from `measurable`."""

    def __init__(self, facts: Facts, name: str, measurable: Sequence[ir.Value]) -> None:
        self.facts, self.name, self.measurable = facts, name, measurable
        self.nodes: list[ir.Node] = []
        self.constants: dict[ir.Value, np.ndarray] = {}  # before rounding
        self._sizes: dict[Size, ir.Value] = {}

    def add(
        self, op_type: str, inputs: Sequence[ir.Value], dtype: ir.DataType, shape: Sequence[Size], **attributes: Any
    ) -> ir.Value:
        name = self.facts.names.fresh(f"{self.name}/{op_type}")
        result = ir.Value(name=self.facts.names.fresh(f"{name}_out"))
        self.facts.shapes.annotate(result, dtype, shape)
        self.nodes.append(ir.node(op_type, inputs, attributes, outputs=[result], name=name))
        return result

    def constant(self, array: Any, dtype: ir.DataType, name: str = "constant") -> ir.Value:
        array = np.asarray(array)
        value = ir.Value(name=self.facts.names.fresh(f"{self.name}/{name}"))
        with np.errstate(over="ignore"):
            value.const_value = ir.Tensor(array.astype(dtype.numpy()), dtype, name=value.name)
        self.facts.shapes.annotate(value, dtype, array.shape)
        self.constants[value] = array
        return value

    def sizes(self, shape: Sequence[Size]) -> ir.Value:
        """`shape` as a tensor."""
        if all(isinstance(size, int) for size in shape):
            return self.constant(shape, _INT64, "shape")
        return self.add("Concat", [self._size(size) for size in shape], _INT64, [len(shape)], axis=0)

    def _size(self, size: Size) -> ir.Value:
        if size not in self._sizes:
            self._sizes[size] = self.constant([size], _INT64, "size") if isinstance(size, int) else self._measure(size)
        return self._sizes[size]

    def _measure(self, size: Size) -> ir.Value:
        dims = [(v, i, dim) for v in self.measurable for i, dim in enumerate(self.facts.shapes.of(v) or ())]
        for value, axis, dim in sorted(dims, key=lambda item: item[2] != size):
            ratio = 0 if isinstance(dim, int) else size / dim
            if isinstance(ratio, sympy.Rational):
                result = self.add("Shape", [value], _INT64, [1], start=axis, end=axis + 1)
                for op_type, number in (("Mul", ratio.p), ("Div", ratio.q)):
                    if number != 1:
                        result = self.add(op_type, [result, self._size(int(number))], _INT64, [1])
                return result
        for _, _, dim in dims:
            rest = None if isinstance(dim, int) else quotient(size, dim)
            if rest is not None:
                return self.add("Mul", [self._size(dim), self._size(rest)], _INT64, [1])
        raise NoMatchError(
            "is reshaped to a size that cannot be computed from its inputs", progress=Progress.RECOGNISED
        )

    def discard(self) -> None:
        for node in self.nodes:
            node.resize_inputs(0)

    def insert_before(self, anchor: ir.Node) -> None:
        graph = anchor.graph
        assert graph is not None
        if any(graph is function.graph for function in self.facts.model.functions.values()):
            # A function has no initializers.
            tensors = {value: value.const_value for value in self.constants}
            literals = [ir.node("Constant", [], {"value": tensor}, outputs=[v]) for v, tensor in tensors.items()]
            self.nodes[:0] = literals
        else:
            for value in self.constants:
                graph.register_initializer(value)
        self.facts.insert_before(anchor, self.nodes)
