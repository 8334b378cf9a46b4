"""Guesses, from a site's logits, which value holds its streams and in what layout. Tracing then tests each guess."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir
import sympy

from mhc_graph_ops.analysis.sizes import Size
from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import Atom
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.operations import CONTRACTIONS, RESHAPES, RMS_NORMS, VIEWS
from mhc_graph_ops.fusion.symbolic.tensors import SymbolicTensor
from mhc_graph_ops.fusion.symbolic.tracing import Trace
from mhc_graph_ops.ops import schema

__all__ = ["Reading", "readings"]

_BETWEEN_STREAMS_AND_PROJECTION = (VIEWS - {"Expand", "Tile"}) | RMS_NORMS | {"Add", "Clip", "Div", "Mul"}
_MAX_WALK = 64
_MAX_CANDIDATES = 16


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


def readings(origin: ir.Node, facts: Facts) -> Iterator[Reading]:
    """Each distinct guess for the site in which `origin` takes logits, the likeliest first."""
    logits = facts.shape(facts.variables(origin)[0])
    tried = set()
    for candidate, n in itertools.product(_candidates(origin, facts), _stream_counts(logits)):
        for axes in layout.readings(facts.shapes.assumed(candidate) or (), n):
            if not _could_give(logits, axes, n):
                continue
            trace = Trace(facts, _stored_type(candidate, facts))
            x = trace.pull_input(candidate, axes, copies=False)
            inputs = tuple((value, trace.tensors[value].axes) for value in trace.inputs())
            if inputs not in tried:
                tried.add(inputs)
                yield Reading(trace, x)


def _stream_counts(logits: tuple[Size, ...]) -> list[int]:
    """Each N for which an axis of the logits has the size N or N * N."""
    sizes = [size for size in reversed(logits) if isinstance(size, int) and size > 0]
    counts = (n for size in sizes for n in (size, math.isqrt(size)) if size in (n, n * n))
    return [n for n in dict.fromkeys(counts) if 2 <= n <= schema.MAX_STREAMS]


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
    pending = facts.variables(origin)
    for value in itertools.islice(pending, _MAX_WALK):
        node = value.producer()
        if node is None or not facts.is_local(node):
            continue
        variables = facts.variables(node)
        if node.op_type in CONTRACTIONS and len(variables) > 1:
            reason = f"projects with '{variables[-1].name}', which is not a constant; make it an initializer only"
            raise NoMatchError(reason, node)
        operand = _operand_of_projection(value, facts)
        if operand is not None:
            earlier = _operand_of_projection(operand, facts)
            return [operand] if earlier is None else [operand, earlier]
        pending += [operand for operand in variables if operand not in pending]
    raise NoMatchError("takes logits that are not projected from the streams in this graph", origin)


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
