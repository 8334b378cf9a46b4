"""mHC around any sublayer."""

from typing import Any

import torch
from torch import Tensor, nn

from mhc_exporters.ops.functional import HC_EPS, HC_MULT, NORM_EPS, NUM_ITERS, mhc_post, mhc_pre_sinkhorn
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops import schema

__all__ = ["HyperConnection"]

_INITIAL_ALPHA = 0.01
_INITIAL_DIAGONAL_LOGIT = 4.0


class HyperConnection(nn.Module):
    """Takes the place of `x + sublayer(x)`, on streams of shape [T,N,D] or [B,S,N,D].

    The sublayer maps [...,D] to [...,D], and gets any further arguments of the call. If it returns a tuple, as
    attention modules do, its first item is written to the streams and the rest is passed on.

    A new module is close to a plain residual connection: it reads the mean of the streams, adds the sublayer's output
    to each, and hardly mixes them.
    """

    def __init__(
        self,
        sublayer: nn.Module,
        hidden_size: int,
        *,
        hc_mult: int = HC_MULT,
        num_iters: int = NUM_ITERS,
        hc_eps: float = HC_EPS,
        norm_eps: float = NORM_EPS,
    ) -> None:
        super().__init__()
        attributes = {"hc_mult": hc_mult, "num_iters": num_iters, "hc_eps": hc_eps, "norm_eps": norm_eps}
        schema.PRE_SINKHORN.check_attributes(attributes, "HyperConnection")
        if hidden_size < 1:
            raise MhcError(f"HyperConnection: hidden_size is {hidden_size}; it must be 1 or more.")
        self.sublayer = sublayer
        self.hidden_size, self.hc_mult, self.num_iters = hidden_size, hc_mult, num_iters
        self.hc_eps, self.norm_eps = hc_eps, norm_eps
        rows = hc_mult * (hc_mult + 2)
        self.phi = nn.Parameter(torch.empty(rows, hc_mult * hidden_size))
        self.alpha = nn.Parameter(torch.empty(3))
        self.bias = nn.Parameter(torch.empty(rows))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        n = self.hc_mult
        self.phi.normal_(std=self.phi.shape[1] ** -0.5)
        self.alpha.fill_(_INITIAL_ALPHA)
        read, write, mix = self.bias.split([n, n, n * n])
        read.fill_(1 / n).logit_(eps=0.01)
        write.zero_()
        mix.copy_(_INITIAL_DIAGONAL_LOGIT * torch.eye(n).flatten())

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        h_in, h_post, h_res = mhc_pre_sinkhorn(
            x, self.phi, self.alpha, self.bias, self.hc_mult, self.num_iters, self.hc_eps, self.norm_eps
        )
        result = self.sublayer(h_in, *args, **kwargs)
        if isinstance(result, tuple):
            return mhc_post(x, h_res, result[0], h_post), *result[1:]
        return mhc_post(x, h_res, result, h_post)

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, hc_mult={self.hc_mult}, num_iters={self.num_iters}"
