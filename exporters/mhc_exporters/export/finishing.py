"""The passes that make a traced graph ready to save, in order."""

from __future__ import annotations

import ast

import onnx_ir as ir

from mhc_exporters import compat
from mhc_exporters.export.bfloat16 import widen_invalid_bfloat16
from mhc_exporters.export.optimizer import optimize_exactly
from mhc_graph_ops.fusion import Finding, FusePass
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_nodes
from mhc_graph_ops.ops.nodes import mhc_nodes
from mhc_graph_ops.passes.annotation import add_missing_shapes
from mhc_graph_ops.passes.functions import attach_functions, import_domain
from mhc_graph_ops.passes.running import GraphPass, run_passes

__all__ = ["finish"]


def finish(model: ir.Model, *, fuse: bool = True, optimize: bool = True) -> list[Finding]:
    """Returns a finding for each mHC node that was traced, and for each site that fusion found."""
    traced_nodes = _NameTracedNodesPass()
    fusion = FusePass()
    passes = [
        traced_nodes,
        _drop_stack_traces,
        fusion if fuse else None,  # before the optimiser, while each site is as its author wrote it
        import_domain,  # the optimiser's shape inference needs it
        optimize_exactly if optimize else None,
        add_missing_shapes,
        widen_invalid_bfloat16,
        attach_functions,  # last, or the optimiser would inline them
    ]
    run_passes(model, filter(None, passes))
    return traced_nodes.findings + fusion.findings


class _NameTracedNodesPass(ir.passes.InPlacePass):
    """Names the mHC nodes that dynamo wrote after their modules, and notes a finding for every mHC node."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        names = Names(model)
        modified = False
        for node in mhc_nodes(model):
            scopes = ast.literal_eval(node.metadata_props.get(compat.NAME_SCOPES_KEY, "[]"))
            if len(scopes) >= 2:
                node.name = names.fresh(f"{scopes[-2]}/{node.op_type}".lstrip("/"))
                modified = True
            self.findings.append(Finding(node.op_type, "fused", node.name or "", "Written while tracing."))
        return ir.passes.PassResult(model, modified)


@GraphPass
def _drop_stack_traces(model: ir.Model) -> bool:
    """They hold paths of the machine that exported."""
    dropped = [node.metadata_props.pop(compat.STACK_TRACE_KEY, None) for node in all_nodes(model)]
    return any(dropped)
