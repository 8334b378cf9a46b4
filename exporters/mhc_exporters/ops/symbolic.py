"""Writing `ai.mhc` nodes, on both of torch.onnx.export's exporters."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from mhc_graph_ops.ops import schema

__all__ = ["dynamo_node", "dynamo_square", "is_dynamo_export", "legacy_node", "legacy_square"]

_LEGACY_TYPE_NAMES = {"Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Double": "float64"}


def is_dynamo_export(x: Tensor) -> bool:
    """Whether the dynamo exporter is tracing `x`.

    Symbolic operators give zeros when they really run, and the export flag is shared by all threads, so a tensor that
    holds data must never count.
    """
    return torch.onnx.is_in_onnx_export() and is_fake(x)


def dynamo_node(operator: schema.Operator, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> list[Tensor]:
    x = inputs[0]
    # The number of streams is part of the weights' shapes, so it is constant even where it was traced as a symbol.
    x_shape = [*x.shape[:-2], int(x.shape[-2]), x.shape[-1]]
    outputs = torch.onnx.ops.symbolic_multi_out(
        f"{schema.DOMAIN}::{operator.name}",
        inputs,
        dict(attributes),
        dtypes=[x.dtype if port.has_stream_type else torch.float32 for port in operator.outputs],
        shapes=[port.shape(x_shape) for port in operator.outputs],
        version=schema.VERSION,
    )
    return list(outputs)


def dynamo_square(h_res: Tensor, n: int) -> Tensor:
    """A Reshape to [...,N,N] with a constant shape, where `unflatten` would compute one at run time."""
    tokens = h_res.shape[:-1]
    sizes = [0] * len(tokens) + [n, n]
    shape = torch.onnx.ops.symbolic("Constant", (), {"value_ints": sizes}, dtype=torch.int64, shape=[len(sizes)])
    return torch.onnx.ops.symbolic("Reshape", (h_res, shape), dtype=h_res.dtype, shape=[*tokens, n, n])


def legacy_node(graph: Any, operator: schema.Operator, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list:
    # The exporter cannot always infer a type, but the traced call has one.
    traced = [output.type() for output in graph.original_node.outputs()]
    operator.check_types([_LEGACY_TYPE_NAMES.get(traced[0].scalarType())] + [None] * (len(inputs) - 1), operator.name)
    typed = {f"{name}_{'i' if isinstance(value, int) else 'f'}": value for name, value in attributes.items()}
    outputs = graph.op(f"{schema.DOMAIN}::{operator.name}", *inputs, outputs=len(operator.outputs), **typed)
    outputs = list(outputs) if len(operator.outputs) > 1 else [outputs]
    for port, output, traced_type in zip(operator.outputs, outputs, traced, strict=False):
        _set_type(output, traced_type, inputs[0], fixed_axes=port.layout.count(","))
    return outputs


def legacy_square(graph: Any, h_res: Any, n: int) -> Any:
    traced = graph.original_node.output().type()
    shape = graph.op("Constant", value_t=torch.tensor([0] * (traced.dim() - 2) + [n, n]))
    # This exporter's shape inference asserts on a constant shape that has a 0 and no -1. The Identity hides it.
    output = graph.op("Reshape", h_res, graph.op("Identity", shape))
    _set_type(output, traced, h_res, fixed_axes=2)
    return output


def _set_type(output: Any, traced: Any, source: Any, fixed_axes: int) -> None:
    """Gives `output` the traced type, but the token axes of `source`: the traced ones are only an example."""
    token_axes = traced.dim() - fixed_axes
    tokens = source.type().varyingSizes() or [None] * token_axes
    output.setType(traced.with_sizes([*tokens[:token_axes], *traced.sizes()[token_axes:]]))
