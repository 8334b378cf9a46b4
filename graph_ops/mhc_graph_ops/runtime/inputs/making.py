"""Completing the inputs that a user gave, with a cache that the model itself has filled."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io.tensor_files import convert
from mhc_graph_ops.ops.schema import format_shape
from mhc_graph_ops.runtime.inputs.roles import MASK, TOKEN_INPUTS, cache_outputs, caches, required_inputs
from mhc_graph_ops.runtime.inputs.sizes import InputShapes, InputSizes
from mhc_graph_ops.runtime.inputs.values import generate, input_dtype
from mhc_graph_ops.runtime.runner import Runner
from mhc_graph_ops.runtime.session import Session

__all__ = ["MAX_GENERATED_BYTES", "Inputs", "make_inputs"]

MAX_GENERATED_BYTES = 4 * 2**30

_PAST_TOKENS_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class Inputs:
    arrays: dict[str, np.ndarray]  # in the model's order
    generated: list[str]
    axes: dict[str, int]  # the size that each dynamic axis got
    past: int = 0  # tokens in the cache


def make_inputs(
    model: ir.Model,
    given: Mapping[str, np.ndarray] | None = None,
    shapes: InputShapes | None = None,
    seed: int = 0,
    runner: Runner | None = None,
) -> Inputs:
    """The `given` arrays in the model's types, and generated ones for its other inputs.

    Dynamic axes follow `given` and `shapes`. Otherwise a batch is 1, a cache is empty and any other axis is 16.
    A cache that is not empty is filled by running the model, on `runner` if it is already open.
    """
    given = dict(given or {})
    shapes = dict(shapes or {})
    _check_request(model, given, shapes, seed)
    values = {
        value.name or "": value for value in model.graph.inputs if value.name in given or not value.is_initializer()
    }
    sizes = InputSizes(values, shapes | {name: np.shape(array) for name, array in given.items()}, caches(model))
    generated = [name for name in values if name not in given]
    _check_size({name: (sizes.shapes[name], input_dtype(values[name])) for name in generated})

    arrays = {name: convert(np.asarray(given[name]), input_dtype(values[name]), f"Input '{name}'") for name in given}
    if MASK in generated:
        arrays[MASK] = generate(values[MASK], sizes, None, seed)
    wanted = [name for name in cache_outputs(model) if name in generated]
    if wanted and sizes.past:
        filled = _fill_caches(model, sizes, arrays.get(MASK), seed, runner)
        arrays |= {name: filled[name] for name in wanted if name in filled}
    else:
        arrays |= {name: np.zeros(sizes.shapes[name], input_dtype(values[name])) for name in wanted}
    for name in generated:
        if name not in arrays:
            arrays[name] = generate(values[name], sizes, arrays.get(MASK), seed)
    return Inputs({name: arrays[name] for name in values}, generated, sizes.axes, sizes.past)


def _check_request(model: ir.Model, given: Mapping[str, np.ndarray], shapes: InputShapes, seed: int) -> None:
    if seed < 0:
        raise MhcError(f"The seed is {seed}; it must not be negative.")
    for name in sorted({*given, *shapes} - {value.name for value in model.graph.inputs}):
        raise MhcError(f"The model has no input '{name}'. Its inputs are: {', '.join(required_inputs(model))}.")
    for name in sorted(set(shapes).difference(given, required_inputs(model))):
        raise MhcError(f"Input '{name}' has a default, and is not generated. Give its values, or leave out its shape.")
    for name in set(given) & set(shapes):
        if tuple(shapes[name]) != np.shape(given[name]):
            raise MhcError(
                f"Input '{name}' is given with shape {format_shape(np.shape(given[name]))} and asked to have "
                f"{format_shape(shapes[name])}. Leave out one of the two."
            )


def _check_size(wanted: Mapping[str, tuple[tuple[int, ...], np.dtype]]) -> None:
    # An empty axis counts as 1, since the other axes of an empty array must not overflow either.
    sizes = {name: math.prod(max(n, 1) for n in shape) * dtype.itemsize for name, (shape, dtype) in wanted.items()}
    if sum(sizes.values()) > MAX_GENERATED_BYTES:
        largest = max(sizes, key=lambda name: sizes[name])
        raise MhcError(
            f"Generated inputs are limited to {MAX_GENERATED_BYTES // 2**30} GiB in all, and '{largest}' alone has "
            f"shape {format_shape(wanted[largest][0])}. Choose smaller `input_shapes`, or give the inputs as files."
        )


def _fill_caches(
    model: ir.Model, sizes: InputSizes, mask: np.ndarray | None, seed: int, runner: Runner | None
) -> dict[str, np.ndarray]:
    """The caches after `sizes.past` random tokens. There are none if the model's sizes allow no such run."""
    inputs = required_inputs(model)
    outputs = cache_outputs(model)
    tokens = [name for name in TOKEN_INPUTS if name in inputs]
    if not tokens or not all(_has_dynamic_length(inputs[name]) for name in (*tokens, MASK) if name in inputs):
        return {}
    if runner is None:
        runner = Session(model, distributed=False)
    state: dict[str, np.ndarray] = {}
    for start in range(0, sizes.past, _PAST_TOKENS_AT_ONCE):
        stop = min(start + _PAST_TOKENS_AT_ONCE, sizes.past)
        shapes = {name: (sizes.shapes[name][0], stop - start, *sizes.shapes[name][2:]) for name in tokens}
        given = state | ({MASK: mask[:, :stop]} if mask is not None and mask.ndim == 2 else {})
        feeds = make_inputs(model, given, shapes, seed + stop, runner).arrays
        state = dict(zip(outputs, runner.run(list(outputs.values()), feeds), strict=True))
    # Padding that attends to nothing can leave NaN behind, where the mask will hide it.
    return {
        name: np.where(np.isfinite(array), array, np.zeros((), array.dtype))
        for name, array in state.items()
        if array.shape == sizes.shapes[name]
    }


def _has_dynamic_length(value: ir.Value) -> bool:
    return value.shape is None or (len(value.shape) > 1 and not isinstance(value.shape[1], int))
