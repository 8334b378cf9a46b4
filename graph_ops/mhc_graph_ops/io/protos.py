"""Walking a ModelProto, which holds more than onnx-ir shows: training graphs, sparse tensors and map types."""

from __future__ import annotations

from collections.abc import Iterator

import onnx

__all__ = ["attributes_in", "bodies", "external_tensors", "locations", "tensors", "types"]

Body = onnx.GraphProto | onnx.FunctionProto


def bodies(model: onnx.ModelProto) -> Iterator[Body]:
    """Every graph and function, however deeply nested."""
    pending: list[Body] = [model.graph, *model.functions]
    pending += [graph for info in model.training_info for graph in (info.initialization, info.algorithm)]
    while pending:
        body = pending.pop()
        yield body
        for attribute in attributes_in(body):
            pending += [attribute.g] if attribute.HasField("g") else attribute.graphs


def attributes_in(body: Body) -> Iterator[onnx.AttributeProto]:
    """Those of its nodes, and the defaults of a function's own."""
    yield from (attribute for node in body.node for attribute in node.attribute)
    if isinstance(body, onnx.FunctionProto):
        yield from body.attribute_proto


def tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for body in bodies(model):
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
            for sparse in body.sparse_initializer:
                yield from (sparse.values, sparse.indices)
        for attribute in attributes_in(body):
            if attribute.HasField("sparse_tensor"):
                yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def external_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    return (tensor for tensor in tensors(model) if tensor.data_location == onnx.TensorProto.EXTERNAL)


def locations(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.StringStringEntryProto]]:
    """For each external tensor, its name and the entry that names its file."""
    for tensor in external_tensors(model):
        yield from ((tensor.name, entry) for entry in tensor.external_data if entry.key == "location")


def types(model: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    """The innermost type of each declared value and type attribute: for a sequence of maps, the map."""
    for body in bodies(model):
        ports = [*body.input, *body.output] if isinstance(body, onnx.GraphProto) else []
        yield from (_innermost(info.type) for info in (*ports, *body.value_info))
        for attribute in attributes_in(body):
            yield from map(_innermost, [attribute.tp] if attribute.HasField("tp") else attribute.type_protos)


def _innermost(kind: onnx.TypeProto) -> onnx.TypeProto:
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, field).elem_type
    return kind
