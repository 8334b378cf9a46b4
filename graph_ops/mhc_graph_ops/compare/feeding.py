"""The inputs of a comparison, which both sides must be able to take."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io.tensor_files import is_float
from mhc_graph_ops.runtime.inputs import Inputs, InputShapes, make_inputs, required_inputs, takes_shape

__all__ = ["can_take", "fixed_shapes", "for_other", "rounded_for", "two_rows", "untried"]


def fixed_shapes(reference: ir.Model, other: ir.Model) -> InputShapes:
    """The shapes that `other` fixes and the reference can take, as when a model was compiled for one size."""
    ours = required_inputs(reference)
    return {
        name: value.shape.numpy()
        for name, value in required_inputs(other).items()
        if name in ours and value.shape is not None and value.shape.is_static()
        if takes_shape(ours[name], value.shape.numpy())
    }


def two_rows(model: ir.Model, feeds: Inputs) -> InputShapes:
    """The shapes of `feeds`, with 2 on each dynamic axis that got 1, as a batch does."""
    return {
        name: [
            2 if size == 1 and not isinstance(dim, int) else size
            for dim, size in zip(value.shape, feeds.arrays[name].shape, strict=True)
        ]
        for name, value in required_inputs(model).items()
        if value.shape is not None
    }


def can_take(model: ir.Model, feeds: Inputs) -> bool:
    inputs = required_inputs(model)
    return all(takes_shape(inputs[name], array.shape) for name, array in feeds.arrays.items() if name in inputs)


def for_other(feeds: Inputs, other: ir.Model, seed: int) -> Inputs:
    """The reference's inputs in the other model's types, and generated ones for those that only it has."""
    taken = {value.name for value in other.graph.inputs}
    shared = {name: array for name, array in feeds.arrays.items() if name in taken}
    if feeds.arrays and not shared:
        raise MhcError(
            f"The models share no input: one takes {', '.join(feeds.arrays)} and the other "
            f"{', '.join(required_inputs(other))}. Export them with the same input names."
        )
    return make_inputs(other, shared, seed=seed)


def rounded_for(ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Where the two sides' types differ, both get the rounded values."""
    return {
        name: theirs[name].astype(array.dtype, copy=False) if name in theirs and is_float(array.dtype) else array
        for name, array in ours.items()
    }


def untried(steps: list[Mapping[str, np.ndarray]]) -> list[str]:
    """The inputs that no step gave anything but zeros. A model that ignored one of them would pass."""
    return [name for name in steps[0] if not any(feeds[name].any() for feeds in steps if name in feeds)]
