"""The registered operators, `torch.ops.mhc.*`.

Each has one composite kernel, which chooses among the vendor's kernels, ours and the formulas, and which writes an ONNX
node instead when the dynamo exporter runs it. The call therefore survives in an ExportedProgram and needs no
translation table.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_exporters import compat
from mhc_exporters.ops import formulas, sharding
from mhc_exporters.ops.cpu_kernels import run_on_cpu
from mhc_exporters.ops.dynamo_nodes import dynamo_node, dynamo_square, is_dynamo_export
from mhc_exporters.ops.legacy_nodes import legacy_square, legacy_symbolic
from mhc_exporters.ops.npu_graph import run_in_npu_graph
from mhc_exporters.ops.npu_kernels import run_on_npu
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops import schema

__all__ = ["ops"]

_LIBRARY = torch.library.Library("mhc", "DEF")
_INTERMEDIATES = 5

ops = torch.ops.mhc


def _check(operator: schema.Operator, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> None:
    types = [str(tensor.dtype).removeprefix("torch.") for tensor in inputs]
    # All-float64 calls serve gradcheck. No node takes them.
    if set(types) != {"float64"} or is_dynamo_export(inputs[0]):
        operator.check_types(types, operator.name)
    operator.check_attributes(attributes, operator.name)
    operator.check_shapes([tensor.shape for tensor in inputs], attributes, operator.name)


def _run(operator: schema.Operator, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> Sequence[Tensor]:
    """Every call comes through here, to become a node or be computed."""
    _check(operator, inputs, attributes)
    if is_dynamo_export(inputs[0]):
        return dynamo_node(operator, inputs, attributes)
    if sharding.are_distributed(inputs):
        return sharding.run_on_shards(operator, inputs, lambda shards: _run(operator, shards, attributes))
    with formulas.without_autocast(inputs[0]):
        return (
            run_in_npu_graph(operator, inputs, attributes)
            or run_on_npu(operator, inputs, attributes)
            or run_on_cpu(operator, inputs, attributes)
            or formulas.run_formulas(operator, inputs, attributes)
        )


def _intermediates(inputs: Sequence[Tensor], num_iters: int, hc_eps: float, norm_eps: float) -> list[Tensor]:
    """h_pre, hc_before_norm, inv_rms, sum_out and norm_out, in the vendor's order and shapes."""
    x, phi, alpha, bias = inputs
    with formulas.without_autocast(x):
        gates = formulas.gates(x, phi, alpha, bias, hc_eps, norm_eps)
        sums, matrices = formulas.sinkhorn(gates.res_logits, num_iters, hc_eps)
    return [gates.h_pre, gates.projected, gates.inv_rms, torch.stack(sums), torch.stack(matrices)]


def _pre_sinkhorn(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    hc_mult, num_iters, hc_eps, norm_eps, out_flag = arguments
    inputs = (x, phi, alpha, bias)
    attributes = {"hc_mult": hc_mult, "num_iters": num_iters, "hc_eps": hc_eps, "norm_eps": norm_eps}
    results = _run(schema.PRE_SINKHORN, inputs, attributes)
    if out_flag:
        return (*results, *_intermediates(inputs, num_iters, hc_eps, norm_eps))
    return (*results, *(phi.new_empty(0) for _ in range(_INTERMEDIATES)))


def _kernel(operator: schema.Operator) -> Callable[..., Any]:
    """The kernel of an operator whose arguments are just the node's inputs and attributes."""

    def kernel(*arguments: Any) -> Any:
        count = len(operator.inputs)
        attributes = dict(zip(operator.defaults, arguments[count:], strict=True))
        results = _run(operator, arguments[:count], attributes)
        return results[0] if len(results) == 1 else tuple(results)

    return kernel


def _square(h_res: Tensor, n: int) -> Tensor:
    if h_res.shape[-1] != n * n:
        raise MhcError(
            f"{schema.POST.name}: h_res has shape {schema.format_shape(h_res.shape)}; beside {n} streams "
            f"it must end in [{n},{n}] or [{n * n}]."
        )
    if is_dynamo_export(h_res):
        return dynamo_square(h_res, n)
    return h_res.unflatten(-1, (n, n)).clone()


def _register(signature: str, kernel: Callable[..., Any], symbolic: Callable[..., Any]) -> None:
    name = _LIBRARY.define(signature)
    _LIBRARY.impl(name, kernel, "CompositeImplicitAutograd")
    _LIBRARY.impl(name, kernel, "FuncTorchBatchedDecomposition")  # or vmap would loop over the batch, and warn
    compat.register_legacy_symbolic(f"mhc::{name}", symbolic)


_PRE_INPUTS = "Tensor x, Tensor phi, Tensor alpha, Tensor bias"
_SINKHORN_ATTRIBUTES = "int hc_mult, int num_iters, float hc_eps, float norm_eps"

_register(
    f"pre_sinkhorn({_PRE_INPUTS}, {_SINKHORN_ATTRIBUTES}, bool out_flag)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _pre_sinkhorn,
    legacy_symbolic(schema.PRE_SINKHORN, _INTERMEDIATES),
)
_register(
    f"pre_sinkhorn_premix({_PRE_INPUTS}, Tensor premix, {_SINKHORN_ATTRIBUTES}) -> (Tensor, Tensor, Tensor, Tensor)",
    _kernel(schema.PRE_SINKHORN_PREMIX),
    legacy_symbolic(schema.PRE_SINKHORN_PREMIX),
)
_register(
    f"pre({_PRE_INPUTS}, float hc_eps, float norm_eps) -> (Tensor, Tensor, Tensor)",
    _kernel(schema.PRE),
    legacy_symbolic(schema.PRE),
)
_register(
    "post(Tensor x, Tensor h_res, Tensor h_out, Tensor h_post) -> Tensor",
    _kernel(schema.POST),
    legacy_symbolic(schema.POST),
)
_register(
    "square(Tensor h_res, int n) -> Tensor",
    _square,
    legacy_square,
)
