"""transformers' own code in float32, with the checkpoint's weights, a layer at a time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from mhc_exporters import compat
from mhc_exporters.checkpoint.layerwise.outline import Outline, filled
from mhc_exporters.checkpoint.layerwise.weights import Weights
from mhc_exporters.checkpoint.reference_weights import ReferenceReader, read_reference

__all__ = ["Reference", "Substitute"]

_ROWS_AT_ONCE = 4096


class Substitute(nn.Module):
    """Takes a module's place. It notes how it was called, and returns `result` or else its first argument."""

    def __init__(self, result: Tensor | None = None, is_pair: bool = False) -> None:
        super().__init__()
        self.result = result
        self.is_pair = is_pair

    def forward(self, first: Tensor, **options: Any) -> Any:
        self.first = first
        self.options = options
        result = first if self.result is None else self.result
        return (result, None) if self.is_pair else result


class Reference:
    def __init__(self, outline: Outline, weights: Weights) -> None:
        self._outline = outline
        self._weights = weights

    def layer(self, index: int) -> Any:
        """A layer whose experts are read from the checkpoint as they are needed."""
        original = self._outline.decoder.layers[index]
        layer = self._outline.fill(original, lambda name, like: like if _is_experts(name) else self._read(name, like))
        for name, like in self._outline.weights_of(original).items():
            if _is_experts(name):
                attribute = name.rpartition(".")[2]
                delattr(layer.mlp.experts, attribute)
                setattr(layer.mlp.experts, attribute, _Experts(self._weights, name, like.shape))
        return layer

    def start(self, input_ids: Tensor) -> tuple[Tensor, list[dict[str, Any]]]:
        """The first layer's streams, and the masks and other options with which the model calls each layer."""
        decoder = self._decoder(input_ids, None)
        decoder(input_ids=input_ids, use_cache=False)
        return decoder.layers[0].first, [layer.options for layer in decoder.layers]

    def logits(self, streams: Tensor) -> Tensor:
        """What the model makes of the last layer's streams."""
        input_ids = torch.zeros(streams.shape[:2], dtype=torch.int64)
        decoder = self._decoder(input_ids, streams)
        hidden = decoder(input_ids=input_ids, use_cache=False).last_hidden_state
        table = self._table(self._outline.model.lm_head)
        return torch.cat([hidden @ rows.to(self._outline.dtype).float().T for rows in table.split(_ROWS_AT_ONCE)], 2)

    def _decoder(self, input_ids: Tensor, last_streams: Tensor | None) -> Any:
        """The decoder with a substitute for each layer. It has its head only if there are `last_streams` for it."""
        outline = self._outline
        decoder = compat.shallow_copy(outline.decoder)
        if outline.has_embedding and last_streams is None:
            embeddings = self._table(outline.decoder.embed_tokens)[input_ids].to(outline.dtype).float()
        else:
            embeddings = torch.zeros(*input_ids.shape, outline.config.hidden_size)
        decoder.embed_tokens = Substitute(embeddings)
        decoder.layers = nn.ModuleList(
            Substitute(last_streams, outline.family.layers_return_pairs) for _ in decoder.layers
        )
        for name in ("hc_head", "norm"):
            module = Substitute() if last_streams is None else outline.fill(getattr(decoder, name), self._read)
            setattr(decoder, name, module)
        if (rotary := outline.family.rotary_embedding(decoder)) is not None:
            decoder.rotary_emb = filled(rotary, {})
        return decoder

    def _table(self, module: nn.Module) -> Tensor:
        (name,) = self._weights.names(f"{self._outline.name_of(module)}.weight")
        return read_reference(self._weights.shards, name)

    def _read(self, weight: str, like: Tensor) -> Tensor:
        """Rounded to the weight's type in the model, as loading would."""
        parts = [read_reference(self._weights.shards, name) for name in self._weights.names(weight)]
        whole = (parts[0] if len(parts) == 1 else torch.cat(parts)).to(like.dtype)
        return whole.float() if like.is_floating_point() else whole


def _is_experts(name: str) -> bool:
    return ".experts." in name


class _Experts:
    """Stands for a weight [experts,out,in], which transformers indexes one expert at a time."""

    def __init__(self, weights: Weights, weight: str, shape: torch.Size) -> None:
        self._reader = ReferenceReader(weights.shards)
        self._names = weights.names(weight)
        self._is_one_stack = len(weights.stored(weight)[0].shape) == len(shape)
        self._count = shape[0]
        self._matrix = torch.empty(shape[1:])

    def __getitem__(self, expert: Tensor) -> Tensor:
        """The result lasts until the next call."""
        if self._is_one_stack:
            return self._reader.read(self._names[0], int(expert), out=self._matrix)
        each = len(self._names) // self._count
        for name, rows in zip(self._names[int(expert) * each :], self._matrix.chunk(each), strict=False):
            self._reader.read(name, out=rows)
        return self._matrix
