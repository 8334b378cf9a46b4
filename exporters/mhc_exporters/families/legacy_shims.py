"""Other spellings, with the same results, of calls that the legacy exporter rejects or mistranslates."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

__all__ = ["LegacyShims"]


def _diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None) -> Tensor:
    x = torch.cat([part for part in (prepend, x, append) if part is not None], dim).transpose(0, dim)
    for _ in range(n):
        x = x[1:] ^ x[:-1] if x.dtype == torch.bool else x[1:] - x[:-1]
    return x.transpose(0, dim)


def _scatter(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not kwargs and args[-1] is True:
        args = (*args[:-1], torch.ones_like(args[1], dtype=x.dtype))
    return x.scatter_(*args, **kwargs)


def _split(x: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """A Split with computed sizes loses its results' ranks."""
    if not isinstance(split_size, list) or not any(isinstance(size, Tensor) for size in split_size):
        return x.split(split_size, dim)
    starts = itertools.accumulate(split_size, lambda start, size: start + size, initial=0)
    return tuple(x.narrow(dim, start, size) for start, size in zip(starts, split_size, strict=False))


def _repeat_interleave(x: Tensor, repeats: Any, dim: int | None = None, **kwargs: Any) -> Tensor:
    if dim == -1 and isinstance(repeats, int) and repeats > 0:
        return torch.stack([x] * repeats, x.dim()).flatten(x.dim() - 1)
    return x.repeat_interleave(repeats, dim, **kwargs)


_SHIMS: dict[Any, Callable[..., Any]] = {
    Tensor.diff: _diff,
    torch.diff: _diff,
    Tensor.scatter_: _scatter,
    Tensor.split: _split,
    Tensor.repeat_interleave: _repeat_interleave,
}


class LegacyShims(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and torch.jit.is_tracing():
            func = _SHIMS.get(func, func)
        return func(*args, **(kwargs or {}))
