"""Our operators on NPU tensors under torch.compile, as `mhc::npu_pre_sinkhorn` and `mhc::npu_post`.

torchair turns those into GE's own operators. Any other backend calls them, and so reaches the vendor's functions.
"""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_ascend.chips.limits import GE_TYPES
from mhc_exporters.compat import is_being_compiled, is_transformed
from mhc_exporters.ops import formulas, native, npu_kernels
from mhc_exporters.ops.whole_operators import declare, torch_name
from mhc_graph_ops.ops import schema

__all__ = ["run_in_npu_graph"]

# torch_npu puts a placeholder for torchair itself in sys.modules, so a part of it shows whether it is in use.
_TORCHAIR_PART = "torchair._ge_concrete_graph.fx2ge_converter"

# GE wants every output of an operator named, also the five that only training fills.
_GE_OUTPUTS = {
    schema.PRE_SINKHORN: ["hin", "h_post", "h_res", "h_pre", "hc_before_norm", "inv_rms", "sum_out", "norm_out"],
    schema.POST: ["y"],
}


def run_in_npu_graph(
    operator: schema.Operator, inputs: Sequence[Tensor], attributes: Mapping[str, Any]
) -> Sequence[Tensor] | None:
    """The results of the whole operator, or None where the graph must hold our formulas."""
    if operator not in _WHOLE or not is_being_compiled(inputs[0]) or is_transformed():
        return None
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return None
    if not npu_kernels.has_kernel(operator, inputs[0], attributes):
        return None
    if _TORCHAIR_PART in sys.modules:
        _register_converter(operator)

    # GE's MhcPreSinkhorn must know N, which its MhcPost forgets if any axis is dynamic. So the shapes are constants.
    x = inputs[0]
    flat = [1, -1, int(x.shape[-2]), int(x.shape[-1])]
    ports = zip(operator.inputs, inputs, strict=True)
    tensors = [tensor.reshape(port.shape(flat)) if "..." in port.layout else tensor for port, tensor in ports]
    results = _WHOLE[operator](*tensors, *attributes.values())
    results = [results] if operator is schema.POST else results
    return [result.reshape(*x.shape[:-2], *result.shape[2:]) for result in results]


def _run(operator: schema.Operator, *arguments: Any) -> tuple[Tensor, ...]:
    inputs = arguments[: len(operator.inputs)]
    attributes = dict(zip(operator.defaults, arguments[len(inputs) :], strict=True))
    with torch.no_grad(), formulas.without_autocast(inputs[0]):
        results = npu_kernels.run_on_npu(operator, inputs, attributes)
        # Without the vendor's package there is no kernel. Either way, the graph counts on dense results.
        return tuple(result.contiguous() for result in results or formulas.run_formulas(operator, inputs, attributes))


@functools.cache
def _register_converter(operator: schema.Operator) -> None:
    from torchair import register_fx_node_ge_converter
    from torchair._ge_concrete_graph.compat_ir import ge_op
    from torchair.ge import attr

    def convert(*arguments: Any, meta_outputs: Any = None) -> Any:
        inputs = {port.name: value for port, value in zip(operator.inputs, arguments, strict=False)}
        if operator is schema.POST:
            return ge_op(GE_TYPES[operator.name], inputs=inputs, outputs=_GE_OUTPUTS[operator])
        hc_mult, num_iters, hc_eps, norm_eps = arguments[len(inputs) :]
        attributes = {
            "hc_mult": attr.Int(hc_mult),
            "num_iters": attr.Int(num_iters),
            "hc_eps": attr.Float(hc_eps),
            "norm_eps": attr.Float(norm_eps),
            "need_backward": attr.Bool(False),  # its default writes 829 more floats for each token
        }
        results = ge_op(GE_TYPES[operator.name], inputs=inputs, attrs=attributes, outputs=_GE_OUTPUTS[operator])
        return results[: len(operator.outputs)]

    register_fx_node_ge_converter(_WHOLE[operator])(convert)


def _declare(operator: schema.Operator) -> Any:
    return declare(
        f"npu_{torch_name(operator)}",
        operator,
        functools.partial(_run, operator),
        lambda x, *_: native.empty_results(operator, x, keeps=False),
        results=len(operator.outputs),
    )


_WHOLE = {operator: _declare(operator) for operator in _GE_OUTPUTS}
