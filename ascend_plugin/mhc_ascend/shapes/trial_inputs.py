"""Generated inputs that a compiled model takes, in a state that it could really be in."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from mhc_ascend.shapes.settling import SettledShapes
from mhc_ascend.shapes.size_range import SizeRange
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.runtime.fixed_length import FixedLength
from mhc_graph_ops.runtime.inputs import DEFAULT_LENGTH, make_inputs, required_inputs
from mhc_graph_ops.runtime.inputs.roles import MASK, TOKEN_INPUTS, cache_outputs, caches, tokens_per_entry
from mhc_graph_ops.runtime.inputs.sizes import InputSizes
from mhc_graph_ops.runtime.inputs.values import input_dtype
from mhc_graph_ops.runtime.runner import Runner

__all__ = ["choose_shapes", "fixed_length_inputs"]

# DeepSeek-V4's window is then full, its coarsest cache has an entry, and the next token completes another.
_FIXED_LENGTH_PAST = 255


def choose_shapes(model: ir.Model, allowed: SettledShapes, tokens: int = DEFAULT_LENGTH) -> dict[str, tuple[int, ...]]:
    """The allowed shapes that are nearest to the usual ones. A language model gets about `tokens`, after a past."""
    inputs = required_inputs(model)
    known = {name: (1,) * len(allowed[name]) for name, value in inputs.items() if value.shape is None}
    usual = InputSizes(inputs, known | _token_and_mask_shapes(model, allowed, tokens), caches(model)).shapes
    return {name: _nearest(allowed[name], usual[name]) for name in inputs}


def _nearest(allowed: list[SizeRange], shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sizes.nearest(size) for sizes, size in zip(allowed, shape, strict=True))


def _token_and_mask_shapes(model: ir.Model, allowed: SettledShapes, tokens: int) -> dict[str, tuple[int, ...]]:
    """The mask covers the past and the new tokens, so their three ranges cannot be chosen from one at a time."""
    name = next((name for name in TOKEN_INPUTS if len(allowed.get(name, ())) > 1), None)
    if name is None or len(allowed.get(MASK, ())) != 2 or not caches(model):
        return {}
    rows, new_sizes, *widths = allowed[name]
    total_sizes = allowed[MASK][1]
    past_sizes, wanted_past = _past_sizes(model, allowed)
    half = tokens if total_sizes.high is None else max(total_sizes.high // 2, 1)
    new = new_sizes.nearest(min(tokens, half))
    total = total_sizes.nearest(past_sizes.nearest(wanted_past) + new)
    past = past_sizes.nearest(total - new)
    new = total - past
    if new < 1 or new_sizes.nearest(new) != new:
        raise MhcError(
            f"No past of {past_sizes} and {new_sizes} new tokens make a mask of {total_sizes}. Correct `input_shapes`."
        )
    batch = rows.nearest(1)
    return {name: (batch, new, *(width.nearest(DEFAULT_LENGTH) for width in widths)), MASK: (batch, total)}


def _past_sizes(model: ir.Model, allowed: SettledShapes) -> tuple[SizeRange, int]:
    """The pasts that every cache has room for, and one that gives each compressed cache two entries."""
    inputs = required_inputs(model)
    growing = [
        (sizes, tokens_per_entry(str(dim)))
        for name in caches(model)
        for dim, sizes in list(zip(inputs[name].shape or (), allowed[name], strict=False))[1:]
        if not isinstance(dim, int)
    ]
    low = max((sizes.low for sizes, rate in growing if rate == 1), default=0)
    high = min((sizes.high * rate for sizes, rate in growing if sizes.high is not None), default=None)
    return SizeRange(low, high), DEFAULT_LENGTH + 2 * max((rate for _, rate in growing), default=1) - 1


def fixed_length_inputs(
    model: ir.Model, runner: Runner, length: FixedLength, tokens: int, seed: int
) -> dict[str, np.ndarray]:
    """Inputs with `tokens` new tokens, and the caches that `runner` has after a random text."""
    inputs = required_inputs(model)
    outputs = cache_outputs(model)
    declared = {name: list(value.shape or ()) for name, value in inputs.items()}

    def feeds(state: dict[str, np.ndarray], width: int, total: int) -> dict[str, np.ndarray]:
        shapes = {name: [dim if isinstance(dim, int) else width for dim in dims] for name, dims in declared.items()}
        given = {name: np.zeros(shapes[name], input_dtype(inputs[name])) for name in outputs} | state
        if MASK in inputs:
            given[MASK] = length.padded_mask(np.ones((shapes[MASK][0], total), np.int64))
        return make_inputs(model, given, shapes, seed + total).arrays

    past = min(_FIXED_LENGTH_PAST, length.max_length - tokens)
    state: dict[str, np.ndarray] = {}
    # Whole chunks, of which the first is padded on the left.
    for total in reversed(range(past, 0, -length.chunk_size)):
        results = runner.run(list(outputs.values()), feeds(state, length.chunk_size, total)) if outputs else []
        state = dict(zip(outputs, results, strict=True))
    return feeds(state, tokens, past + tokens)
