"""A model's mHC nodes, and the sites in it that are not fused yet."""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis import Shapes
from mhc_graph_ops.commands.convert import fusing_passes
from mhc_graph_ops.fusion import Finding, FusePass
from mhc_graph_ops.garbage_collection import collecting_rarely
from mhc_graph_ops.io import ModelSource
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import attributes_of, mhc_nodes, shape_of, type_of
from mhc_graph_ops.passes.running import run_passes
from mhc_graph_ops.passes.splitting import load_whole

__all__ = ["Inspection", "NodeSummary", "PortSummary", "inspect"]


@dataclasses.dataclass(frozen=True)
class PortSummary:
    port: str
    value: str | None
    type: str | None
    shape: list[int | str | None] | None


@dataclasses.dataclass(frozen=True)
class NodeSummary:
    name: str | None
    op_type: str
    inputs: list[PortSummary]
    outputs: list[PortSummary]
    attributes: dict[str, int | float]


@dataclasses.dataclass(frozen=True)
class Inspection:
    nodes: list[NodeSummary]
    findings: list[Finding]  # what `fuse` would report

    @property
    def fully_fused(self) -> bool:
        """Whether `fuse` would leave mHC nodes in the model, and no site alone."""
        has_sites = bool(self.nodes or self.findings)
        return has_sites and all(finding.verdict != "left" for finding in self.findings)


def _summarise_port(port: schema.Port, value: ir.Value | None) -> PortSummary:
    shape = shape_of(value)
    sizes = None if shape is None else [size if isinstance(size, int) else size.value for size in shape]
    return PortSummary(port.name, None if value is None else value.name, type_of(value), sizes)


def _shortest(number: int | float) -> int | float:
    """1e-06 rather than 9.999999974752427e-07: attributes are float32."""
    return number if isinstance(number, int) else float(str(np.float32(number)))


def _summarise_node(node: ir.Node) -> NodeSummary:
    operator = schema.OPERATORS[node.op_type]
    return NodeSummary(
        node.name,
        node.op_type,
        list(map(_summarise_port, operator.inputs, node.inputs)),
        list(map(_summarise_port, operator.outputs, node.outputs)),
        {name: _shortest(value) for name, value in attributes_of(node).items()},
    )


def _with_port_shapes(model: ir.Model) -> ir.Model:
    """`model`, or a copy with inferred types and shapes on the ports for which the file declares none."""
    if not _undeclared_ports(model):
        return model
    copy = model.clone()
    shapes = Shapes(copy)
    for value in _undeclared_ports(copy):
        shapes.annotate(value)
    return copy


def _undeclared_ports(model: ir.Model) -> list[ir.Value]:
    ports = (value for node in mhc_nodes(model) for value in (*node.inputs, *node.outputs))
    return [value for value in ports if value is not None and shape_of(value) is None]


@collecting_rarely()
def inspect(source: ModelSource, *, approximate: bool = False, inline_functions: bool = False) -> Inspection:
    """Lists the mHC nodes of `source`, and what `fuse` would do with the same options. It writes nothing."""
    model = load_whole(source)
    nodes = list(map(_summarise_node, mhc_nodes(_with_port_shapes(model))))
    fusion = FusePass(approximate=approximate)
    run_passes(model, fusing_passes(fusion, inline_functions))
    return Inspection(nodes, fusion.findings)
