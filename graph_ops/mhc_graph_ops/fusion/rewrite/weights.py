"""Folds what stands between our nodes and their weights, such as the Cast of a 16-bit phi."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.editing import remove_unused
from mhc_graph_ops.graph.traversal import all_graphs
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import mhc_nodes

__all__ = ["fold_weights"]


def fold_weights(model: ir.Model, facts: Facts | None = None) -> None:
    """A kernel can only pack a weight ahead of time if it is an initializer."""
    computed = {node for node in mhc_nodes(model) if _computed_weights(node)}
    if not computed:
        return
    facts = facts or Facts(model)
    for graph in all_graphs(model):
        facts.enter(graph)
        for node in [node for node in facts.nodes(graph) if node in computed]:
            for index, value in _computed_weights(node).items():
                array = facts.constants.get(value) if facts.constants.is_constant(value) else None
                if array is not None:
                    build = Builder(node, facts.names, deferred=True)
                    name = schema.OPERATORS[node.op_type].inputs[index].name
                    node.replace_input_with(index, build.initializer(array.astype(np.float32), name))
                    facts.commit(build)
                    remove_unused([value])


def _computed_weights(node: ir.Node) -> dict[int, ir.Value]:
    ports = schema.OPERATORS[node.op_type].inputs
    return {
        index: value
        for index, (port, value) in enumerate(zip(ports, node.inputs, strict=True))
        if "..." not in port.layout
        and value is not None
        and (producer := value.producer()) is not None
        and producer.op_type != "Constant"
    }
