"""Calls of the model-local functions that compute a layer of experts.

Each takes a Routing in float32, then its weights, and has the attribute `limit`. Files depend on these functions'
names and layouts, so a change to either needs a new VERSION.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.passes.experts.layer import OtherFormError, Routing, require

__all__ = ["DOMAIN", "VERSION", "is_experts_function", "read_call", "write_call"]

DOMAIN = "mhc.experts"
VERSION = 1

_FIRST_IR_WITH_FUNCTIONS = 8


def is_experts_function(function: ir.Function) -> bool:
    return function.domain == DOMAIN


def write_call(
    model: ir.Model,
    build: Builder,
    definition: str,
    inputs: Sequence[ir.Value],
    attributes: Mapping[str, int | float],
) -> ir.Value:
    """`definition` is the function in ONNX's text syntax."""
    function = ir.serde.deserialize_function(onnx.parser.parse_function(definition))
    model.functions.setdefault(function.identifier(), function)
    for domain, version in {**function.opset_imports, DOMAIN: VERSION}.items():
        model.opset_imports.setdefault(domain, version)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)
    return build.insert(ir.node(function.name, inputs, attributes, domain=DOMAIN)).outputs[0]


def read_call(node: ir.Node, weight_count: int) -> tuple[Routing, list[ir.Value], float]:
    """The routing, the weights and the limit."""
    inputs = [value for value in node.inputs if value is not None]
    require(len(inputs) == len(node.inputs) == 3 + weight_count and len(node.outputs) == 1)
    limit = node.attributes.get("limit")
    if limit is None or limit.type != ir.AttributeType.FLOAT:
        raise OtherFormError
    return Routing(*inputs[:3]), inputs[3:], limit.as_float()
