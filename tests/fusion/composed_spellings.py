"""An mHC block assembled from independent choices, every combination of which is exactly mHC."""

import math

import torch
import torch.nn.functional as F
from torch import nn

CHOICES = {
    "n": [4, 2, 3, 5],
    "d": [8, 4, 24, 7],
    "iters": [3, 1, 2, 6],
    "layout": ["bsnd", "packed", "bnsd", "bsdn", "tnd", "in_batch", "list"],
    "norm": ["rsqrt", "divide", "sum", "l2", "power", "magnitude"],
    "norm_place": ["before", "after"],
    "norm_eps": [1e-6, 1e-5, 1e-20],
    "gamma": [False, True],
    "projection": ["linear", "biased", "three", "einsum", "per_stream", "broadcast"],
    "sigmoid": ["builtin", "exp", "tanh", "complement"],
    "sinkhorn": ["softmax", "by_hand", "reciprocal", "exp", "log", "log_softmax", "potentials", "scalings"],
    "columns_first": [False, True],
    "gain": [2.0, 1.0, 0.7],
    "read": ["broadcast", "matmul", "einsum", "loop"],
    "mix": ["matmul", "broadcast", "einsum", "loop", "rows", "joined"],
    "transposed": [True, False],
    "branch_bias": [False, True],
}


class Composed(nn.Module):
    """Takes and gives [B,S,N,D]. `depth` blocks share the choices but not the weights.

    `limit` clamps the mixing logits, after which only the rest of each block is ours.
    """

    def __init__(self, depth=1, seed=0, limit=None, **choices):
        super().__init__()
        self.choices = {name: options[0] for name, options in CHOICES.items()} | choices | {"limit": limit}
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.blocks = nn.ModuleList(_Block(**self.choices) for _ in range(depth))
        self.eval()

    def forward(self, x):
        (b, s), n, d, layout = x.shape[:2], self.choices["n"], self.choices["d"], self.choices["layout"]
        store, restore = {
            "bsnd": (lambda t: t, lambda t: t),
            "packed": (lambda t: t.flatten(2), lambda t: t.reshape(b, s, n, d)),
            "bnsd": (lambda t: t.transpose(1, 2), lambda t: t.transpose(1, 2)),
            "bsdn": (lambda t: t.transpose(2, 3), lambda t: t.transpose(2, 3)),
            "tnd": (lambda t: t.reshape(-1, n, d), lambda t: t),
            "in_batch": (
                lambda t: t.transpose(1, 2).reshape(-1, s, d),
                lambda t: t.reshape(b, n, s, d).transpose(1, 2),
            ),
            "list": (lambda t: [t[:, :, j].tanh() for j in range(n)], lambda t: torch.stack(t, 2)),
        }[layout]
        for block in self.blocks:
            stored = store(x)
            # An operator that fusion cannot see through makes the stored layout the site's real input.
            x = block(restore(stored if layout == "list" else stored.sin())).reshape(b, s, n, d)
        return x


class _Block(nn.Module):
    def __init__(self, n, d, **choices):
        super().__init__()
        self.n, self.d = n, d
        vars(self).update(choices)
        self.layer = nn.Linear(d, d)
        self.weight = nn.Parameter(torch.rand(n * d) + 0.5)
        self.phi = nn.Parameter(torch.randn(n * (n + 2), n * d) / (n * d) ** 0.5)
        self.alpha = nn.Parameter(torch.rand(3) + 0.5)
        self.bias, self.inner_bias = (nn.Parameter(torch.randn(n * (n + 2))) for _ in range(2))
        self.out_bias = nn.Parameter(torch.randn(d))
        self.hc_eps = 1e-6 if self.sinkhorn in ("softmax", "by_hand", "reciprocal") else 0.0

    def forward(self, x):
        n, wide = self.n, x.float()
        read, write, mixing = self.logits(wide.flatten(-2))
        mixing = mixing.reshape(*mixing.shape[:-1], n, n)
        mixing = mixing.clamp(-self.limit, self.limit) if self.limit else mixing
        h_in = self.read_streams(self.gate(read) + self.hc_eps, wide).to(x.dtype)
        h_out = self.layer(h_in).tanh().float()
        return self.write_streams(wide, self.balance(mixing), h_out, self.gain * self.gate(write)).to(x.dtype)

    def normalise(self, values, flat):
        eps, width = self.norm_eps, self.n * self.d
        if self.norm == "rsqrt":
            return values * (flat.square().mean(-1, keepdim=True) + eps).rsqrt()
        if self.norm == "divide":
            return values / (eps + (flat * flat).mean(-1)).sqrt().unsqueeze(-1)
        if self.norm == "sum":
            return values * math.sqrt(width) / (flat.pow(2).sum(-1, keepdim=True) + eps * width).sqrt()
        if self.norm == "l2":
            return values / (flat.norm(dim=-1, keepdim=True) ** 2 / width + eps).sqrt()
        base = flat.abs() if self.norm == "magnitude" else flat
        return (base.pow(2).mean(-1, keepdim=True) + eps).pow(-0.5) * values

    def logits(self, flat):
        n, d = self.n, self.d
        sizes = [n, n, n * n]
        v = self.normalise(flat, flat) if self.norm_place == "before" else flat
        v = v * self.weight if self.gamma else v
        z = {
            "three": lambda: torch.cat([F.linear(v, part) for part in self.phi.split(sizes)], -1),
            "einsum": lambda: torch.einsum("...k,mk->...m", v, self.phi),
            "per_stream": lambda: sum(
                v[..., j * d : (j + 1) * d] @ self.phi[:, j * d : (j + 1) * d].T for j in range(n)
            ),
            "broadcast": lambda: (v.unsqueeze(-2) * self.phi).sum(-1),
        }.get(self.projection, lambda: F.linear(v, self.phi))()
        z = self.normalise(z, flat) if self.norm_place == "after" else z
        z = z + self.inner_bias if self.projection == "biased" else z
        return [part * a + b for part, a, b in zip(z.split(sizes, -1), self.alpha, self.bias.split(sizes), strict=True)]

    def gate(self, z):
        if self.sigmoid == "exp":
            return 1 / (1 + (-z).exp())
        if self.sigmoid == "complement":
            return 1 - (-z).sigmoid()
        return 0.5 * (1 + (z / 2).tanh()) if self.sigmoid == "tanh" else z.sigmoid()

    def balance(self, z):
        first, second = (-2, -1) if self.columns_first else (-1, -2)
        axes, eps = [first, second] * self.iters, self.hc_eps
        if self.sinkhorn in ("log", "log_softmax"):
            z = z / 0.8
            for axis in axes:
                z = z - z.logsumexp(axis, keepdim=True) if self.sinkhorn == "log" else z.log_softmax(axis)
            return z.exp()
        if self.sinkhorn == "potentials":
            v = torch.zeros_like(z[..., :1, :1])
            for _ in range(self.iters):
                u = -math.log(self.n) - (z + v).logsumexp(first, keepdim=True)
                v = -math.log(self.n) - (z + u).logsumexp(second, keepdim=True)
            return (z + u + v).exp() * self.n
        if self.sinkhorn == "scalings":
            kernel, v = z.exp(), 1.0
            for _ in range(self.iters):
                u = 1 / (kernel * v).sum(first, keepdim=True)
                v = 1 / (kernel * u).sum(second, keepdim=True)
            return u * kernel * v
        if self.sinkhorn in ("exp", "by_hand"):
            m = z.exp() if self.sinkhorn == "exp" else (z - z.amax(first, keepdim=True)).exp()
            m = m / m.sum(first, keepdim=True) + eps
        else:
            m = z.softmax(first) + eps
        for axis in axes[1:]:
            total = m.sum(axis).unsqueeze(axis) + eps
            m = m * total.reciprocal() if self.sinkhorn == "reciprocal" else m / total
        return m

    def read_streams(self, gate, x):
        if self.read == "matmul":
            return (gate.unsqueeze(-2) @ x).squeeze(x.dim() - 2)
        if self.read == "einsum":
            return torch.einsum("...nd,...n->...d", x, gate)
        if self.read == "loop":
            return sum(gate[..., j : j + 1] * x[..., j, :] for j in range(self.n))
        return (gate.unsqueeze(-1).expand_as(x) * x).sum(-2)

    def write_streams(self, x, res, h, post):
        n, m = self.n, res.transpose(-1, -2) if self.transposed else res
        bias = post.unsqueeze(-1) * self.out_bias if self.branch_bias else 0
        if self.mix == "joined":
            return torch.cat([m, post.unsqueeze(-1)], -1) @ torch.cat([x, h.unsqueeze(-2)], -2) + bias
        if self.mix == "rows":
            rows = [post[..., i, None] * h + sum(m[..., i, j, None] * x[..., j, :] for j in range(n)) for i in range(n)]
            return torch.stack(rows, -2) + bias
        mixed = {
            "matmul": lambda: m @ x,
            "broadcast": lambda: (m.unsqueeze(-1) * x.unsqueeze(-3)).sum(-2),
            "einsum": lambda: torch.einsum("...ij,...jd->...id", m, x),
            "loop": lambda: sum(m[..., j, None] * x[..., j, None, :] for j in range(n)),
        }[self.mix]()
        return mixed + (post.unsqueeze(-1) * h.unsqueeze(-2) + bias)
