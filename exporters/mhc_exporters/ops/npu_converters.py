"""How torchair writes the `mhc::npu_*` operators in a GE graph. GE binds inputs by position."""

import functools
from typing import Any

from mhc_ascend.chips.limits import GE_TYPES
from mhc_graph_ops.ops import schema

__all__ = ["KEPT", "forward_outputs", "register"]

# The outputs of MhcPreSinkhorn that its backward operator reads.
KEPT = ("h_pre", "hc_before_norm", "inv_rms", "sum_out", "norm_out")


def forward_outputs(operator: schema.Operator) -> list[str]:
    """GE wants every output of an operator named, also those that only training fills."""
    return ["y"] if operator is schema.POST else ["hin", "h_post", "h_res", *KEPT]


def register(operator: schema.Operator, inference: Any, training: Any, backward: Any) -> None:
    """Gives a converter to each of the operator's three overloads."""
    from torchair import register_fx_node_ge_converter

    convert_backward = _post_backward if operator is schema.POST else _pre_backward
    register_fx_node_ge_converter(inference)(functools.partial(_forward, operator, False))
    register_fx_node_ge_converter(training)(functools.partial(_forward, operator, True))
    register_fx_node_ge_converter(backward)(functools.partial(convert_backward, operator))


def _forward(operator: schema.Operator, is_training: bool, *arguments: Any, meta_outputs: Any = None) -> Any:
    from torchair.ge import attr

    inputs = _named_inputs(operator, arguments)
    if operator is schema.POST:
        return _node(GE_TYPES[operator.name], inputs, forward_outputs(operator))
    hc_mult, num_iters, hc_eps, norm_eps = arguments[len(inputs) :]
    results = _node(
        GE_TYPES[operator.name],
        inputs,
        forward_outputs(operator),
        hc_mult=attr.Int(hc_mult),
        num_iters=attr.Int(num_iters),
        hc_eps=attr.Float(hc_eps),
        norm_eps=attr.Float(norm_eps),
        need_backward=attr.Bool(is_training),  # it writes 829 more floats for each token
    )
    return results if is_training else results[: len(operator.outputs)]


def _pre_backward(operator: schema.Operator, *arguments: Any, meta_outputs: Any = None) -> Any:
    from torchair.ge import attr

    *tensors, _, _, hc_eps, _ = arguments
    forward_inputs = _named_inputs(operator, arguments)
    gradients = tensors[len(forward_inputs) : -len(KEPT)]
    premix = forward_inputs.pop("premix", None)
    inputs = dict(zip(("grad_hin", "grad_h_post", "grad_h_res"), gradients, strict=False))
    inputs |= forward_inputs
    inputs |= zip(KEPT, tensors[-len(KEPT) :], strict=True)
    outputs = ["grad_x", "grad_phi", "grad_alpha", "grad_bias"]
    if premix is not None:
        inputs |= {"pre_mix": premix, "grad_pre": gradients[3]}
        outputs.append("grad_pre_mix")
    return _node("MhcPreSinkhornBackward", inputs, outputs, hc_eps=attr.Float(hc_eps))


def _post_backward(operator: schema.Operator, *arguments: Any, meta_outputs: Any = None) -> Any:
    inputs = _named_inputs(operator, arguments)
    return _node("MhcPostBackward", {"grad_y": arguments[-1], **inputs}, [f"grad_{name}" for name in inputs])


def _named_inputs(operator: schema.Operator, arguments: tuple[Any, ...]) -> dict[str, Any]:
    return {port.name: value for port, value in zip(operator.inputs, arguments, strict=False)}


def _node(op_type: str, inputs: dict[str, Any], outputs: list[str], **attributes: Any) -> Any:
    from torchair._ge_concrete_graph.compat_ir import ge_op

    return ge_op(op_type, inputs=inputs, outputs=outputs, attrs=attributes)
