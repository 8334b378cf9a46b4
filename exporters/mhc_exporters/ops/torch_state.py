"""What torch is doing with the current call. It has no public way to ask most of this."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

__all__ = ["is_being_compiled", "is_transformed", "is_watched"]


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
