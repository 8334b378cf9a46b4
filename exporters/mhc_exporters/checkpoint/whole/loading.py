"""Building transformers' model from a checkpoint's tensors, as one of two readers gives them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import transformers
from torch import Tensor

from mhc_exporters.checkpoint.arrays import as_tensor
from mhc_exporters.checkpoint.reference_weights import read_reference
from mhc_exporters.checkpoint.shards import Shards
from mhc_exporters.checkpoint.source import PLAIN_CODE, Checkpoint, reading
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops.schema import format_shape

__all__ = ["Loaded", "load_model", "load_reference"]


@dataclasses.dataclass(frozen=True)
class Loaded:
    model: Any
    left_over: list[str]  # the checkpoint's tensors that the model has no place for
    unexpected: list[str]  # those of them that its code does not declare ignorable, as transformers names them


def load_model(checkpoint: Checkpoint) -> Loaded:
    """The model to trace, in the type of the export."""
    return _load(checkpoint, _read_stored)


def load_reference(checkpoint: Checkpoint) -> Any:
    """The model to check against. It computes in float32, with weights rounded to the type of the export."""
    return _load(checkpoint, read_reference).model.float()


def _read_stored(shards: Shards, name: str) -> Tensor:
    stored = shards.tensor(name)
    dtype = stored.dtype if stored.scales is None else ir.DataType.FLOAT
    return as_tensor(np.require(stored.read(dtype), requirements=["C", "W"]))


@dataclasses.dataclass
class _LazyTensor:
    """Like a slice of safetensors, which transformers reads with `[...]` once it has found the tensor's place."""

    shards: Shards
    name: str
    read: Callable[[Shards, str], Tensor]
    was_read: bool = False

    def __getitem__(self, index: Any) -> Tensor:
        self.was_read = True
        return self.read(self.shards, self.name)[index]


@contextlib.contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers warns that unexpected tensors "can be ignored", just before the export refuses them."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _load(checkpoint: Checkpoint, read: Callable[[Shards, str], Tensor]) -> Loaded:
    outline = checkpoint.outline()
    tensors = {name: _LazyTensor(checkpoint.shards, name, read) for name in checkpoint.shards.names}
    with reading(checkpoint.source), _without_load_report():
        model, found = type(outline).from_pretrained(
            None,
            config=outline.config,
            state_dict=tensors,
            dtype=getattr(torch, checkpoint.dtype),
            ignore_mismatched_sizes=True,  # they are refused below, by name
            output_loading_info=True,
            use_kernels=False,
            **PLAIN_CODE,
        )
    for name, stored, needed in sorted(found["mismatched_keys"]):
        raise MhcError(
            f"Cannot load '{checkpoint.source}': {name} has shape {format_shape(stored)}, and its config.json asks "
            f"for {format_shape(needed)}. Restore the checkpoint's own config.json."
        )
    if missing := sorted(found["missing_keys"]):
        raise MhcError(
            f"'{checkpoint.source}' lacks {len(missing)} of the model's weights, such as {missing[0]}, which would be "
            "left random. Use a whole checkpoint of the causal language model."
        )
    left_over = [name for name, tensor in tensors.items() if not tensor.was_read]
    return Loaded(model.eval(), left_over, sorted(found["unexpected_keys"]))
