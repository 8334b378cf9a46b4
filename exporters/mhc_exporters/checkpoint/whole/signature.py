"""The graph's inputs and outputs, under the names that optimum and onnxruntime-genai use."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from mhc_exporters.checkpoint.whole.steps import Step
from mhc_graph_ops.graph.traversal import all_nodes

__all__ = ["trace_step"]

# No size is 0 or 1, or equal to another or to a usual width, so the tracer has no coincidence to rely on.
# Tracing computes nothing, so length is free; this one spans several of the largest groups.
_TRACED_BATCH, _TRACED_LENGTH, _TRACED_PAST = 2, 389, 643

_BATCH, _SEQUENCE, _TOTAL = "batch_size", "sequence_length", "total_sequence_length"

Axes = dict[int, str]


def trace_step(step: Step, scratch: Path) -> ir.Model:
    states, growth = step.describe_cache()
    tokens = torch.zeros(_TRACED_BATCH, _TRACED_LENGTH, dtype=torch.int64)
    mask = torch.ones(_TRACED_BATCH, _TRACED_PAST + _TRACED_LENGTH, dtype=torch.int64)
    example: dict[str, Any] = {"input_ids": tokens, "attention_mask": mask, "position_ids": tokens.clone()}
    inputs = {name: {0: _BATCH, 1: _TOTAL if name == "attention_mask" else _SEQUENCE} for name in example}
    outputs = {"logits": {0: _BATCH, 1: _SEQUENCE}}
    dynamic: dict[str, Any] = {name: _dynamic(axes) for name, axes in inputs.items()}
    example["past_key_values"], dynamic["past_key_values"] = ({index: {} for index in states} for _ in range(2))

    for index, layer in states.items():
        for name, state in layer.items():
            shape, past, present = [_TRACED_BATCH, *state.shape[1:]], {0: _BATCH}, {0: _BATCH}
            if (index, name) in growth:
                axis, group = growth[index, name]
                unit = _SEQUENCE if group == 1 else f"groups_of_{group}"
                shape[axis], past[axis], present[axis] = -(-_TRACED_PAST // group), f"past_{unit}", f"total_{unit}"
            example["past_key_values"][index][name] = state.new_zeros(shape)
            dynamic["past_key_values"][index][name] = _dynamic(past)
            inputs[f"past_key_values.{index}.{name}"], outputs[f"present.{index}.{name}"] = past, present

    model = step.trace(example, dynamic, scratch)
    _name(model, inputs, outputs)
    return model


def _dynamic(axes: Axes) -> dict[int, Any]:
    return dict.fromkeys(axes, torch.export.Dim.DYNAMIC)


def _name(model: ir.Model, inputs: dict[str, Axes], outputs: dict[str, Axes]) -> None:
    graph = model.graph
    ports = [*zip(graph.inputs, inputs.items(), strict=True), *zip(graph.outputs, outputs.items(), strict=True)]
    symbols = {str(_sizes(value)[axis]): new for value, (_, axes) in ports[: len(inputs)] for axis, new in axes.items()}

    def rename(size: Any) -> Any:
        if isinstance(size, int) or size.value is None:
            return size
        return re.sub(r"\b[A-Za-z]\w*", lambda match: symbols.get(match[0], match[0]), size.value)

    for value in (value for node in all_nodes(model) for value in node.outputs if value.shape is not None):
        value.shape = ir.Shape(map(rename, _sizes(value)))
    for value, (name, axes) in ports:
        value.name = name
        value.shape = ir.Shape(axes.get(axis, size) for axis, size in enumerate(_sizes(value)))


def _sizes(value: ir.Value) -> list[Any]:
    return list(value.shape or ())
