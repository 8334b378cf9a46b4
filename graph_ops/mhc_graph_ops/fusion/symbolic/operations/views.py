"""Operations that move, repeat or pick elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.operations.operation import Kind, NodeReader, Operation
from mhc_graph_ops.fusion.symbolic.tensors import SymbolicTensor, join

__all__ = ["DESCRIBERS", "RESHAPES"]

RESHAPES = {"Cast", "CastLike", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


def _reshape(reader: NodeReader) -> Operation:
    dtype = reader.facts.shapes.dtype(reader.result)
    if dtype is None or dtype.numpy().name not in ("float64", "float32", "float16", "bfloat16"):
        reason = f"rounds to {dtype.name.lower()}" if dtype else "has no known type; add value_info"
        raise NoMatchError(reason, reached=Reached.OPERATOR)
    if reader.node.op_type == "Dropout" and reader.parameter(2):
        raise NoMatchError("drops values at random; export the model in eval mode")
    shape = reader.facts.shape(reader.result)
    return Operation(Kind.RESHAPE, reader.inputs[:1], lambda tensor: tensor.reshape(shape))


def _repeat(reader: NodeReader) -> Operation:
    shape = reader.facts.shape(reader.result)
    if shape == reader.shape:
        return _reshape(reader)
    return Operation(Kind.REPEAT, reader.inputs[:1], lambda tensor: tensor.repeat(shape))


def _transpose(reader: NodeReader) -> Operation:
    own = range(len(reader.shape))
    order = list(reader.attribute("perm", own[::-1]))
    return Operation(Kind.VIEW, reader.inputs, lambda tensor: tensor.transpose(order), [own, order])


def _take(reader: NodeReader, picks: dict[int, Sequence[int]], dropped: Sequence[int] = ()) -> Operation:
    def run(tensor: SymbolicTensor) -> SymbolicTensor:
        for axis, positions in picks.items():
            tensor = tensor.take(axis, positions)
        return tensor.drop(dropped)

    own = range(len(reader.shape))
    return Operation(Kind.VIEW, reader.inputs[:1], run, [own, [axis for axis in own if axis not in dropped]])


def _positions(reader: NodeReader, axis: int) -> range:
    if not isinstance(reader.shape[axis], int):
        raise NoMatchError("slices an axis whose size is not fixed")
    return range(reader.shape[axis])


def _slice(reader: NodeReader) -> Operation:
    starts, ends, axes, steps = (reader.parameter(index) for index in range(1, 5))
    assert starts is not None and ends is not None
    picks: dict[int, Sequence[int]] = {}
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = range(len(reader.shape))[i if axes is None else axes[i]]
        step = 1 if steps is None else int(steps[i])
        size = reader.shape[axis]
        if (start, step) != (0, 1) or end < (size if isinstance(size, int) else 2**31 - 1):
            picks[axis] = _positions(reader, axis)[start:end:step]
    return _take(reader, picks) if picks else _reshape(reader)


def _gather(reader: NodeReader) -> Operation:
    axis = reader.axis(0)
    indices = reader.parameter(1)
    assert indices is not None
    if indices.size > layout.MAX_SMALL:
        raise NoMatchError("gathers more values than a token has gates")
    positions = [_positions(reader, axis)[index] for index in indices.flat]
    own = list(range(len(reader.shape)))
    shape = reader.facts.shape(reader.result)
    labels = [own, [*own[:axis], *[axis] * indices.ndim, *own[axis + 1 :]]]
    return Operation(Kind.VIEW, reader.inputs[:1], lambda tensor: tensor.take(axis, positions).reshape(shape), labels)


def _piece(positions: range, sizes: Sequence[int] | int, index: int) -> range:
    if isinstance(sizes, int):
        start = range(0, len(positions), sizes)[index]
        return positions[start : start + sizes]
    start = sum(sizes[: range(len(sizes))[index]])
    return positions[start : start + sizes[index]]


def _split(reader: NodeReader) -> Operation:
    axis = reader.axis(0)
    sizes = reader.parameter(1)
    positions = _positions(reader, axis)
    even = -(-len(positions) // len(reader.node.outputs))
    return _take(
        reader, {axis: _piece(positions, even if sizes is None else sizes.tolist(), reader.result.index() or 0)}
    )


def _sequence_at(reader: NodeReader) -> Operation:
    source = reader.inputs[0].producer()
    index = reader.parameter(1)
    if source is None or index is None or source.op_type != "SplitToSequence" or not reader.facts.is_local(source):
        raise NoMatchError("reads a sequence that is not a split tensor")
    split = NodeReader(reader.facts, source, reader.result)
    axis = split.axis(0)
    sizes = split.parameter(1)
    piece = _piece(_positions(split, axis), 1 if sizes is None else sizes.tolist(), index.item())
    return _take(split, {axis: piece}, [axis] if sizes is None and not split.flag("keepdims", 1) else [])


def _concat(reader: NodeReader) -> Operation:
    axis = reader.axis(0)
    return Operation(Kind.VIEW, reader.inputs, lambda *parts: join(parts, axis))


DESCRIBERS: dict[str, Callable[[NodeReader], Operation]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "Concat": _concat,
    "Expand": _repeat,
    "Gather": _gather,
    "SequenceAt": _sequence_at,
    "Slice": _slice,
    "Split": _split,
    "Tile": _repeat,
    "Transpose": _transpose,
}
