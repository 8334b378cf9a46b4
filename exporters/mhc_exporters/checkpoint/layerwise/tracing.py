"""Traces the embedding, one layer of each kind, and the head, all without the checkpoint's weights."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from mhc_exporters.checkpoint.layerwise.outline import Outline, filled
from mhc_exporters.checkpoint.layerwise.template import Axes, Template, trace_template
from mhc_exporters.checkpoint.layerwise.traced_modules import TracedEmbedding, TracedHead, TracedLayer
from mhc_exporters.families.adapt import changed_internal, exportable
from mhc_exporters.ops.dynamo_nodes import is_dynamo_export
from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import mhc_nodes
from mhc_graph_ops.progress import progress

__all__ = ["BATCH", "EXPERTS_DOMAIN", "SEQUENCE", "Templates", "trace_parts"]

BATCH = "batch_size"
SEQUENCE = "sequence_length"
EXPERTS_DOMAIN = "ai.mhc.export.experts"

# No size is 0 or 1, or equal to another or to a usual width, so the tracer has no coincidence to rely on.
# Tracing computes nothing, so length is free; this one spans several of the largest groups.
_TRACED_BATCH = 2
_TRACED_LENGTH = 389
_TRACED_PAST = 643
_TOKEN_AXES: Axes = {0: BATCH, 1: SEQUENCE}
_SITES_IN_A_LAYER = 2


@dataclasses.dataclass(frozen=True)
class Templates:
    embedding: Template | None
    layers: dict[str, Template]  # by kind
    head: Template | None


def trace_parts(outline: Outline, scratch: Path) -> Templates:
    first_of_kind = {outline.family.kind(outline.config, index): index for index in reversed(outline.layers)}
    layers = {}
    for number, (kind, index) in enumerate(sorted(first_of_kind.items(), key=lambda item: item[1]), 1):
        with progress(f"Tracing kind of layer {number} of {len(first_of_kind)} ({kind})", announce=True):
            layers[kind] = _trace_layer(outline, index, scratch)
    text = _text(outline, _TRACED_BATCH, _TRACED_LENGTH, 0)
    embedding = None
    if outline.has_embedding:
        traced = TracedEmbedding(_weightless(outline, outline.decoder.embed_tokens), outline.config.hc_mult)
        example = {"input_ids": text["input_ids"]}
        embedding = trace_template(traced.eval(), example, {"input_ids": _TOKEN_AXES}, ["streams"], scratch)
    head = None
    if outline.has_head:
        modules = {name: _weightless(outline, module) for name, module in outline.head_modules.items()}
        example = {"streams": text["streams"]}
        head = trace_template(TracedHead(**modules).eval(), example, {"streams": _TOKEN_AXES}, ["logits"], scratch)
    return Templates(embedding, layers, head)


def _weightless(outline: Outline, module: torch.nn.Module) -> Any:
    """A copy whose weights take no memory: each is one zero, repeated.

    The hyper-connections get random ones instead, since they are tried out before they are traced as our operator.
    """
    generator = torch.Generator().manual_seed(0)

    def make(name: str, weight: Tensor) -> Tensor:
        if "_hc." in name:
            return (torch.randn(weight.shape, generator=generator) / math.sqrt(weight.shape[-1])).to(weight.dtype)
        return torch.zeros((), dtype=weight.dtype).expand(weight.shape)

    return outline.fill(module, make)


def _text(outline: Outline, batch: int, length: int, past: int) -> dict[str, Tensor]:
    return {
        "streams": torch.empty(batch, length, outline.config.hc_mult, outline.config.hidden_size, dtype=outline.dtype),
        "input_ids": torch.zeros(batch, length, dtype=torch.int64),
        "attention_mask": torch.ones(batch, past + length, dtype=torch.int64),
        "position_ids": torch.zeros(batch, length, dtype=torch.int64),
    }


def _example(outline: Outline, index: int, batch: int, length: int, past: int) -> dict[str, Tensor]:
    width = outline.family.selection_width(outline.config, index)
    selected = {} if width is None else {"selected": torch.zeros(batch, length, width, dtype=torch.int64)}
    return _text(outline, batch, length, past) | selected


def _trace_layer(outline: Outline, index: int, scratch: Path) -> Template:
    layer = outline.decoder.layers[index]
    rotary = outline.family.rotary_embedding(outline.decoder)
    # One token on the meta device shows the names, types and shapes of the cache's states.
    described = TracedLayer(outline.family, outline.fill(layer, lambda _, weight: weight), rotary)
    try:
        with torch.no_grad(), torch.device("meta"), exportable(described, dynamo=True, route=False):
            outputs, cache = described.advance(_example(outline, index, 1, 1, 0))
    except (ArithmeticError, IndexError, RuntimeError) as error:
        raise MhcError(
            f"Layer {index} cannot run with the sizes in config.json: {first_line(error)}. Correct them."
        ) from error

    example = _example(outline, index, _TRACED_BATCH, _TRACED_LENGTH, _TRACED_PAST)
    axes = dict.fromkeys(example, _TOKEN_AXES) | {"attention_mask": {0: BATCH, 1: f"total_{SEQUENCE}"}}
    for name, state in cache.present.items():
        shape = [_TRACED_BATCH, *state.shape[1:]]
        axes[f"past.{name}"] = {0: BATCH}
        if name in cache.growth:
            axis, group = cache.growth[name]
            shape[axis] = math.ceil(_TRACED_PAST / group)
            axes[f"past.{name}"][axis] = f"past_{SEQUENCE}" if group == 1 else f"past_groups_of_{group}"
        example[f"past.{name}"] = torch.empty(shape, dtype=state.dtype)

    traced = TracedLayer(outline.family, _weightless(outline, layer), rotary and filled(rotary, {})).eval()
    with _experts_as_placeholder(traced.layer):
        template = trace_template(
            traced, example, axes, [*outputs, *(f"present.{name}" for name in cache.present)], scratch
        )
    found = [node.op_type for node in mhc_nodes(template.model)]
    if found != [schema.PRE_SINKHORN.name, schema.POST.name] * _SITES_IN_A_LAYER:
        raise changed_internal(f"the hyper-connections of {type(layer).__name__} no longer compute our operators")
    return template


@contextlib.contextmanager
def _experts_as_placeholder(layer: Any) -> Iterator[None]:
    """The experts' form depends on how each layer stores them, so it is chosen later.

    Those forms all use SiLU. Experts with another activation are traced as families/experts.py writes them.
    """
    experts = getattr(layer.mlp, "experts", None)
    if experts is None or not _gates_with_silu(experts):
        yield
        return
    with mock.patch.object(experts, "forward", _placeholder):
        yield


def _gates_with_silu(experts: Any) -> bool:
    activation = getattr(experts, "act_fn", torch.nn.functional.silu)
    probe = torch.linspace(-4, 4, 9)
    return torch.allclose(activation(probe), torch.nn.functional.silu(probe))


def _placeholder(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    assert is_dynamo_export(hidden_states)
    inputs = (hidden_states, top_k_index, top_k_weights.float())
    name = f"{EXPERTS_DOMAIN}::Experts"
    return torch.onnx.ops.symbolic(name, inputs, dtype=hidden_states.dtype, shape=hidden_states.shape, version=1)
