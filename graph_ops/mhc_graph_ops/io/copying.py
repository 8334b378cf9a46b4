"""A copy of a caller's model in memory, which we may edit."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from mhc_graph_ops.graph.traversal import all_graphs

__all__ = ["editable_copy"]


def editable_copy(model: ir.Model) -> ir.Model:
    """Shares the weights. As in a model that we load, each external one names its file by an absolute path."""
    copy = model.clone()
    for graph in all_graphs(copy):
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = _with_absolute_path(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    node.attributes[name] = ir.AttrTensor(name, _with_absolute_path(attribute.as_tensor()))
    return copy


def _with_absolute_path(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if not isinstance(tensor, ir.ExternalTensor) or Path(tensor.location).is_absolute():
        return tensor
    path = str(Path(tensor.path).resolve())
    return ir.ExternalTensor(
        path,
        tensor.offset,
        tensor.length,
        tensor.dtype,
        shape=tensor.shape,
        name=tensor.name or "",
        doc_string=tensor.doc_string,
        metadata_props=dict(tensor.metadata_props),
    )
