"""Fuses every site of a model in memory: recognise, check, rewrite."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import Finding, NoMatchError, Progress, name_of
from mhc_graph_ops.fusion.recognise.branches import decided_branches
from mhc_graph_ops.fusion.recognise.chains import Chain, find_chains
from mhc_graph_ops.fusion.recognise.post import anchors, find_outlines, match_post
from mhc_graph_ops.fusion.recognise.pre import match_pre
from mhc_graph_ops.fusion.recognise.site import Site
from mhc_graph_ops.fusion.rewrite.rewriting import rewrite
from mhc_graph_ops.fusion.rewrite.weights import fold_weights
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.graph.traversal import all_graphs
from mhc_graph_ops.ops import schema
from mhc_graph_ops.progress import progress

__all__ = ["fuse_model"]


def fuse_model(model: ir.Model, *, approximate: bool = False) -> list[Finding]:
    """Fuses in place and returns a finding per site. Call it before any optimiser, and attach the functions after."""
    ours = {f.graph for key, f in model.functions.items() if key[0] == schema.DOMAIN}
    ours.update(child for graph in list(ours) for child in graph.subgraphs())
    fusion = _Fusion(Facts(model), approximate)
    with decided_branches(fusion.facts):
        for graph in [graph for graph in all_graphs(model) if graph not in ours]:
            fusion.fuse_graph(graph)
    fold_weights(model, fusion.facts)
    return fusion.findings


class _Fusion:
    def __init__(self, facts: Facts, approximate: bool) -> None:
        self.facts, self._approximate = facts, approximate
        self.findings: list[Finding] = []
        self._pre_numbers, self._posts = itertools.count(), 0
        functions = facts.model.functions.values()
        self._functions = {graph: f for f in functions for graph in (f.graph, *f.graph.subgraphs())}

    def fuse_graph(self, graph: ir.Graph) -> None:
        # Post goes first: its node is then where the trace of each Pre ends.
        self.facts.enter(graph)
        refusals = self._fuse_posts(graph)
        self.facts.enter(graph)
        chains = find_chains(graph, self.facts)
        with progress("Fusing MhcPreSinkhorn", len(chains)) as advance:
            for chain in chains:
                self._fuse_pre(chain)
                for mixer in chain.mixers[:1] if chain.is_certain and not _feeds_post(chain) else ():
                    unknown = NoMatchError("is not summed directly with a write gate times h_out", mixer)
                    self._leave(schema.POST, refusals.get(mixer, unknown), mixer)
                advance(1)

    def _fuse_posts(self, graph: ir.Graph) -> dict[ir.Node, NoMatchError]:
        """Returns, for each product that is still there, the best reason why."""
        outlines = find_outlines(graph, self.facts)
        ends = anchors(outlines)
        sites: dict[ir.Value, Site] = {}
        refusals: dict[ir.Node, NoMatchError] = {}
        covered: set[ir.Value] = set()

        def refuse(y: ir.Value, refusal: NoMatchError) -> None:
            if len(outlines[y].products) == 1 and refusal.progress < Progress.RECOGNISED:
                return  # a product on its own was most likely never meant as the whole of a Post
            for product in outlines[y].products:
                refusals.setdefault(product, refusal.with_traceback(None))

        # From the end, so that the longest sum wins and no site's inputs are replaced before it is rewritten.
        for y in (y for y in reversed(ends) if y not in covered):
            try:
                sites[y] = match_post(y, outlines, ends, self.facts)
                covered.update(sites[y].trace.steps)
            except NoMatchError as refusal:
                refuse(y, refusal)
        fused, self._posts = [], self._posts + len(sites)
        with progress("Fusing MhcPost", len(sites)) as advance:
            for back, (y, site) in enumerate(sites.items(), 1):
                try:
                    fused.append(rewrite(site, f"mhc_post_{self._posts - back}", approximate=False))
                except NoMatchError as refusal:
                    refuse(y, refusal)
                advance(1)
        self.findings += reversed(fused)
        return refusals

    def _fuse_pre(self, chain: Chain) -> None:
        if chain.is_fused or chain.origin.graph is None:
            return
        try:
            site = match_pre(chain, self.facts)
            self.findings.append(rewrite(site, f"mhc_pre_{next(self._pre_numbers)}", approximate=self._approximate))
        except NoMatchError as refusal:
            if chain.is_certain or refusal.progress >= Progress.NORM:
                self._leave(schema.PRE_SINKHORN, refusal, chain.origin)

    def _leave(self, operator: schema.Operator, refusal: NoMatchError, site: ir.Node) -> None:
        node = refusal.node or site
        subject = f"This {node.op_type}" if refusal.node else "The site"
        reason = f"{subject} {refusal.reason}."
        if site.graph in self._functions:
            name = self._functions[site.graph].name
            reason += f" It is in the local function '{name}'; --inline-functions shows it its weights and shapes."
        self.findings.append(Finding(operator.name, "left", name_of(node), reason))


def _feeds_post(chain: Chain) -> bool:
    return any(node.domain == schema.DOMAIN for value in (*chain.passes, *chain.bundles) for node in value.consumers())
