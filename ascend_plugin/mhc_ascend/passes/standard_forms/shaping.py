"""Rewrites of operators that only move values, or describe their shape."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from mhc_ascend.passes.standard_forms.operands import (
    END,
    add_sizes,
    contents,
    known_contents,
    known_rank,
    rank,
    set_operand,
)
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.editing import is_used


def as_identity(node: ir.Node, build: Builder) -> None:
    node.resize_outputs(1)
    build.replace_anchor([build.add("Identity", node.inputs[0])])


def give_split_sizes(node: ir.Node, build: Builder) -> None:
    """Every part but the last has the size rounded up: 7 in three parts is 3, 3 and 1."""
    del node.attributes["num_outputs"]
    source = node.inputs[0]
    axis = node.attributes.get_int("axis", 0)
    parts = len(node.outputs)
    size = source.shape[axis] if source is not None and source.shape is not None else None
    is_inferred = source is not None and not source.is_graph_output()  # an output's declared size can be stale
    if isinstance(size, int) and is_inferred:
        part = (size + parts - 1) // parts
        sizes = build.integers(*[part] * (parts - 1), size - part * (parts - 1))
    else:
        total = add_sizes(build, source, axis, axis + 1 or END)
        full = build.add("Div", build.add("Add", total, build.integers(parts - 1)), build.integers(parts))
        last = build.add("Sub", total, build.add("Mul", full, build.integers(parts - 1)))
        sizes = build.add("Concat", *[full] * (parts - 1), last, axis=0)
    set_operand(node, 1, sizes)


def needless_parts(node: ir.Node) -> list[ir.Value]:
    """The outputs of a Split that are empty, and that nothing reads."""
    sizes = contents(node, 1)
    if sizes is None or not sizes.any():
        return []
    return [part for part, size in zip(node.outputs, sizes, strict=True) if size == 0 and not is_used(part)]


def drop_needless_parts(node: ir.Node, build: Builder) -> None:
    needless = needless_parts(node)
    kept = {
        part: size for part, size in zip(node.outputs, known_contents(node, 1), strict=True) if part not in needless
    }
    inputs = [node.inputs[0], build.integers(*kept.values())]
    split = build.insert(ir.node("Split", inputs, node.attributes, num_outputs=len(kept), name=node.name))
    results = dict(zip(kept, split.outputs, strict=True))
    for part in needless:
        part.name = ""
    build.replace_anchor([results.get(part, part) for part in node.outputs])


def slice_after_shape(node: ir.Node, build: Builder) -> None:
    start = node.attributes.get_int("start", 0)
    end = node.attributes.get_int("end", END)
    node.attributes.clear()
    if (start, end) != (0, END):
        build.replace_anchor([add_sizes(build, node.inputs[0], start, end)])


def give_permutation(node: ir.Node, build: Builder) -> None:
    axes = range(known_rank(node, 0))
    if axes:
        node.attributes.add(ir.AttrInt64s("perm", axes[::-1]))
    else:
        as_identity(node, build)


def missing_expand_axes(node: ir.Node) -> int | None:
    """How much shorter the target shape is than the input's, if both are known."""
    target = node.inputs[1]
    length = target.shape[0] if target is not None and target.shape else None
    source_rank = rank(node, 0)
    return max(source_rank - length, 0) if isinstance(length, int) and source_rank is not None else None


def lengthen_expand_shape(node: ir.Node, build: Builder) -> None:
    """For an input of rank 3, [5] becomes [1,1,5]."""
    source, target = node.inputs
    missing = missing_expand_axes(node)
    if missing is not None:
        ones = build.integers(*[1] * missing)
    else:
        source_rank = build.add("Shape", build.add("Shape", source))
        count = build.add("Max", build.add("Sub", source_rank, build.add("Shape", target)), build.integers(0))
        ones = build.add("ConstantOfShape", count, value=ir.tensor(np.ones(1, np.int64)))
    set_operand(node, 1, build.add("Concat", ones, target, axis=0))


def pad_every_axis(node: ir.Node, build: Builder) -> None:
    """At rank 3, the pads [a,b] of axis 1 become [0,a,0,0,b,0]."""
    source_rank = known_rank(node, 0)
    axes = known_contents(node, 3).reshape(-1)
    places = np.full((2, source_rank), 2 * len(axes), np.int64)  # of each new pad in the old ones, followed by a zero
    places[:, axes] = np.arange(2 * len(axes)).reshape(2, -1)
    with_zero = build.add("Concat", node.inputs[1], build.integers(0), axis=0)
    node.resize_inputs(3)
    set_operand(node, 1, build.add("Gather", with_zero, build.constant(places.reshape(-1))))
