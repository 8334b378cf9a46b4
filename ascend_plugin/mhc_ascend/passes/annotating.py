"""Types and shapes, which the passes after this one read from the values."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.analysis import Shapes
from mhc_graph_ops.graph.traversal import all_graphs
from mhc_graph_ops.passes.running import GraphPass

__all__ = ["annotate", "annotate_values"]


@GraphPass
def annotate_values(model: ir.Model) -> bool:
    annotate(model)
    return True


def annotate(model: ir.Model) -> Shapes:
    """Writes the inferred type and shape on every value inside the model."""
    shapes = Shapes(model)
    for graph in all_graphs(model):
        for value in (*graph.initializers.values(), *(value for node in graph for value in node.outputs)):
            if not value.is_graph_output() or value.shape is None:
                shapes.annotate(value)
    return shapes
