"""Fuses every site of a model in memory: recognise, check, rewrite."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import Finding
from mhc_graph_ops.fusion.fusing_post import PostFusion
from mhc_graph_ops.fusion.fusing_pre import PreFusion
from mhc_graph_ops.fusion.recognise.chains import find_chains
from mhc_graph_ops.fusion.rewrite.weights import fold_weights
from mhc_graph_ops.fusion.stand_ins import showing_stand_ins
from mhc_graph_ops.graph.traversal import all_graphs
from mhc_graph_ops.ops import schema

__all__ = ["fuse_model"]


def fuse_model(model: ir.Model, *, approximate: bool = False) -> list[Finding]:
    """Fuses in place and returns a finding per site. Call it before any optimiser, and attach the functions after."""
    graphs = _graphs_to_fuse(model)
    findings = []
    with showing_stand_ins(model, graphs) as facts:
        pre = PreFusion(facts, approximate)
        post = PostFusion(facts)
        for graph in graphs:
            # Post goes first: its node is then where the trace of each Pre ends.
            facts.enter(graph)
            findings += post.fuse(graph)
            facts.enter(graph)
            chains = find_chains(graph, facts)
            missing_posts = post.report_missing(graph, chains)
            findings += pre.fuse(graph, chains) + missing_posts
        fold_weights(model, facts)
    return findings


def _graphs_to_fuse(model: ir.Model) -> list[ir.Graph]:
    """All but the definitions of our own nodes."""
    ours = {function.graph for function in model.functions.values() if function.domain == schema.DOMAIN}
    ours.update(child for graph in list(ours) for child in graph.subgraphs())
    return [graph for graph in all_graphs(model) if graph not in ours]
