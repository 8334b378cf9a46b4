"""Guesses, from a site's logits, which value holds its streams and in what layout. Tracing then tests each guess."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import onnx_ir as ir
import sympy

from mhc_graph_ops.analysis.sizes import Size
from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import AFFINE, Atom
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.operations import CONTRACTIONS, RESHAPES, RMS_NORMS, VIEWS, refuse_quantised
from mhc_graph_ops.fusion.symbolic.tensors import SymbolicTensor
from mhc_graph_ops.fusion.symbolic.tracing import Trace
from mhc_graph_ops.ops import schema

__all__ = [
    "Reading",
    "first_match",
    "follows_fused_node",
    "follows_norm",
    "stream_counts",
    "stream_values",
    "trace_to",
    "viewed_values",
]

_BETWEEN_STREAMS_AND_PROJECTION = (VIEWS - {"Expand", "Tile"}) | RMS_NORMS | {"Add", "Clip", "Div", "Mul"}
_NORM_PARTS = RMS_NORMS | {"LayerNormalization", "LpNormalization", "Pow", "ReduceL2", "Sqrt"}
_MAX_WALK = 64
_MAX_CANDIDATES = 16
# A wrong guess at the streams gets through a few views before its first arithmetic refutes it.
_VIEWS_OF_A_WRONG_GUESS = 4

_M = TypeVar("_M")


class Reading(NamedTuple):
    """One guess: a trace that starts from it, and the streams in that trace."""

    trace: Trace
    x: SymbolicTensor

    @property
    def n(self) -> int:
        return self.x.cells.size

    @property
    def streams(self) -> list[Atom]:
        return [atom for cell in self.x.flat() for (atom,) in cell.terms]

    @property
    def width(self) -> Size:
        return layout.width_of(self.x.axes)


def first_match(origin: ir.Node, facts: Facts, match: Callable[[Reading, ir.Node], _M]) -> _M:
    """Calls `match` on each reading until one succeeds. Raises the refusal of the one that got furthest."""

    def distance(refusal: NoMatchError) -> tuple[Reached, tuple[int, ...]]:
        is_foreign = refusal.reached is Reached.OPERATOR
        return refusal.reached, facts.position(refusal.node or origin) if is_foreign else ()

    furthest = NoMatchError(f"does not work on 2 to {schema.MAX_STREAMS} streams of a fixed width", origin)
    for reading in _readings(origin, facts):
        try:
            return match(reading, origin)
        except NoMatchError as refusal:
            furthest = max(furthest, refusal, key=distance)
            if refusal.reached in (Reached.SINKHORN, Reached.RECOGNISED):  # which no other reading would change
                break
    if furthest.reached < Reached.OPERATOR:
        for node in filter(None, (value.producer() for value in _candidates(origin, facts))):
            refuse_quantised(node)
    raise furthest


def trace_to(goals: Sequence[ir.Value], origin: ir.Node, trace: Trace) -> None:
    """Traces forwards. If that reaches none of `goals`, which follow from `origin`, raises what stood in the way."""
    trace.push(origin)
    if any(value in trace.derivations for value in goals):
        return
    obstacle = trace.obstacle(goals[0]) if goals else None
    obstacle = obstacle or NoMatchError("takes logits that are not made from the streams alone", origin)
    if obstacle.reached is Reached.OPERATOR:
        is_in_chain = trace.facts.position(obstacle.node or origin) > trace.facts.position(origin)
        reached = Reached.SINKHORN if is_in_chain else Reached.OPERATOR
    elif any(tensor.first.traits & AFFINE for tensor in trace.tensors.values()):
        reached = Reached.LOGITS
    else:
        reached = Reached.STREAMS if len(trace.derivations) > _VIEWS_OF_A_WRONG_GUESS else Reached.NONE
    raise NoMatchError(obstacle.reason, obstacle.node, reached)


def stream_values(origin: ir.Node, facts: Facts) -> set[ir.Value]:
    """Every value that could be the streams behind `origin`'s logits. Two nodes of one site have some in common."""
    try:
        return viewed_values(_candidates(origin, facts), facts)
    except NoMatchError:
        return set()


def viewed_values(values: Iterable[ir.Value], facts: Facts) -> set[ir.Value]:
    """`values`, and all that they are views of."""
    found = list(values)
    for value in itertools.islice(found, _MAX_WALK):
        node = value.producer()
        if node is not None and facts.is_local(node) and node.op_type in VIEWS | {"Concat"}:
            found += facts.variables(node)
    return set(found)


def follows_fused_node(origin: ir.Node, facts: Facts) -> bool:
    """Whether `origin`'s logits come from an MhcPre."""
    return any(node.op_type == schema.PRE.name for node in _nodes_before(origin, facts))


def follows_norm(origin: ir.Node, facts: Facts) -> bool:
    """Whether there is part of a norm on the way to `origin`'s logits, after their projection or just before it."""
    nodes = list(_nodes_before(origin, facts))
    for operand in _projected(origin, facts):
        producer = operand.producer()
        if producer is not None and facts.is_local(producer):
            nodes += [producer, *_nodes_before(producer, facts)]
    return any(node.op_type in _NORM_PARTS for node in nodes)


def stream_counts(logits: tuple[Size, ...]) -> list[int]:
    """Each N for which an axis of this shape could hold one kind of logits, or else both gates' or all of them."""
    sizes = [size for size in reversed(logits) if isinstance(size, int)]
    counts = range(2, schema.MAX_STREAMS + 1)
    of_one_kind = [n for size in sizes for n in reversed(counts) if size in (n, n * n)]
    return list(dict.fromkeys(of_one_kind + [n for size in sizes for n in counts if size in (2 * n, n * (n + 2))]))


def _readings(origin: ir.Node, facts: Facts) -> Iterator[Reading]:
    """Each distinct guess for the site in which `origin` takes logits, the likeliest first."""
    candidates = _candidates(origin, facts)
    logits = facts.shape(facts.variables(origin)[0])
    tried = set()
    for candidate, n in itertools.product(candidates, stream_counts(logits)):
        for axes in layout.readings(facts.shapes.assumed(candidate) or (), n):
            if not _could_give(logits, axes, n):
                continue
            trace = Trace(facts, _stored_type(candidate, facts))
            x = trace.pull_input(candidate, axes, copies=False)
            inputs = tuple((value, trace.tensors[value].axes) for value in trace.inputs())
            if inputs not in tried:
                tried.add(inputs)
                yield Reading(trace, x)


@functools.lru_cache(maxsize=1024)
def _could_give(logits: tuple[Size, ...], streams: layout.Axes, n: int) -> bool:
    """False if each token would have a number of logits that N streams cannot. Saves tracing most wrong guesses."""
    tokens = layout.size_of(layout.factors_of(streams, layout.Role.TOKEN))
    per_token = sympy.sympify(math.prod(logits)) / tokens
    return not per_token.is_number or per_token in range(1, n * (n + 2) + 1)


def _candidates(origin: ir.Node, facts: Facts) -> list[ir.Value]:
    """The values that could be the streams."""
    return [value for operand in _projected(origin, facts) for value in _before_norm(operand, facts)]


def _projected(origin: ir.Node, facts: Facts) -> list[ir.Value]:
    """The operand of the nearest projection before `origin`, then that of the one before it, if two follow directly."""
    for node in _nodes_before(origin, facts):
        refuse_quantised(node)
        variables = facts.variables(node)
        if node.op_type in CONTRACTIONS and len(variables) > 1:
            raise NoMatchError(_why_not_constant(variables[-1]), node)
        operand = _operand_of_projection(node.outputs[0], facts)
        if operand is not None:
            earlier = _operand_of_projection(operand, facts)
            return [operand] if earlier is None else [operand, earlier]
    raise NoMatchError("takes logits that are not projected from the streams in this graph", origin)


def _why_not_constant(weight: ir.Value) -> str:
    node = weight.producer()
    if node is not None and node.op_type == "DequantizeLinear":
        return f"projects with '{weight.name}', whose quantised parts are not constant; make them initializers only"
    return f"projects with '{weight.name}', which is not a constant; make it an initializer only"


def _nodes_before(origin: ir.Node, facts: Facts) -> Iterator[ir.Node]:
    """The nodes that lead to `origin`, the nearest first. The walk does not go past a projection or a node of ours."""
    pending = facts.variables(origin)
    for value in itertools.islice(pending, _MAX_WALK):
        node = value.producer()
        if node is None or not facts.is_local(node):
            continue
        yield node
        if node.domain != schema.DOMAIN and _operand_of_projection(value, facts) is None:
            pending += [operand for operand in facts.variables(node) if operand not in pending]


def _operand_of_projection(value: ir.Value, facts: Facts) -> ir.Value | None:
    """v, if `value` is `v @ constant` or `(v * constant).sum()`."""
    node = value.producer()
    products = CONTRACTIONS
    if node is not None and node.op_type == "ReduceSum" and node.inputs[0] is not None:
        node = node.inputs[0].producer()
        products = {"Mul"}
    variables = facts.variables(node) if node is not None and node.op_type in products else []
    return variables[0] if len(variables) == 1 else None


def _before_norm(value: ir.Value, facts: Facts) -> list[ir.Value]:
    """The values on the way back from `value` through what could be a norm, the earliest first."""
    path = [value]
    while len(path) < _MAX_CANDIDATES and (node := value.producer()) is not None and facts.is_local(node):
        variables = facts.variables(node)
        is_sum = node.op_type == "Add" and len(variables) > 1
        if node.op_type not in _BETWEEN_STREAMS_AND_PROJECTION or not variables or is_sum:
            break
        # The norm's scale is the operand with more axes of size 1.
        value = min(variables, key=lambda operand: (facts.shapes.assumed(operand) or ()).count(1))
        path.append(value)
    return path[::-1]


def _stored_type(value: ir.Value, facts: Facts) -> ir.DataType | None:
    """The streams' type before they were widened for the gates."""
    for _ in range(_MAX_WALK):
        dtype = facts.shapes.dtype(value)
        node = value.producer()
        if dtype != ir.DataType.FLOAT or node is None or node.op_type not in {*RESHAPES, "Concat"}:
            break
        value = node.inputs[0] or value
    return dtype
