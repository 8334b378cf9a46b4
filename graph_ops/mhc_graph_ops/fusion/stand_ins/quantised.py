"""Stand-ins for quantised weights: the numbers that they stand for, worked out only if a site reads them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis.evaluation import evaluate_node
from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.graph.builder import Builder

__all__ = ["write_dequantized", "write_matmul"]

_OPSET_WITH_EVERY_FORM = 21  # per tensor, per axis and per block. Earlier opsets mean the same by the forms they have


def write_dequantized(build: Builder, facts: Facts) -> list[ir.Value]:
    node = build.anchor
    if len(node.inputs) < 2 or not all(_is_weight(value, facts) for value in node.inputs):
        raise NoMatchError("dequantises something other than a weight")
    result = node.outputs[0]
    return [_lazy_constant(build, lambda: _evaluate(node, facts), facts.shapes.dtype(result), facts.shapes.of(result))]


def write_matmul(build: Builder, facts: Facts) -> list[ir.Value]:
    """For MatMulNBits. Its accuracy_level only allows a runtime to round the activations, and does not ask it to."""
    node = build.anchor
    data, codes, scales, zero_points, groups, bias = (*node.inputs, *[None] * 6)[:6]
    weights = (codes, scales, zero_points, bias)
    if data is None or codes is None or scales is None or groups is not None or len(node.outputs) != 1:
        raise NoMatchError("has a form that we do not read")
    is_prepacked = node.attributes.get_int("weight_prepacked", 0) != 0
    if is_prepacked or not all(_is_weight(value, facts) for value in weights):
        raise NoMatchError("has weights that we cannot read")
    depth, columns, block = (node.attributes.get_int(name, 0) for name in ("K", "N", "block_size"))
    bits = node.attributes.get_int("bits", 4)
    if bits not in (2, 4, 8) or min(depth, columns, block) < 1 or columns > layout.MAX_SMALL:
        raise NoMatchError("is not a projection to a site's logits")

    def weight() -> np.ndarray:
        blocks = math.ceil(depth / block)
        steps = _array(scales, facts).reshape(columns, blocks, 1)
        zeros = np.array(2 ** (bits - 1)) if zero_points is None else _array(zero_points, facts)
        if zeros.dtype == np.uint8:
            zeros = _unpacked(zeros.reshape(columns, -1), bits)[:, :blocks]
        zeros = np.broadcast_to(zeros.reshape(-1), columns * blocks).reshape(steps.shape).astype(np.float32)
        numbers = _unpacked(_array(codes, facts).reshape(columns, blocks, -1), bits).astype(np.float32)
        return ((numbers - zeros) * steps.astype(np.float32)).astype(steps.dtype).reshape(columns, -1)[:, :depth].T

    product = build.add("MatMul", data, _lazy_constant(build, weight, facts.shapes.dtype(scales), (depth, columns)))
    return [product if bias is None else build.add("Add", product, bias)]


def _unpacked(packed: np.ndarray, bits: int) -> np.ndarray:
    """Each byte of the last axis as its fields, the lowest first."""
    fields = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return fields.reshape(*packed.shape[:-1], -1)


def _is_weight(value: ir.Value | None, facts: Facts) -> bool:
    """Whether an optional input is a constant, or one that the file quantises itself, as training for int8 leaves."""
    if value is None or facts.constants.is_constant(value):
        return True
    node = value.producer()
    if node is None or node.op_identifier() != ("", "QuantizeLinear", ""):
        return False
    return all(operand is None or facts.constants.is_constant(operand) for operand in node.inputs)


def _array(value: ir.Value, facts: Facts) -> np.ndarray:
    node = value.producer()
    if node is not None and node.op_type == "QuantizeLinear":
        return _evaluate(node, facts)
    array = facts.constants.get(value)
    if array is None:
        raise ValueError(f"'{value.name}' cannot be folded")
    return array


def _evaluate(node: ir.Node, facts: Facts) -> np.ndarray:
    inputs = [None if value is None else _array(value, facts) for value in node.inputs]
    return evaluate_node(node, inputs, max(facts.opset, _OPSET_WITH_EVERY_FORM))[0]


def _lazy_constant(
    build: Builder, compute: Callable[[], np.ndarray], dtype: ir.DataType | None, shape: Sequence[object] | None
) -> ir.Value:
    sizes = [size for size in shape or () if isinstance(size, int)]
    if dtype is None or shape is None or len(sizes) != len(shape):
        raise NoMatchError("has weights of unknown type or shape")

    def tensor() -> ir.Tensor:
        try:
            return ir.Tensor(np.ascontiguousarray(compute()).astype(dtype.numpy()).reshape(sizes))
        except Exception as error:  # whatever onnx raises for a malformed node. Folding expects a ValueError
            raise ValueError("The quantised weight is malformed.") from error

    return build.add("Constant", value=ir.LazyTensor(tensor, dtype, ir.Shape(sizes)))
