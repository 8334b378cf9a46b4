"""Fusion as an onnx-ir pass, for the commands' lists."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.fusion.driver import fuse_model
from mhc_graph_ops.fusion.findings import Finding
from mhc_graph_ops.graph.traversal import all_nodes

__all__ = ["FusePass"]


class FusePass(ir.passes.InPlacePass):
    """After it has run, `findings` says what became of each site."""

    def __init__(self, *, approximate: bool = False) -> None:
        self.findings: list[Finding] = []
        self._approximate = approximate

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        inputs_before = [tuple(node.inputs) for node in all_nodes(model)]
        self.findings = fuse_model(model, approximate=self._approximate)
        # Folding a weight changes the model too, and has no finding.
        return ir.passes.PassResult(model, inputs_before != [tuple(node.inputs) for node in all_nodes(model)])
