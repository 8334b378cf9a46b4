"""Gives each site the largest Pre node that fits it: MhcPreSinkhorn, or else MhcPre in front of its own mixing step."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import Finding, NoMatchError, Reached, left_alone
from mhc_graph_ops.fusion.recognise.chains import Chain
from mhc_graph_ops.fusion.recognise.constant_gates import is_made_of_weights
from mhc_graph_ops.fusion.recognise.match import Match
from mhc_graph_ops.fusion.recognise.pre import match_pre
from mhc_graph_ops.fusion.recognise.pre_sinkhorn import match_pre_sinkhorn
from mhc_graph_ops.fusion.recognise.reads import PossibleRead, find_reads
from mhc_graph_ops.fusion.recognise.streams import follows_fused_node, stream_values, viewed_values
from mhc_graph_ops.fusion.rewrite.rewriting import rewrite
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.operations import VIEWS
from mhc_graph_ops.fusion.symbolic.tracing import readers
from mhc_graph_ops.ops import schema
from mhc_graph_ops.progress import progress

__all__ = ["PreFusion"]


class _RefusedChain(NamedTuple):
    chain: Chain
    refusal: NoMatchError


class PreFusion:
    def __init__(self, facts: Facts, approximate: bool) -> None:
        self._facts = facts
        self._approximate = approximate
        self._numbers = itertools.count()

    def fuse(self, graph: ir.Graph, chains: Sequence[Chain]) -> list[Finding]:
        findings, refused = self._fuse_chains(chains)
        self._facts.enter(graph)
        findings += self._fuse_reads(graph, refused)
        for chain, refusal in refused.items():
            if _is_worth_reporting(chain, refusal):
                findings.append(self._left(refusal, chain.origin))
        return findings

    def _fuse_chains(self, chains: Sequence[Chain]) -> tuple[list[Finding], dict[Chain, NoMatchError]]:
        """Fuses whole sites, starting from their Sinkhorn chains. Also returns why each other chain is still there."""
        findings = []
        refused = {}
        with progress("Fusing MhcPreSinkhorn", len(chains)) as advance:
            for chain in chains:
                if not chain.is_fused and chain.origin.graph is not None:
                    try:
                        findings.append(self._rewrite(match_pre_sinkhorn(chain, self._facts)))
                    except NoMatchError as refusal:
                        if self._lacks_pre(chain):
                            refused[chain] = refusal.with_traceback(None)
                advance(1)
        return findings, refused

    def _fuse_reads(self, graph: ir.Graph, refused: dict[Chain, NoMatchError]) -> list[Finding]:
        """Fuses what it can of the remaining sites, and reports on them. Takes their chains out of `refused`."""
        facts = self._facts
        reads = find_reads(graph, facts)
        # A chain, a read and an MhcPost belong to one site if they work on the same streams.
        chain_by_streams = {value: chain for chain in refused for value in stream_values(chain.origin, facts)}
        lacking_pre = _streams_with_only_post(graph, facts)
        findings = []
        with progress("Fusing MhcPre", len(reads)) as advance:
            for read in reads:
                chains = {chain_by_streams[value] for value in read.streams if value in chain_by_streams}
                chain = min(chains & refused.keys(), key=lambda chain: facts.position(chain.origin), default=None)
                whole = None if chain is None else _RefusedChain(chain, refused.pop(chain))
                findings += self._fuse_read(read, whole, has_post=not lacking_pre.isdisjoint(read.streams))
                advance(1)
        return findings

    def _lacks_pre(self, chain: Chain) -> bool:
        """False for the mixing step after an MhcPre, and for constant gates, which are reported with their mix."""
        return not follows_fused_node(chain.origin, self._facts) and not is_made_of_weights(chain.origin, self._facts)

    def _fuse_read(self, read: PossibleRead, whole: _RefusedChain | None, *, has_post: bool) -> list[Finding]:
        try:
            match, mixing_logits = match_pre(read, self._facts)
            mixing_step = _first_arithmetic(mixing_logits)
            fused = self._rewrite(match)
        except NoMatchError as refusal:
            return self._report_read(read, refusal, whole, has_post=has_post)
        if whole is not None and whole.chain.origin.graph is not None:
            left = self._left(whole.refusal, whole.chain.origin)
        elif mixing_step is not None:
            left = self._left(NoMatchError("begins a mixing step that is not Sinkhorn's", mixing_step), mixing_step)
        else:
            return [fused]
        return [fused, dataclasses.replace(left, reason=f"Only the mixing step stays. {left.reason}")]

    def _report_read(
        self, read: PossibleRead, refusal: NoMatchError, whole: _RefusedChain | None, *, has_post: bool
    ) -> list[Finding]:
        """What stands in the way of MhcPre comes first: without a change to that, a site gets no Pre node at all."""
        is_telling = refusal.reached >= Reached.PROJECTION
        if whole is not None and _is_worth_reporting(*whole):
            is_chain_better = whole.refusal.reached is Reached.RECOGNISED or not is_telling
            return [self._left(whole.refusal if is_chain_better else refusal, whole.chain.origin)]
        if has_post or refusal.reached is Reached.RECOGNISED:
            return [left_alone(schema.PRE.name, refusal, read.origins[0], self._facts.function_of(read.origins[0]))]
        return []

    def _rewrite(self, match: Match) -> Finding:
        if match.approximation and not self._approximate:
            raise NoMatchError(f"{match.approximation}; `approximate=True` fuses it", reached=Reached.RECOGNISED)
        return rewrite(match, f"mhc_pre_{next(self._numbers)}")

    def _left(self, refusal: NoMatchError, place: ir.Node) -> Finding:
        return left_alone(schema.PRE_SINKHORN.name, refusal, place, self._facts.function_of(place))


def _is_worth_reporting(chain: Chain, refusal: NoMatchError) -> bool:
    return chain.is_certain or refusal.reached >= Reached.NORM


def _streams_with_only_post(graph: ir.Graph, facts: Facts) -> set[ir.Value]:
    """The values that an MhcPost takes as its streams, through any views, and that no Pre node does."""
    of_post: set[ir.Value] = set()
    of_pre: set[ir.Value] = set()
    for node in graph:
        if node.domain == schema.DOMAIN:
            streams = of_post if node.op_type == schema.POST.name else of_pre
            streams.update(viewed_values(filter(None, node.inputs[:1]), facts))
    return of_post - of_pre


def _first_arithmetic(values: Sequence[ir.Value]) -> ir.Node | None:
    """The first node that does more to `values` than view them."""
    pending = list(values)
    for value in pending:
        for node in readers(value):
            if node.op_type in VIEWS:
                pending += node.outputs
            elif node.domain != schema.DOMAIN:
                return node
    return None
