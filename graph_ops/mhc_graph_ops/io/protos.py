"""The few edits that are made to a ModelProto itself, since onnx-ir cannot make them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np
import onnx
from onnx import numpy_helper

__all__ = ["densify", "has_sparse_tensors", "locations"]

_MOST_DENSE_BYTES = 2**31 - 1


def _bodies(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while pending:
        body = pending.pop()
        yield body
        for attribute in _attributes(body):
            pending += [attribute.g] if attribute.HasField("g") else attribute.graphs


def _attributes(body: onnx.GraphProto | onnx.FunctionProto) -> Iterable[onnx.AttributeProto]:
    return (attribute for node in body.node for attribute in node.attribute)


def locations(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.StringStringEntryProto]]:
    """For each external tensor, its name and the entry that names its file."""
    for body in _bodies(model):
        tensors = list(getattr(body, "initializer", ()))
        for attribute in (*_attributes(body), *getattr(body, "attribute_proto", ())):
            tensors += [attribute.t] if attribute.HasField("t") else attribute.tensors
        for tensor in tensors:
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                yield from ((tensor.name, entry) for entry in tensor.external_data if entry.key == "location")


def has_sparse_tensors(model: onnx.ModelProto) -> bool:
    return any(
        getattr(body, "sparse_initializer", ())
        or any(attribute.name == "sparse_value" for attribute in _attributes(body))
        for body in _bodies(model)
    )


def densify(model: onnx.ModelProto) -> None:
    """Makes sparse initializers and constants dense, as onnxruntime does. Raises ValueError on a bad one."""
    for body in _bodies(model):
        if isinstance(body, onnx.GraphProto):
            body.initializer.extend(map(_dense, body.sparse_initializer))
            del body.sparse_initializer[:]
        for attribute in _attributes(body):
            if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
                attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise ValueError(f"the sparse tensor '{name}' is in a data file")
    values = numpy_helper.to_array(sparse.values)
    indices = numpy_helper.to_array(sparse.indices)
    if math.prod(sparse.dims) * values.itemsize > _MOST_DENSE_BYTES:
        raise ValueError(f"the sparse tensor '{name}' would take over 2 GiB")
    dense = np.zeros(sparse.dims, values.dtype)
    # Each index is either a place in the flattened tensor, or a row of coordinates.
    places = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
    dense.reshape(-1)[places] = values
    return numpy_helper.from_array(dense, name)
