"""Our operators on NPU tensors under torch.compile, as the `mhc::npu_*` operators, which stay whole.

torchair turns those into GE's own operators. Any other backend calls them, and so reaches the vendor's kernels.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_exporters.compat import is_being_compiled, is_transformed
from mhc_exporters.ops import formulas, native, npu_converters, npu_kernels
from mhc_exporters.ops.whole_operators import LIBRARY, declare, torch_name
from mhc_graph_ops.ops import schema

__all__ = ["run_in_npu_graph"]

# torch_npu puts a placeholder for torchair itself in sys.modules, so a part of it shows whether it is in use.
_TORCHAIR_PART = "torchair._ge_concrete_graph.fx2ge_converter"


def run_in_npu_graph(
    operator: schema.Operator, inputs: Sequence[Tensor], attributes: Mapping[str, Any]
) -> Sequence[Tensor] | None:
    """The results of the whole operator, or None where the graph must hold our formulas."""
    x = inputs[0]
    if not is_being_compiled(x) or is_transformed():
        return None
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    if operator is schema.PRE:
        return None if needs_gradient else _run_pre(inputs, attributes)
    if not npu_kernels.has_kernel(operator, x, attributes):
        return None
    if needs_gradient and not npu_kernels.has_training_kernels(operator, x):
        return None
    whole = _WHOLE[operator]
    results = whole.call(whole.training if needs_gradient else whole.inference, inputs, attributes)
    return [_with_tokens_of(x, result) for result in results[: len(operator.outputs)]]


def _run_pre(inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> Sequence[Tensor] | None:
    """GE has no MhcPre. In training mode, its MhcPreSinkhorn also gives the projection, and the logits follow."""
    x, _, alpha, bias = inputs
    operator = schema.PRE_SINKHORN
    n = int(x.shape[-2])
    attributes = {**operator.defaults, "hc_mult": n, **attributes}
    if not npu_kernels.has_kernel(operator, x, attributes) or not npu_kernels.has_training_kernels(operator, x):
        return None
    h_in, h_post, _, _, projected, inv_rms, *_ = _WHOLE[operator].call(_WHOLE[operator].training, inputs, attributes)
    logits = projected[..., 2 * n :] * inv_rms * alpha[2] + bias[2 * n :]
    return [_with_tokens_of(x, result) for result in (h_in, h_post, logits.unflatten(-1, (n, n)))]


def _with_tokens_of(x: Tensor, result: Tensor) -> Tensor:
    return result.reshape(*x.shape[:-2], *result.shape[2:])


class _Operators:
    """Registers `mhc::npu_NAME`, `mhc::npu_NAME_training` and `mhc::npu_NAME_backward` for one operator.

    In training, a Pre returns all eight of the vendor's outputs, and keeps the last five for its backward pass.
    """

    def __init__(self, operator: schema.Operator) -> None:
        self._operator = operator
        self._input_count = len(operator.inputs)
        self._output_count = len(operator.outputs)
        self._has_converters = False
        name = f"npu_{torch_name(operator)}"
        kept = () if operator is schema.POST else npu_converters.KEPT
        self.inference = declare(name, operator, self._infer, self._fake_inference, results=self._output_count)
        self.training = declare(
            f"{name}_training",
            operator,
            self._train,
            self._fake_training,
            results=len(npu_converters.forward_outputs(operator)),
        )
        self._backward = declare(
            f"{name}_backward",
            operator,
            self._run_backward,
            lambda *arguments: tuple(tensor.new_empty(tensor.shape) for tensor in arguments[: self._input_count]),
            results=self._input_count,
            more_tensors=(*(f"grad_{port.name}" for port in operator.outputs), *kept),
        )
        torch.library.register_autograd(self.training, self._differentiate, setup_context=self._save, lib=LIBRARY)

    def call(self, overload: Any, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> Sequence[Tensor]:
        """The results have the token axes [1,T]."""
        if _TORCHAIR_PART in sys.modules and not self._has_converters:
            npu_converters.register(self._operator, self.inference, self.training, self._backward)
            self._has_converters = True
        # GE's MhcPreSinkhorn must know N, which its MhcPost forgets if any axis is dynamic. So the shapes are constant.
        flat = [1, -1, *map(int, inputs[0].shape[-2:])]
        ports = zip(self._operator.inputs, inputs, strict=True)
        tensors = [tensor.reshape(port.shape(flat)) if "..." in port.layout else tensor for port, tensor in ports]
        results = overload(*tensors, *attributes.values())
        return [results] if self._operator is schema.POST else results

    def _split(self, arguments: Sequence[Any]) -> tuple[list[Tensor], dict[str, Any]]:
        """The tensors, which are made dense, and the attributes."""
        count = len(arguments) - len(self._operator.defaults)
        tensors = [tensor.contiguous() for tensor in arguments[:count]]
        return tensors, dict(zip(self._operator.defaults, arguments[count:], strict=True))

    def _infer(self, *arguments: Any) -> tuple[Tensor, ...]:
        inputs, attributes = self._split(arguments)
        with torch.no_grad(), formulas.without_autocast(inputs[0]):
            results = npu_kernels.run_on_npu(self._operator, inputs, attributes)
            # Without the vendor's package there is no kernel.
            return _dense(results or formulas.run_formulas(self._operator, inputs, attributes))

    def _train(self, *arguments: Any) -> tuple[Tensor, ...]:
        inputs, attributes = self._split(arguments)
        with torch.no_grad(), formulas.without_autocast(inputs[0]):
            return _dense(npu_kernels.run_for_training(self._operator, inputs, attributes))

    def _run_backward(self, *arguments: Any) -> tuple[Tensor, ...]:
        tensors, attributes = self._split(arguments)
        with torch.no_grad(), formulas.without_autocast(tensors[0]):
            return _dense(npu_kernels.run_backward(self._operator, tensors, attributes))

    def _fake_inference(self, x: Tensor, *_: Any) -> tuple[Tensor, ...]:
        return native.empty_results(self._operator, x, keeps=False)

    def _fake_training(self, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        results = self._fake_inference(x)
        if self._operator is schema.POST:
            return results
        n, num_iters, _, _ = arguments[self._input_count - 1 :]
        tokens = x.shape[:-2]
        steps = 2 * num_iters
        shapes = [(*tokens, n), (*tokens, n * (n + 2)), (*tokens, 1), (steps, *tokens, n), (steps, *tokens, n, n)]
        return (*results[:3], *(x.new_empty(shape, dtype=torch.float32) for shape in shapes))

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        outputs = (output,) if self._operator is schema.POST else output
        ctx.mark_non_differentiable(*outputs[self._output_count :])
        ctx.save_for_backward(*inputs[: self._input_count], *outputs[3:])
        ctx.attributes = inputs[self._input_count :]

    def _differentiate(self, ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        inputs = saved[: self._input_count]
        kept = saved[self._input_count :]
        results = self._backward(*inputs, *gradients[: self._output_count], *kept, *ctx.attributes)
        return (*results, *[None] * len(ctx.attributes))


def _dense(results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The graph counts on the strides that the fake kernels gave."""
    return tuple(result.contiguous() for result in results)


_WHOLE = {operator: _Operators(operator) for operator in (schema.PRE_SINKHORN, schema.PRE_SINKHORN_PREMIX, schema.POST)}
