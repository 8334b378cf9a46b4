"""Whether a model fits one NPU, worked out before ATC spends hours on it."""

from __future__ import annotations

import dataclasses
import math

import onnx_ir as ir

from mhc_ascend.chips.names import Chip
from mhc_ascend.shapes.settling import SettledShapes
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.traversal import all_nodes, all_tensors
from mhc_graph_ops.passes.splitting import split_model
from mhc_graph_ops.runtime.inputs.roles import cache_outputs, required_inputs

__all__ = ["MemoryEstimate", "estimate_memory"]

# A layer gathers its three matrices for each block of tokens, and there are up to two blocks for each expert.
_COPIES_OF_EXPERTS = 3 * 2


@dataclasses.dataclass(frozen=True)
class MemoryEstimate:
    """In bytes. Other intermediate results come on top, so a model that only just fits may still not load."""

    weights: int
    expert_copies: int  # at most, for one layer at a time, in a long prefill
    caches: int  # as inputs and as outputs, where their size has a limit
    device: int | None  # None for a chip whose memory is not known
    stages: int | None = None  # the fewest that would fit, if the model does not and some split does

    @property
    def total(self) -> int:
        return self.weights + self.expert_copies + self.caches

    @property
    def fits(self) -> bool:
        return self.device is None or self.total <= self.device

    def warning(self, stage: int | None) -> str:
        """For an estimate that does not fit. `stage` is None for a whole model."""
        subject = "The model" if stage is None else f"Stage {stage}"
        remedy = "No split makes it fit, so use a chip with more memory, or a smaller `max_length`."
        if self.stages is not None:
            remedy = f"Cut it into {self.stages} stages with `mhc-onnx split`, and compile that folder."
        if self.stages is not None and stage is not None:
            remedy = "Split the model into more stages."
        return (
            f"{subject} needs about {_gib(self.total)}, and one NPU has {_gib(self.device or 0)}. The weights take "
            f"{_gib(self.weights)}, the experts' working copies up to {_gib(self.expert_copies)}, and the caches "
            f"{_gib(self.caches)}. {remedy}"
        )


def estimate_memory(model: ir.Model, shapes: SettledShapes, chip: Chip) -> MemoryEstimate:
    """`model` has its experts expanded. No weight is read."""
    estimate = MemoryEstimate(
        weights=sum(tensor.nbytes for tensor in all_tensors(model)),
        expert_copies=_COPIES_OF_EXPERTS * _largest_gathered_stack(model),
        caches=2 * _cache_bytes(model, shapes),
        device=chip.memory_bytes,
    )
    if estimate.device is None or estimate.fits:
        return estimate
    return dataclasses.replace(estimate, stages=_fewest_stages(model, estimate, estimate.device))


def _largest_gathered_stack(model: ir.Model) -> int:
    """The bytes of the largest weight [experts,rows,columns] from which whole matrices are gathered."""
    tables = (node.inputs[0] for node in all_nodes(model) if node.op_type == "Gather")
    tensors = (table.const_value for table in tables if table is not None)
    return max((tensor.nbytes for tensor in tensors if tensor is not None and len(tensor.shape) == 3), default=0)


def _cache_bytes(model: ir.Model, shapes: SettledShapes) -> int:
    inputs = required_inputs(model)
    total = 0
    for name in cache_outputs(model):
        dtype = inputs[name].dtype
        if dtype is not None and name in shapes:
            total += math.prod(size.high or 0 for size in shapes[name]) * dtype.bitwidth // 8
    return total


def _fewest_stages(model: ir.Model, estimate: MemoryEstimate, device: int) -> int | None:
    """Layers are alike, so the caches are taken to go with the weights."""
    room = (device - estimate.expert_copies) * estimate.weights // max(estimate.weights + estimate.caches, 1)
    try:
        return len(split_model(model.clone(), max_bytes=room)) if room > 0 else None
    except MhcError:  # there is nowhere to cut, or one site alone is too large
        return None


def _gib(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"
