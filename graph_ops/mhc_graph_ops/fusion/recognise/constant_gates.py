"""Notices sites whose gates are constants. They cannot be fused, but should not go without a finding."""

from __future__ import annotations

import itertools

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.operations import CONTRACTIONS, VIEWS
from mhc_graph_ops.fusion.symbolic.tracing import readers
from mhc_graph_ops.ops import schema

__all__ = ["constant_mix", "find_constant_mixers", "is_made_of_weights"]

_MAX_WALK = 64
_SUM_TOLERANCE = 0.1  # twenty iterations leave the sums of a trained matrix this far from one


def constant_mix(mixer: ir.Node) -> NoMatchError:
    reason = "mixes the streams with gates that are constants, where the fused nodes project them from each token"
    return NoMatchError(reason, mixer)


def find_constant_mixers(graph: ir.Graph, facts: Facts) -> list[ir.Node]:
    """The products with a small, doubly stochastic constant whose results are added to something."""
    mixers = []
    for node in facts.nodes(graph):
        if node.op_type not in CONTRACTIONS | {"Mul"} or len(facts.variables(node)) != 1:
            continue
        if _is_added(node, facts) and any(_is_doubly_stochastic(value, facts) for value in node.inputs if value):
            mixers.append(node)
    return mixers


def is_made_of_weights(node: ir.Node, facts: Facts) -> bool:
    """Whether `node` reads only constants, though perhaps through operators that we do not fold."""
    pending = facts.variables(node)
    for value in itertools.islice(pending, _MAX_WALK):
        producer = value.producer()
        if producer is None or not producer.inputs:
            return False
        pending += [operand for operand in facts.variables(producer) if operand not in pending]
    return len(pending) <= _MAX_WALK


def _is_doubly_stochastic(value: ir.Value, facts: Facts) -> bool:
    sizes = [size for size in facts.shapes.of(value) or () if size != 1]
    if len(sizes) != 2 or sizes[0] != sizes[1] or sizes[0] not in range(2, schema.MAX_STREAMS + 1):
        return False
    array = facts.constants.get(value) if facts.constants.is_constant(value) else None
    if array is None:
        return False
    matrix = array.astype(np.float64).squeeze()
    sums = np.concatenate([matrix.sum(0), matrix.sum(1)])
    # A permutation or a plain mean is doubly stochastic too, and is not learned.
    is_learned = (matrix > 0).all() and len(np.unique(matrix)) > 1
    return bool(is_learned and (np.abs(sums - 1) <= _SUM_TOLERANCE).all())


def _is_added(product: ir.Node, facts: Facts) -> bool:
    values = list(product.outputs)
    for value in itertools.islice(values, _MAX_WALK):
        for node in readers(value):
            if node.op_type == "Add" and len(facts.variables(node)) == 2:
                return True
            if node.op_type in VIEWS | {"ReduceSum"}:
                values += node.outputs
    return False
