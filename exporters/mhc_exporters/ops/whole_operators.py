"""Declaring operators that stay whole under torch.compile, where the composite ones of `registration` dissolve."""

from collections.abc import Callable
from typing import Any

import torch

from mhc_graph_ops.ops import schema

__all__ = ["LIBRARY", "declare", "torch_name"]

LIBRARY = torch.library.Library("mhc", "FRAGMENT")

_NAMES = {
    schema.PRE_SINKHORN: "pre_sinkhorn",
    schema.PRE_SINKHORN_PREMIX: "pre_sinkhorn_premix",
    schema.PRE: "pre",
    schema.POST: "post",
}


def torch_name(operator: schema.Operator) -> str:
    return _NAMES[operator]


def declare(
    name: str,
    operator: schema.Operator,
    kernel: Callable[..., Any],
    fake_kernel: Callable[..., Any],
    *,
    results: int,
    more_tensors: tuple[str, ...] = (),
    flags: tuple[str, ...] = (),
) -> Any:
    """Its arguments are the operator's inputs, `more_tensors`, the operator's attributes, and `flags`.

    Both kernels return a tuple, also of one tensor.
    """
    arguments = [f"Tensor {tensor}" for tensor in (*(port.name for port in operator.inputs), *more_tensors)]
    arguments += [f"{type(default).__name__} {attribute}" for attribute, default in operator.defaults.items()]
    arguments += [f"bool {flag}" for flag in flags]
    LIBRARY.define(f"{name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * results)})")
    overload = getattr(torch.ops.mhc, name).default
    LIBRARY.impl(name, kernel if results > 1 else lambda *values: kernel(*values)[0], "CompositeExplicitAutograd")
    fake = fake_kernel if results > 1 else lambda *values: fake_kernel(*values)[0]
    torch.library.register_fake(overload, fake, lib=LIBRARY)
    return overload
