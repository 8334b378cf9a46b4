"""One step of generation as a function of tensors: new tokens and the past cache in, logits and the new cache out."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mhc_exporters.checkpoint.last_logits import keep_last
from mhc_exporters.checkpoint.whole.boundaries import HEAD_INPUT, at_boundaries
from mhc_exporters.checkpoint.whole.padding import Padding, Reordering
from mhc_graph_ops.errors import MhcError

__all__ = ["CachedModel", "States", "refuse_other_layers"]

# By the layer's number, its "key" and "value", each [B,heads,length,D].
States = dict[str, dict[str, Tensor]]

_LAYER_TYPES = ("full_attention", "sliding_attention")
# A model may bound the past and the new tokens together by its context, which leaves each a little less than that.
_ROOM_FOR_OTHER_LENGTHS = 4

# transformers' exporter runs the model before the ONNX export begins, when `keep_last` does nothing. As an operator,
# the call is recorded, and runs during the ONNX export.
_LIBRARY = torch.library.Library("mhc_whole", "DEF")
_LIBRARY.define("keep_last(Tensor hidden) -> Tensor")
_LIBRARY.impl("keep_last", lambda hidden: keep_last(hidden).clone(), "CompositeImplicitAutograd")


def refuse_other_layers(config: Any) -> None:
    for layer_type in sorted(set(getattr(config, "layer_types", None) or ()) - set(_LAYER_TYPES)):
        raise MhcError(
            f"{config.model_type}'s {layer_type} layers cannot be exported with a cache; only "
            f"{', '.join(_LAYER_TYPES)} can. Export it without one, with mhc_onnx.torch.export."
        )


class CachedModel(nn.Module):
    """For a model whose layers keep nothing but keys and values.

    Beside the logits and the cache, it returns the values between the layers.
    """

    def __init__(self, model: Any, padding: Padding) -> None:
        super().__init__()
        self.config = model.config.get_text_config()
        self.model = model
        self.padding = padding

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past_key_values: States
    ) -> dict[str, Any]:
        past_lengths = [state.shape[2] for layer in past_key_values.values() for state in layer.values()]
        order = None
        if self.padding is Padding.REORDERED:
            order = Reordering(attention_mask, past_lengths[0], input_ids.shape[1])
        boundaries: dict[str, Tensor] = {}

        def last_positions(values: Tensor) -> Tensor:
            return torch.ops.mhc_whole.keep_last(order.restore_tokens(values) if order else values)

        def record(name: str, value: Tensor) -> Tensor:
            if name in boundaries or value.shape[:2] != input_ids.shape:  # some models fold the streams into the batch
                return value
            boundaries[name] = value
            # The copy keeps a layer that works in place from changing what was recorded.
            return last_positions(value) if name == HEAD_INPUT else value.clone()

        with at_boundaries(self.model, record):
            if order:
                logits, present = self._run_reordered(order, input_ids, position_ids, past_key_values)
            else:
                logits, present = self._run(input_ids, attention_mask, position_ids, past_key_values)
        if HEAD_INPUT not in boundaries:  # the head is no module of its own
            logits = last_positions(logits)
        self._refuse_branches([input_ids.shape[1], attention_mask.shape[1], *past_lengths])
        return {"logits": logits, "present": present, "boundaries": boundaries}

    @torch.no_grad()
    def describe_cache(self) -> States:
        """The states after one token, which show their types and shapes."""
        token = torch.zeros(1, 1, dtype=torch.int64)
        return self._run(token, token + 1, token, {})[1]

    def _run(
        self, input_ids: Tensor, attention_mask: Tensor, position_ids: Tensor, past: States
    ) -> tuple[Tensor, States]:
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
        return logits, {str(index): {"key": layer.keys, "value": layer.values} for index, layer in enumerate(layers)}

    def _run_reordered(
        self, order: Reordering, input_ids: Tensor, position_ids: Tensor, past: States
    ) -> tuple[Tensor, States]:
        closed_up: States = {}
        for index, layer in past.items():
            closed_up[index] = {name: order.past_state(state) for name, state in layer.items()}
        input_ids = order.new_tokens(input_ids)
        position_ids = order.new_tokens(position_ids)
        logits, present = self._run(input_ids, order.attention_mask, position_ids, closed_up)
        for index, layer in present.items():
            present[index] = {name: order.present_state(past[index][name], state) for name, state in layer.items()}
        return logits, present

    def _refuse_branches(self, lengths: list[Any]) -> None:
        """A comparison in Python leaves no mark on the ONNX graph, only a bound on the traced size."""
        limit = getattr(self.config, "max_position_embeddings", 2**31) - _ROOM_FOR_OTHER_LENGTHS
        if any(isinstance(size, torch.SymInt) and _is_bounded(size, limit) for size in lengths):
            raise MhcError(
                f"{self.config.model_type} chooses its code path by the length of the text, so one graph would be "
                "wrong for long ones. It cannot be exported."
            )


def _is_bounded(size: torch.SymInt, limit: int) -> bool:
    return not size.node.expr.is_number and statically_known_true(size <= limit)
