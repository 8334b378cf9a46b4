"""FP4 experts as one com.microsoft QMoE node, which reads the checkpoint's codes and scales as they are.

QMoE takes its routing as two [T,E] tables: it chooses the k largest of the first, and weighs them by the second. For
indices [2,0,2] and shares [a,b,c] of four experts, these are [1,0,1,0] and [b,0,a+c,0]. The third choice then falls
on an expert whose weight is 0.

Little of what this relies on is documented, so tests/runtime/test_expert_operators.py pins it.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.io.stored import StoredTensor
from mhc_graph_ops.io.streaming import Piece
from mhc_graph_ops.passes.experts.interleaving import interleave, separate
from mhc_graph_ops.passes.experts.layer import Layer, OtherFormError, Projection, Routing, Stack, add_weight, require
from mhc_graph_ops.passes.experts.weights import ExpertWeights

__all__ = ["DOMAIN", "VERSION", "fits", "has_fp4_weights", "read", "write"]

DOMAIN = "com.microsoft"
VERSION = 1

_CODES = ir.DataType.UINT8  # two in a byte
_SCALES = ir.DataType.FLOAT8E8M0
_FIRST_IR_WITH_SCALES = 12
_BLOCK = 32
_ATTRIBUTES: dict[str, str | int | float] = {
    "quant_type": "fp4",
    "expert_weight_bits": 4,
    "block_size": _BLOCK,
    "weights_prepacked": 1,  # here it means "row by row, as in the checkpoint"
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
}
# The other inputs are biases, zero points and a third matrix.
_PORTS = {
    "x": 0,
    "selection": 1,
    "gate_up": 2,
    "gate_up_scales": 3,
    "down": 5,
    "down_scales": 6,
    "weighting": 14,
    "gate_up_factors": 15,
    "down_factors": 16,
}
_INPUT_COUNT = 17

_BYTES = np.arange(256, dtype=np.uint8)
_VALUES_BY_BYTE = np.stack([_BYTES & 15, _BYTES >> 4], axis=1).view(ir.DataType.FLOAT4E2M1.numpy()).astype(np.float32)


def fits(weights: ExpertWeights) -> bool:
    return all(
        matrix.dtype == ir.DataType.FLOAT4E2M1
        and matrix.scales is not None
        and matrix.scales.dtype == _SCALES
        and matrix.block == (1, _BLOCK)
        and matrix.shape[1] % _BLOCK == 0
        for matrix in weights.matrices
    )


def write(model: ir.Model, build: Builder, names: Names, routing: Routing, weights: ExpertWeights) -> ir.Value:
    count = len(weights.gate)
    assert routing.indices.shape is not None
    tokens, top_k = routing.indices.shape
    ports = {"x": routing.x}

    for port, (pieces, dtype, shape) in _weights_by_port(weights).items():
        ports[port] = add_weight(model, names, f"{weights.name}.{port}", pieces, dtype, shape)
    # QMoE requires one more factor for each expert.
    ports["gate_up_factors"] = ports["down_factors"] = _ones(build, build.integers(count))

    table_shape = build.add("Concat", build.add("Shape", routing.indices, end=1), build.integers(count), axis=0)
    zeros = build.declare(build.add("ConstantOfShape", table_shape), [tokens, count])
    ones = build.declare(_ones(build, build.add("Shape", routing.indices)), [tokens, top_k])
    ports["selection"] = build.add("ScatterElements", zeros, routing.indices, ones, axis=1)
    ports["weighting"] = build.add("ScatterElements", zeros, routing.indices, routing.shares, axis=1, reduction="add")

    inputs: list[ir.Value | None] = [None] * _INPUT_COUNT
    for port, index in _PORTS.items():
        inputs[index] = ports[port]
    assert isinstance(top_k, int)
    attributes = _ATTRIBUTES | {"k": min(top_k, count), "swiglu_limit": float(weights.limit)}
    model.opset_imports[DOMAIN] = VERSION
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_SCALES)
    return build.insert(ir.node("QMoE", inputs, attributes, domain=DOMAIN)).outputs[0]


def _weights_by_port(weights: ExpertWeights) -> dict[str, tuple[list[Piece], ir.DataType, tuple[int, int, int]]]:
    count, inner, hidden = weights.sizes
    pairs = list(zip(weights.gate, weights.up, strict=True))
    gate_up = [interleave(_codes(gate), _codes(up), inner) for gate, up in pairs]
    gate_up_scales = [interleave(_scales(gate), _scales(up), inner) for gate, up in pairs]
    return {
        "gate_up": (gate_up, _CODES, (count, 2 * inner, hidden // 2)),
        "gate_up_scales": (gate_up_scales, _SCALES, (count, 2 * inner, hidden // _BLOCK)),
        "down": (list(map(_codes, weights.down)), _CODES, (count, hidden, inner // 2)),
        "down_scales": (list(map(_scales, weights.down)), _SCALES, (count, hidden, inner // _BLOCK)),
    }


def _codes(matrix: StoredTensor) -> Piece:
    return Piece.computed(matrix.data.nbytes, matrix.data.read, [matrix.data])


def _scales(matrix: StoredTensor) -> Piece:
    assert matrix.scales is not None
    return _codes(matrix.scales)


def _ones(build: Builder, shape: ir.Value) -> ir.Value:
    return build.add("ConstantOfShape", shape, value=ir.tensor(np.ones(1, np.float32)))


def has_fp4_weights(node: ir.Node) -> bool:
    quant_type = node.attributes.get("quant_type")
    return quant_type is not None and quant_type.value == _ATTRIBUTES["quant_type"]


def read(node: ir.Node) -> Layer:
    """Raises OtherFormError unless the node, and the tables that route it, are as `write` makes them."""
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    chosen = attributes.pop("k", None)
    limit = attributes.pop("swiglu_limit", None)
    require(attributes == _ATTRIBUTES and isinstance(limit, float) and limit > 0 and len(node.outputs) == 1)
    given = {index: value for index, value in enumerate(node.inputs) if value is not None}
    require(set(given) == set(_PORTS.values()))
    ports = {port: given[index] for port, index in _PORTS.items()}
    require(_is_filled(ports["gate_up_factors"], 1) and _is_filled(ports["down_factors"], 1))

    gate_up = [Stack(ports["gate_up"], 3, _CODES), Stack(ports["gate_up_scales"], 3, _SCALES)]
    down = [Stack(ports["down"], 3, _CODES), Stack(ports["down_scales"], 3, _SCALES)]
    count, hidden, _ = down[0].shape
    inner = 2 * down[0].shape[2]
    for stacks, rows, columns in ((gate_up, 2 * inner, hidden), (down, hidden, inner)):
        shapes = [(count, rows, columns / 2), (count, rows, columns / _BLOCK)]
        require([stack.shape for stack in stacks] == shapes)

    indices, ones = _scattered(ports["selection"], "none")
    weighted_indices, shares = _scattered(ports["weighting"], "add")
    require(weighted_indices is indices and _is_filled(ones, 1))
    routing = Routing(ports["x"], indices, shares)
    top_k = indices.shape[-1] if indices.shape else None
    require(isinstance(top_k, int) and chosen == min(top_k, count))
    gate, up = separate((count, inner, hidden), gate_up, _decode)
    return Layer(routing, gate, up, Projection(down[0].name, (count, hidden, inner), down, _decode), limit)


def _decode(codes: np.ndarray, scales: np.ndarray) -> np.ndarray:
    blocks = _VALUES_BY_BYTE.take(codes, axis=0).reshape(*scales.shape, _BLOCK)
    blocks *= scales.astype(np.float32)[..., None]
    return blocks.reshape(len(codes), -1)


def _scattered(table: ir.Value, reduction: str) -> tuple[ir.Value, ir.Value]:
    """The indices and the values that were scattered along the rows of a table of zeros."""
    node = table.producer()
    if node is None or node.op_identifier() != ("", "ScatterElements", "") or len(node.inputs) != 3:
        raise OtherFormError
    zeros, indices, values = node.inputs
    if zeros is None or indices is None or values is None:
        raise OtherFormError
    require(node.attributes.get_int("axis") == 1 and node.attributes.get_string("reduction", "none") == reduction)
    require(_is_filled(zeros, 0))
    return indices, values


def _is_filled(value: ir.Value, number: int) -> bool:
    node = value.producer()
    if node is None or node.op_identifier() != ("", "ConstantOfShape", ""):
        return False
    fill = node.attributes.get_tensor("value")
    return number == 0 if fill is None else fill.numpy().tolist() == [number]
