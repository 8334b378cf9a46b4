"""The types and shapes of one standard node's results, from its own inputs alone."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from mhc_graph_ops.analysis.evaluation import portable_proto

__all__ = ["infer_node", "result_types"]

_OPSET_OF_NEW_NODES = 18
_MAX_SHOWN_VALUES = 64  # enough for axes and shapes, and no weight is read


def result_types(
    node: ir.Node, opset: int, types: Mapping[int, onnx.TypeProto], contents: Mapping[int, onnx.TensorProto]
) -> dict[int, onnx.TypeProto]:
    """By onnx's own inference. Each mapping goes by the position of the input or output."""
    results = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, opset),
        portable_proto(node),
        {f"in{index}": known for index, known in types.items()},
        {f"in{index}": known for index, known in contents.items()},
    )
    return {int(name.removeprefix("out")): result for name, result in results.items()}


def infer_node(node: ir.Node, opset: int = _OPSET_OF_NEW_NODES) -> None:
    """Writes types and shapes on the results of a node whose inputs all have types."""
    types = {}
    contents = {}
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        types[index] = ir.serde.serialize_value(value).type
        source = value.producer()
        tensor = source.attributes.get_tensor("value") if source is not None and source.op_type == "Constant" else None
        if tensor is not None and tensor.size <= _MAX_SHOWN_VALUES:
            contents[index] = ir.serde.serialize_tensor(tensor)
    for index, inferred in result_types(node, opset, types, contents).items():
        node.outputs[index].type = ir.serde.deserialize_type_proto_for_type(inferred)
        node.outputs[index].shape = ir.serde.deserialize_type_proto_for_shape(inferred)
