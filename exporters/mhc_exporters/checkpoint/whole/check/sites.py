"""Judging a part's mHC nodes by their gates, which are float32 and so show what a 16-bit output hides.

Each node's weights and attributes, as written, are applied to the reference's own streams, so that the two have the
very same input. There are two cases, and in both the nth call of a part belongs to its nth node:

1. The model calls a Pre operator. All its results are compared, on the streams and on faint ones that show `norm_eps`.
2. The model mixes its streams, with our Post operator or with a product in plain PyTorch. The matrix that it applies
   is compared with the one that reaches the MhcPost node.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from mhc_exporters.checkpoint.measures import Measure, measure_gate, measure_weighted_sum
from mhc_exporters.checkpoint.whole.check.parts import Part
from mhc_exporters.ops import formulas
from mhc_exporters.ops.registration import ops
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import attributes_of

__all__ = ["SiteCalls", "measure_sites"]

_PRE_OPERATORS = (ops.pre, ops.pre_sinkhorn, ops.pre_sinkhorn_premix)
_PRODUCTS = {"matmul", "__matmul__", "bmm", "einsum", "mul", "__mul__"}
# With this root mean square, the streams weigh as much in the norm as the usual epsilon does.
_FAINT = 1e-3


@dataclasses.dataclass(frozen=True)
class _Mixing:
    streams: Tensor  # [1,L,N,D]
    h_res: Tensor  # [1,L,N,N], as MhcPost takes it
    is_plain: bool


@dataclasses.dataclass
class SiteCalls:
    """What the reference did with its streams within one part."""

    pres: list[tuple[Any, tuple[Any, ...]]] = dataclasses.field(default_factory=list)
    mixings: list[_Mixing] = dataclasses.field(default_factory=list)

    def watch(self, part: Part, length: int, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if kwargs or not (part.pres or part.posts):
            return
        if func in _PRE_OPERATORS and args[0].shape[:-2].numel() == length:
            self.pres.append((func, (args[0].clone(), *args[1:])))
        elif func is ops.post and args[0].shape[:-2].numel() == length:
            self.mixings.append(_Mixing(_one_row(args[0]), _one_row(args[1]), is_plain=False))
        elif getattr(func, "__name__", "") in _PRODUCTS and part.posts:
            self.mixings.extend(_plain_mixing(part.posts[0], length, func, args))


def measure_sites(part: Part, calls: SiteCalls, weights: dict[str, Tensor], dtype: torch.dtype) -> Iterator[Measure]:
    """Where the calls and the nodes do not pair up, as when a site was left unfused, only the part's output tells."""
    if len(calls.pres) == len(part.pres):
        for node, (func, args) in zip(part.pres, calls.pres, strict=True):
            yield from _measure_pre(node, func, args, weights)
    if len(calls.mixings) == len(part.posts):
        for node, mixing in zip(part.posts, calls.mixings, strict=True):
            yield from _measure_mixing(node, mixing, weights, dtype)


def _measure_pre(node: ir.Node, func: Any, args: tuple[Any, ...], weights: dict[str, Tensor]) -> Iterator[Measure]:
    streams, *rest = args
    faint = functional.rms_norm(streams, streams.shape[-2:], eps=torch.finfo(torch.float32).tiny) * _FAINT
    for x, remark in ((streams, ""), (faint, " on faint streams")):
        expected = func(x, *rest)
        actual = _apply(node, _one_row(x), weights)
        h_in, h_post, h_res = (theirs.reshape(ours.shape) for ours, theirs in zip(actual, expected, strict=False))
        where = f"of {node.name}{remark}"
        if func is not ops.pre_sinkhorn_premix:  # which reads through the previous site's gate
            yield measure_weighted_sum(f"h_in {where}", actual[0], h_in)
        yield from measure_gate(f"h_post {where}", actual[1], h_post)
        yield from measure_gate(f"h_res {where}", actual[2], h_res, is_sinkhorn=func is not ops.pre)


def _measure_mixing(
    post: ir.Node, mixing: _Mixing, weights: dict[str, Tensor], dtype: torch.dtype
) -> Iterator[Measure]:
    source, passed = _source(post.inputs[1], ("Identity", "Reshape", "Transpose"))
    pre = source.producer()
    if pre is None or pre.domain != schema.DOMAIN or "num_iters" not in attributes_of(pre):
        return
    same_values = ("Cast", "Identity", "Reshape")
    if _source(pre.inputs[0], same_values)[0] is not _source(post.inputs[0], same_values)[0]:
        return
    is_transposed = sum(node.op_type == "Transpose" for node in passed) % 2 == 1
    expected = mixing.h_res.mT if is_transposed else mixing.h_res
    h_res = _apply(pre, mixing.streams, weights)[2]
    for measure in measure_gate(f"h_res into {post.name}", h_res, expected, is_sinkhorn=True):
        # The constants of plain code are traced in the model's type, which rounds them once.
        one_rounding = torch.finfo(dtype).eps / 2 if mixing.is_plain else 0
        yield dataclasses.replace(measure, tolerances=measure.tolerances.clamp(min=one_rounding))


def _source(value: ir.Value | None, through: Sequence[str]) -> tuple[ir.Value, list[ir.Node]]:
    """Where `value` comes from, and the nodes on the way."""
    passed = []
    while value is not None and (node := value.producer()) is not None and node.op_type in through:
        passed.append(node)
        value = node.inputs[0]
    assert value is not None
    return value, passed


def _apply(pre: ir.Node, x: Tensor, weights: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """h_in, h_post and the square h_res of a Pre node."""
    attributes = attributes_of(pre)
    phi, alpha, bias = (weights[str(value.name)] for value in pre.inputs[1:4] if value)
    gates = formulas.gates(x, phi, alpha, bias, attributes["hc_eps"], attributes["norm_eps"])
    h_res = gates.res_logits
    if "num_iters" in attributes:
        h_res = formulas.sinkhorn(h_res, attributes["num_iters"], attributes["hc_eps"])[1][-1]
    return formulas.read(x, gates.h_pre), gates.h_post, h_res


def _plain_mixing(post: ir.Node, length: int, func: Callable[..., Tensor], args: tuple[Any, ...]) -> Iterator[_Mixing]:
    """The mixing, if this is a product of a matrix for each token with the streams.

    Code has the matrix either way round, so it is read off the product with streams that are rows of the identity.
    """
    shape = post.outputs[0].shape
    if shape is None or not isinstance(n := shape[-2], int) or not isinstance(width := shape[-1], int) or width <= n:
        return
    operands = [arg for arg in args if isinstance(arg, Tensor)]
    by_shape = {tuple(operand.squeeze().shape): operand for operand in operands}
    if len(operands) != 2 or set(by_shape) != {(length, n, n), (length, n, width)}:
        return
    streams = by_shape[length, n, width]
    identity = torch.eye(n, width).repeat(length, 1, 1).reshape(streams.shape)
    product = func(*(identity if arg is streams else arg for arg in args))
    if product.numel() == n * streams.numel():  # written as (h_res[..., None] * x[..., None, :]).sum(-3)
        product = product.sum(-2 if streams.shape[-2] == n else -3)
    if product.squeeze().shape == (length, n, width):
        h_res = product.reshape(1, length, n, width)[..., :n].mT.clone()
        yield _Mixing(streams.reshape(1, length, n, width).clone(), h_res, is_plain=True)


def _one_row(tensor: Tensor) -> Tensor:
    return tensor.reshape(1, -1, *tensor.shape[-2:]).clone()
