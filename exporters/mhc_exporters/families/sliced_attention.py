"""Calling transformers' own attention on a few queries at a time. Each query's result depends on no other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

__all__ = ["attention_in_slices", "token_slices"]

_TOKENS_IN_A_SLICE = 64


def token_slices(length: int) -> list[slice]:
    return [slice(start, start + _TOKENS_IN_A_SLICE) for start in range(0, length, _TOKENS_IN_A_SLICE)]


def attention_in_slices(attend: Callable[..., tuple[Tensor, Any]]) -> Callable[..., tuple[Tensor, None]]:
    """Wraps a modeling file's `eager_attention_forward`."""

    def sliced(
        module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        batch, heads, length, _ = query.shape
        output = torch.empty(batch, length, heads, value.shape[-1])
        for part in token_slices(length):
            # Keys that the mask hides from the whole slice would get a weight of zero, and are left out.
            seen = (mask[:, :, part] > torch.finfo(mask.dtype).min / 2).flatten(0, 2).any(0)
            keys = (key[:, :, seen], value[:, :, seen], mask[:, :, part, seen])
            output[:, part] = attend(module, query[:, :, part], *keys, **options)[0]
        return output, None

    return sliced
