"""Writes a layer's experts into a graph."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.io.streaming import Piece, StreamedTensor
from mhc_graph_ops.passes.experts.weights import ExpertWeights

__all__ = ["write_experts"]

FLOAT = ir.DataType.FLOAT


def _interleave(first, second):
    return np.stack([first(), second()], axis=1)


def write_experts(model: ir.Model, placeholder: ir.Node, weights: ExpertWeights, names: Names) -> None:
    x, indices, shares = placeholder.inputs
    build = Builder(placeholder, names)
    count = len(weights.gate)
    inner, hidden = weights.gate[0].shape
    top_k = indices.shape[1]
    tokens = x.shape[0]

    def add(op_type, inputs, dtype, shape, domain="", **attributes):
        value = build.insert(ir.node(op_type, inputs, attributes, domain=domain)).outputs[0]
        value.type = ir.TensorType(dtype)
        value.shape = ir.Shape(shape)
        return value

    def constant(array):
        tensor = ir.tensor(array)
        return add("Constant", [], tensor.dtype, array.shape, value=tensor)

    def initializer(suffix, pieces, dtype, shape):
        name = names.fresh(f"{weights.name}.{suffix}")
        value = ir.val(name, dtype, shape, const_value=StreamedTensor(pieces, dtype, shape, name))
        model.graph.register_initializer(value)
        return value

    def spread(chosen, updates, rows, **attributes):
        length = add("Shape", [chosen], ir.DataType.INT64, [1], end=1)
        shape = add("Concat", [length, constant(np.array([count]))], ir.DataType.INT64, [2], axis=0)
        zeros = add("ConstantOfShape", [shape], FLOAT, [rows, count])
        if updates is None:
            size = add("Shape", [chosen], ir.DataType.INT64, [2])
            updates = add("ConstantOfShape", [size], FLOAT, chosen.shape, value=ir.tensor(np.ones(1, np.float32)))
        return add("ScatterElements", [zeros, chosen, updates], FLOAT, [rows, count], axis=1, **attributes)

    wide = x if x.dtype == FLOAT else add("Cast", [x], FLOAT, x.shape, to=FLOAT)
    common = dict(activation_type="swiglu", swiglu_fusion=1, activation_alpha=1.0, activation_beta=0.0)
    common["swiglu_limit"] = float(weights.limit)
    model.opset_imports["com.microsoft"] = 1
    if inner % 32 == hidden % 32 == 0 and all(
        m.dtype == ir.DataType.FLOAT4E2M1 and m.block == (1, 32) and m.scales.dtype == ir.DataType.FLOAT8E8M0
        for m in weights.matrices
    ):

        def raw(m):
            return m.data.read().reshape(m.shape[0], -1)

        def pair(a, b):
            read = functools.partial(_interleave, functools.partial(raw, a), functools.partial(raw, b))
            return Piece.computed(2 * a.data.nbytes, read, [a.data, b.data])

        def single(a):
            return Piece.computed(a.data.nbytes, a.data.read, [a.data])

        both = list(zip(weights.gate, weights.up))
        u8, e8 = ir.DataType.UINT8, ir.DataType.FLOAT8E8M0
        ones = constant(np.ones(count, np.float32))
        inputs = [
            wide,
            spread(indices, None, tokens),
            initializer("gate_up", [pair(a, b) for a, b in both], u8, [count, 2 * inner, hidden // 2]),
            initializer(
                "gate_up_scales", [pair(a.scales, b.scales) for a, b in both], e8, [count, 2 * inner, hidden // 32]
            ),
            None,
            initializer("down", map(single, weights.down), u8, [count, hidden, inner // 2]),
            initializer("down_scales", [single(m.scales) for m in weights.down], e8, [count, hidden, inner // 32]),
            *[None] * 7,
            spread(indices, shares, tokens, reduction="add"),
            ones,
            ones,
        ]
        fp4 = dict(quant_type="fp4", expert_weight_bits=4, block_size=32, weights_prepacked=1)
        result = add("QMoE", inputs, FLOAT, x.shape, "com.microsoft", k=min(top_k, count), **common, **fp4)
        model.ir_version = max(model.ir_version, 12)
    else:

        def pair(a, b):
            read = functools.partial(_interleave, functools.partial(a.read, FLOAT), functools.partial(b.read, FLOAT))
            return Piece.computed(8 * inner * hidden, read, a.sources + b.sources)

        tiled = add("Tile", [wide, constant(np.array([1, top_k]))], FLOAT, [tokens, top_k * hidden])
        rows = add("Reshape", [tiled, constant(np.array([-1, hidden]))], FLOAT, [None, hidden])
        chosen = add("Reshape", [indices, constant(np.array([-1, 1]))], ir.DataType.INT64, [None, 1])
        inputs = [
            rows,
            spread(chosen, None, None),
            initializer("gate_up", map(pair, weights.gate, weights.up), FLOAT, [count, 2 * inner, hidden]),
            None,
            initializer("down", [m.piece(FLOAT) for m in weights.down], FLOAT, [count, hidden, inner]),
        ]
        each = add("MoE", inputs, FLOAT, [None, hidden], "com.microsoft", k=1, normalize_routing_weights=1, **common)
        each = add("Reshape", [each, constant(np.array([-1, top_k, hidden]))], FLOAT, [tokens, top_k, hidden])
        axis = constant(np.array([1]))
        row = add("Unsqueeze", [shares, axis], FLOAT, [tokens, 1, top_k])
        result = add("Squeeze", [add("MatMul", [row, each], FLOAT, [tokens, 1, hidden]), axis], FLOAT, x.shape)
    if x.dtype != FLOAT:
        result = add("Cast", [result], x.dtype, x.shape, to=x.dtype)
    build.replace_anchor([result])
