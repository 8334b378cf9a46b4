"""onnx-ir has no sparse tensors, so they are made dense first, as onnxruntime does too."""

from __future__ import annotations

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from mhc_graph_ops.io.protos import attributes_in, bodies

__all__ = ["densify", "has_sparse_tensors"]

_MOST_DENSE_BYTES = 2**31 - 1


def has_sparse_tensors(model: onnx.ModelProto) -> bool:
    return any(
        getattr(body, "sparse_initializer", ())
        or any(attribute.name == "sparse_value" for attribute in attributes_in(body))
        for body in bodies(model)
    )


def densify(model: onnx.ModelProto) -> None:
    """Makes sparse initializers and constants dense. Raises ValueError on a bad one."""
    for body in bodies(model):
        if isinstance(body, onnx.GraphProto):
            body.initializer.extend(map(_dense, body.sparse_initializer))
            del body.sparse_initializer[:]
        for attribute in attributes_in(body):
            if attribute.name == "sparse_value" and attribute.HasField("sparse_tensor"):
                attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    values = ir.serde.deserialize_tensor(sparse.values).numpy()  # either may lie in a data file
    indices = ir.serde.deserialize_tensor(sparse.indices).numpy()
    if math.prod(sparse.dims) * values.itemsize > _MOST_DENSE_BYTES:
        raise ValueError(f"the sparse tensor '{name}' would take over 2 GiB")
    dense = np.zeros(sparse.dims, values.dtype)
    # Each index is either a place in the flattened tensor, or a row of coordinates.
    places = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)
    dense.reshape(-1)[places] = values
    return numpy_helper.from_array(dense, name)
