"""mHC around any sublayer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mhc_exporters.ops.functional import HC_EPS, HC_MULT, NORM_EPS, NUM_ITERS, mhc_post, mhc_pre_sinkhorn
from mhc_exporters.ops.streams import INITIAL_ALPHA, Device, bias_for_reading, check_sizes

__all__ = ["HyperConnection", "MhcSite"]

_INITIAL_DIAGONAL_LOGIT = 4.0


class _SiteWeights(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        *,
        hc_mult: int = HC_MULT,
        num_iters: int = NUM_ITERS,
        hc_eps: float = HC_EPS,
        norm_eps: float = NORM_EPS,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(
            type(self).__name__, hidden_size, hc_mult=hc_mult, num_iters=num_iters, hc_eps=hc_eps, norm_eps=norm_eps
        )
        self.hidden_size = hidden_size
        self.hc_mult = hc_mult
        self.num_iters = num_iters
        self.hc_eps = hc_eps
        self.norm_eps = norm_eps
        rows = hc_mult * (hc_mult + 2)
        self.phi = nn.Parameter(torch.empty(rows, hc_mult * hidden_size, device=device, dtype=dtype))
        self.alpha = nn.Parameter(torch.empty(3, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(rows, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Close to a plain residual connection: it reads the mean, writes to each stream, and hardly mixes them."""
        self.phi.normal_(std=self.phi.shape[1] ** -0.5)
        self._reset_gates(torch.full((self.hc_mult,), 1 / self.hc_mult).logit(eps=0.01))

    @torch.no_grad()
    def reset_to_residual(self, index: int) -> None:
        """`x + sublayer(x)` to within hc_eps, on streams that are copies of x, so a trained model keeps its function.

        `index` counts the model's sites from 0. Each reads most from another stream, so the streams get different
        gradients. If all read the mean, the streams would stay copies for ever.
        """
        shares = torch.full((self.hc_mult,), 0.5 / self.hc_mult)
        shares[index % self.hc_mult] += 0.5
        self.phi.zero_()
        self._reset_gates(bias_for_reading(shares, self.hc_eps))

    def _reset_gates(self, read_bias: Tensor) -> None:
        n = self.hc_mult
        self.alpha.fill_(INITIAL_ALPHA)
        read, write, mix = self.bias.split([n, n, n * n])
        read.copy_(read_bias)
        write.zero_()
        mix.copy_(_INITIAL_DIAGONAL_LOGIT * torch.eye(n).flatten())

    def _around(self, x: Tensor, sublayer: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        h_in, h_post, h_res = mhc_pre_sinkhorn(
            x, self.phi, self.alpha, self.bias, self.hc_mult, self.num_iters, self.hc_eps, self.norm_eps
        )
        result = sublayer(h_in, *args, **kwargs)
        if isinstance(result, tuple):
            return mhc_post(x, h_res, result[0], h_post), *result[1:]
        return mhc_post(x, h_res, result, h_post)

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, hc_mult={self.hc_mult}, num_iters={self.num_iters}"


class HyperConnection(_SiteWeights):
    """Takes the place of `x + sublayer(x)`, on streams of shape [T,N,D] or [B,S,N,D].

    The sublayer maps [...,D] to [...,D], and gets any further arguments of the call. If it returns a tuple, as
    attention modules do, its first item is written to the streams and the rest is passed on.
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
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            hidden_size,
            hc_mult=hc_mult,
            num_iters=num_iters,
            hc_eps=hc_eps,
            norm_eps=norm_eps,
            device=device,
            dtype=dtype,
        )
        self.sublayer = sublayer

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._around(x, self.sublayer, args, kwargs)


class MhcSite(_SiteWeights):
    """A `HyperConnection` that is given its sublayer in each call, so the sublayer's weights keep their names."""

    def forward(self, x: Tensor, sublayer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._around(x, sublayer, args, kwargs)
