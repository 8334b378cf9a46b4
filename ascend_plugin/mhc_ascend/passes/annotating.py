"""Types and shapes, which the later passes read from the values."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.analysis import Shapes
from mhc_graph_ops.fusion import fold_weights
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.graph.traversal import all_graphs
from mhc_graph_ops.passes.running import GraphPass

__all__ = ["annotate", "annotate_and_fold_weights"]


@GraphPass
def annotate_and_fold_weights(model: ir.Model) -> bool:
    """Also folds what stands between our nodes and their weights. The two share one run of inference, which is slow."""
    facts = Facts(model)
    annotate(model, facts.shapes)
    fold_weights(model, facts)
    return True


def annotate(model: ir.Model, shapes: Shapes) -> None:
    """Writes the inferred type and shape on every value inside the model."""
    for graph in all_graphs(model):
        for value in (*graph.initializers.values(), *(value for node in graph for value in node.outputs)):
            if not value.is_graph_output() or value.shape is None:
                shapes.annotate(value)
