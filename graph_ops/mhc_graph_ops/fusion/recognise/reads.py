"""Finds, by their operators alone, the gates that could weight the streams that they were projected from.

Every site has such a read, whether or not it has a Sinkhorn chain. Gates elsewhere in a model, such as a router's or an
activation's, weight something else than the operand of their projection, and are passed over here without any tracing.
"""

from __future__ import annotations

import dataclasses
import itertools

import onnx_ir as ir

from mhc_graph_ops.fusion.recognise.streams import stream_counts, stream_values, viewed_values
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.operations import CONTRACTIONS, VIEWS
from mhc_graph_ops.fusion.symbolic.tracing import readers

__all__ = ["PossibleRead", "find_reads"]

# Softmax is never ours. It is here so that a site with such gates gets its reason.
_NONLINEARITIES = {"Exp", "Sigmoid", "Softmax", "Tanh"}
_PRODUCTS = CONTRACTIONS | {"Mul"}
_BETWEEN_GATE_AND_PRODUCT = VIEWS | {"Add", "Clip", "Concat", "Div", "Mul", "Neg", "Reciprocal", "Sub"}
_MAX_WALK = 64
_MAX_ORIGINS = 3  # a site has no more kinds of gate, and each origin costs a trace of all that reads the streams


@dataclasses.dataclass
class PossibleRead:
    """`origins` each take logits that are projected from `streams`, and give gates that weight them."""

    streams: set[ir.Value]
    origins: list[ir.Node]


def find_reads(graph: ir.Graph, facts: Facts) -> list[PossibleRead]:
    reads: list[PossibleRead] = []
    by_value: dict[ir.Value, PossibleRead] = {}
    for node in facts.nodes(graph):
        if node.op_type not in _NONLINEARITIES or not facts.variables(node):
            continue
        if not stream_counts(facts.shapes.assumed(node.outputs[0]) or ()):
            continue
        weighted = _weighted_by(node, facts)
        streams = stream_values(node, facts) if weighted else set()
        if streams.isdisjoint(weighted):
            continue
        read = next((by_value[value] for value in streams if value in by_value), None)
        if read is None:
            read = PossibleRead(streams, [])
            reads.append(read)
            by_value.update(dict.fromkeys(streams, read))
        if len(read.origins) < _MAX_ORIGINS:
            read.origins.append(node)
    return reads


def _weighted_by(origin: ir.Node, facts: Facts) -> set[ir.Value]:
    """The values that the gates from `origin` multiply, and all that those are views of."""
    weighted: set[ir.Value] = set()
    gates = list(origin.outputs)
    for gate in itertools.islice(gates, _MAX_WALK):
        for node in readers(gate):
            others = [value for value in facts.variables(node) if value is not gate]
            if node.op_type in _PRODUCTS and others:
                weighted.update(viewed_values(others, facts))
            elif node.op_type in _BETWEEN_GATE_AND_PRODUCT:
                gates += [value for value in node.outputs if value not in gates]
    return weighted
