"""The types and shapes of one standard node's results, from its own inputs alone."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
import onnx_ir as ir

from mhc_graph_ops.analysis.evaluation import portable_proto

__all__ = ["infer_node", "result_type"]

_OPSET_OF_NEW_NODES = 18


def result_type(
    node: ir.Node, opset: int, types: Mapping[int, onnx.TypeProto], contents: Mapping[int, onnx.TensorProto]
) -> onnx.TypeProto:
    """For a node with one output. `types` and `contents` go by the position of the input."""
    results = onnx.shape_inference.infer_node_outputs(
        onnx.defs.get_schema(node.op_type, opset),
        portable_proto(node),
        {f"in{index}": known for index, known in types.items()},
        {f"in{index}": known for index, known in contents.items()},
    )
    (result,) = results.values()
    return result


def infer_node(node: ir.Node) -> None:
    """Writes a type and a shape on the result of a node that was just built at opset 18, from typed inputs."""
    types = {}
    contents = {}
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        types[index] = ir.serde.serialize_value(value).type
        source = value.producer()
        if source is not None and source.op_type == "Constant" and "value" in source.attributes:
            contents[index] = ir.serde.serialize_tensor(source.attributes["value"].as_tensor())
    inferred = result_type(node, _OPSET_OF_NEW_NODES, types, contents)
    node.outputs[0].type = ir.serde.deserialize_type_proto_for_type(inferred)
    node.outputs[0].shape = ir.serde.deserialize_type_proto_for_shape(inferred)
