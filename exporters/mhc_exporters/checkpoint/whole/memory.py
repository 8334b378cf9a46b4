"""Refusing, before any weight is read, a model that would not fit in memory."""

from __future__ import annotations

import psutil
import torch

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.runtime.memory import memory_limit

__all__ = ["require_memory"]

_GIB = 2**30
_FOR_LIBRARIES = 2 * _GIB
_CHECK_BYTES_PER_PARAMETER = 12


def require_memory(parameters: int, dtype: str, check: bool) -> None:
    """The weights are held twice while they are written, and onnxruntime holds up to three float32 copies."""
    unchecked = _FOR_LIBRARIES + parameters * 2 * getattr(torch, dtype).itemsize
    needed = unchecked + (parameters * _CHECK_BYTES_PER_PARAMETER if check else 0)
    free = _available_memory()
    if needed <= free:
        return
    remedy = "Use a larger machine, or lower num_hidden_layers in config.json to export the first layers."
    if unchecked <= free:
        remedy += f" Without the check against PyTorch, it needs about {unchecked / _GIB:,.1f} GiB."
    raise MhcError(
        f"Exporting {parameters:,} parameters in {dtype} needs about {needed / _GIB:,.1f} GiB of memory, and "
        f"{free / _GIB:,.1f} GiB is free. {remedy} To try anyway, turn the memory check off."
    )


def _available_memory() -> int:
    return min(psutil.virtual_memory().available, memory_limit())
