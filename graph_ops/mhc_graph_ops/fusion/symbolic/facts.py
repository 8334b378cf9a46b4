"""What every step of fusion needs to know about the model."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from mhc_graph_ops.analysis import Constants, Shapes
from mhc_graph_ops.analysis.sizes import Size
from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.graph.names import Names

__all__ = ["Facts"]


class Facts:
    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.opset = model.opset_imports.get("", 18)
        self.shapes = Shapes(model)
        self.constants = Constants(model, self.shapes)
        self.names = Names(model)
        self._positions: dict[ir.Node | None, tuple[int, int]] = {}
        self._serial = itertools.count(1)

    def enter(self, graph: ir.Graph) -> None:
        """Numbers the nodes of the graph about to be worked on."""
        self._positions = {node: (index, 0) for index, node in enumerate(graph)}

    def position(self, item: ir.Node | ir.Value) -> tuple[int, int]:
        """Orders the current graph. What comes from outside it comes first."""
        return self._positions.get(item.producer() if isinstance(item, ir.Value) else item, (-2, 0))

    def is_local(self, node: ir.Node | None) -> bool:
        return node in self._positions

    def insert_before(self, anchor: ir.Node, nodes: list[ir.Node]) -> None:
        assert anchor.graph is not None
        anchor.graph.insert_before(anchor, nodes)
        self._positions.update({node: (self._positions[anchor][0] - 1, next(self._serial)) for node in nodes})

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
