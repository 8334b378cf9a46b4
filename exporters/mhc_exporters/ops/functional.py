"""The mHC functions. `...` is (T) or (B,S); N is the number of streams, D their width, and M is N*N + 2*N."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from mhc_exporters.ops.cpu_eager import run_eagerly
from mhc_exporters.ops.registration import ops
from mhc_graph_ops.ops import schema

__all__ = ["mhc_post", "mhc_pre", "mhc_pre_sinkhorn", "mhc_pre_sinkhorn_premix"]

HC_MULT = int(schema.PRE_SINKHORN.defaults["hc_mult"])
NUM_ITERS = int(schema.PRE_SINKHORN.defaults["num_iters"])
HC_EPS = schema.PRE_SINKHORN.defaults["hc_eps"]
NORM_EPS = schema.PRE_SINKHORN.defaults["norm_eps"]

_16_BIT_TYPES = (torch.float16, torch.bfloat16)


def mhc_pre_sinkhorn(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    hc_mult: int = HC_MULT,
    num_iters: int = NUM_ITERS,
    hc_eps: float = HC_EPS,
    norm_eps: float = NORM_EPS,
    out_flag: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Reads the streams for a sublayer, and makes the gates that `mhc_post` needs afterwards.

    Args:
        x: the streams, [...,N,D].
        phi: the projection, [M,N*D]. Its rows are for h_pre, h_post and h_res, in that order.
        alpha: a scale for each of those three, [3].
        bias: [M].
        hc_mult: N.
        num_iters: the number of Sinkhorn iterations.
        hc_eps: added to h_pre, to the softmax and to each Sinkhorn divisor.
        norm_eps: the epsilon of the RMS norm.
        out_flag: accepted as in Ascend's function, where training needs it. Here autograd works either way, and
            `torch.ops.mhc.pre_sinkhorn` returns the intermediates.

    Returns:
        h_in [...,D] in the type of x; h_post [...,N] and the flat h_res [...,N*N] in float32.
    """
    inputs = (x, *_widen(phi, alpha, bias))
    attributes = (hc_mult, num_iters, hc_eps, norm_eps)
    return run_eagerly(schema.PRE_SINKHORN, inputs, attributes) or ops.pre_sinkhorn(*inputs, *attributes, False)[:3]


def mhc_pre_sinkhorn_premix(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    premix: Tensor,
    hc_mult: int = HC_MULT,
    num_iters: int = NUM_ITERS,
    hc_eps: float = HC_EPS,
    norm_eps: float = NORM_EPS,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`mhc_pre_sinkhorn` with the streams read through `premix` [...,N], the previous sublayer's h_pre.

    Returns:
        h_in, h_post, the flat h_res, and this sublayer's h_pre [...,N] for the next one.
    """
    inputs = (x, *_widen(phi, alpha, bias), premix)
    attributes = (hc_mult, num_iters, hc_eps, norm_eps)
    return run_eagerly(schema.PRE_SINKHORN_PREMIX, inputs, attributes) or ops.pre_sinkhorn_premix(*inputs, *attributes)


def mhc_pre(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, *, hc_eps: float = HC_EPS, norm_eps: float = NORM_EPS
) -> tuple[Tensor, Tensor, Tensor]:
    """`mhc_pre_sinkhorn` without the Sinkhorn step.

    Returns:
        h_in, h_post, and h_res as raw logits, [...,N,N].
    """
    inputs = (x, *_widen(phi, alpha, bias))
    return run_eagerly(schema.PRE, inputs, (hc_eps, norm_eps)) or ops.pre(*inputs, hc_eps, norm_eps)


def mhc_post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> Tensor:
    """Writes a sublayer's output back: y[i] = h_post[i] * h_out + sum over j of h_res[j, i] * x[j].

    Args:
        x: the streams, [...,N,D].
        h_res: float32, [...,N,N] or flat as `mhc_pre_sinkhorn` gives it.
        h_out: the sublayer's output, [...,D], in the type of x. Under autocast it is cast to that type.
        h_post: float32, [...,N].
    """
    if h_out.dtype is not x.dtype and _is_under_autocast(x):
        h_out = h_out.to(x.dtype)
    if results := run_eagerly(schema.POST, (x, h_res, h_out, h_post), ()):
        return results[0]
    if x.dim() >= 3 and h_res.dim() == x.dim() - 1:
        h_res = ops.square(h_res, _stream_count(x))
    return ops.post(x, h_res, h_out, h_post)


def _is_under_autocast(x: Tensor) -> bool:
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def _stream_count(x: Tensor) -> int:
    if not torch.jit.is_tracing():
        return int(x.shape[-2])
    with warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning):  # N really is a constant
        return int(x.shape[-2])


def _widen(phi: Tensor, alpha: Tensor, bias: Tensor) -> Sequence[Tensor]:
    if phi.dtype is alpha.dtype is bias.dtype is torch.float32:  # the loop would show in the time for one token
        return phi, alpha, bias
    return [weight.float() if weight.dtype in _16_BIT_TYPES else weight for weight in (phi, alpha, bias)]
