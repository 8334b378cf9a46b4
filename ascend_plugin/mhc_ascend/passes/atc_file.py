"""Ports, names and domains as every version of GE's ONNX parser needs them in the file."""

from __future__ import annotations

import re

import onnx
import onnx_ir as ir

from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_graphs, all_nodes
from mhc_graph_ops.io.protos import bodies
from mhc_graph_ops.passes.running import GraphPass

__all__ = ["drop_omitted_ports", "name_nodes", "spell_out_domains"]

_STANDARD_DOMAIN = "ai.onnx"
_NAME_OF_A_WEIGHT_NODE = re.compile(r"_Initializer_\d+$")


@GraphPass
def drop_omitted_ports(model: ir.Model) -> bool:
    """Plugins go by the number of ports, so omitted ones at the end must not count."""
    for node in all_nodes(model):
        while node.inputs and node.inputs[-1] is None:
            node.resize_inputs(len(node.inputs) - 1)
        while len(node.outputs) > 1 and not node.outputs[-1].name and node.op_type != "Split":
            node.resize_outputs(len(node.outputs) - 1)
    return True


@GraphPass
def name_nodes(model: ir.Model) -> bool:
    """GE makes a node of each input and weight too, and refuses two nodes of one name."""
    names = Names(model)
    taken = {value.name for graph in all_graphs(model) for value in graph.inputs}
    for node in all_nodes(model):
        if not node.name or node.name in taken or _NAME_OF_A_WEIGHT_NODE.search(node.name):
            node.name = names.fresh(f"{node.name or 'node'}_{node.op_type}")
        taken.add(node.name)
    return True


def spell_out_domains(model: onnx.ModelProto) -> None:
    """Up to CANN 9.2.0-beta.1, an empty domain beside a second import is E16005. onnx-ir cannot write the long name."""
    for entry in model.opset_import:
        entry.domain = entry.domain or _STANDARD_DOMAIN
    for graph in bodies(model):
        if isinstance(graph, onnx.GraphProto):  # GE does not read functions
            for node in graph.node:
                node.domain = node.domain or _STANDARD_DOMAIN
