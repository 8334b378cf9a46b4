"""What is timed: an operator at one size, its inputs and its formulas."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_graph_ops.ops import reference, schema

Formula = Callable[..., tuple[Tensor, ...]]

_CHECKED_TOKENS = 8


@dataclasses.dataclass(frozen=True)
class Workload:
    operator: schema.Operator  # PRE_SINKHORN or POST
    dtype: torch.dtype
    tokens: int
    width: int
    streams: int = 4
    phi_dtype: torch.dtype = torch.float32  # phi is float32, with values that this type can hold

    @property
    def is_pre(self) -> bool:
        return self.operator is schema.PRE_SINKHORN

    @property
    def x_shape(self) -> tuple[int, int, int]:
        return self.tokens, self.streams, self.width

    def weights(self, seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """phi, alpha and bias, for logits of order 1."""
        normal = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
        rows, columns = self.streams * (self.streams + 2), self.streams * self.width
        phi = normal(rows, columns) / math.sqrt(columns)
        return phi.to(self.phi_dtype).float(), torch.tensor([0.7, 0.9, 1.1]), normal(rows)

    @functools.cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        """In port order."""
        generator = torch.Generator().manual_seed(1)

        def streams(*shape: int) -> Tensor:  # a few distinct tokens are as good as many, and quicker to draw
            distinct = torch.randn(61, *shape, generator=generator).to(self.dtype)
            return distinct[torch.arange(self.tokens) % len(distinct)]

        def gates(*shape: int) -> Tensor:
            return torch.rand(self.tokens, *shape, generator=generator)

        n = self.streams
        x = streams(n, self.width)
        return (x, *self.weights()) if self.is_pre else (x, gates(n, n), streams(self.width), gates(n))

    @property
    def feeds(self) -> tuple[Tensor, ...]:
        """The inputs that are not weights."""
        return self.inputs[:1] if self.is_pre else self.inputs

    def empty_outputs(self) -> list[Tensor]:
        return [
            torch.zeros(port.shape(self.x_shape), dtype=self.dtype if port.has_stream_type else torch.float32)
            for port in self.operator.outputs
        ]

    @property
    def spellings(self) -> dict[str, Formula]:
        """Which is faster depends on the backend, so each peer is timed on both."""
        return {"sum": _pre, "matmul": _pre_matmul} if self.is_pre else {"sum": _post, "matmul": _post_matmul}

    def check(self, name: str, outputs: Sequence[Any]) -> None:
        """Raises unless the last few tokens match the float64 reference."""
        feeds = [feed[-_CHECKED_TOKENS:] for feed in self.feeds]
        arrays = [tensor.double().numpy() for tensor in (*feeds, *self.inputs[len(feeds) :])]
        expected = reference.pre_sinkhorn(*arrays) if self.is_pre else [reference.post(*arrays)]
        for output, want in zip(outputs, expected, strict=True):
            got = torch.as_tensor(output)[-_CHECKED_TOKENS:].double().numpy().reshape(want.shape)
            error = abs(got - want).max() / abs(want).max()
            if not error < max(2e-5, torch.finfo(self.dtype).eps):
                raise AssertionError(f"{name} is off by {error:.1e} of the largest value")


def gates(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, eps: float = 1e-6) -> tuple[Tensor, ...]:
    n = x.shape[-2]
    flat = x.flatten(-2).float()
    mix = (flat @ phi.T) * torch.rsqrt(flat.square().mean(-1, keepdim=True) + eps)
    h_pre = torch.sigmoid(mix[..., :n] * alpha[0] + bias[:n]) + eps
    h_post = 2 * torch.sigmoid(mix[..., n : 2 * n] * alpha[1] + bias[n : 2 * n])
    h_res = (mix[..., 2 * n :] * alpha[2] + bias[2 * n :]).unflatten(-1, (n, n)).softmax(-1) + eps
    h_res = h_res / (h_res.sum(-2, keepdim=True) + eps)
    for _ in range(19):
        h_res = h_res / (h_res.sum(-1, keepdim=True) + eps)
        h_res = h_res / (h_res.sum(-2, keepdim=True) + eps)
    return h_pre, h_post, h_res.flatten(-2)


def _pre(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    h_pre, h_post, h_res = gates(x, phi, alpha, bias)
    return (h_pre.unsqueeze(-1) * x).sum(-2).to(x.dtype), h_post, h_res


def _pre_matmul(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    wide = x.float()
    h_pre, h_post, h_res = gates(wide, phi, alpha, bias)
    return (h_pre.unsqueeze(-2) @ wide).squeeze(-2).to(x.dtype), h_post, h_res


def _post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> tuple[Tensor, ...]:
    y = h_post.unsqueeze(-1) * h_out.unsqueeze(-2)
    for j in range(x.shape[-2]):
        y = y + h_res[..., j, :, None] * x[..., j, None, :]
    return (y.to(x.dtype),)


def _post_matmul(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> tuple[Tensor, ...]:
    mixed = h_res.transpose(-1, -2) @ x.float()
    return ((mixed + h_post.unsqueeze(-1) * h_out.unsqueeze(-2)).to(x.dtype),)
