"""mHC around any sublayer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mhc_exporters.ops.first_values import ModuleWithFirstValues
from mhc_exporters.ops.functional import HC_EPS, HC_MULT, NORM_EPS, NUM_ITERS, mhc_post, mhc_pre_sinkhorn
from mhc_exporters.ops.streams import FLOAT32_ON_CPU, INITIAL_ALPHA, Device, bias_for_reading, check_sizes

__all__ = ["HyperConnection", "MhcSite"]

_INITIAL_DIAGONAL_LOGIT = 4.0


class _SiteWeights(ModuleWithFirstValues):
    _residual_index: int | None = None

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

    def reset_to_residual(self, index: int) -> None:
        """`x + sublayer(x)` to within hc_eps, on streams that are copies of x, so a trained model keeps its function.

        `index` counts the model's sites from 0. Each reads most from another stream, so the streams get different
        gradients. If all read the mean, the streams would stay copies for ever.

        These are the site's first values from now on, so `reset_parameters` and `from_pretrained` give them too.
        """
        self._residual_index = index
        self.reset_parameters()

    def _first_values(self) -> dict[str, Tensor]:
        """By default, close to a residual connection: it reads the mean, writes to each stream, and hardly mixes."""
        n = self.hc_mult
        phi = torch.zeros(self.phi.shape, device=self.phi.device, dtype=self.phi.dtype)
        if self._residual_index is None:
            phi.normal_(std=phi.shape[1] ** -0.5)
            read = torch.full((n,), 1 / n, **FLOAT32_ON_CPU).logit(eps=0.01)
        else:
            shares = torch.full((n,), 0.5 / n, **FLOAT32_ON_CPU)
            shares[self._residual_index % n] += 0.5
            read = bias_for_reading(shares, self.hc_eps)
        write = torch.zeros(n, **FLOAT32_ON_CPU)
        mix = _INITIAL_DIAGONAL_LOGIT * torch.eye(n, **FLOAT32_ON_CPU).flatten()
        alpha = torch.full((3,), INITIAL_ALPHA, **FLOAT32_ON_CPU)
        return {"phi": phi, "alpha": alpha, "bias": torch.cat([read, write, mix])}

    def _around(self, x: Tensor, sublayer: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        weights: list[Tensor] = [self.phi, self.alpha, self.bias]
        if x.dtype == torch.float64:  # a retrofitted model keeps them in float32, whatever its own type
            weights = [weight.double() for weight in weights]
        phi, alpha, bias = weights
        h_in, h_post, h_res = mhc_pre_sinkhorn(
            x, phi, alpha, bias, self.hc_mult, self.num_iters, self.hc_eps, self.norm_eps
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
