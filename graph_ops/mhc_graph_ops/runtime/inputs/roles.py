"""What each input of a language model is for, going by the names that exporters give them."""

from __future__ import annotations

import re

import onnx_ir as ir

__all__ = ["MASK", "TOKEN_INPUTS", "cache_outputs", "caches", "required_inputs", "tokens_per_entry"]

MASK = "attention_mask"
TOKEN_INPUTS = ("input_ids", "inputs_embeds", "input_streams")

_PAST = re.compile(r"^(past_key_values|past|cache)")
_PRESENT = re.compile(r"^(present_key_values|present|new_cache)")


def required_inputs(model: ir.Model) -> dict[str, ir.Value]:
    return {value.name or "": value for value in model.graph.inputs if not value.is_initializer()}


def cache_outputs(model: ir.Model) -> dict[str, str]:
    """For each cache that has one, the output to feed back: present.0.key for past_key_values.0.key."""
    names = (value.name or "" for value in model.graph.outputs)
    by_ending = {_PRESENT.sub("", name): name for name in names if _PRESENT.match(name)}
    endings = {name: _PAST.sub("", name) for name in required_inputs(model) if _PAST.match(name)}
    return {name: by_ending[ending] for name, ending in endings.items() if ending in by_ending}


def caches(model: ir.Model) -> list[str]:
    """A name alone does not make a cache: `past_values` is the main input of a model of time series."""
    inputs = required_inputs(model)
    if not any(name in inputs for name in TOKEN_INPUTS):
        return list(cache_outputs(model))
    return [name for name in inputs if _PAST.match(name) and "position" not in name and "length" not in name]


def tokens_per_entry(axis_name: str) -> int:
    """`mhc-onnx export` names the axis of a compressed cache past_groups_of_4, say."""
    match = re.search(r"groups_of_([1-9]\d{0,8})$", axis_name)
    return int(match[1]) if match else 1
