"""Whether our stand-ins still compute what the installed transformers does. It releases weekly, and is not capped."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from mhc_exporters.checkpoint.layerwise.outline import Outline
from mhc_exporters.checkpoint.layerwise.traced_modules import TracedEmbedding, TracedHead, TracedLayer
from mhc_exporters.checkpoint.measures import length_errors
from mhc_exporters.checkpoint.source import PLAIN_CODE
from mhc_exporters.families.adapt import changed_internal, exportable
from mhc_exporters.families.family import Family
from mhc_graph_ops.errors import MhcError, first_line

__all__ = ["blaming_transformers", "require_same_results"]

# The indexers have many heads, so that no two scores tie at zero.
_TINY_SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "q_lora_rank": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "index_n_heads": 32,
    "index_head_dim": 8,
    "pad_token_id": None,
    "swiglu_limit": 1.0,
    "use_cache": False,
}
_TOKENS = 21
_TOLERANCE = 1e-3


@contextlib.contextmanager
def blaming_transformers() -> Iterator[None]:
    """For code that is known to work with the tested release, whatever the checkpoint."""
    try:
        yield
    except MhcError:
        raise
    except (AttributeError, ImportError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise changed_internal(f"{type(error).__name__}: {first_line(error)}") from error


@torch.no_grad()
def require_same_results(outline: Outline) -> None:
    """Runs a tiny model with every kind of layer both ways. That takes a moment, and serves an unchecked export too."""
    with blaming_transformers(), torch.random.fork_rng():
        torch.manual_seed(0)
        config = type(outline.config)(**_TINY_SIZES | outline.family.tiny_sizes)
        decoder = transformers.AutoModel.from_config(config, dtype=torch.float32, **PLAIN_CODE).eval()
        for weight in decoder.parameters():
            weight.normal_(std=0.3)
        input_ids = torch.randint(config.vocab_size, (1, _TOKENS))
        expected = []
        for layer in decoder.layers:
            layer.register_forward_hook(
                lambda _, __, result: expected.append(result[0] if isinstance(result, tuple) else result)
            )
        last = decoder(input_ids=input_ids).last_hidden_state
        for (name, ours), theirs in zip(
            _run_traced_modules(decoder, outline.family, input_ids), [*expected, last], strict=True
        ):
            if not length_errors(ours, theirs).max() <= _TOLERANCE:
                raise changed_internal(f"{config.model_type}'s {name} gives other results")


def _run_traced_modules(decoder: Any, family: Family, input_ids: Tensor) -> Iterator[tuple[str, Tensor]]:
    text = {
        "input_ids": input_ids,
        "attention_mask": torch.ones_like(input_ids),
        "position_ids": torch.arange(_TOKENS)[None],
    }
    flow = TracedEmbedding(decoder.embed_tokens, decoder.config.hc_mult)(text)
    for index, layer in enumerate(decoder.layers):
        traced = TracedLayer(family, layer, family.rotary_embedding(decoder))
        with exportable(traced, dynamo=True, route=True):
            flow, _ = traced.advance(text | {name: value.contiguous() for name, value in flow.items()})
        yield f"layer of the kind '{family.kind(decoder.config, index)}'", flow["streams"]
    same = torch.nn.Linear(decoder.config.hidden_size, decoder.config.hidden_size, bias=False)
    torch.nn.init.eye_(same.weight)
    yield "last norm", TracedHead(decoder.hc_head, decoder.norm, same)(flow)["logits"]
