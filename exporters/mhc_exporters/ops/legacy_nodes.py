"""Writing `ai.mhc` nodes on the legacy exporter, `dynamo=False`. Only that exporter calls these functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from mhc_exporters import compat
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops import schema

__all__ = ["legacy_square", "legacy_symbolic"]

_LEGACY_TYPE_NAMES = {"Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Double": "float64"}


def legacy_symbolic(operator: schema.Operator, unexported_results: int = 0) -> Callable[..., Any]:
    """The function that writes `operator`. The torch operator has `unexported_results` more results than the node."""

    def write(graph: Any, *arguments: Any) -> Any:
        count = len(operator.inputs)
        attributes = {
            name: compat.legacy_constant(value, "i" if isinstance(default, int) else "f")
            for (name, default), value in zip(operator.defaults.items(), arguments[count:], strict=False)
        }
        if any(output.uses() for output in list(graph.original_node.outputs())[len(operator.outputs) :]):
            raise MhcError(f"{operator.name}: the model uses an intermediate result; export it with dynamo=True.")
        results = _write_node(graph, operator, arguments[:count], attributes) + [None] * unexported_results
        return results[0] if len(results) == 1 else tuple(results)

    return write


def _write_node(graph: Any, operator: schema.Operator, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list:
    # The exporter cannot always infer a type, but the traced call has one.
    traced = [output.type() for output in graph.original_node.outputs()]
    operator.check_types([_LEGACY_TYPE_NAMES.get(traced[0].scalarType())] + [None] * (len(inputs) - 1), operator.name)
    typed = {f"{name}_{'i' if isinstance(value, int) else 'f'}": value for name, value in attributes.items()}
    outputs = graph.op(f"{schema.DOMAIN}::{operator.name}", *inputs, outputs=len(operator.outputs), **typed)
    outputs = list(outputs) if len(operator.outputs) > 1 else [outputs]
    for port, output, traced_type in zip(operator.outputs, outputs, traced, strict=False):
        _set_type(output, traced_type, inputs[0], fixed_axes=port.layout.count(","))
    return outputs


def legacy_square(graph: Any, h_res: Any, streams: Any) -> Any:
    n = compat.legacy_constant(streams, "i")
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
