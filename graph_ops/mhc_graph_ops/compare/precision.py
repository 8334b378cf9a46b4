"""The narrowest type in which a graph computes. It is read off the nodes, as a file's value_info is optional."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from mhc_graph_ops.graph.traversal import all_nodes
from mhc_graph_ops.graph.types import NARROW_TYPES
from mhc_graph_ops.ops import schema

__all__ = ["MOVING_OPERATORS", "narrowest", "precision_of", "precision_of_nodes"]

# These move or pick values, and round nothing.
MOVING_OPERATORS = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Reshape", "Slice", "Split"}
    | {"Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"}
)
_NARROWEST_FIRST = ("bfloat16", "float16", "float32")


def narrowest(type_names: Iterable[str]) -> str:
    """float64 counts as float32, since our nodes compute in that."""
    names = set(type_names)
    return next((name for name in _NARROWEST_FIRST if name in names), "float32")


def precision_of(model: ir.Model) -> str:
    """A 16-bit weight that is widened before any arithmetic is only storage, and leaves the model float32."""
    ends = [*model.graph.inputs, *model.graph.outputs]
    types = {value: value.dtype for value in ends if value.dtype is not None and not value.is_initializer()}
    at_ends = (dtype.numpy().name for dtype in types.values() if dtype in NARROW_TYPES)
    return narrowest([precision_of_nodes(all_nodes(model), types), *at_ends])


def precision_of_nodes(nodes: Iterable[ir.Node], types: Mapping[ir.Value, ir.DataType]) -> str:
    """`nodes` are in the order in which they run, and `types` are those of the values that reach them."""
    narrow = {value: dtype for value, dtype in types.items() if dtype in NARROW_TYPES}
    found: set[ir.DataType | None] = set()
    for node in nodes:
        inputs = [dtype for value in node.inputs if (dtype := _narrow_type(value, narrow))]
        if node.domain == "" and node.op_type == "Cast":
            found.update(dtype for dtype in NARROW_TYPES if dtype == node.attributes.get_int("to"))
        elif node.op_type == "CastLike":
            found.add(_narrow_type(node.inputs[1], narrow))
        elif node.op_type in MOVING_OPERATORS and inputs:
            narrow |= dict.fromkeys(node.outputs, inputs[0])
        elif node.domain in ("", schema.DOMAIN) and node.op_type not in ("Shape", "Size"):
            found.update(inputs)
    return narrowest(dtype.numpy().name for dtype in found if dtype is not None)


def _narrow_type(value: ir.Value | None, narrow: Mapping[ir.Value, ir.DataType]) -> ir.DataType | None:
    if value is None or value in narrow:
        return None if value is None else narrow[value]
    tensor = ir.convenience.get_const_tensor(value) if not value.is_graph_input() else value.const_value
    return tensor.dtype if tensor is not None and tensor.dtype in NARROW_TYPES else None
