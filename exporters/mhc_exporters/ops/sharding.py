"""Our operators on DTensors. No token affects another, so each rank computes its own with whatever kernel it has."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_graph_ops.ops import schema

__all__ = ["are_distributed", "placed_like", "run_on_shards"]


def are_distributed(inputs: Sequence[Tensor]) -> bool:
    # Importing that package takes a second, and no DTensor exists before someone has.
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and all(isinstance(tensor, package.DTensor) for tensor in inputs)


def placed_like(value: Tensor, weight: Any) -> Tensor:
    """`value` in a form that can be copied into `weight`. If that is a DTensor, all ranks get the first rank's."""
    if not are_distributed([weight]):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, weight.device_mesh, weight.placements)


def run_on_shards(
    operator: schema.Operator, inputs: Sequence[Any], run: Callable[[Sequence[Tensor]], Sequence[Tensor]]
) -> list[Tensor]:
    """Keeps x's sharding along the batch and the sequence, and gathers every other axis.

    For x placed as (Shard(0), Shard(3)), the gates and results are (Shard(0), Replicate()). The weights are replicated,
    and their gradients are (Partial(), Replicate()).
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    x = inputs[0]
    mesh = x.device_mesh
    by_token = [
        place if isinstance(place, Shard) and place.dim < x.dim() - 2 else Replicate() for place in x.placements
    ]
    replicated = [Replicate()] * mesh.ndim
    summed = [place if place.is_replicate() else Partial() for place in by_token]
    shards = [
        tensor.redistribute(mesh, by_token).to_local()
        if "..." in port.layout
        else tensor.redistribute(mesh, replicated).to_local(grad_placements=summed)
        for port, tensor in zip(operator.inputs, inputs, strict=True)
    ]
    results = []
    for shard in run(shards):
        # The ranks may hold different numbers of tokens, so the whole shape does not follow from a shard's.
        shape = torch.Size([*x.shape[:-2], *shard.shape[x.dim() - 2 :]])
        strides = torch.empty(shape, device="meta").stride()
        results.append(DTensor.from_local(shard, mesh, by_token, shape=shape, stride=strides))
    return list(results)
