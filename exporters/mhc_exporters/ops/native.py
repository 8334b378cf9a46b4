"""Our CPU kernels on the memory of real tensors, and on torch's threads.

phi is read where it lies on every call. A packed copy could outlive an edit through `.data` or a NumPy view, of which
torch keeps no record.
"""

import ctypes
import dataclasses
import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mhc_exporters.compat import empty_on_cpu, native_library_path
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops import schema
from mhc_graph_ops.runtime.library import instruction_set, load_library

__all__ = [
    "STREAM_TYPES",
    "Attributes",
    "Plan",
    "backward",
    "empty_gradients",
    "empty_results",
    "forward",
    "make_plan",
]

STREAM_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # in the order of the library's Storage

# What a Pre keeps for its backward pass, besides its inputs.
_KEPT = (schema.Port("normalised", "...,M"), schema.Port("rms", "..."))

# The library's Call: a header, then room for the addresses of inputs, outputs, kept values, an addend and gradients.
_HEADER = struct.Struct("qNNNqddP")
_ROOMS = (5, 4, 2, 1, 5)
_OUT_OF_MEMORY = 2

Attributes = tuple[int | float, ...]  # in the order of the operator's defaults

_contiguous = Tensor.contiguous
_is_negated = Tensor.is_neg
_address = Tensor.data_ptr


@dataclasses.dataclass(frozen=True, slots=True)
class Plan:
    """All that follows from a call's shapes, types and attributes."""

    operator: schema.Operator
    kernel: Callable[[bytes], int]
    pack: Callable[..., bytes]  # takes the addresses
    results: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]  # shape, strides and type

    def run_forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if any(map(_is_negated, inputs)):  # such as the imaginary part of a conjugate, whose sign is left to apply
            inputs = [tensor.resolve_neg() for tensor in inputs]
        tensors = (*map(_contiguous, inputs), *itertools.starmap(empty_on_cpu, self.results))
        self.call(tensors)
        # If dynamo traces this frame, it frees a dense copy after its last use. So that use comes after the kernel.
        return tensors[len(inputs) :]

    def call(self, tensors: Sequence[Tensor]) -> None:
        addresses = [*map(_address, tensors)]  # 0 for a tensor with no elements
        if not all(addresses) and any(tensor.numel() and not tensor.data_ptr() for tensor in tensors):
            raise MhcError(f"{self.operator.name}: a tensor has no memory behind it. Pass one that holds its values.")
        if outcome := self.kernel(self.pack(*addresses)):
            raise _failure(self.operator, outcome)


def forward(operator: schema.Operator, inputs: Sequence[Tensor], attributes: Attributes) -> tuple[Tensor, ...]:
    """The outputs, and then what `backward` needs."""
    plan = make_plan(operator, attributes, True, *[(tensor.shape, tensor.dtype) for tensor in inputs])
    return plan.run_forward(inputs)


def backward(
    operator: schema.Operator, tensors: Sequence[Tensor], attributes: Attributes, wanted: Sequence[bool]
) -> tuple[Tensor, ...]:
    """The inputs' gradients. `tensors` are the inputs, the outputs' gradients, and what `forward` kept.

    For a Pre, they end with an addend for the gradient of x. One with no elements adds nothing.
    """
    plan = make_plan(operator, attributes, True, *[(tensor.shape, tensor.dtype) for tensor in tensors])
    dense = (*map(_contiguous, tensors), *empty_gradients(operator, tensors, wanted))
    plan.call(dense)
    return dense[len(tensors) :]


def empty_results(operator: schema.Operator, x: Tensor, keeps: bool) -> tuple[Tensor, ...]:
    """Uninitialised tensors like those that `forward` returns."""
    return tuple(
        x.new_empty(shape, dtype=dtype) for shape, dtype in _describe_results(operator, x.shape, x.dtype, keeps)
    )


def empty_gradients(operator: schema.Operator, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    """A Pre can leave out its two large gradients, of x and phi. They then have no elements."""
    return tuple(
        tensor.new_empty(tensor.shape if is_wanted or operator is schema.POST or port.name not in ("x", "phi") else 0)
        for port, tensor, is_wanted in zip(operator.inputs, tensors, wanted, strict=False)
    )


def _describe_results(
    operator: schema.Operator, x_shape: Sequence[int], x_type: torch.dtype, keeps: bool
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    ports = operator.outputs + (_KEPT if keeps and operator is not schema.POST else ())
    x_shape = [*x_shape[:-2], int(x_shape[-2]), x_shape[-1]]  # torch.compile may have made N a symbol
    return [(tuple(port.shape(x_shape)), x_type if port.has_stream_type else torch.float32) for port in ports]


@functools.lru_cache(maxsize=1024)
def make_plan(
    operator: schema.Operator, attributes: Attributes, keeps: bool, *tensors: tuple[torch.Size, torch.dtype]
) -> Plan:
    """Checks the call, since the kernels trust it. A backward call is one that has more tensors than the inputs."""
    count = len(operator.inputs)
    named = dict(zip(operator.defaults, attributes, strict=True))
    _check_inputs(operator, tensors[:count], named)
    x_shape, x_type = tensors[0]
    results = _describe_results(operator, x_shape, x_type, keeps)
    is_backward = len(tensors) > count
    addends = tensors[count + len(results) :]
    if is_backward and (list(tensors[count:]) != [*results, *addends] or set(addends) - {tensors[0], ((0,), x_type)}):
        raise MhcError(f"{operator.name}: x has changed its shape or type since the forward pass. Run that again.")

    header = _HEADER.pack(
        STREAM_TYPES.index(x_type),
        x_shape[:-2].numel(),
        *x_shape[-2:],
        named.get("num_iters", 0),
        named.get("hc_eps", 0),
        named.get("norm_eps", 0),
        _parallel_for(),
    )
    kept = len(results) - len(operator.outputs)
    counts = (count, len(operator.outputs), kept, len(addends), count if is_backward else 0)
    rooms = "".join(f"{used}P{8 * (room - used)}x" for used, room in zip(counts, _ROOMS, strict=True))
    name = ("MhcPost" if operator is schema.POST else "MhcPre") + ("Backward" if is_backward else "")
    pack = functools.partial(struct.Struct(f"{len(header)}s{rooms}").pack, header)
    layouts = [(shape, _dense_strides(shape), dtype) for shape, dtype in results]
    return Plan(operator, getattr(load_library(), name), pack, layouts)


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def _check_inputs(
    operator: schema.Operator, inputs: Sequence[tuple[torch.Size, torch.dtype]], attributes: dict[str, int | float]
) -> None:
    shapes: list[Sequence[int]] = [shape for shape, _ in inputs]
    x_shape = shapes[0]
    if operator is schema.POST and len(x_shape) > 2 and shapes[1] == (*x_shape[:-2], x_shape[-2] ** 2):
        shapes[1] = (*x_shape[:-1], x_shape[-2])  # a flat h_res has the same memory
    operator.check_types([str(dtype).removeprefix("torch.") for _, dtype in inputs], operator.name)
    operator.check_attributes(attributes, operator.name)
    operator.check_shapes(shapes, attributes, operator.name)


@functools.cache
def _parallel_for() -> int | None:
    """The address of a function in torch's stable C interface, which runs tasks on torch's threads."""
    return ctypes.cast(ctypes.CDLL(native_library_path()).torch_parallel_for, ctypes.c_void_p).value


def _failure(operator: schema.Operator, outcome: int) -> MhcError:
    instruction_set()  # raises, if MHC_ONNX_ISA is the cause
    if outcome == _OUT_OF_MEMORY:
        return MhcError(f"{operator.name}: out of memory. Use fewer tokens at a time.")
    return MhcError(f"{operator.name}: torch could not start its threads. Lower torch.set_num_threads.")
