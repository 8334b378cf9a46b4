"""Shapes for the operators where the library guesses, or gives up too soon. Each rule runs after the library's.

In the examples, p and q are dynamic sizes, and ? is a size of which nothing is known.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence

import onnx_ir as ir

from mhc_graph_ops.analysis.inference.context import MAX_SHAPE_LENGTH, Context, operand, simplified
from mhc_graph_ops.analysis.sizes import Dim

__all__ = ["SHAPE_RULES", "broadcast_inputs"]

_FAR = 2**31 - 1  # exporters write this, or more, for "to the end"


def _dims(value: ir.Value | None) -> list[Dim] | None:
    return None if value is None or value.shape is None else list(value.shape)


def _set_shape(value: ir.Value, dims: Sequence[Dim | None] | None) -> None:
    value.shape = None if dims is None else ir.Shape(dims)


def _forget_sizes(value: ir.Value, axes: Collection[int] | None = None) -> None:
    """Keeps the rank, and the sizes outside `axes` if those are given."""
    if value.shape is not None:
        _set_shape(value, [None if axes is None or axis in axes else dim for axis, dim in enumerate(value.shape)])


def _is_decided_at_run_time(context: Context, node: ir.Node, index: int) -> bool:
    value = operand(node, index)
    return value is not None and context.integers(value) is None


def broadcast_inputs(context: Context, node: ir.Node) -> None:
    """1. Position-wise operators. [p,8] + [q,8] is not [p,8], as p may be 1."""
    shapes = [value.shape.dims for value in node.inputs if value is not None and value.shape is not None]
    is_known = len(shapes) == len(node.inputs)
    _set_shape(node.outputs[0], context.broadcast(shapes) if is_known else None)


def _mat_mul(context: Context, node: ir.Node) -> None:
    """2. MatMul broadcasts its leading axes. [p,2,3] times [q,3,4] has as many matrices as [p] + [q] has numbers."""
    left, right = map(_dims, node.inputs)
    if left is not None and right is not None and min(len(left), len(right)) >= 2:
        _set_shape(node.outputs[0], [*context.broadcast([left[:-2], right[:-2]]), left[-2], right[-1]])


def _einsum(context: Context, node: ir.Node) -> None:
    """3. Einsum broadcasts the axes that share a letter. "i,i->i" on [1] and [q] gives [q], not [1]."""
    if node.outputs[0].shape is None:
        return
    operands, arrow, result = str(node.attributes.get_string("equation")).replace(" ", "").partition("->")
    sizes: dict[str, list[Dim]] = collections.defaultdict(list)
    ellipses: list[Sequence[Dim]] = [[]]
    for term, value in zip(operands.split(","), node.inputs, strict=True):
        dims = _dims(value) or []
        before, _, after = term.partition("...")
        end = len(dims) - len(after)
        ellipses.append(dims[len(before) : end])
        for letter, dim in zip(before + after, dims[: len(before)] + dims[end:], strict=True):
            sizes[letter].append(dim)
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in sizes if len(sizes[letter]) == 1))
    shape: list[Dim] = []
    for letter in result.replace("...", "."):
        shape += context.broadcast(ellipses) if letter == "." else [context.join(sizes[letter])]
    _set_shape(node.outputs[0], shape)


def _spelled_shape(context: Context, value: ir.Value | None) -> list[Dim] | None:
    """The shape that a vector holds, with new symbols if only its length is known."""
    contents = context.contents(value)
    if contents is not None:
        return contents
    dims = _dims(value)
    length = dims[0] if dims else None
    if not isinstance(length, int) or length > MAX_SHAPE_LENGTH:
        return None
    return [context.new_symbolic_dim() for _ in range(length)]


def _expand(context: Context, node: ir.Node) -> None:
    """4. Expand broadcasts both ways. [p,8] expanded to two unknown numbers has 8 columns, but need not have p rows."""
    source = _dims(node.inputs[0])
    target = _spelled_shape(context, node.inputs[1])
    if source is None or target is None:
        node.outputs[0].shape = None
    elif context.contents(node.inputs[1]) is None:
        _set_shape(
            node.outputs[0], [dim if isinstance(dim, int) else None for dim in context.broadcast([source, target])]
        )
    else:
        _set_shape(node.outputs[0], context.broadcast([source, target]))


def _constant_of_shape(context: Context, node: ir.Node) -> None:
    """5. ConstantOfShape of Shape(x) has x's shape. The library only reads a constant."""
    _set_shape(node.outputs[0], _spelled_shape(context, node.inputs[0]))


def _slice(context: Context, node: ir.Node) -> None:
    """6. Slice stops at the ends of an axis. x[:16] of [p] is [?], not [16]."""
    dims = _dims(node.inputs[0])
    result = node.outputs[0]
    if dims is None or len(node.inputs) < 3:  # before opset 10 the bounds were attributes
        return
    starts = context.contents(node.inputs[1])
    ends = context.contents(node.inputs[2])
    axes = context.integers(operand(node, 3))
    if axes is None and operand(node, 3) is None and starts is not None:
        axes = list(range(len(starts)))
    if axes is None:
        _set_shape(result, [None] * len(dims))
        return
    steps = [1] * len(axes) if operand(node, 4) is None else context.integers(node.inputs[4])
    guesses = _dims(result) or dims
    sliced: list[Dim | None] = list(dims)
    for index, axis in enumerate(axes):
        if starts is None or ends is None or steps is None:
            sliced[axis] = None
        else:
            sliced[axis] = _sliced_size(dims[axis], starts[index], ends[index], steps[index], guesses[axis])
    _set_shape(result, sliced)


def _sliced_size(size: Dim, start: Dim, end: Dim, step: int, guess: Dim) -> Dim | None:
    if not isinstance(start, int):
        return None
    if isinstance(end, int):
        if step < 0 and end >= _FAR:
            return None  # ONNX says that this is empty, and onnxruntime takes it for "to the start"
        if isinstance(size, int):
            return len(range(size)[max(start, -size) : end : step])
        is_whole = (start, step) == (0, 1) and end >= _FAR
        is_reversed = step == -1 and (start == -1 or start >= _FAR) and end <= -_FAR
        if is_whole or is_reversed:
            return size
    # The library's expression holds if it cannot go below zero: x[:p] of [p + q] is [p], but x[1:] of [p] is [?].
    is_expression = not isinstance(simplified(guess), int)
    return guess if is_expression and step > 0 and start >= 0 and "-" not in f"{end} {guess}" else None


def _squeeze(context: Context, node: ir.Node) -> None:
    """7. Squeeze without axes removes every axis of size 1. [p,1,8] becomes [p,8] or [8], so even its rank is open."""
    source = node.inputs[0]
    has_axes = operand(node, 1) is not None or "axes" in node.attributes
    is_static = source is not None and source.shape is not None and source.shape.is_static()
    if _is_decided_at_run_time(context, node, 1) or not (has_axes or is_static):
        node.outputs[0].shape = None


def _split(context: Context, node: ir.Node) -> None:
    """8. Split by sizes that come at run time need not be even. [8] split by p and q is [p] and [q], not [4] twice."""
    if not _is_decided_at_run_time(context, node, 1):
        return
    sizes = context.contents(node.inputs[1])
    for index, value in enumerate(node.outputs):
        if value.shape is not None:
            dims: list[Dim | None] = list(value.shape)
            dims[node.attributes.get_int("axis", 0)] = None if sizes is None else sizes[index]
            _set_shape(value, dims)


def _pad(context: Context, node: ir.Node) -> None:
    """9. Pad along axes that come at run time may grow any of them. [2,3] becomes [?,?]."""
    if _is_decided_at_run_time(context, node, 3):
        _forget_sizes(node.outputs[0])


def _sequence_at(context: Context, node: ir.Node) -> None:
    """10. A piece of a split tensor, as torch writes `chunk`. Piece 2 of [p,8] in threes along axis 1 is [p,2]."""
    sequence = node.inputs[0]
    split = None if sequence is None else sequence.producer()
    position = context.integers(node.inputs[1])
    if split is None or split.op_type != "SplitToSequence" or position is None:
        return
    dims = _dims(split.inputs[0])
    if dims is None:
        return
    axis = split.attributes.get_int("axis", 0)
    whole = dims[axis]
    sizes = operand(split, 1)
    contents = context.contents(sizes)
    if sizes is None:
        dims[axis] = 1
        if not split.attributes.get_int("keepdims", 1):
            del dims[axis]
    elif contents is not None and _dims(sizes):
        dims[axis] = contents[position[0]]
    elif contents is not None and isinstance(whole, int) and isinstance(contents[0], int):
        start = range(0, whole, contents[0])[position[0]]
        dims[axis] = min(contents[0], whole - start)
    else:
        dims[axis] = context.new_symbolic_dim()
    _set_shape(node.outputs[0], dims)


def _pool(_: Context, node: ir.Node) -> None:
    """11. With ceil_mode, a last window that would start in the padding is dropped. Whether it does depends on p."""
    for value in node.outputs if node.attributes.get_int("ceil_mode", 0) else ():
        dims = _dims(value) or []
        _forget_sizes(value, [axis for axis in range(2, len(dims)) if not isinstance(dims[axis], int)])


def _causal_conv(_: Context, node: ir.Node) -> None:
    """12. A kernel of 3 with a dilation of 2 keeps a state of 4, not 2. The library knows no dilation."""
    for state in node.outputs[1:]:
        _forget_sizes(state, [2])


def _unique(_: Context, node: ir.Node) -> None:
    """13. Unique along an axis keeps the others. The unique rows of [p,8] are [?,8], not [?]."""
    axis = node.attributes.get_int("axis")
    if axis is not None:
        result = node.outputs[0]
        _set_shape(result, _dims(node.inputs[0]))
        _forget_sizes(result, [axis, axis + len(result.shape or ())])


SHAPE_RULES: dict[str, Callable[[Context, ir.Node], None]] = {
    **dict.fromkeys(("Add", "Div", "Max", "Mean", "Min", "Mod", "Mul", "Pow", "Sub", "Sum"), broadcast_inputs),
    **dict.fromkeys(("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Where"), broadcast_inputs),
    **dict.fromkeys(("And", "BitShift", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Or", "Xor"), broadcast_inputs),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    "CausalConvWithState": _causal_conv,
    "ConstantOfShape": _constant_of_shape,
    "Einsum": _einsum,
    "Expand": _expand,
    "MatMul": _mat_mul,
    "Pad": _pad,
    "SequenceAt": _sequence_at,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "StringConcat": broadcast_inputs,
    "Unique": _unique,
}
