"""Our operators on CPU tensors: when our kernels serve, and their place in autograd and torch.compile."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mhc_exporters.compat import is_being_compiled, is_transformed
from mhc_exporters.ops import formulas, native
from mhc_exporters.ops.native import STREAM_TYPES
from mhc_exporters.ops.whole_operators import LIBRARY, declare, torch_name
from mhc_graph_ops.ops import schema

__all__ = ["PLAIN_TYPES", "differentiate", "run_on_cpu"]

PLAIN_TYPES = (Tensor, nn.Parameter)


def run_on_cpu(
    operator: schema.Operator, inputs: Sequence[Tensor], attributes: Mapping[str, Any]
) -> Sequence[Tensor] | None:
    """The results of our kernel, or None where the formulas must serve."""
    if inputs[0].dtype not in STREAM_TYPES or is_transformed():
        return None
    if not all(tensor.is_cpu and (type(tensor) in PLAIN_TYPES or is_being_compiled(tensor)) for tensor in inputs):
        return None
    results = _KERNELS[operator.name].forward(*inputs, *attributes.values())
    return [results] if operator is schema.POST else results[: len(operator.outputs)]


def differentiate(
    operator: schema.Operator,
    saved: Sequence[Tensor],
    attributes: native.Attributes,
    gradients: Sequence[Tensor],
    wanted: Sequence[bool],
    addend: Tensor | None = None,
) -> list[Tensor | None]:
    """The inputs' gradients, from the outputs'. `saved` is the inputs, and then what the forward kernel kept.

    A Pre adds `addend` to the gradient of x.
    """
    inputs = saved[: len(operator.inputs)]
    if torch.is_grad_enabled() or is_transformed():
        results = _differentiate_formulas(operator, inputs, attributes, gradients, wanted)
        return results if addend is None else [addend + results[0], *results[1:]]
    extra = [*saved[len(inputs) :]]
    if operator is not schema.POST:
        extra.append(inputs[0].new_empty(0) if addend is None else addend)
    results = _KERNELS[operator.name].backward(*inputs, *gradients, *extra, *attributes, *wanted)
    return [result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True)]


def _differentiate_formulas(
    operator: schema.Operator,
    inputs: Sequence[Tensor],
    attributes: native.Attributes,
    gradients: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Any]:
    """Gradients that can be differentiated in turn, which the kernels' cannot."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad(), formulas.without_autocast(inputs[0]):
        # One input may come from another, as h_out does from x. The gradient of a view leaves that path out.
        views = [tensor.view_as(tensor) for tensor in inputs]
        named = dict(zip(operator.defaults, attributes, strict=True))
        pairs = zip(formulas.run_formulas(operator, views, named), gradients, strict=True)
        outputs, weights = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        sources = [view for view, is_wanted in zip(views, wanted, strict=True) if is_wanted]
        found = iter(torch.autograd.grad(outputs, sources, weights, create_graph=creates_graph))
    return [next(found) if is_wanted else None for is_wanted in wanted]


class _Kernels:
    """Registers `mhc::cpu_NAME` and `mhc::cpu_NAME_backward` for one operator."""

    def __init__(self, operator: schema.Operator) -> None:
        self._operator = operator
        self._input_count = len(operator.inputs)
        self._output_count = len(operator.outputs)
        kept = () if operator is schema.POST else ("normalised", "rms")
        addend = () if operator is schema.POST else ("addend",)
        more_tensors = (*(f"grad_{port.name}" for port in operator.outputs), *kept, *addend)
        self._tensor_count = self._input_count + len(more_tensors)
        name = f"cpu_{torch_name(operator)}"
        self.forward = declare(
            name,
            operator,
            self._run_forward,
            lambda x, *_: native.empty_results(operator, x, keeps=True),
            results=self._output_count + len(kept),
        )
        self.backward = declare(
            f"{name}_backward",
            operator,
            self._run_backward,
            lambda *arguments: native.empty_gradients(operator, arguments, arguments[-self._input_count :]),
            results=self._input_count,
            more_tensors=more_tensors,
            flags=tuple(f"wants_{port.name}" for port in operator.inputs),
        )
        torch.library.register_autograd(self.forward, self._differentiate, setup_context=self._save, lib=LIBRARY)

    def _run_forward(self, *arguments: Any) -> tuple[Tensor, ...]:
        return native.forward(self._operator, arguments[: self._input_count], arguments[self._input_count :])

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
        wanted = ctx.needs_input_grad[: self._input_count]
        found = differentiate(
            self._operator, ctx.saved_tensors, ctx.attributes, gradients[: self._output_count], wanted
        )
        return (*found, *[None] * len(ctx.attributes))


# By name, because compiled autograd cannot hash an operator.
_KERNELS = {name: _Kernels(operator) for name, operator in schema.OPERATORS.items()}
