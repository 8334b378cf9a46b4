"""The operators in plain PyTorch. Arithmetic is in the type of the gates; the streams are rounded once, at the end."""

from typing import NamedTuple

import torch
from torch import Tensor

__all__ = ["Gates", "gates", "post", "read", "sinkhorn"]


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
