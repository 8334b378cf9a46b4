"""Finds, by their outline alone, the chains of nodes that could be a Sinkhorn normalisation."""

from __future__ import annotations

import dataclasses
import itertools

import onnx_ir as ir

from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.operations import CONTRACTIONS, VIEWS
from mhc_graph_ops.fusion.symbolic.tracing import readers
from mhc_graph_ops.graph.traversal import subgraphs
from mhc_graph_ops.ops import schema

__all__ = ["Chain", "find_chains", "is_exponential"]

_EXPONENTIALS = {"Exp", "LogSoftmax", "QLinearSoftmax", "ReduceLogSumExp", "Softmax"}
_LOGARITHMS = {"Log", "LogSoftmax", "ReduceLogSum", "ReduceLogSumExp"}
_NORMALISERS = _LOGARITHMS | {"Div", "Reciprocal", "Softmax", "Pow"}
_PRODUCTS = CONTRACTIONS | {"Mul"}
# A softmax that is normalised again once is common (expert routing, attention sinks). More often is not.
_PASSES_THAT_PROVE_A_SITE = 3
_MAX_BUNDLES = 64


@dataclasses.dataclass(eq=False)
class Chain:
    """`passes` counts, for each value in the chain, the normalisations that lead to it."""

    origin: ir.Node
    passes: dict[ir.Value, int] = dataclasses.field(default_factory=dict)
    bundles: set[ir.Value] = dataclasses.field(default_factory=set)  # hold the result beside other gates
    mixers: list[ir.Node] = dataclasses.field(default_factory=list)  # products that apply the result to other data

    @property
    def is_fused(self) -> bool:
        return self.origin.domain == schema.DOMAIN

    @property
    def is_certain(self) -> bool:
        return max(self.passes.values()) >= _PASSES_THAT_PROVE_A_SITE

    @property
    def feeds_post(self) -> bool:
        values = (*self.passes, *self.bundles)
        return any(node.domain == schema.DOMAIN for value in values for node in value.consumers())

    def results(self) -> list[ir.Value]:
        """The values that could be the finished matrix. An earlier iterate is not one, even if it is ours."""
        exits = [
            value
            for value in self.passes
            if value.is_graph_output() or any(node.outputs[0] not in self.passes for node in readers(value))
        ]
        mixed = [v for v in exits if any(node in self.mixers or node.domain == schema.DOMAIN for node in readers(v))]
        most = max((self.passes[value] for value in mixed or exits), default=0)
        return [value for value in mixed or exits if self.passes[value] == most]


def is_exponential(node: ir.Node, facts: Facts) -> bool:
    return node.op_type in _EXPONENTIALS or (node.op_type == "Pow" and facts.variables(node) == list(node.inputs[1:]))


def find_chains(graph: ir.Graph, facts: Facts) -> list[Chain]:
    owners: dict[ir.Value, Chain] = {}
    logarithmic: set[ir.Value] = set()
    for node in facts.nodes(graph):
        if node.domain == schema.DOMAIN:
            if "num_iters" in schema.OPERATORS[node.op_type].defaults:
                owners[node.outputs[2]] = Chain(node, {node.outputs[2]: _PASSES_THAT_PROVE_A_SITE})
            continue
        variables = facts.variables(node)
        inside = [value for value in variables if value in owners]
        if inside:
            chain = _merge([owners[value] for value in inside], owners, facts)
        elif is_exponential(node, facts) and variables:
            chain = Chain(node)
        else:
            continue
        if inside and not _continues(node, inside, variables, logarithmic, facts):
            if node.op_type in _PRODUCTS and len(inside) < len(variables):
                chain.mixers.append(node)
            continue
        passes = max((chain.passes[value] for value in inside), default=0) + _passes_in(node, variables)
        for value in node.outputs:
            owners[value] = chain
            chain.passes[value] = passes
        if node.op_type in _LOGARITHMS or (logarithmic.intersection(inside) and not is_exponential(node, facts)):
            logarithmic.update(node.outputs)
    chains = [chain for chain in dict.fromkeys(owners.values()) if max(chain.passes.values()) >= 2]
    for chain in chains:
        _follow_bundles(chain)
    return chains


def _follow_bundles(chain: Chain) -> None:
    pending = [node for value in chain.results() for node in readers(value) if node.op_type == "Concat"]
    for node in itertools.islice(pending, _MAX_BUNDLES):
        if node.op_type in _PRODUCTS:
            chain.mixers.append(node)
        elif node.op_type == "Concat" or node.op_type in VIEWS:
            chain.bundles.update(node.outputs)
            pending += [reader for value in node.outputs for reader in readers(value)]


def _merge(chains: list[Chain], owners: dict[ir.Value, Chain], facts: Facts) -> Chain:
    first = min(chains, key=lambda chain: facts.position(chain.origin))
    for other in dict.fromkeys(chains):
        if other is not first:
            first.passes |= other.passes
            first.mixers += other.mixers
            owners.update(dict.fromkeys(other.passes, first))
    return first


def _continues(
    node: ir.Node, inside: list[ir.Value], variables: list[ir.Value], logarithmic: set[ir.Value], facts: Facts
) -> bool:
    if node.op_type in ("Shape", "Size", "ArgMax", "TopK"):
        return False
    if node.op_type in CONTRACTIONS and len(variables) == 1:
        shape = facts.shapes.assumed(node.outputs[0])
        return shape is not None and all(isinstance(s, int) and s <= layout.MAX_SMALL for s in shape[-1:])
    if node.op_type == "Loop":  # whose count and condition are not data, even if they are known only at run time
        variables = [value for value in variables if value in inside or value not in node.inputs[:2]]
    if len(inside) == len(variables) or node.op_type in VIEWS:
        return True
    # In log space the logits come back in at every pass, as does the maximum that a logsumexp took out.
    return node.op_type in ("Add", "Sub") and logarithmic.issuperset(inside)


def _passes_in(node: ir.Node, variables: list[ir.Value]) -> int:
    if node.attributes and any(inner.op_type in _NORMALISERS for body in subgraphs(node) for inner in body):
        return _PASSES_THAT_PROVE_A_SITE
    divisor = {"Div": node.inputs[1:], "Pow": node.inputs[:1]}.get(node.op_type, variables)
    return int(node.op_type in _NORMALISERS and any(value in variables for value in divisor))
