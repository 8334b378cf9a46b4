"""Accounting for the tensors that the export leaves out. Each has a known reason, or the export is refused."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable
from typing import Any

import onnx_ir as ir

from mhc_exporters.checkpoint.source import Checkpoint
from mhc_exporters.checkpoint.whole.loading import Loaded
from mhc_graph_ops.errors import MhcError

__all__ = ["count_left_over", "count_unread"]

_IGNORABLE = "declared ignorable by the model's code"
_KNOWN_PARTS = {
    "multi-token prediction": r"(^|\.)mtp[._]",
    "vision tower": r"(^|\.)(visual|vision_tower|vision_model|embed_vision|multi_modal_projector)\.",
    "audio tower": r"(^|\.)(audio_tower|embed_audio)\.",
    "cross-attention": r"\.(encoder_attn|encoder_attn_layer_norm|crossattention|ln_cross_attn)\.",
    # Older releases of transformers stored these constants.
    _IGNORABLE: r"\.(rotary_emb\.inv_freq|masked_bias)$",
}
_LAYER_NUMBER = re.compile(r"(?:^|\.)(?:layers?|h|blocks)\.(\d+)\.")
_NAMES_SHOWN = 3


def count_left_over(checkpoint: Checkpoint, loaded: Loaded) -> collections.Counter[str]:
    """By reason, the tensors that did not become weights of their own in the model."""
    model = loaded.model
    if unknown := [name for name in loaded.unexpected if _reason(name, model) is None]:
        remedy = "Remove them if they are not needed, or export the model from Python, with mhc_onnx.torch.export."
        if getattr(checkpoint.config, "auto_map", None) and not checkpoint.trust_remote_code:
            remedy = "It comes with Python code of its own. Read that code, then trust it with trust_remote_code."
        raise MhcError(
            f"'{checkpoint.source}' has tensors that {type(model).__name__} has no place for, so the export would be "
            f"another model: {_some(unknown)}. {remedy}"
        )
    counts = collections.Counter(_reason(name, model) or _IGNORABLE for name in loaded.left_over)
    # A checkpoint may name its tensors with or without the base model's prefix.
    prefix = f"{model.base_model_prefix}."
    stored = {name.removeprefix(prefix) for name in checkpoint.shards.names}
    for names in _names_by_weight(model):
        copies = sum(name.removeprefix(prefix) in stored for name in names) - 1
        counts.update(["copy of a tied weight"] * copies)
    return counts


def count_unread(checkpoint: Checkpoint, model: Any, graph: ir.Model) -> collections.Counter[str]:
    """By reason, the model's weights that `graph`, just traced from a CachedModel, does not read."""
    read = {name.removeprefix("model.") for name, value in graph.graph.initializers.items() if value.uses()}
    unread = [names[0] for names in _names_by_weight(model) if read.isdisjoint(names)]
    if unknown := [name for name in unread if _reason(name, model) is None]:
        raise MhcError(
            f"'{checkpoint.source}' has weights that {type(model).__name__} loads but does not use for its logits: "
            f"{_some(unknown)}. Check that config.json turns them on, or remove them from the model."
        )
    return collections.Counter(str(_reason(name, model)) for name in unread)


def _names_by_weight(model: Any) -> Iterable[list[str]]:
    """Tied weights are one tensor with several names."""
    names = collections.defaultdict(list)
    for name, weight in model.state_dict(keep_vars=True).items():
        names[id(weight)].append(name)
    return names.values()


def _reason(name: str, model: Any) -> str | None:
    for reason, pattern in _KNOWN_PARTS.items():
        if re.search(pattern, name):
            return reason
    layer = _LAYER_NUMBER.search(name)
    if layer and int(layer[1]) >= model.config.get_text_config().num_hidden_layers:
        return "layers beyond num_hidden_layers"
    return None


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"
