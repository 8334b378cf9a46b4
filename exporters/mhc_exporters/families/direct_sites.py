"""Sending transformers' hyper-connection modules straight to our operator while dynamo traces them.

Fusion would give the same node, but only after the exporter had spent most of its time on Sinkhorn's 120 operators.
"""

from typing import Any

import torch
from torch import Tensor

from mhc_exporters.ops.functional import mhc_pre_sinkhorn
from mhc_exporters.ops.registration import ops

__all__ = ["can_route", "forward"]

# From far below any epsilon in use to far above.
_PROBE_SCALES = (1e-12, 1e-10, 1e-7, 1e-5, 1e-3, 1e-1, 1.0, 1e3)
_PROBE_TOLERANCE = 1e-4


def forward(module: Any, hidden_streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    attributes = (module.hc_mult, module.hc_sinkhorn_iters, module.hc_eps, module.input_norm.variance_epsilon)
    h_in, h_post, h_res = mhc_pre_sinkhorn(hidden_streams, module.fn, module.scale, module.base, *attributes)
    return h_post, ops.square(h_res, module.hc_mult), h_in


@torch.no_grad()
def can_route(module: Any) -> bool:
    """Whether the module still computes what `forward` does. One that was changed is left to fusion."""
    if type(module).forward.__module__ != type(module).__module__:
        return False
    tokens = torch.randn(len(_PROBE_SCALES), module.fn.shape[1], generator=torch.Generator().manual_seed(0))
    x = (tokens * torch.tensor(_PROBE_SCALES)[:, None]).unflatten(1, (module.hc_mult, -1))[None].to(module.fn.device)
    try:
        pairs = zip(forward(module, x), module.forward(x), strict=True)
        errors = [((ours - own).flatten(2).norm(dim=2) / own.flatten(2).norm(dim=2)).max() for ours, own in pairs]
        return all(error <= _PROBE_TOLERANCE for error in errors)
    except (AttributeError, RuntimeError, ValueError):  # other parts, no data, or past the operator's limits
        return False
