"""The steps of decoding that follow a prompt. A prompt alone leaves a cache unread."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from mhc_graph_ops.runtime.inputs.making import Inputs, make_inputs
from mhc_graph_ops.runtime.inputs.roles import (
    MASK,
    TOKEN_INPUTS,
    cache_outputs,
    caches,
    required_inputs,
    tokens_per_entry,
)
from mhc_graph_ops.runtime.inputs.sizes import DEFAULT_LENGTH, takes_shape
from mhc_graph_ops.runtime.runner import Runner

__all__ = ["continuations"]

_NEW_TOKENS = {"decoding one token": 1, "continuing with several tokens": 4}
_PADDING = 3


def continuations(model: ir.Model, prompt: Inputs, seed: int, runner: Runner) -> dict[str, Inputs]:
    """Inputs with a filled cache, by description, if `prompt` was generated with an empty one."""
    names = caches(model)
    inputs = required_inputs(model)
    tokens = [name for name in TOKEN_INPUTS if name in inputs and prompt.arrays[name].ndim > 1]
    if prompt.past or not names or not set(names) <= set(prompt.generated):
        return {}
    if not tokens or any(_is_fixed(inputs[name], axis=1) for name in (*tokens, MASK) if name in inputs):
        return _next_step(model, prompt, seed, runner)
    past = _past_length(model)
    steps = {}
    for description, count in _NEW_TOKENS.items():
        shapes = {name: (prompt.arrays[name].shape[0], count, *prompt.arrays[name].shape[2:]) for name in tokens}
        shapes |= _shapes_with_past(model, prompt, past, count)
        step = make_inputs(model, None, shapes, seed, runner)
        if not step.past:  # no axis grows, as in a recurrent model without a mask
            return _next_step(model, prompt, seed, runner)
        steps[description] = step
    return steps


def _is_fixed(value: ir.Value, axis: int) -> bool:
    return value.shape is not None and len(value.shape) > axis and isinstance(value.shape[axis], int)


def _past_length(model: ir.Model) -> int:
    """Long enough that every compressed cache has an entry, and that the next token completes another."""
    inputs = required_inputs(model)
    group = max(tokens_per_entry(str(dim)) for name in caches(model) for dim in inputs[name].shape or [""])
    return _PADDING + max(DEFAULT_LENGTH, 2 * group) - 1


def _shapes_with_past(model: ir.Model, prompt: Inputs, past: int, count: int) -> dict[str, tuple[int, ...]]:
    """The mask's length sets the past. Without a mask, the axes that were empty do."""
    if MASK in prompt.arrays and prompt.arrays[MASK].ndim == 2:
        return {MASK: (len(prompt.arrays[MASK]), past + count)}
    plain = [name for name in caches(model) if "groups_of" not in str(required_inputs(model)[name].shape)]
    return {name: tuple(size or past for size in prompt.arrays[name].shape) for name in plain}


def _next_step(model: ir.Model, prompt: Inputs, seed: int, runner: Runner) -> dict[str, Inputs]:
    """For a model whose sizes are fixed: as many tokens again, on the state that the prompt left."""
    outputs = cache_outputs(model)
    if not outputs:
        return {}
    state = dict(zip(outputs, runner.run(list(outputs.values()), prompt.arrays), strict=True))
    inputs = required_inputs(model)
    if not all(takes_shape(inputs[name], array.shape) for name, array in state.items()):
        return {}
    shapes = {name: prompt.arrays[name].shape for name in TOKEN_INPUTS if name in inputs}
    for name, array in prompt.arrays.items():
        if "position" in name and array.dtype.kind in "iu" and array.size:
            state[name] = array + (array.max() + 1 - array.min())
    return {"the next step": dataclasses.replace(make_inputs(model, state, shapes, seed + 1), generated=list(inputs))}
