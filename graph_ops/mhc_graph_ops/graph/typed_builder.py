"""Adding standard nodes whose results get a type and a shape at once, with no inference over the whole model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from mhc_graph_ops.graph.builder import Builder

__all__ = ["TypedBuilder"]

_OPSET = 18


class TypedBuilder(Builder):
    """Writes operators as opset 18 defines them. Each input must have a type."""

    def add(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        node = self.insert(ir.node(op_type, inputs, attributes))
        types = {}
        contents = {}
        for value in filter(None, inputs):
            types[str(value.name)] = ir.serde.serialize_value(value).type
            source = value.producer()
            if source is not None and source.op_type == "Constant" and "value" in source.attributes:
                contents[str(value.name)] = ir.serde.serialize_tensor(source.attributes["value"].as_tensor())
        definition = onnx.defs.get_schema(op_type, _OPSET)
        (inferred,) = onnx.shape_inference.infer_node_outputs(definition, ir.to_proto(node), types, contents).values()
        result = node.outputs[0]
        result.type = ir.serde.deserialize_type_proto_for_type(inferred)
        result.shape = ir.serde.deserialize_type_proto_for_shape(inferred)
        return result

    def scalar(self, number: float, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        return self.add("Constant", value=ir.tensor(np.array(number, dtype.numpy())))

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return value if value.dtype == dtype else self.add("Cast", value, to=int(dtype))

    @staticmethod
    def declare(value: ir.Value, shape: Sequence[int | ir.SymbolicDim | None]) -> ir.Value:
        """States a shape that inference cannot find from one node."""
        value.shape = ir.Shape(shape)
        return value
