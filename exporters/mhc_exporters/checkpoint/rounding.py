"""Running a float32 model as if it rounded to another type, to see how far rounding alone moves its results.

Running it in that type would say the same, but takes many times as long on most CPUs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

__all__ = ["Rounding", "roundings"]

# One run may round luckily on a sensitive token, and so understate what rounding can do to it. Each of these factors
# shifts the grid of representable numbers, for another run.
_GRID_FACTORS = (1.0, 1.27, 1.59)
# float32 sums in another order differ by more than one rounding. This mask drops two more bits.
_FLOAT32_KEPT_BITS = -4


class Rounding(TorchFunctionMode):
    """Within it, every new float32 result is rounded to the precision of `dtype`, but does not overflow."""

    def __init__(self, dtype: torch.dtype, grid_factor: float = 1.0) -> None:
        super().__init__()
        self._dtype = dtype
        self._grid_factor = grid_factor
        self._is_paused = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.apply(func(*args, **(kwargs or {})), args)

    def apply(self, result: Any, args: Any) -> Any:
        """Rounds what a call with `args` returned."""
        if self._is_paused or not isinstance(result, Tensor) or result.dtype != torch.float32:
            return result
        memory = result.untyped_storage().data_ptr()
        if any(isinstance(arg, Tensor) and arg.untyped_storage().data_ptr() == memory for arg in args):
            return result  # a view, or an edit in place
        rounded = result * self._grid_factor
        if self._dtype == torch.float32:
            rounded.view(torch.int32).bitwise_and_(_FLOAT32_KEPT_BITS)
        else:
            rounded.copy_(rounded.to(self._dtype))
        rounded /= self._grid_factor
        return torch.where(rounded.isinf(), result, rounded, out=rounded)  # a mask may be float32's lowest number

    @contextlib.contextmanager
    def sparing_angles(self, model: nn.Module) -> Iterator[None]:
        """Rotary angles are float32 in any model. Rounded to 16 bits, they would excuse almost any error."""
        with contextlib.ExitStack() as hooks:
            for module in model.modules():
                if "Rotary" in type(module).__name__:
                    hooks.enter_context(module.register_forward_pre_hook(lambda *_: setattr(self, "_is_paused", True)))
                    hooks.enter_context(module.register_forward_hook(lambda *_: setattr(self, "_is_paused", False)))
            yield


def roundings(dtype: torch.dtype) -> list[Rounding]:
    """A few ways to round to `dtype`, one for each run."""
    return [Rounding(dtype, factor) for factor in _GRID_FACTORS]
