"""Speeds up the mixing step that stays after an MhcPre, by letting it work on [N,N,T] in place of [T,N,N].

A runtime vectorises along the last axis. With four gates there, Sinkhorn's 120 small nodes take more than half as long
as both fused nodes together. With the tokens there they take almost no time. The nodes and their order stay the same:
only their axes are renumbered, between a transposition in front and one behind.
"""

from __future__ import annotations

import heapq
import math

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.fusion.marks import is_unrolled
from mhc_graph_ops.fusion.rewrite.sizes import RunTimeSizes
from mhc_graph_ops.fusion.symbolic.facts import Facts, Position
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.editing import remove_unused
from mhc_graph_ops.ops import schema

__all__ = ["move_tokens_last"]

_ELEMENTWISE = {"Abs", "Add", "Cast", "Clip", "Div", "Exp", "Identity", "Log", "Max", "Min", "Mul", "Neg"}
_ELEMENTWISE |= {"Pow", "Reciprocal", "Relu", "Sqrt", "Sub"}
_REDUCTIONS = {"ReduceL1", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceSum"}
_MIN_REDUCTIONS = 4  # fewer do not pay for the two transpositions


def move_tokens_last(logits: ir.Value, facts: Facts) -> None:
    """Does nothing unless `logits` begins a run of nodes, with one result, that each keep to a token's N by N."""
    shape = facts.shapes.of(logits) or ()
    rank = len(shape)
    if rank < 3 or shape[-1] != shape[-2] or shape[-1] not in range(2, schema.MAX_STREAMS + 1):
        return
    nodes = _movable_nodes(logits, rank, facts)
    result = _sole_result(nodes, facts)
    if result is None or facts.shapes.of(result) != shape:
        return
    if sum(node.op_type in _REDUCTIONS for node in nodes) < _MIN_REDUCTIONS:
        return

    tokens = math.prod(shape[:-2])
    build = Builder(nodes[0], facts.names, deferred=True)
    moved = _to_tokens_last(build, logits, facts)
    new_axes = [build.initializer(np.array(axes, np.int64), "axes") for axes in ([0], [1], [0, 1])]
    facts.commit(build)
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value is logits:
                node.replace_input_with(index, moved)
        _renumber_axes(node, rank, new_axes, facts)
        own = facts.shapes.of(node.outputs[0]) or ()
        facts.shapes.annotate(node.outputs[0], facts.dtype(node.outputs[0]), [*own[-2:], tokens])
    remove_unused(new_axes)
    _move_back(result, logits, set(nodes), facts)


def _sole_result(nodes: list[ir.Node], facts: Facts) -> ir.Value | None:
    """The one value of `nodes` that other nodes read, if they are all in this graph and it is not an output."""
    inside = set(nodes)
    values = [node.outputs[0] for node in nodes]
    results = [value for value in values if not inside.issuperset(value.consumers())]
    if len(results) != 1 or any(value.is_graph_output() for value in values):
        return None
    return results[0] if all(map(facts.is_local, results[0].consumers())) else None


def _movable_nodes(logits: ir.Value, rank: int, facts: Facts) -> list[ir.Node]:
    """The nodes that follow from `logits` and single numbers alone, in the graph's order."""
    known = {logits}
    nodes: list[ir.Node] = []
    queued: set[ir.Node] = set()
    pending: list[tuple[Position, ir.Node]] = []

    def queue_readers(value: ir.Value) -> None:
        for node in value.consumers():
            if facts.is_local(node) and node not in queued:
                queued.add(node)
                heapq.heappush(pending, (facts.position(node), node))

    queue_readers(logits)
    while pending:
        _, node = heapq.heappop(pending)
        if _is_movable(node, known, rank, facts):
            nodes.append(node)
            known.add(node.outputs[0])
            queue_readers(node.outputs[0])
    return nodes


def _is_movable(node: ir.Node, known: set[ir.Value], rank: int, facts: Facts) -> bool:
    if node.domain or is_unrolled(node) or any(attribute.is_ref() for attribute in node.attributes.values()):
        return False
    if len(facts.shapes.of(node.outputs[0]) or ()) != rank or facts.shapes.dtype(node.outputs[0]) is None:
        return False
    if node.op_type in _ELEMENTWISE:
        others = [value for value in node.inputs if value is not None and value not in known]
        shapes = [facts.shapes.of(value) for value in others]
        return all(shape in ((), (1,)) for shape in shapes)
    # A softmax gains nothing, as runtimes move its axis last again. It is let in only as the first step.
    if node.op_type in _REDUCTIONS or (node.op_type == "Softmax" and len(known) <= 2):
        axes = _axes(node, rank, facts)
        return node.inputs[0] in known and bool(axes) and set(axes) <= {rank - 2, rank - 1}
    return False


def _axes(node: ir.Node, rank: int, facts: Facts) -> list[int]:
    """Those that a reduction or a softmax works along; none if they are not constant."""
    if node.op_type == "Softmax":
        axes = [node.attributes.get_int("axis", -1)]
    elif len(node.inputs) > 1 and node.inputs[1] is not None:
        axes = facts.shapes.integers(node.inputs[1]) or []
    else:
        axes = list(node.attributes.get_ints("axes", ()))
    return sorted({axis + rank if axis < 0 else axis for axis in axes})


def _renumber_axes(node: ir.Node, rank: int, new_axes: list[ir.Value], facts: Facts) -> None:
    """`new_axes` are constants for the axes [0], [1] and [0, 1]."""
    if node.op_type in _ELEMENTWISE:
        return
    axes = [axis - (rank - 2) for axis in _axes(node, rank, facts)]
    if node.op_type == "Softmax":
        node.attributes["axis"] = ir.AttrInt64("axis", axes[0])
    elif "axes" in node.attributes:
        node.attributes["axes"] = ir.AttrInt64s("axes", axes)
    else:
        old = node.inputs[1]
        node.replace_input_with(1, new_axes[axes[0] if len(axes) == 1 else 2])
        remove_unused([old])


def _to_tokens_last(build: Builder, logits: ir.Value, facts: Facts) -> ir.Value:
    """Transposes them flat. onnxruntime would push a plain Transpose through every node, and so undo all this."""
    *token_sizes, n, _ = facts.shapes.of(logits) or ()
    tokens = math.prod(token_sizes)
    sizes = RunTimeSizes(build, facts, [])
    flat = build.add("Reshape", logits, sizes.shape([-1, n * n]))
    transposed = build.add("Transpose", flat, perm=[1, 0])
    square = build.add("Reshape", transposed, sizes.shape([n, n, -1]))
    for value, shape in ((flat, [tokens, n * n]), (transposed, [n * n, tokens]), (square, [n, n, tokens])):
        facts.shapes.annotate(value, facts.dtype(logits), shape)
    return square


def _move_back(result: ir.Value, logits: ir.Value, inside: set[ir.Node], facts: Facts) -> None:
    """Gives `result` the shape of `logits` again. The new value takes over its name and its readers."""
    shape = facts.shapes.of(logits) or ()
    outside = [use for use in result.uses() if use.node not in inside]
    build = Builder(min((use.node for use in outside), key=facts.position), facts.names, deferred=True)
    transposed = build.add("Transpose", result, perm=[2, 0, 1])
    restored = build.add("Reshape", transposed, RunTimeSizes(build, facts, [logits]).shape(shape), allowzero=1)
    facts.shapes.annotate(transposed, facts.dtype(result), [math.prod(shape[:-2]), *shape[-2:]])
    facts.shapes.annotate(restored, facts.dtype(result), shape)
    facts.commit(build)
    result.name, restored.name = restored.name, result.name
    for node, index in outside:
        node.replace_input_with(index, restored)
