"""Writes what inference proves on the values that a file leaves bare. What the file does declare stays."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.analysis import Shapes
from mhc_graph_ops.passes.running import GraphPass

__all__ = ["add_missing_shapes", "add_missing_types"]


@GraphPass
def add_missing_types(model: ir.Model) -> bool:
    untyped = [value for value in _named_values(model) if value.type is None]
    if not untyped:  # inference takes seconds on a large model
        return False
    shapes = Shapes(model)
    for value in untyped:
        shapes.annotate_type(value)
    return any(value.type is not None for value in untyped)


@GraphPass
def add_missing_shapes(model: ir.Model) -> bool:
    """Adds types too."""
    bare = [value for value in _named_values(model) if value.type is None or value.shape is None]
    if not bare:
        return False
    before = [(value.type, value.shape) for value in bare]
    shapes = Shapes(model)
    for value in bare:
        shapes.annotate(value)
    return before != [(value.type, value.shape) for value in bare]


def _named_values(model: ir.Model) -> list[ir.Value]:
    """Those outside functions, whose values can have another type on each call."""
    values: list[ir.Value] = []
    for graph in (model.graph, *model.graph.subgraphs()):
        values.extend(graph.inputs)
        for node in graph:
            values.extend(node.outputs)
    return [value for value in values if value.name]
