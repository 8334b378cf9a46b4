"""Names, ports and domains as every version of GE's ONNX parser takes them."""

from __future__ import annotations

import re
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_graphs, all_nodes
from mhc_graph_ops.io import PathLike, save

__all__ = ["rename_inputs", "write_atc_copy"]

_STANDARD_DOMAIN = "ai.onnx"
_NAME_OF_A_WEIGHT_NODE = re.compile(r"_Initializer_\d+$")


def rename_inputs(model: ir.Model) -> dict[str, str]:
    """Renames the inputs that --input_shape cannot carry, and returns the new name of each.

    ATC splits that option at semicolons, takes a tilde for a range, and trims each name.
    """
    names, renamed = Names(model), {}
    for value in model.graph.inputs:
        name = value.name or ""
        carried = "".join(c if c.isprintable() and c not in ";~" else "_" for c in name).strip() or "input"
        if carried != name:
            value.name = renamed[name] = names.fresh(carried)
    return renamed


def write_atc_copy(model: ir.Model, path: PathLike) -> None:
    RemoveUnusedNodesPass()(model)
    RemoveUnusedOpsetsPass()(model)
    for node in all_nodes(model):
        _drop_omitted_ports(node)
    NameFixPass()(model)  # also names omitted outputs, which GE would wire to every omitted input
    _name_nodes(model)
    save(model, path, check=False, verify=_spell_out_domains)


def _drop_omitted_ports(node: ir.Node) -> None:
    """Plugins go by the number of ports."""
    while node.inputs and node.inputs[-1] is None:
        node.resize_inputs(len(node.inputs) - 1)
    while len(node.outputs) > 1 and not node.outputs[-1].name and node.op_type != "Split":
        node.resize_outputs(len(node.outputs) - 1)


def _name_nodes(model: ir.Model) -> None:
    """GE makes a node of each input and weight too, and refuses two nodes of one name."""
    names = Names(model)
    taken = {value.name for graph in all_graphs(model) for value in graph.inputs}
    for node in all_nodes(model):
        if not node.name or node.name in taken or _NAME_OF_A_WEIGHT_NODE.search(node.name):
            node.name = names.fresh(f"{node.name or 'node'}_{node.op_type}")
        taken.add(node.name)


def _spell_out_domains(file: Path) -> None:
    """Up to CANN 9.2.0-beta.1, an empty domain beside a second import is E16005. onnx-ir cannot write the long name."""
    model = onnx.load(file, format="protobuf", load_external_data=False)
    for entry in model.opset_import:
        entry.domain = entry.domain or _STANDARD_DOMAIN
    graphs = [model.graph]
    while graphs:
        for node in graphs.pop().node:
            node.domain = node.domain or _STANDARD_DOMAIN
            for attribute in node.attribute:
                graphs += [attribute.g] if attribute.HasField("g") else attribute.graphs
    file.write_bytes(model.SerializeToString())
