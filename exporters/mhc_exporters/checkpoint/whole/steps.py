"""One step of generation as a function of tensors: new tokens and the past cache in, logits and the new cache out."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
import transformers
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from transformers.exporters import OnnxConfig, OnnxExporter

from mhc_exporters.export.exporting import DEFAULT_OPSET
from mhc_exporters.export.tracing import trace
from mhc_exporters.families.adapt import exportable, family_of
from mhc_exporters.families.indexing import steps
from mhc_exporters.families.tensor_cache import States, TensorCache
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.progress import progress

__all__ = ["Growth", "Step", "step_class"]

# For each state that grows with the text, by layer and name: its axis, and how many tokens make one entry.
Growth = dict[tuple[str, str], tuple[int, int]]

# A model may bound the past and the new tokens together by its context, which leaves each a little less than that.
_ROOM_FOR_OTHER_LENGTHS = 4


class Step(nn.Module):
    """For a model whose layers keep nothing but keys and values. transformers' own exporter traces it."""

    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.config = model.config.get_text_config()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past_key_values: States
    ) -> dict[str, Any]:
        logits, present, _ = self.advance(input_ids, attention_mask, position_ids, past_key_values)
        lengths = [input_ids.shape[1], attention_mask.shape[1]]
        lengths += [size for layer in past_key_values.values() for state in layer.values() for size in state.shape[1:]]
        # A comparison in Python leaves no mark on the ONNX graph, only a bound on the traced size.
        limit = getattr(self.config, "max_position_embeddings", 2**31) - _ROOM_FOR_OTHER_LENGTHS
        if any(isinstance(size, torch.SymInt) and _is_bounded(size, limit) for size in lengths):
            raise MhcError(
                f"{self.config.model_type} chooses its code path by the length of the text, so one graph would be "
                "wrong for long ones. It cannot be exported."
            )
        return {"logits": logits, "present": present}

    def advance(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: States
    ) -> tuple[Tensor, States, Growth]:
        # Made without the config, the cache keeps every token and no length; the mask applies any sliding window.
        cache = transformers.DynamicCache()
        for index, layer in past.items():
            cache.update(layer["key"], layer["value"], int(index))
        keyword = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        logits = self.model(**inputs, **{keyword: cache}, use_cache=True).logits
        layers: list[Any] = cache.layers
        if not layers:
            raise MhcError(f"{self.config.model_type} does not use transformers' KV cache, so it cannot be exported.")
        present = {str(index): {"key": layer.keys, "value": layer.values} for index, layer in enumerate(layers)}
        return logits, present, {(index, name): (2, 1) for index, layer in present.items() for name in layer}

    @torch.no_grad()
    def describe_cache(self) -> tuple[States, Growth]:
        """The states after one token, which show their names, types and shapes."""
        token = torch.zeros(1, 1, dtype=torch.int64)
        with exportable(self, dynamo=True, route=False):
            return self.advance(token, token + 1, token, {})[1:]

    def trace(self, inputs: dict[str, Any], dynamic_shapes: dict[str, Any], scratch: Path) -> ir.Model:
        config = OnnxConfig(dynamic=True, dynamic_shapes=dynamic_shapes, opset_version=DEFAULT_OPSET, optimize=False)
        module: Any = self  # its annotation asks for a PreTrainedModel, but any module will do
        with progress("Tracing"):
            return OnnxExporter().export_program(module, inputs, config)[0]


def _is_bounded(size: torch.SymInt, limit: int) -> bool:
    return not size.node.expr.is_number and statically_known_true(size <= limit)


class _TensorCacheStep(Step):
    """For models whose caches in transformers cannot be traced. Their own layers run, on a TensorCache."""

    window: int | None = None

    def masks(self, attention_mask: Tensor, length: int) -> dict[str, Tensor]:
        raise NotImplementedError

    def advance(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: States
    ) -> tuple[Tensor, States, Growth]:
        cache = TensorCache(past, attention_mask.shape[1], self.window)
        masks = self.masks(attention_mask, input_ids.shape[1])
        decoder = getattr(self.model.model, "language_model", self.model.model)
        output = decoder(input_ids=input_ids, attention_mask=masks, position_ids=position_ids, cache=cache)
        return self.model.lm_head(output.last_hidden_state), cache.present, cache.growth

    def trace(self, inputs: dict[str, Any], dynamic_shapes: dict[str, Any], scratch: Path) -> ir.Model:
        # Not transformers' exporter: it casts every input to the model's type, and a recurrent state is float32.
        options: dict[str, Any] = {"opset_version": DEFAULT_OPSET, "dynamic_shapes": dynamic_shapes}
        return trace(self, (), scratch, kwargs=inputs, dynamo=True, route=True, **options)


def _last_columns(table: Tensor, count: int) -> Tensor:
    """Unlike a slice, this has a width that the tracer need not reason about."""
    return table.index_select(1, steps(count, table) + (table.shape[1] - count))


def _counts(attention_mask: Tensor) -> Tensor:
    return functional.pad(attention_mask, (1, 0)).cumsum(1)


class _DeepseekV4Step(_TensorCacheStep):
    layer_types = ("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention")

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.window = self.config.sliding_window

    def masks(self, attention_mask: Tensor, length: int) -> dict[str, Tensor]:
        history, dtype = self.config.sliding_window - 1, self.model.get_input_embeddings().weight.dtype
        is_token = _last_columns(functional.pad(attention_mask, (history, 0)), history + length) > 0
        ahead = steps(history + length, is_token) - steps(length, is_token)[:, None]
        is_visible = is_token[:, None, None, :] & ((ahead >= 0) & (ahead <= history))
        return {
            "sliding_attention": (~is_visible).to(dtype) * torch.finfo(dtype).min,
            "compression": _last_columns(_counts(attention_mask), length + 1),
        }


class _Glm5NextStep(_TensorCacheStep):
    layer_types = ("indexed_attention", "linear_attention")

    def masks(self, attention_mask: Tensor, length: int) -> dict[str, Tensor]:
        return {"indexed_attention": _counts(attention_mask), "linear_attention": _last_columns(attention_mask, length)}


def step_class(model: nn.Module) -> type[Step]:
    classes: dict[str | None, type[Step]] = {"deepseek_v4": _DeepseekV4Step, "glm5_next": _Glm5NextStep}
    return classes.get(family_of(model), Step)
