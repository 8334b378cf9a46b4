"""From one residual stream to N at the start of a model, and back to one at its end."""

from typing import Any

import torch
from torch import Tensor, nn

from mhc_exporters.ops import formulas
from mhc_exporters.ops.first_values import ModuleWithFirstValues
from mhc_exporters.ops.functional import HC_EPS, HC_MULT, NORM_EPS
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops import schema

__all__ = [
    "FLOAT32_ON_CPU",
    "INITIAL_ALPHA",
    "Device",
    "GatedCollapse",
    "bias_for_reading",
    "check_sizes",
    "collapse_streams",
    "expand_streams",
]

INITIAL_ALPHA = 0.01

# Where first values are computed. While transformers builds a model, torch's defaults may be meta and bfloat16.
FLOAT32_ON_CPU: dict[str, Any] = {"device": "cpu", "dtype": torch.float32}

Device = torch.device | str | int | None


def expand_streams(x: Tensor, hc_mult: int = HC_MULT) -> Tensor:
    """[...,D] to [...,N,D], with a copy of x in each stream."""
    schema.PRE_SINKHORN.check_attributes({"hc_mult": hc_mult}, "expand_streams")
    return torch.stack([x] * hc_mult, dim=-2)


def collapse_streams(x: Tensor) -> Tensor:
    """[...,N,D] to [...,D], by the mean of the streams."""
    return x.mean(-2)


class GatedCollapse(ModuleWithFirstValues):
    """[...,N,D] to [...,D] through a learned gate like h_pre, as DeepSeek-V4 ends. A new module takes the mean."""

    def __init__(
        self,
        hidden_size: int,
        *,
        hc_mult: int = HC_MULT,
        hc_eps: float = HC_EPS,
        norm_eps: float = NORM_EPS,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes("GatedCollapse", hidden_size, hc_mult=hc_mult, hc_eps=hc_eps, norm_eps=norm_eps)
        self.hidden_size = hidden_size
        self.hc_mult = hc_mult
        self.hc_eps = hc_eps
        self.norm_eps = norm_eps
        self.phi = nn.Parameter(torch.empty(hc_mult, hc_mult * hidden_size, device=device, dtype=dtype))
        self.alpha = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(hc_mult, device=device, dtype=dtype))
        self.reset_parameters()

    def _first_values(self) -> dict[str, Tensor]:
        shares = torch.full((self.hc_mult,), 1 / self.hc_mult, **FLOAT32_ON_CPU)
        return {
            "phi": torch.zeros(self.phi.shape, **FLOAT32_ON_CPU),
            "alpha": torch.full((1,), INITIAL_ALPHA, **FLOAT32_ON_CPU),
            "bias": bias_for_reading(shares, self.hc_eps),
        }

    def forward(self, x: Tensor) -> Tensor:
        # The TorchScript tracer warns of any test of a shape.
        if not torch.jit.is_tracing() and x.shape[-2:] != (self.hc_mult, self.hidden_size):
            raise MhcError(
                f"GatedCollapse: x has shape {schema.format_shape(x.shape)}; "
                f"it must end in [{self.hc_mult},{self.hidden_size}], as `expand_streams` gives it."
            )
        wide = torch.promote_types(x.dtype, torch.float32)
        with formulas.without_autocast(x):
            flat = x.flatten(-2).to(wide)
            normalised = flat @ self.phi.to(wide).T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + self.norm_eps)
            return formulas.read(x, torch.sigmoid(normalised * self.alpha.to(wide) + self.bias.to(wide)) + self.hc_eps)


def bias_for_reading(shares: Tensor, hc_eps: float) -> Tensor:
    """The bias with which sigmoid(bias) + hc_eps is `shares`."""
    return (shares - hc_eps).logit(eps=1e-7)


def check_sizes(where: str, hidden_size: int, **attributes: int | float) -> None:
    schema.PRE_SINKHORN.check_attributes(attributes, where)
    if hidden_size < 1:
        raise MhcError(f"{where}: hidden_size is {hidden_size}; it must be 1 or more.")
