"""A stand-in for FusedMatMul, which onnxruntime's optimiser makes of a MatMul with a Transpose or a factor."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.graph.builder import Builder

__all__ = ["write_matmul"]


def write_matmul(build: Builder, facts: Facts) -> list[ir.Value]:
    node = build.anchor
    attributes = node.attributes
    if len(node.inputs) != 2 or len(node.outputs) != 1 or any(attributes.get_int(f"transBatch{s}", 0) for s in "AB"):
        raise NoMatchError("has a form that we do not read")
    operands = []
    for value, side in zip(node.inputs, "AB", strict=True):
        rank = 0 if value is None else len(facts.shape(value))
        if value is None or rank < 2:
            raise NoMatchError("has a form that we do not read")
        if attributes.get_int(f"trans{side}", 0):
            value = build.add("Transpose", value, perm=[*range(rank - 2), rank - 1, rank - 2])
        operands.append(value)
    product = build.add("MatMul", *operands)
    alpha = attributes.get_float("alpha", 1.0)
    dtype = facts.shapes.dtype(node.outputs[0])
    if dtype is None:
        raise NoMatchError("has no known type")
    return [product if alpha == 1 else build.add("Mul", product, build.scalar(alpha, dtype))]
