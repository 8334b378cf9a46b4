"""How far rounding alone moves a result, which is what an export may be off by."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

__all__ = ["OWN_ERROR_FACTOR", "Rounding", "token_errors", "usual_tolerance"]

# Where a result is past its usual tolerance, it may still be this many times as far off as under `Rounding`.
OWN_ERROR_FACTOR = 4.0

_USUAL_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}
# float32 sums in another order differ by more than one rounding. This is four of them.
_FLOAT32_KEPT_BITS = -4
_TOKENS_AT_ONCE = 64


def usual_tolerance(dtype: torch.dtype) -> float:
    """For `token_errors` of one sublayer's output. In 16 bits, it is eight roundings."""
    return _USUAL_TOLERANCES[dtype]


def token_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """For [B,S,...], each token's distance as a share of its expected length; infinite where either is not finite."""
    errors = []
    for ours, theirs in zip(actual.split(_TOKENS_AT_ONCE, 1), expected.split(_TOKENS_AT_ONCE, 1), strict=True):
        wanted = theirs.flatten(2).double()
        length = wanted.norm(dim=2).clamp(min=torch.finfo(torch.float32).tiny)
        errors.append((ours.flatten(2).double() - wanted).norm(dim=2) / length)
    return torch.cat(errors, 1).nan_to_num(torch.inf, torch.inf)


class Rounding(TorchFunctionMode):
    """Within it, a float32 model rounds every new result as if to `dtype`, but does not overflow.

    Running the model in `dtype` itself would say the same, but takes many times as long on most CPUs.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor) or result.dtype != torch.float32:
            return result
        memory = result.untyped_storage().data_ptr()
        if any(isinstance(arg, Tensor) and arg.untyped_storage().data_ptr() == memory for arg in args):
            return result  # a view, or an edit in place
        if self._dtype == torch.float32:
            return (result.view(torch.int32) & _FLOAT32_KEPT_BITS).view(torch.float32)
        rounded = result.to(self._dtype).float()
        return torch.where(rounded.isinf(), result, rounded)
