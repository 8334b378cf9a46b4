"""Writing `ai.mhc` nodes, on torch.onnx.export's dynamo exporter."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_exporters import compat
from mhc_graph_ops.ops import schema

__all__ = ["dynamo_node", "dynamo_square", "is_dynamo_export"]


def is_dynamo_export(x: Tensor) -> bool:
    """Whether the dynamo exporter is tracing `x`.

    Symbolic operators give zeros when they really run, and the export flag is shared by all threads, so a tensor that
    holds data must never count.
    """
    return torch.onnx.is_in_onnx_export() and compat.is_fake(x)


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
