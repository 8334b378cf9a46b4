"""Rewrites of operators that take indices, or give them."""

from __future__ import annotations

import onnx_ir as ir

from mhc_ascend.passes.standard_forms.operands import (
    END,
    NotKnownError,
    add_copy,
    add_sizes,
    contents,
    known_rank,
    known_size,
    known_type,
    set_operand,
)
from mhc_graph_ops.graph.builder import Builder

_INT64 = ir.DataType.INT64


def cast_indices(node: ir.Node, build: Builder) -> None:
    """Casts the last output to int64. To ONNX that changes nothing, and to GE it restores the declared type."""
    *others, indices = add_copy(build, node.inputs)
    build.replace_anchor([*others, build.add("Cast", indices, to=int(_INT64))])


def search_backwards(node: ir.Node, build: Builder) -> None:
    """For ArgMax and ArgMin. The last match among n values is n - 1 minus the first match in reverse order."""
    x = node.inputs[0]
    axis = node.attributes.get_int("axis", 0)
    backwards = build.add("Slice", x, *(build.integers(number) for number in (-1, -END, axis, -1)))
    (first,) = add_copy(build, [backwards], select_last_index=0)
    last_place = build.add("Sub", _size(build, x, axis), build.scalar(1))
    build.replace_anchor([build.add("Sub", last_place, build.add("Cast", first, to=int(_INT64)))])


def may_have_negative_indices(node: ir.Node) -> bool:
    fixed = contents(node, 1)
    return fixed is None or bool((fixed < 0).any())


def count_from_the_front(node: ir.Node, build: Builder) -> None:
    """Adds the size of its axis to each negative index."""
    data, indices, *_ = node.inputs
    dtype = known_type(node, 1)
    if node.op_type in ("GatherND", "ScatterND"):
        first = node.attributes.get_int("batch_dims", 0)
        sizes = add_sizes(build, data, first, first + known_size(node, 1, -1))
    else:
        axis = node.attributes.get_int("axis", 0)
        sizes = add_sizes(build, data, axis, axis + 1 or END)
    sizes.dtype = _INT64
    is_negative = build.add("Less", indices, build.scalar(0, dtype))
    counted = build.add("Where", is_negative, build.add("Add", indices, build.cast(sizes, dtype)), indices)
    assert indices is not None
    counted.dtype = dtype
    counted.shape = indices.shape
    set_operand(node, 1, counted)


def index_the_batch_too(node: ir.Node, build: Builder) -> None:
    """Puts its own batch position in front of each index: with one batch axis, [[2],[0]] becomes [[0,2],[1,0]]."""
    indices = node.inputs[1]
    index_rank = known_rank(node, 1)
    column_shape = build.add("Concat", add_sizes(build, indices, 0, -1), build.integers(1), axis=0)
    columns = []
    for axis in range(node.attributes.pop("batch_dims").as_int()):
        along_axis = build.integers(*(-1 if other == axis else 1 for other in range(index_rank)))
        positions = build.add("Reshape", _steps(build, _size(build, indices, axis)), along_axis)
        columns.append(build.add("Expand", positions, column_shape))
    set_operand(node, 1, build.add("Concat", *columns, indices, axis=-1))


def scatter_into_rows(node: ir.Node, build: Builder) -> None:
    """ScatterND as ScatterElements. Data [a,b,c] with indices (i,j) is seen as [a*b,c], with row numbers i*b + j."""
    data, indices, updates = node.inputs
    depth = known_size(node, 1, -1)
    if depth < 1:
        raise NotKnownError("an axis that its indices select")
    flat_indices = build.add("Reshape", indices, build.integers(-1, depth))
    row_numbers = build.add("Gather", flat_indices, build.integers(0), axis=1)
    for axis in range(1, depth):
        column = build.add("Gather", flat_indices, build.integers(axis), axis=1)
        row_numbers = build.add("Add", build.add("Mul", row_numbers, _size(build, data, axis)), column)
    rows = build.add("Flatten", data, axis=depth)
    update_rows = build.add("Flatten", updates, axis=known_rank(node, 1) - 1)
    places = build.add("Expand", row_numbers, build.add("Shape", update_rows))
    scattered = build.add("ScatterElements", rows, places, update_rows, reduction=node.attributes["reduction"])
    build.replace_anchor([build.add("Reshape", scattered, build.add("Shape", data), allowzero=1)])


def one_hot_by_comparing(node: ir.Node, build: Builder) -> None:
    indices, depth, values = node.inputs
    new_rank = known_rank(node, 0) + 1
    axis = node.attributes.get_int("axis", -1) % new_rank
    count = build.add("Cast", build.add("Reshape", depth, build.integers(1)), to=int(_INT64))
    count = build.add("Squeeze", count, build.integers(0))
    along_axis = build.integers(*(-1 if other == axis else 1 for other in range(new_rank)))
    places = build.add("Reshape", _steps(build, count), along_axis)
    wanted = build.add("Unsqueeze", build.add("Cast", indices, to=int(_INT64)), build.integers(axis))
    from_front = build.add("Equal", wanted, places)
    from_back = build.add("Equal", wanted, build.add("Sub", places, count))
    is_on = build.add("Cast", build.add("Or", from_front, from_back), to=int(ir.DataType.INT32))
    build.replace_anchor([build.add("Gather", values, is_on)])


def eye_by_comparing(node: ir.Node, build: Builder) -> None:
    x = node.inputs[0]
    dtype = node.attributes.get_int("dtype") or int(known_type(node, 0))
    rows = build.add("Unsqueeze", _steps(build, _size(build, x, 0)), build.integers(1))
    wanted_columns = build.add("Add", rows, build.scalar(node.attributes.get_int("k", 0)))
    is_on = build.add("Equal", wanted_columns, _steps(build, _size(build, x, 1)))
    build.replace_anchor([build.add("Cast", is_on, to=dtype)])


def _size(build: Builder, value: ir.Value | None, axis: int) -> ir.Value:
    return build.add("Squeeze", add_sizes(build, value, axis, axis + 1 or END), build.integers(0))


def _steps(build: Builder, count: ir.Value) -> ir.Value:
    return build.add("Range", build.scalar(0), count, build.scalar(1))
