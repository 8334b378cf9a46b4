"""Finds, by their operators alone, the values that could be the gated sum which MhcPost computes."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.fusion.marks import is_unrolled
from mhc_graph_ops.fusion.recognise.streams import viewed_values
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.operations import CONTRACTIONS, VIEWS, describe
from mhc_graph_ops.fusion.symbolic.tracing import blaming
from mhc_graph_ops.ops import schema

__all__ = ["Sum", "Sums", "find_sums"]

_PRODUCTS = CONTRACTIONS | {"Mul"}
_ADDITIONS = {"Add", "Concat", "ReduceMean", "ReduceSum", "Sub", "Sum"}
_KEEP_A_SUM = VIEWS | _ADDITIONS | {"Div", "Einsum", "Mul", "Neg"}
_COPYING = {"Concat", "Expand", "Gather", "Tile"}
_ANY_COUNT = frozenset(range(2, schema.MAX_STREAMS + 1))
_MAX_PRODUCTS = schema.MAX_STREAMS * (schema.MAX_STREAMS + 2)


class Sum(NamedTuple):
    """A value that is a sum of `products`."""

    products: frozenset[ir.Node]
    lengths: frozenset[int]  # of the axes that were summed over on the way
    # Each N for which every product could spread one row over N output streams. A layer's experts, each a gate
    # times a row, have none. This keeps such sums from being traced, which would take quadratic time.
    spreads: frozenset[int] = _ANY_COUNT
    is_stacked: bool = False  # by a Concat, of sums that may each be one output stream

    def stream_counts(self) -> list[int]:
        """Each N for which the mix of N streams, and the write, could be spelled like this."""
        count = len(self.products)
        # 1. `res @ x + post * h_out` sums over an axis of N.
        counts = list(self.lengths) if count > 1 else []
        # 2. `[res, post] @ [x, h_out]` sums over an axis of N + 1.
        counts += [length - 1 for length in self.lengths]
        # 3. A Python loop over the input streams leaves a product for each, and one for the write.
        counts.append(count - 1)
        # 4. A loop over the output streams leaves that many for each, or fewer.
        if self.is_stacked:
            counts += [n for n in sorted(_ANY_COUNT) if count in (2 * n, n * n + 1, n * (n + 1))]
        possible = {n for n in self.spreads if count <= (n * (n + 1) if self.is_stacked else n + 1)}
        return [n for n in dict.fromkeys(counts) if n in possible]


class Sums(NamedTuple):
    """A graph's sums of products, and those of them at which an MhcPost could end. Both are in the graph's order."""

    all: dict[ir.Value, Sum]
    ends: dict[ir.Value, Sum]


def find_sums(graph: ir.Graph, facts: Facts) -> Sums:
    sums = Sums({}, {})
    for node in facts.nodes(graph):
        found = _sum_at(node, sums.all, facts)
        if found is None or len(found.products) > _MAX_PRODUCTS:
            continue
        sums.all.update(dict.fromkeys(node.outputs, found))
        if node.op_type in _ADDITIONS | CONTRACTIONS and found.stream_counts():
            sums.ends[node.outputs[0]] = found
    return sums


def _sum_at(node: ir.Node, earlier: dict[ir.Value, Sum], facts: Facts) -> Sum | None:
    variables = facts.variables(node)
    if not variables or is_unrolled(node):
        return None
    # 1. A product of two variables, such as a gate and a row.
    if node.op_type in _PRODUCTS and len(variables) > 1:
        return Sum(frozenset([node]), _summed_lengths(node, facts), _spreads(node, facts))
    # 2. Sums that are added, rearranged or scaled.
    if node.op_type in _KEEP_A_SUM and all(value in earlier for value in variables):
        parts = [earlier[value] for value in variables]
        products = frozenset().union(*(part.products for part in parts))
        lengths = _summed_lengths(node, facts).union(*(part.lengths for part in parts))
        if node.op_type == "Concat":
            return Sum(products, lengths, is_stacked=True)
        spreads = _ANY_COUNT.intersection(*(part.spreads for part in parts))
        return Sum(products, lengths, spreads, any(part.is_stacked for part in parts))
    # 3. Perhaps the write gate times a constant bias. It may be a term, but does not count as a product.
    if node.op_type in ("Einsum", "MatMul", "Mul"):
        return Sum(frozenset(), frozenset())
    return None


def _spreads(product: ir.Node, facts: Facts) -> frozenset[int]:
    """A Mul spreads a row by broadcasting it along an axis of N, unless it was given copies of the row."""
    shape = facts.shapes.assumed(product.outputs[0])
    if product.op_type != "Mul" or shape is None:
        return _ANY_COUNT
    full = [value for value in facts.variables(product) if facts.shapes.assumed(value) == shape]
    if not full:
        # An axis of N + 1 is that of a product which computes h_in beside the mix.
        return _ANY_COUNT.intersection(size - extra for size in shape if isinstance(size, int) for extra in (0, 1))
    producers = [value.producer() for value in viewed_values(full, facts)]
    return _ANY_COUNT if any(node is not None and node.op_type in _COPYING for node in producers) else frozenset()


def _summed_lengths(node: ir.Node, facts: Facts) -> frozenset[int]:
    """The lengths of the axes that `node` sums over, where they could count streams."""
    if node.op_type not in CONTRACTIONS | {"ReduceMean", "ReduceSum"}:
        return frozenset()
    try:
        with blaming(node):
            operation = describe(node.outputs[0], facts)
            operand_shape = facts.shape(operation.operands[0])
            result_shape = facts.shape(node.outputs[0])
    except NoMatchError:
        return frozenset()
    assert operation.labels is not None
    kept = dict(zip(operation.labels[-1], result_shape, strict=False))
    sizes = (size for label, size in zip(operation.labels[0], operand_shape, strict=False) if kept.get(label, 1) == 1)
    return frozenset(size for size in sizes if isinstance(size, int) and 1 < size <= schema.MAX_STREAMS + 1)
