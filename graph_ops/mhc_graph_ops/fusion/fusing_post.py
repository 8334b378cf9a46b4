"""Writes MhcPost wherever a graph has its sum, and says why where a site's sum stays."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import Finding, NoMatchError, Reached, left_alone
from mhc_graph_ops.fusion.recognise.chains import Chain
from mhc_graph_ops.fusion.recognise.constant_gates import constant_mix, find_constant_mixers, is_made_of_weights
from mhc_graph_ops.fusion.recognise.match import Match
from mhc_graph_ops.fusion.recognise.post import match_post
from mhc_graph_ops.fusion.recognise.sums import Sum, Sums, find_sums
from mhc_graph_ops.fusion.rewrite.rewriting import rewrite
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.operations import refuse_quantised
from mhc_graph_ops.fusion.symbolic.tracing import readers
from mhc_graph_ops.ops import schema
from mhc_graph_ops.progress import progress

__all__ = ["PostFusion"]


class PostFusion:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._numbers = itertools.count()
        # Why each product of a gate and a row is still there. Most belong to no site, so these are only reported
        # for the products that a Sinkhorn chain turns out to feed.
        self._refusals: dict[ir.Node, NoMatchError] = {}

    def fuse(self, graph: ir.Graph) -> list[Finding]:
        """Works from the last site to the first, so that no match's inputs are replaced before it is rewritten."""
        sums = find_sums(graph, self._facts)
        matches = self._match(sums)
        names = [f"mhc_post_{next(self._numbers)}" for _ in matches]
        findings = []
        with progress("Fusing MhcPost", len(matches)) as advance:
            for (y, match), name in zip(matches.items(), reversed(names), strict=True):
                try:
                    findings.append(rewrite(match, name))
                except NoMatchError as refusal:
                    self._note(sums.all[y], refusal)
                advance(1)
        return findings[::-1]

    def report_missing(self, graph: ir.Graph, chains: Sequence[Chain]) -> list[Finding]:
        """A finding for each product that applies a mixing matrix, and that `fuse` has left."""
        refusals = {mixer: constant_mix(mixer) for mixer in find_constant_mixers(graph, self._facts)}
        for chain in chains:
            if not chain.is_certain or not chain.mixers or chain.feeds_post:
                continue
            mixer = chain.mixers[0]
            refusals[mixer] = self._why_left(mixer, chain)
        return [
            left_alone(schema.POST.name, refusal, mixer, self._facts.function_of(mixer))
            for mixer, refusal in refusals.items()
        ]

    def _why_left(self, mixer: ir.Node, chain: Chain) -> NoMatchError:
        if is_made_of_weights(chain.origin, self._facts):
            return constant_mix(mixer)
        try:
            for reader in readers(mixer.outputs[0]):
                refuse_quantised(reader)
        except NoMatchError as refusal:
            return refusal
        return self._refusals.get(mixer, NoMatchError("is not summed directly with a write gate times h_out", mixer))

    def _match(self, sums: Sums) -> dict[ir.Value, Match]:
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
                self._note(sums.all[y], refusal)
        return matches

    def _note(self, refused: Sum, refusal: NoMatchError) -> None:
        if len(refused.products) == 1 and refusal.reached < Reached.RECOGNISED:
            return  # a product on its own was most likely never meant as the whole of a Post
        for product in refused.products:
            self._refusals.setdefault(product, refusal.with_traceback(None))
