"""A layer of experts in standard operators, with no Loop and no shape that depends on the routing.

The choices are sorted into equal blocks, each for one expert, and all blocks are multiplied at once. With C choices
and E experts a block has ceil(C/E) slots, and min(C, 2E) blocks are always enough. For choices [2,0,2,2] of three
experts, blocks have two slots and belong to experts [0,2,2,spare], and the choices get slots [2,0,3,4].
"""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.passes.experts.layer import Routing

__all__ = ["write"]

_INT64 = ir.DataType.INT64


class _Blocks(NamedTuple):
    owners: ir.Value  # [blocks]: each block's expert
    sources: ir.Value  # [blocks,size]: each slot's token
    slots: ir.Value  # [T,k]: each choice's slot, counted through all blocks


def write(build: Builder, routing: Routing, gate: ir.Value, up: ir.Value, down: ir.Value, limit: float) -> ir.Value:
    """The weights are [E,I,D], [E,I,D] and [E,D,I], of x's type, and so is the result."""
    dtype = routing.x.dtype
    assert dtype is not None and down.shape is not None
    count, hidden, _ = down.shape.numpy()
    blocks = _sort_into_blocks(build, routing.indices, count)

    def project(weights: ir.Value, columns: ir.Value) -> ir.Value:
        return build.add("MatMul", build.add("Gather", weights, blocks.owners), columns)

    # The tokens are transposed to columns, since the weights are far larger.
    columns = build.add("Transpose", build.add("Gather", routing.x, blocks.sources), perm=[0, 2, 1])
    gated = project(gate, columns)
    linear = project(up, columns)
    if math.isfinite(limit):
        highest = build.scalar(limit, dtype)
        gated = build.add("Min", gated, highest)
        linear = build.add("Max", build.add("Min", linear, highest), build.scalar(-limit, dtype))
    inner = build.add("Mul", build.add("Mul", gated, build.add("Sigmoid", gated)), linear)
    results = build.add("Transpose", project(down, inner), perm=[0, 2, 1])

    choices = build.add("Gather", build.add("Reshape", results, build.integers(-1, hidden)), blocks.slots)
    shares = build.add("Unsqueeze", routing.shares, build.integers(2))
    weighted = build.add("Mul", build.cast(choices, ir.DataType.FLOAT), shares)
    return build.cast(build.add("ReduceSum", weighted, build.integers(1), keepdims=0), dtype)


def _sort_into_blocks(build: Builder, indices: ir.Value, count: int) -> _Blocks:
    assert indices.shape is not None
    zero = build.scalar(0)
    one = build.scalar(1)
    first_axis = build.integers(0)
    second_axis = build.integers(1)

    def steps(length: ir.Value) -> ir.Value:
        return build.add("Range", zero, length, one)

    def divide_up(dividend: ir.Value, divisor: ir.Value) -> ir.Value:
        return build.add("Div", build.add("Add", dividend, build.add("Sub", divisor, one)), divisor)

    chosen = build.add("Reshape", indices, build.integers(-1))
    choice_count = build.add("Gather", build.add("Shape", chosen), zero)
    size = build.add("Max", divide_up(choice_count, build.scalar(count)), one)
    block_count = build.add("Min", choice_count, build.scalar(2 * count))

    # Each expert has a queue of choices, which fills as many blocks as it needs.
    chosen_column = build.add("Unsqueeze", chosen, second_axis)
    joins = build.cast(build.add("Equal", chosen_column, steps(build.scalar(count))), _INT64)
    queue_lengths = build.add("GatherElements", build.add("CumSum", joins, zero), chosen_column, axis=1)
    place_in_queue = build.add("Sub", build.add("Squeeze", queue_lengths, second_axis), one)
    blocks_used = divide_up(build.add("ReduceSum", joins, first_axis, keepdims=0), size)
    ends = build.add("CumSum", blocks_used, zero)
    first_block = build.add("Gather", build.add("Sub", ends, blocks_used), chosen)
    slots = build.add("Add", build.add("Mul", first_block, size), place_in_queue)

    # Spare blocks go to the last expert and spare slots to the first token. Nothing reads their results.
    is_past = build.add("GreaterOrEqual", build.add("Unsqueeze", steps(block_count), second_axis), ends)
    owners = build.add("ReduceSum", build.cast(is_past, _INT64), second_axis, keepdims=0)
    owners = build.add("Min", owners, build.scalar(count - 1))
    top_k = build.add("Gather", build.add("Shape", indices), one)
    tokens = build.add("Div", steps(choice_count), top_k)
    spare = build.add("Expand", zero, build.add("Unsqueeze", build.add("Mul", block_count, size), first_axis))
    sources = build.add("ScatterElements", build.declare(spare, [None]), slots, tokens)

    by_block = build.add("Concat", build.integers(-1), build.add("Unsqueeze", size, first_axis), axis=0)
    by_token = build.add("Concat", build.integers(-1), build.add("Unsqueeze", top_k, first_axis), axis=0)
    return _Blocks(
        owners,
        build.declare(build.add("Reshape", sources, by_block), [None, None]),
        build.declare(build.add("Reshape", slots, by_token), indices.shape.dims),
    )
