"""One of two ranks: `python distributed_ranks.py RANK FILE`. Each compares its results with those of a lone process."""

import copy
import datetime
import sys

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

from mhc_graph_ops.ops import schema
from mhc_onnx.torch import MhcSite
from support.torch_cases import FUNCTIONS, as_list, random_block, random_tensors


def assert_close(results, expected):
    for got, want in zip(results, expected, strict=True):
        whole = got.full_tensor() if hasattr(got, "full_tensor") else got
        torch.testing.assert_close(whole.double(), want, rtol=0, atol=1e-5 * want.abs().max().item())


def outputs_and_gradients(operator, tensors):
    outputs = as_list(FUNCTIONS[operator](*tensors))
    return [*outputs, *torch.autograd.grad(sum(output.square().sum() for output in outputs), tensors)]


def check_dtensors(mesh):
    # Three rows do not divide evenly, and one row leaves a rank with no tokens. The last two must be gathered.
    for batch, placement in [(3, Shard(0)), (1, Shard(0)), (2, Shard(1)), (2, Replicate()), (2, Shard(2))]:
        for operator in FUNCTIONS:
            tensors = random_tensors(operator, (batch, 5, 4, 8))
            expected = outputs_and_gradients(operator, [tensor.double().requires_grad_() for tensor in tensors])
            shared = [
                distribute_tensor(tensor, mesh, [placement if "..." in port.layout else Replicate()]).requires_grad_()
                for port, tensor in zip(operator.inputs, tensors, strict=True)
            ]
            assert_close(outputs_and_gradients(operator, shared), expected)
            if placement == Shard(2):
                continue
            with CommDebugMode() as traffic:
                outputs = as_list(FUNCTIONS[operator](*shared))
            assert traffic.get_total_counts() == 0
            assert {output.placements for output in outputs} == {(placement,)}


def check_the_kernels_run_on_shards(mesh):
    x, *weights = random_tensors(schema.PRE_SINKHORN, (4, 4, 8))
    shared = [distribute_tensor(x, mesh, [Shard(0)]), *(distribute_tensor(w, mesh, [Replicate()]) for w in weights)]
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode(), torch.autograd.profiler.profile() as profile:
            FUNCTIONS[schema.PRE_SINKHORN](*shared)
        assert "mhc::cpu_pre_sinkhorn" in {event.name for event in profile.function_events}


def check_training(mesh):
    block = random_block()
    x = torch.randn(4, 3, 4, 8)
    alone = copy.deepcopy(block).double()
    alone(x.double()).square().mean().backward()
    own_rows = x.chunk(2)[mesh.get_rank()]
    compiled = torch.compile(distribute_module(copy.deepcopy(block), mesh), fullgraph=True, backend="aot_eager")
    for model, inputs in [
        (DistributedDataParallel(copy.deepcopy(block)), own_rows),
        (fully_shard(copy.deepcopy(block), mesh=mesh), own_rows),
        (distribute_module(copy.deepcopy(block), mesh), distribute_tensor(x, mesh, [Shard(0)])),
        (compiled, distribute_tensor(x, mesh, [Shard(0)])),
    ]:
        model(inputs).square().mean().backward()
        assert_close([weight.grad for weight in model.parameters()], [weight.grad for weight in alone.parameters()])


def check_first_values(mesh):
    site = MhcSite(8, device="meta")
    site.reset_to_residual(1)
    fully_shard(site, mesh=mesh).to_empty(device="cpu").reset_parameters()
    alone = MhcSite(8)
    alone.reset_to_residual(1)
    assert_close(site.parameters(), [weight.double() for weight in alone.parameters()])


if __name__ == "__main__":
    timeout = datetime.timedelta(minutes=5)
    distributed.init_process_group("gloo", f"file://{sys.argv[2]}", timeout, world_size=2, rank=int(sys.argv[1]))
    device_mesh = init_device_mesh("cpu", (2,))
    check_dtensors(device_mesh)
    check_the_kernels_run_on_shards(device_mesh)
    check_training(device_mesh)
    check_first_values(device_mesh)
    distributed.barrier()
    distributed.destroy_process_group()
    print("All agree.")
