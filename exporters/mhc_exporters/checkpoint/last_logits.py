"""The optional input `logits_to_keep`, with which a caller asks for the logits of the last positions only.

While tracing, `keep_last` writes a placeholder. After the optimiser, which would take the input's default for a
constant, `add_logits_to_keep` turns that into a Slice.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from mhc_exporters.ops.dynamo_nodes import is_dynamo_export
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.runtime.decoder import KEEP_INPUT

__all__ = ["add_logits_to_keep", "keep_last", "keep_last_node"]

_DOMAIN = "ai.mhc.export.logits"
_KEPT_AXIS = "logits_length"
_END = 2**31 - 1


def keep_last(hidden: Tensor) -> Tensor:
    """Takes [B,S,D]. What follows it must not build on the size of S, other than by reading the result's shape."""
    if not is_dynamo_export(hidden):
        return hidden
    return torch.onnx.ops.symbolic(f"{_DOMAIN}::KeepLast", (hidden,), dtype=hidden.dtype, shape=hidden.shape, version=1)


def keep_last_node(model: ir.Model, value: ir.Value) -> ir.Value:
    """As `keep_last`, for a graph that is being put together. `value` is [B,S,...]."""
    kept = ir.val("last_streams", shape=value.shape, type=value.type)
    model.graph.append(ir.node("KeepLast", [value], domain=_DOMAIN, outputs=[kept], name="keep_last"))
    model.opset_imports[_DOMAIN] = 1
    return kept


def add_logits_to_keep(model: ir.Model) -> None:
    """The default, 0, keeps every position. The model's first output must be its logits."""
    graph = model.graph
    (placeholder,) = (node for node in graph if node.domain == _DOMAIN)
    del model.opset_imports[_DOMAIN]
    keep = ir.val(KEEP_INPUT, const_value=ir.tensor(np.zeros(1, np.int64), name=KEEP_INPUT))
    keep.dtype = ir.DataType.INT64
    keep.shape = ir.Shape([1])
    graph.inputs.append(keep)
    graph.register_initializer(keep)

    build = Builder(placeholder, Names(model))
    kept = build.add("Slice", placeholder.inputs[0], build.add("Neg", keep), build.integers(_END), build.integers(1))
    build.replace_anchor([kept])
    _forget_length(graph, kept)


def _forget_length(graph: ir.Graph, kept: ir.Value) -> None:
    """Runtimes take sizes of one name to be equal, so nothing after the Slice may go by the traced length."""
    after: set[ir.Value | None] = {kept}
    for node in graph:
        if not after.isdisjoint(node.inputs):
            after.update(node.outputs)
    for value in after:
        if value is not None and value.shape is not None:
            value.shape = ir.Shape(size if isinstance(size, int) else None for size in value.shape)
    logits = graph.outputs[0]
    assert logits.shape is not None
    logits.shape = ir.Shape(["batch_size", _KEPT_AXIS, logits.shape[2]])
