"""Tracing a step with transformers' exporter, under the names that optimum and onnxruntime-genai use."""

from __future__ import annotations

import re
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from transformers.exporters import OnnxConfig, OnnxExporter

from mhc_exporters.checkpoint.whole.boundaries import part_ending_at
from mhc_exporters.checkpoint.whole.cached_model import CachedModel
from mhc_exporters.checkpoint.whole.padding import Padding, padding_of
from mhc_exporters.export.exporting import DEFAULT_OPSET
from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.garbage_collection import collecting_rarely
from mhc_graph_ops.graph.editing import remove_unused
from mhc_graph_ops.graph.traversal import all_nodes

__all__ = ["drop_boundary_outputs", "trace_model"]

# No size is 0 or 1, or equal to another or to a usual width, so the tracer has no coincidence to rely on.
_TRACED_BATCH = 2
_TRACED_LENGTH = 389
_TRACED_PAST = 643

# The names of a tensor's dynamic axes.
Axes = dict[int, str]

_BY_TOKEN = {0: "batch_size", 1: "sequence_length"}
_MASK = {0: "batch_size", 1: "total_sequence_length"}
_PAST = {0: "batch_size", 2: "past_sequence_length"}
_PRESENT = {0: "batch_size", 2: "total_sequence_length"}


def trace_model(model: Any) -> tuple[ir.Model, Padding]:
    """The values between the layers are outputs too, so that they keep their names through the optimiser."""
    try:
        padding = padding_of(model)
        with collecting_rarely():
            return _trace(CachedModel(model, padding).eval()), padding
    except Exception as error:  # the model's own code may raise anything
        cause: BaseException = error
        while not isinstance(cause, MhcError) and cause.__cause__ is not None:
            cause = cause.__cause__
        if isinstance(cause, MhcError):
            raise cause from None
        raise MhcError(
            f"{model.config.model_type} cannot be traced with a cache: {first_line(cause)}. "
            "Export it from Python, with mhc_onnx.torch.export."
        ) from error


def drop_boundary_outputs(model: ir.Model) -> None:
    """They stay in the graph as ordinary values, which the check finds by name."""
    boundaries = [value for value in model.graph.outputs if part_ending_at(value.name)]
    for value in boundaries:
        model.graph.outputs.remove(value)
    remove_unused(boundaries)


def _trace(cached_model: CachedModel) -> ir.Model:
    tokens = torch.zeros(_TRACED_BATCH, _TRACED_LENGTH, dtype=torch.int64)
    mask = torch.ones(_TRACED_BATCH, _TRACED_PAST + _TRACED_LENGTH, dtype=torch.int64)
    example: dict[str, Any] = {"input_ids": tokens, "attention_mask": mask, "position_ids": tokens.clone()}
    inputs = {"input_ids": _BY_TOKEN, "attention_mask": _MASK, "position_ids": _BY_TOKEN}
    outputs = {"logits": _BY_TOKEN}
    dynamic: dict[str, Any] = {name: _dynamic(axes) for name, axes in inputs.items()}

    past = example["past_key_values"] = cached_model.describe_cache()
    dynamic["past_key_values"] = {index: {name: _dynamic(_PAST) for name in layer} for index, layer in past.items()}
    for index, layer in past.items():
        for name, state in layer.items():
            layer[name] = state.new_zeros(_TRACED_BATCH, state.shape[1], _TRACED_PAST, *state.shape[3:])
            inputs[f"past_key_values.{index}.{name}"] = _PAST
            outputs[f"present.{index}.{name}"] = _PRESENT

    config = OnnxConfig(dynamic=True, dynamic_shapes=dynamic, opset_version=DEFAULT_OPSET, optimize=False)
    module: Any = cached_model  # the annotation asks for a PreTrainedModel, but any module will do
    model = OnnxExporter().export_program(module, example, config)[0]
    for value in model.graph.outputs[len(outputs) :]:
        outputs[str(value.name).removeprefix("boundaries.")] = _BY_TOKEN
    _name(model, inputs, outputs)
    RemoveUnusedNodesPass()(model)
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
