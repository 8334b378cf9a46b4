"""Steps that move, repeat or pick elements."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mhc_graph_ops.fusion.findings import NoMatchError, Progress
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.steps.step import Call, Kind, Step
from mhc_graph_ops.fusion.symbolic.tensors import Tensor, join

__all__ = ["BUILDERS", "RESHAPES"]

RESHAPES = {"Cast", "CastLike", "Dropout", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


def _reshape(call: Call) -> Step:
    dtype = call.facts.shapes.dtype(call.result)
    if dtype is None or dtype.numpy().name not in ("float64", "float32", "float16", "bfloat16"):
        reason = f"rounds to {dtype.name.lower()}" if dtype else "has no known type; add value_info"
        raise NoMatchError(reason, progress=Progress.OPERATOR)
    if call.node.op_type == "Dropout" and call.parameter(2):
        raise NoMatchError("drops values at random; export the model in eval mode")
    shape = call.facts.shape(call.result)
    return Step(Kind.RESHAPE, call.inputs[:1], lambda tensor: tensor.reshape(shape))


def _repeat(call: Call) -> Step:
    shape = call.facts.shape(call.result)
    if shape == call.shape:
        return _reshape(call)
    return Step(Kind.REPEAT, call.inputs[:1], lambda tensor: tensor.repeat(shape))


def _transpose(call: Call) -> Step:
    own = range(len(call.shape))
    order = list(call.attribute("perm", reversed(own)))
    return Step(Kind.VIEW, call.inputs, lambda tensor: tensor.transpose(order), [own, order])


def _take(call: Call, picks: dict[int, Sequence[int]], dropped: Sequence[int] = ()) -> Step:
    def run(tensor: Tensor) -> Tensor:
        for axis, positions in picks.items():
            tensor = tensor.take(axis, positions)
        return tensor.drop(dropped)

    own = range(len(call.shape))
    return Step(Kind.VIEW, call.inputs[:1], run, [own, [axis for axis in own if axis not in dropped]])


def _positions(call: Call, axis: int) -> range:
    if not isinstance(call.shape[axis], int):
        raise NoMatchError("slices an axis whose size is not fixed")
    return range(call.shape[axis])


def _slice(call: Call) -> Step:
    starts, ends, axes, steps = (call.parameter(index) for index in range(1, 5))
    assert starts is not None and ends is not None
    picks: dict[int, Sequence[int]] = {}
    for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis = range(len(call.shape))[i if axes is None else axes[i]]
        step, size = 1 if steps is None else int(steps[i]), call.shape[axis]
        if (start, step) != (0, 1) or end < (size if isinstance(size, int) else 2**31 - 1):
            picks[axis] = _positions(call, axis)[start:end:step]
    return _take(call, picks) if picks else _reshape(call)


def _gather(call: Call) -> Step:
    axis, indices = call.axis(0), call.parameter(1)
    assert indices is not None
    if indices.size > layout.MAX_SMALL:
        raise NoMatchError("gathers more values than a token has gates")
    positions = [_positions(call, axis)[index] for index in indices.flat]
    own, shape = list(range(len(call.shape))), call.facts.shape(call.result)
    labels = [own, [*own[:axis], *[axis] * indices.ndim, *own[axis + 1 :]]]
    return Step(Kind.VIEW, call.inputs[:1], lambda tensor: tensor.take(axis, positions).reshape(shape), labels)


def _piece(positions: range, sizes: Sequence[int] | int, index: int) -> range:
    if isinstance(sizes, int):
        start = range(0, len(positions), sizes)[index]
        return positions[start : start + sizes]
    start = sum(sizes[: range(len(sizes))[index]])
    return positions[start : start + sizes[index]]


def _split(call: Call) -> Step:
    axis, sizes = call.axis(0), call.parameter(1)
    positions = _positions(call, axis)
    even = -(-len(positions) // len(call.node.outputs))
    return _take(call, {axis: _piece(positions, even if sizes is None else sizes.tolist(), call.result.index() or 0)})


def _sequence_at(call: Call) -> Step:
    source, index = call.inputs[0].producer(), call.parameter(1)
    if source is None or index is None or source.op_type != "SplitToSequence" or not call.facts.is_local(source):
        raise NoMatchError("reads a sequence that is not a split tensor")
    split = Call(call.facts, source, call.result)
    axis, sizes = split.axis(0), split.parameter(1)
    piece = _piece(_positions(split, axis), 1 if sizes is None else sizes.tolist(), index.item())
    return _take(split, {axis: piece}, [axis] if sizes is None and not split.flag("keepdims", 1) else [])


def _concat(call: Call) -> Step:
    axis = call.axis(0)
    return Step(Kind.VIEW, call.inputs, lambda *parts: join(parts, axis))


BUILDERS: dict[str, Callable[[Call], Step]] = {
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
