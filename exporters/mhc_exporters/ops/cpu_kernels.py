"""Our operators on CPU tensors: when our kernels serve, and their place in autograd and torch.compile."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mhc_exporters.compat import is_being_compiled, is_transformed, is_watched
from mhc_exporters.ops import formulas, native
from mhc_exporters.ops.native import STREAM_TYPES
from mhc_exporters.ops.whole_operators import LIBRARY, declare, torch_name
from mhc_graph_ops.ops import schema

__all__ = ["can_skip_dispatcher", "run_on_cpu"]

_PLAIN_TYPES = (Tensor, nn.Parameter)


def run_on_cpu(
    operator: schema.Operator, inputs: Sequence[Tensor], attributes: Mapping[str, Any]
) -> Sequence[Tensor] | None:
    """The results of our kernel, or None where the formulas must serve."""
    if inputs[0].dtype not in STREAM_TYPES or is_transformed():
        return None
    if not all(tensor.is_cpu and (type(tensor) in _PLAIN_TYPES or is_being_compiled(tensor)) for tensor in inputs):
        return None
    results = _KERNELS[operator].forward(*inputs, *attributes.values())
    return [results] if operator is schema.POST else results[: len(operator.outputs)]


def can_skip_dispatcher(inputs: Sequence[Tensor]) -> bool:
    """Whether nothing would notice `native.forward` in place of the operator. For one token that saves most time."""
    if torch.compiler.is_compiling() or is_watched() or is_transformed():
        return False
    records_gradients = torch.is_grad_enabled()
    for tensor in inputs:
        if type(tensor) not in _PLAIN_TYPES or not tensor.is_cpu or (records_gradients and tensor.requires_grad):
            return False
    return inputs[0].dtype in STREAM_TYPES


class _Kernels:
    """Registers `mhc::cpu_NAME` and `mhc::cpu_NAME_backward` for one operator."""

    def __init__(self, operator: schema.Operator) -> None:
        self._operator = operator
        self._input_count = len(operator.inputs)
        self._output_count = len(operator.outputs)
        kept = () if operator is schema.POST else ("normalised", "rms")
        self._tensor_count = self._input_count + self._output_count + len(kept)
        name = f"cpu_{torch_name(operator)}"
        self.forward = declare(
            name,
            operator,
            self._run_forward,
            lambda x, *_: native.empty_results(operator, x, keeps=True),
            results=self._output_count + len(kept),
        )
        self._backward = declare(
            f"{name}_backward",
            operator,
            self._run_backward,
            lambda *arguments: native.empty_gradients(operator, arguments, arguments[-self._input_count :]),
            results=self._input_count,
            more_tensors=(*(f"grad_{port.name}" for port in operator.outputs), *kept),
            flags=tuple(f"wants_{port.name}" for port in operator.inputs),
        )
        torch.library.register_autograd(self.forward, self._differentiate, setup_context=self._save, lib=LIBRARY)

    def _run_forward(self, *arguments: Any) -> tuple[Tensor, ...]:
        count = self._input_count
        return native.forward(self._operator, arguments[:count], arguments[count:], keeps=True)

    def _run_backward(self, *arguments: Any) -> tuple[Tensor, ...]:
        tensors = arguments[: self._tensor_count]
        attributes = arguments[self._tensor_count : -self._input_count]
        return native.backward(self._operator, tensors, attributes, arguments[-self._input_count :])

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        kept = () if self._operator is schema.POST else output[self._output_count :]
        ctx.mark_non_differentiable(*kept)
        ctx.save_for_backward(*inputs[: self._input_count], *kept)
        ctx.attributes = inputs[self._input_count :]

    def _differentiate(self, ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs = saved[: self._input_count]
        gradients = gradients[: self._output_count]
        wanted = ctx.needs_input_grad[: self._input_count]
        if torch.is_grad_enabled() or is_transformed():
            results = self._differentiate_formulas(inputs, ctx.attributes, gradients, wanted)
        else:
            results = self._backward(*inputs, *gradients, *saved[self._input_count :], *ctx.attributes, *wanted)
        chosen = [result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)]
        return (*chosen, *[None] * len(ctx.attributes))

    def _differentiate_formulas(
        self,
        inputs: Sequence[Tensor],
        attributes: native.Attributes,
        gradients: Sequence[Tensor],
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        """Gradients that can be differentiated in turn, which the kernels' cannot."""
        creates_graph = torch.is_grad_enabled()
        with torch.enable_grad(), formulas.without_autocast(inputs[0]):
            # One input may come from another, as h_out does from x. The gradient of a view leaves that path out.
            views = [tensor.view_as(tensor) for tensor in inputs]
            named = dict(zip(self._operator.defaults, attributes, strict=True))
            pairs = zip(formulas.run_formulas(self._operator, views, named), gradients, strict=True)
            outputs, weights = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            sources = [view for view, is_wanted in zip(views, wanted, strict=True) if is_wanted]
            found = iter(torch.autograd.grad(outputs, sources, weights, create_graph=creates_graph))
        return [next(found) if is_wanted else None for is_wanted in wanted]


_KERNELS = {operator: _Kernels(operator) for operator in schema.OPERATORS.values()}
