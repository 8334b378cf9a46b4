"""What every part of fusion needs to know about the model."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from mhc_graph_ops.analysis import Constants, Shapes
from mhc_graph_ops.analysis.sizes import Size
from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.fusion.marks import is_hidden
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names

__all__ = ["Facts", "Position"]

# The index of a node in its graph. A node that fusion added has that of the node before it, and a serial number.
Position = tuple[int, int]


class Facts:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = model.opset_imports.get("", 18)
        self.shapes = Shapes(model)
        self.constants = Constants(model, self.shapes)
        self.names = Names(model)
        self._positions: dict[ir.Node | None, Position] = {}
        self._serial = itertools.count(1)
        self._functions: dict[ir.Graph | None, ir.Function] = {
            graph: function
            for function in model.functions.values()
            for graph in (function.graph, *function.subgraphs())
        }

    def enter(self, graph: ir.Graph) -> None:
        """Numbers the nodes of the graph about to be worked on. Those that are hidden do not count as in it."""
        self._positions = {node: (index, 0) for index, node in enumerate(graph) if not is_hidden(node)}

    def position(self, item: ir.Node | ir.Value) -> Position:
        """Orders the current graph. What comes from outside it comes first."""
        return self._positions.get(item.producer() if isinstance(item, ir.Value) else item, (-2, 0))

    def nodes(self, graph: ir.Graph) -> list[ir.Node]:
        """Those of the current graph, in order."""
        return list(filter(self.is_local, graph))

    def is_local(self, node: ir.Node | None) -> bool:
        return node in self._positions

    def function_of(self, node: ir.Node) -> ir.Function | None:
        """The local function that holds `node`, at any depth."""
        return self._functions.get(node.graph)

    def commit(self, build: Builder) -> None:
        """Puts a deferred builder's nodes in the graph, and gives them positions."""
        function = self.function_of(build.anchor)
        build.commit(in_function=function is not None and function.graph is build.anchor.graph)
        index, _ = self._positions[build.anchor]
        self._positions.update({node: (index - 1, next(self._serial)) for node in build.nodes})

    def dtype(self, value: ir.Value) -> ir.DataType:
        """The type of a value that is known to have one."""
        dtype = self.shapes.dtype(value)
        assert dtype is not None
        return dtype

    def shape(self, value: ir.Value) -> tuple[Size, ...]:
        """The assumed shape, by which sites are recognised. New nodes must go by `shapes.of`, which is proved."""
        shape = self.shapes.assumed(value)
        if shape is None:
            raise NoMatchError(f"needs the shape of '{value.name}', which the file does not give; add its value_info")
        return shape

    def variables(self, node: ir.Node) -> list[ir.Value]:
        """The inputs that carry data and are not fixed."""
        inputs = node.inputs[:1] if node.op_type in _DATA_COMES_FIRST else node.inputs
        return [value for value in inputs if value is not None and not self.constants.is_fixed(value)]


_DATA_COMES_FIRST = {"CastLike", "Expand", "Reshape", "SequenceAt", "Slice", "Split", "SplitToSequence", "Tile"}
