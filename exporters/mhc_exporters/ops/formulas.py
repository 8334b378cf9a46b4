"""The operators in plain PyTorch. Arithmetic is in the type of the gates; the streams are rounded once, at the end."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_graph_ops.ops import schema

__all__ = ["Gates", "gates", "post", "read", "run_formulas", "sinkhorn", "without_autocast"]


class Gates(NamedTuple):
    h_pre: Tensor  # [...,N]
    h_post: Tensor  # [...,N]
    res_logits: Tensor  # [...,N,N]
    projected: Tensor  # [...,M], before the norm
    inv_rms: Tensor  # [...,1]


def gates(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, hc_eps: float, norm_eps: float) -> Gates:
    n = x.shape[-2]
    flat = x.flatten(-2).to(phi.dtype)
    inv_rms = torch.rsqrt(flat.square().mean(-1, keepdim=True) + norm_eps)
    projected = flat @ phi.T
    scales = torch.cat([alpha[0].expand(n), alpha[1].expand(n), alpha[2].expand(n * n)])
    pre, write, mix = (projected * inv_rms * scales + bias).split([n, n, n * n], dim=-1)
    return Gates(pre.sigmoid() + hc_eps, 2 * write.sigmoid(), mix.unflatten(-1, (n, n)), projected, inv_rms)


def sinkhorn(logits: Tensor, num_iters: int, hc_eps: float) -> tuple[list[Tensor], list[Tensor]]:
    """The sum and the matrix of each of the 2 * num_iters steps, as Ascend reports them. The last matrix is h_res."""
    matrices = [logits.softmax(-1) + hc_eps]
    sums = [(logits - logits.amax(-1, keepdim=True)).exp().sum(-1) + hc_eps]
    logs = logits.log_softmax(-1)
    for step in range(1, 2 * num_iters):
        axis = -2 if step % 2 else -1
        sums.append(matrices[-1].sum(axis) + hc_eps)
        if hc_eps:
            matrices.append(matrices[-1] / sums[-1].unsqueeze(axis))
        else:  # with nothing added, a whole column can underflow to a sum of zero
            logs = logs.log_softmax(axis)
            matrices.append(logs.exp())
    return sums, matrices


def read(x: Tensor, weights: Tensor) -> Tensor:
    """h_in = sum over j of weights[j] * x[j]."""
    return (weights.unsqueeze(-1) * x).sum(-2).to(x.dtype)


def post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
    """y[i] = h_post[i] * h_out + sum over j of h_res[j, i] * x[j]."""
    return (h_post.unsqueeze(-1) * h_out.unsqueeze(-2) + h_res.mT @ x.to(h_res.dtype)).to(x.dtype)


def run_formulas(operator: schema.Operator, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list[Tensor]:
    """The outputs of a whole operator, in port order."""
    if operator is schema.POST:
        return [post(*inputs)]
    x, phi, alpha, bias, *premix = inputs
    found = gates(x, phi, alpha, bias, attributes["hc_eps"], attributes["norm_eps"])
    if operator is schema.PRE:
        return [read(x, found.h_pre), found.h_post, found.res_logits.contiguous()]
    h_res = sinkhorn(found.res_logits, attributes["num_iters"], attributes["hc_eps"])[1][-1].flatten(-2)
    if premix:
        return [read(x, premix[0]), found.h_post, h_res, found.h_pre]
    return [read(x, found.h_pre), found.h_post, h_res]


@contextlib.contextmanager
def without_autocast(x: Tensor) -> Iterator[None]:
    device = x.device.type
    with torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else contextlib.nullcontext():
        yield
