"""Our operators on NPU tensors. The vendor's own functions bring the gradients, except under torch.compile."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_ascend.chips.limits import KERNEL_TYPES, Family
from mhc_ascend.chips.names import find_chip
from mhc_exporters import compat
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops import schema

__all__ = ["has_kernel", "has_training_kernels", "run_backward", "run_for_training", "run_on_npu"]

DEVICE_TYPE = "npu"

_Results = Sequence[Tensor] | None


def run_on_npu(operator: schema.Operator, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> _Results:
    """The results of the vendor's kernel, or None where our formulas must serve."""
    x = inputs[0]
    # The vendor's functions call a compiled extension directly, which no tracer can follow.
    if x.device.type != DEVICE_TYPE or compat.is_fake(x) or torch.onnx.is_in_onnx_export():
        return None
    if compat.is_transformed() or not has_kernel(operator, x, attributes):
        return None
    # The vendor saves its intermediates whenever an input requires a gradient, even under no_grad.
    inputs = [tensor.contiguous() if torch.is_grad_enabled() else tensor.detach().contiguous() for tensor in inputs]
    if _needs_gradient(*inputs) and not _has_backward(operator, x):
        return None
    if x.dim() == 4:
        return _CALLS[operator](*inputs, **attributes)
    ports = zip(operator.inputs, inputs, strict=True)
    results = _CALLS[operator](*(t[None] if "..." in port.layout else t for port, t in ports), **attributes)
    return None if results is None else [result.squeeze(0) for result in results]


def has_kernel(operator: schema.Operator, x: Tensor, attributes: Mapping[str, Any]) -> bool:
    """Whether x is on an NPU whose forward kernel takes this call."""
    family = _family(x.device) if x.device.type == DEVICE_TYPE else None
    if family is None or not _within_limits(family, operator, x, attributes):
        return False
    return operator is not schema.PRE_SINKHORN_PREMIX or _declares("pre_mix")


def has_training_kernels(operator: schema.Operator, x: Tensor) -> bool:
    """Whether `run_for_training` and `run_backward` take a call for which there is a forward kernel."""
    name = "mhc_post" if operator is schema.POST else "mhc_pre_sinkhorn"
    return _has_backward(operator, x) and _function(name) is not None and _finds_operator(f"{name}_backward")


def run_for_training(
    operator: schema.Operator, inputs: Sequence[Tensor], attributes: Mapping[str, Any]
) -> Sequence[Tensor]:
    """All of the vendor's outputs for dense inputs, with x of rank 4. A Pre has eight."""
    if operator is schema.POST:
        return [torch.ops.cann_ops_transformer.mhc_post(*inputs)]
    return _call_pre_sinkhorn_operator(inputs, list(attributes.values()), out_flag=True)


def run_backward(
    operator: schema.Operator, tensors: Sequence[Tensor], attributes: Mapping[str, Any]
) -> Sequence[Tensor]:
    """The inputs' gradients. `tensors` are the inputs, the outputs' gradients, and a Pre's last five outputs."""
    vendor = torch.ops.cann_ops_transformer
    count = len(operator.inputs)
    inputs = tensors[:count]
    gradients = tensors[count : count + len(operator.outputs)]
    if operator is schema.POST:
        return vendor.mhc_post_backward(*gradients, *inputs)
    arguments = (*gradients[:3], *inputs[:4], *tensors[count + len(gradients) :])
    if not hasattr(vendor, "mhc_pre_sinkhorn_backward_v2"):  # which came with premix
        return vendor.mhc_pre_sinkhorn_backward(*arguments, attributes["hc_eps"])
    options = {"hc_eps": attributes["hc_eps"], "enable_hf32": _allows_hf32(inputs[0])}
    if operator is schema.PRE_SINKHORN_PREMIX:
        options |= {"pre_mix": inputs[4], "grad_pre": gradients[3]}
    return vendor.mhc_pre_sinkhorn_backward_v2(*arguments, **options)[:count]


@functools.cache
def _family(device: torch.device) -> Family | None:
    try:
        return find_chip(torch.get_device_module(device).get_device_name(device)).limits
    except MhcError:
        return None


def _within_limits(family: Family, operator: schema.Operator, x: Tensor, attributes: Mapping[str, Any]) -> bool:
    kernel = family.torch_kernel(operator.name)
    if kernel is None or x.numel() == 0 or str(x.dtype).removeprefix("torch.") not in KERNEL_TYPES:
        return False
    if "num_iters" in attributes and attributes["hc_eps"] == 0:
        return False  # the vendor's Sinkhorn can then give NaN
    streams, width = map(int, x.shape[-2:])  # torch.compile may have made them symbols
    if not all(limit.is_met for limit in kernel.limits(streams, width, attributes.get("num_iters"))):
        return False
    early_widths = kernel.widths_of_every_revision
    return early_widths is None or width in early_widths or _takes_any_width(width)


@functools.cache
def _takes_any_width(width: int) -> bool:
    """The 950's early kernels refuse all but two hidden sizes. Those that take the rest came with `pre_mix`."""
    if _function("mhc_pre_sinkhorn") is None:
        return False
    if not _declares("pre_mix"):
        warnings.warn(
            f"mhc_pre_sinkhorn runs unfused at a hidden size of {width}. Upgrade cann_ops_transformer and the operator "
            "package for its NPU kernel.",
            stacklevel=1,
        )
    return _declares("pre_mix")


def _declares(argument_name: str) -> bool:
    """Whether the installed mhc_pre_sinkhorn has this argument. `enable_hf32` came with `pre_mix`, and went again."""
    if _function("mhc_pre_sinkhorn") is None:
        return False
    declared = compat.declared_arguments(torch.ops.cann_ops_transformer.mhc_pre_sinkhorn)
    return any(argument.name == argument_name for argument in declared)


def _allows_hf32(x: Tensor) -> bool:
    """torch_npu.npu.aclnn.allow_hf32, which the vendor's functions follow. Its operators default to HF32."""
    settings = getattr(torch.get_device_module(x.device), "aclnn", None)
    return bool(getattr(settings, "allow_hf32", True))


def _has_backward(operator: schema.Operator, x: Tensor) -> bool:
    family = _family(x.device)
    kernel = None if family is None else family.torch_kernel(operator.name)
    return kernel is not None and (kernel.streams_with_gradient is None or x.shape[-2] in kernel.streams_with_gradient)


@functools.cache
def _function(name: str) -> Callable[..., Any] | None:
    try:
        function: Callable[..., Any] = getattr(importlib.import_module("cann_ops_transformer.ops"), name)
    except (ImportError, AttributeError) as error:
        warnings.warn(f"{name} runs unfused. Install cann_ops_transformer for its NPU kernel ({error}).", stacklevel=1)
        return None
    return function


def _finds_operator(name: str) -> bool:
    """The vendor's package registers some of its operators only when their own module is imported."""
    if not hasattr(torch.ops.cann_ops_transformer, name):
        with contextlib.suppress(ImportError):
            importlib.import_module(f"cann_ops_transformer.ops.{name}")
    return hasattr(torch.ops.cann_ops_transformer, name)


def _needs_gradient(*tensors: Tensor) -> bool:
    return any(tensor.requires_grad for tensor in tensors)


def _pre_sinkhorn(*inputs: Tensor, hc_mult: int, num_iters: int, hc_eps: float, norm_eps: float) -> _Results:
    function = _function("mhc_pre_sinkhorn")
    return None if function is None else function(*inputs, hc_mult, num_iters, hc_eps, norm_eps)


def _pre_sinkhorn_premix(*inputs: Tensor, hc_mult: int, num_iters: int, hc_eps: float, norm_eps: float) -> _Results:
    function = _function("mhc_pre_sinkhorn")
    if function is None or "pre_mix" not in inspect.signature(function).parameters:
        return None
    attributes = (hc_mult, num_iters, hc_eps, norm_eps)
    # Without a gradient the function leaves out h_pre, which the operator behind it still gives.
    if _needs_gradient(*inputs):
        results = function(*inputs[:4], *attributes, pre_mix=inputs[4])
        return results if len(results) == 4 else None
    return _call_pre_sinkhorn_operator(inputs, attributes, out_flag=False)[:4]


def _call_pre_sinkhorn_operator(
    inputs: Sequence[Tensor], attributes: Sequence[Any], out_flag: bool
) -> Sequence[Tensor]:
    options: dict[str, Any] = {"enable_hf32": _allows_hf32(inputs[0])} if _declares("enable_hf32") else {}
    if len(inputs) > 4:
        options["pre_mix"] = inputs[4]
    return torch.ops.cann_ops_transformer.mhc_pre_sinkhorn(*inputs[:4], *attributes, out_flag, **options)


def _pre(*inputs: Tensor, hc_eps: float, norm_eps: float) -> _Results:
    if not hasattr(torch.ops.npu, "npu_mhc_pre"):
        return None
    out_flag = int(_needs_gradient(*inputs))
    return torch.ops.npu.npu_mhc_pre(*inputs, norm_eps=norm_eps, hc_eps=hc_eps, out_flag=out_flag)[:3]


def _post(*inputs: Tensor) -> _Results:
    function = _function("mhc_post")
    return None if function is None else [function(*inputs)]


_CALLS: dict[schema.Operator, Callable[..., _Results]] = {
    schema.PRE_SINKHORN: _pre_sinkhorn,
    schema.PRE_SINKHORN_PREMIX: _pre_sinkhorn_premix,
    schema.PRE: _pre,
    schema.POST: _post,
}
