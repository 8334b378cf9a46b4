"""Fuses every site of a model in memory: recognise, check, rewrite."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import Finding, NoMatchError, Reached, name_of
from mhc_graph_ops.fusion.recognise.branches import decided_branches
from mhc_graph_ops.fusion.recognise.chains import Chain, find_chains
from mhc_graph_ops.fusion.recognise.match import Match
from mhc_graph_ops.fusion.recognise.post import match_post
from mhc_graph_ops.fusion.recognise.pre_sinkhorn import match_pre_sinkhorn
from mhc_graph_ops.fusion.recognise.sums import Sum, Sums, find_sums
from mhc_graph_ops.fusion.rewrite.rewriting import rewrite
from mhc_graph_ops.fusion.rewrite.weights import fold_weights
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.graph.traversal import all_graphs
from mhc_graph_ops.ops import schema
from mhc_graph_ops.progress import progress

__all__ = ["fuse_model"]


def fuse_model(model: ir.Model, *, approximate: bool = False) -> list[Finding]:
    """Fuses in place and returns a finding per site. Call it before any optimiser, and attach the functions after."""
    facts = Facts(model)
    fusion = _Fusion(facts, approximate)
    with decided_branches(facts):
        for graph in _graphs_to_fuse(model):
            fusion.fuse_graph(graph)
    fold_weights(model, facts)
    return fusion.findings


def _graphs_to_fuse(model: ir.Model) -> list[ir.Graph]:
    """All but the definitions of our own nodes."""
    ours = {function.graph for function in model.functions.values() if function.domain == schema.DOMAIN}
    ours.update(child for graph in list(ours) for child in graph.subgraphs())
    return [graph for graph in all_graphs(model) if graph not in ours]


class _Fusion:
    def __init__(self, facts: Facts, approximate: bool) -> None:
        self.findings: list[Finding] = []
        self._facts = facts
        self._approximate = approximate
        self._pre_numbers = itertools.count()
        self._post_numbers = itertools.count()
        # Why each product of a gate and a row is still there. Most belong to no site, so these are only reported
        # for the products that a Sinkhorn chain turns out to feed.
        self._post_refusals: dict[ir.Node, NoMatchError] = {}

    def fuse_graph(self, graph: ir.Graph) -> None:
        # Post goes first: its node is then where the trace of each Pre ends.
        self._facts.enter(graph)
        self._fuse_posts(find_sums(graph, self._facts))
        self._facts.enter(graph)
        chains = find_chains(graph, self._facts)
        with progress("Fusing MhcPreSinkhorn", len(chains)) as advance:
            for chain in chains:
                self._fuse_pre_sinkhorn(chain)
                self._report_missing_post(chain)
                advance(1)

    def _fuse_posts(self, sums: Sums) -> None:
        """Works from the last site to the first, so that no match's inputs are replaced before it is rewritten."""
        matches = self._match_posts(sums)
        names = [f"mhc_post_{next(self._post_numbers)}" for _ in matches]
        findings = []
        with progress("Fusing MhcPost", len(matches)) as advance:
            for (y, match), name in zip(matches.items(), reversed(names), strict=True):
                try:
                    findings.append(rewrite(match, name, approximate=False))
                except NoMatchError as refusal:
                    self._note_post_refusal(sums.all[y], refusal)
                advance(1)
        self.findings += reversed(findings)

    def _match_posts(self, sums: Sums) -> dict[ir.Value, Match]:
        """The last sum comes first, so that a whole sum is matched before its own partial sums are tried."""
        matches: dict[ir.Value, Match] = {}
        covered: set[ir.Value] = set()
        for y in reversed(sums.ends):
            if y in covered:
                continue
            try:
                matches[y] = match_post(y, sums, self._facts)
                covered.update(matches[y].trace.derivations)
            except NoMatchError as refusal:
                self._note_post_refusal(sums.all[y], refusal)
        return matches

    def _note_post_refusal(self, refused: Sum, refusal: NoMatchError) -> None:
        if len(refused.products) == 1 and refusal.reached < Reached.RECOGNISED:
            return  # a product on its own was most likely never meant as the whole of a Post
        for product in refused.products:
            self._post_refusals.setdefault(product, refusal.with_traceback(None))

    def _fuse_pre_sinkhorn(self, chain: Chain) -> None:
        if chain.is_fused or chain.origin.graph is None:
            return
        try:
            match = match_pre_sinkhorn(chain, self._facts)
            self.findings.append(rewrite(match, f"mhc_pre_{next(self._pre_numbers)}", approximate=self._approximate))
        except NoMatchError as refusal:
            if chain.is_certain or refusal.reached >= Reached.NORM:
                self._report_left(schema.PRE_SINKHORN, refusal, chain.origin)

    def _report_missing_post(self, chain: Chain) -> None:
        if chain.is_certain and chain.mixers and not chain.feeds_post:
            mixer = chain.mixers[0]
            unknown = NoMatchError("is not summed directly with a write gate times h_out", mixer)
            self._report_left(schema.POST, self._post_refusals.get(mixer, unknown), mixer)

    def _report_left(self, operator: schema.Operator, refusal: NoMatchError, place: ir.Node) -> None:
        """`place` is any node of the site. It is named if the refusal blames none."""
        reason = refusal.sentence
        function = self._facts.function_of(place)
        if function is not None:
            reason += f" It is in the local function '{function.name}'"
            reason += "; `inline_functions=True` shows it its weights and shapes."
        self.findings.append(Finding(operator.name, "left", name_of(refusal.node or place), reason))
