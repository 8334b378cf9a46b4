"""Every private or deprecated name of torch that we use. When a release of torch moves one, this file changes."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, is_fake
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_any, tree_leaves, tree_map_only

__all__ = [
    "NAME_SCOPES_KEY",
    "REGISTRATION_LOGGER",
    "STACK_TRACE_KEY",
    "declared_arguments",
    "edit_count",
    "empty_on_cpu",
    "forward_hooks",
    "has_legacy_exporter",
    "is_being_compiled",
    "is_fake",
    "is_transformed",
    "is_watched",
    "legacy_constant",
    "native_library_path",
    "operator_of",
    "register_legacy_symbolic",
    "shallow_copy",
    "tree_any",
    "tree_leaves",
    "tree_map_only",
    "viewed_tensor",
]

_Module = TypeVar("_Module", bound=nn.Module)

# Where the dynamo exporter logs, and what it notes on each node.
REGISTRATION_LOGGER = "torch.onnx._internal.exporter._registration"
NAME_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
STACK_TRACE_KEY = "pkg.torch.onnx.stack_trace"

_OLDEST_LEGACY_OPSET = 9

# Takes a shape, strides and a type. Inductor's code allocates with it, in a third of the time of `new_empty`.
empty_on_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _empty_strided_cpu


def viewed_tensor(tensor: Tensor) -> Tensor:
    """The tensor that owns the memory: `tensor` itself, unless it is a view."""
    return tensor if tensor._base is None else tensor._base


def edit_count(tensor: Tensor) -> int:
    """Rises whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Those that run before `forward`, and those that run after it."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def shallow_copy(module: _Module) -> _Module:
    """A module with the same children, which can be replaced without touching `module`."""
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    return twin


def operator_of(function: object) -> OpOverloadPacket | None:
    """`torch.ops.a.b`, for itself and for its overloads such as `torch.ops.a.b.default`. None for anything else."""
    if isinstance(function, OpOverload):
        return function.overloadpacket
    return function if isinstance(function, OpOverloadPacket) else None


def declared_arguments(operator: OpOverloadPacket) -> list[torch.Argument]:
    return list(operator.default._schema.arguments)


def is_being_compiled(tensor: Tensor) -> bool:
    """Whether torch.compile is tracing `tensor`. torch.export does not count: its programs must run without us."""
    is_compile = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    return is_compile and type(tensor) in (FakeTensor, FunctionalTensor)


def is_transformed() -> bool:
    """Whether this is within one of torch.func's transforms, such as vmap, or within forward-mode autograd."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a mode, the TorchScript tracer or the profiler wants to see each operator."""
    return bool(
        torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def native_library_path() -> str:
    """A library that links to all of torch's, so that their C functions can be found through it."""
    return torch._C.__file__


def has_legacy_exporter() -> bool:
    """torch has deprecated the exporter behind `dynamo=False`. Nothing of it may be needed to import our package."""
    return hasattr(torch.onnx, "register_custom_op_symbolic")


def register_legacy_symbolic(operator_name: str, symbolic: Callable[..., Any]) -> None:
    """Tells the legacy exporter, if torch still has one, how to write an operator."""
    if has_legacy_exporter():
        torch.onnx.register_custom_op_symbolic(operator_name, symbolic, _OLDEST_LEGACY_OPSET)


def legacy_constant(value: torch.Value, kind: Literal["i", "f"]) -> Any:
    """The int or float that a value in the legacy exporter's graph holds."""
    from torch.onnx import symbolic_helper  # it goes when that exporter does

    return symbolic_helper._parse_arg(value, kind)
