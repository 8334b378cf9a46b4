"""One Pre and one Post in PyTorch: our functions, and the formulas in eager mode and under torch.compile."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from harness.workloads import Formula, Workload
from mhc_graph_ops.ops import schema
from mhc_onnx.torch import mhc_post, mhc_pre_sinkhorn

Pair = Callable[..., Tensor]  # of x, phi, alpha and bias
Call = Callable[[], Sequence[Tensor]]

_CHECKED_TOKENS = 4


def contestants(pre: Workload, backward: bool, with_peers: bool) -> dict[str, Call]:
    """Each has been checked against the formulas in float64. Ours is called "ours"."""
    pairs: dict[str, Pair] = {"ours": _ours}
    for spelling in pre.spellings if with_peers else ():
        pairs[f"eager/{spelling}"] = _formulas(pre, spelling)
        pairs[f"torch.compile/{spelling}"] = torch.compile(_formulas(pre, spelling), fullgraph=True, dynamic=False)
    calls = {name: _call(pair, pre.inputs, backward) for name, pair in pairs.items()}

    x, *weights = pre.inputs
    exact_inputs = [tensor.double() for tensor in (x[-_CHECKED_TOKENS:], *weights)]
    expected = _call(_ours, exact_inputs, backward)()[0]  # y, or the gradient of x
    for name, call in calls.items():
        error = (call()[0][-_CHECKED_TOKENS:] - expected).abs().max() / expected.abs().max()
        if not error < max(1e-4, 4 * torch.finfo(pre.dtype).eps):
            raise AssertionError(f"{name} is off by {error:.1e} of the largest value")
    return calls


def kept_bytes(pre: Workload) -> int:
    """What autograd holds between the two passes, apart from the weights."""
    x, *weights = (tensor.detach().requires_grad_() for tensor in pre.inputs)
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _ours(x, *weights)
    return sum(kept.values()) - sum(weight.nbytes for weight in weights)


def _ours(x: Tensor, *weights: Tensor) -> Tensor:
    h_in, h_post, h_res = mhc_pre_sinkhorn(x, *weights)
    return mhc_post(x, h_res, h_in, h_post)  # h_in stands in for a sublayer's output


def _formulas(pre: Workload, spelling: str) -> Pair:
    read: Formula = pre.spellings[spelling]
    write: Formula = Workload(schema.POST, pre.dtype, pre.tokens, pre.width).spellings[spelling]

    def pair(x: Tensor, *weights: Tensor) -> Tensor:
        h_in, h_post, h_res = read(x, *weights)
        return write(x, h_res.unflatten(-1, (x.shape[-2], -1)), h_in, h_post)[0]

    # A code object of its own keeps each case clear of dynamo's limit on recompiling.
    pair.__code__ = pair.__code__.replace()
    return pair


def _call(pair: Pair, inputs: Sequence[Tensor], backward: bool) -> Call:
    if not backward:
        return lambda: [pair(*inputs)]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return functools.partial(_gradients, pair, leaves, inputs[0].flip(-1))


@torch.enable_grad()
def _gradients(pair: Pair, leaves: Sequence[Tensor], grad_y: Tensor) -> Sequence[Tensor]:
    return torch.autograd.grad(pair(*leaves), leaves, grad_y)
