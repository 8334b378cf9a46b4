"""From a ModelProto to onnx-ir and back, with what onnx-ir alone would refuse, drop or repeat."""

from __future__ import annotations

import copy
from collections.abc import MutableSequence
from typing import TypeVar

import onnx
import onnx_ir as ir

from mhc_graph_ops.io.protos import bodies, tensors, types
from mhc_graph_ops.io.sparse import densify, has_sparse_tensors

__all__ = ["from_proto", "to_proto"]

Entry = TypeVar("Entry", onnx.StringStringEntryProto, onnx.TensorAnnotation)

# onnx-ir has no map type, which every scikit-learn classifier returns. In memory, a map is an opaque type of this
# domain, whose name is the real type in hexadecimal.
_MAP = "mhc-onnx.map"


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """`proto` is left as it is."""
    if has_sparse_tensors(proto) or _has_maps(proto) or _has_negative_sizes(proto):
        proto = copy.deepcopy(proto)
        densify(proto)
        _disguise_maps(proto)
        _clear_negative_sizes(proto)
    model = ir.serde.deserialize_model(proto)
    _type_function_inputs(model, proto)
    return model


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    _restore_maps(proto)
    # onnx-ir writes a tensor's metadata twice, and the annotation of a value that is both a weight and an output.
    for tensor in tensors(proto):
        _drop_repeats(tensor.metadata_props)
    for body in bodies(proto):
        if isinstance(body, onnx.GraphProto):
            _drop_repeats(body.quantization_annotation)
    return proto


def _has_negative_sizes(proto: onnx.ModelProto) -> bool:
    """Some converters write -1 for a dynamic axis, and onnxruntime takes it for one."""
    ports = (*proto.graph.input, *proto.graph.output)
    return any(dim.dim_value < 0 for port in ports for dim in port.type.tensor_type.shape.dim)


def _clear_negative_sizes(proto: onnx.ModelProto) -> None:
    for kind in types(proto):
        for dim in kind.tensor_type.shape.dim:
            if dim.dim_value < 0:
                dim.ClearField("dim_value")


def _has_maps(proto: onnx.ModelProto) -> bool:
    return any(kind.HasField("map_type") for kind in types(proto))


def _disguise_maps(proto: onnx.ModelProto) -> None:
    for kind in types(proto):
        if kind.HasField("map_type"):
            stand_in = onnx.TypeProto.Opaque(domain=_MAP, name=kind.SerializeToString().hex())
            kind.opaque_type.CopyFrom(stand_in)


def _restore_maps(proto: onnx.ModelProto) -> None:
    for kind in types(proto):
        if kind.opaque_type.domain == _MAP:
            kind.ParseFromString(bytes.fromhex(kind.opaque_type.name))


def _type_function_inputs(model: ir.Model, proto: onnx.ModelProto) -> None:
    """onnx-ir drops the value_info of a function's inputs."""
    for function in proto.functions:
        inputs = {
            value.name: value for value in model.functions[function.domain, function.name, function.overload].inputs
        }
        for info in function.value_info:
            if info.name in inputs:
                ir.serde.deserialize_value_info_proto(info, inputs[info.name])


def _drop_repeats(entries: MutableSequence[Entry]) -> None:
    distinct = list({entry.SerializeToString(): entry for entry in entries}.values())
    if len(distinct) < len(entries):
        copies = copy.deepcopy(distinct)
        del entries[:]
        entries.extend(copies)
