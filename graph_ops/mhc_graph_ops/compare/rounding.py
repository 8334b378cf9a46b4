"""Makes a graph move its own results at random by about one rounding, to see how far that alone takes its outputs."""

from __future__ import annotations

import ml_dtypes
import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis import Shapes
from mhc_graph_ops.compare.precision import MOVING_OPERATORS
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import read_by
from mhc_graph_ops.graph.types import NARROW_TYPES
from mhc_graph_ops.ops import schema

__all__ = ["add_rounding"]

# Equal(x, ReduceMax(x)) must stay true, so what only picks a value is left exact.
_EXACT_OPERATORS = MOVING_OPERATORS | {"Abs", "Clip", "Max", "MaxPool", "Min", "Neg", "Pad", "Relu", "TopK"}
_EXACT_OPERATORS |= {"Ceil", "Floor", "ReduceMax", "ReduceMin", "Round", "ScatterElements", "ScatterND", "Sign"}
# float32 sums in another order differ by more than one rounding.
_FLOAT32_NOISE = 2.0**-21
# onnxruntime's are right to one rounding of 1, whatever their value: a sigmoid of 1e-5 can be 1% off.
_APPROXIMATED = {"Erf", "Sigmoid", "Tanh"}
_APPROXIMATION_ERROR = 2.0**-23


def add_rounding(model: ir.Model, dtype: str, own_dtype: str, names: Names) -> None:
    """A model that is as narrow as `dtype` itself shows which of its values are rounded. In another, all may be."""
    types = Shapes(model)
    spread = _FLOAT32_NOISE if dtype == "float32" else float(ml_dtypes.finfo(np.dtype(dtype)).eps) / 2
    only_narrow = dtype == own_dtype != "float32"
    # A graph's inputs and weights have no producer, and get their noise before the first node.
    next_nodes: dict[ir.Node | None, ir.Node] = dict(zip([None, *model.graph], model.graph, strict=False))
    for seed, value in enumerate(_rounded_values(model, types)):
        value_type = types.dtype(value)
        if value_type is None or not value_type.is_floating_point() or value_type.itemsize < 2:
            continue
        if value.uses() and (value_type in NARROW_TYPES or not only_narrow or value.is_initializer()):
            build = Builder(next_nodes[value.producer()], names, prefix=f"{value.name}/rounded")
            _add_noise(build, value, value_type, spread, seed)
    for seed, node in enumerate(list(model.graph)):
        if node.domain == "" and node.op_type in _APPROXIMATED and types.dtype(node.outputs[0]) == ir.DataType.FLOAT:
            _add_approximation_error(Builder(node, names), seed)
        elif node.domain == schema.DOMAIN and node.op_type != schema.POST.name and dtype == "float32":
            _add_read_error(node, Builder(node, names), seed)


def _rounded_values(model: ir.Model, types: Shapes) -> list[ir.Value]:
    """The activations that arithmetic makes, and the weights of our nodes.

    What follows from positions and masks alone is spared. Rotary angles are float32 in any model, and rounded to 16
    bits they would excuse almost any error.
    """
    inputs = [value for value in model.graph.inputs if not value.is_initializer() and "mask" not in str(value.name)]
    rounded = [value for value in inputs if value.dtype is not None and value.dtype.is_floating_point()]
    activations = set(rounded)
    for node in model.graph:
        table = node.inputs[0] if node.op_type == "Gather" else None
        is_embedding = table is not None and table.is_initializer() and table.shape is not None and len(table.shape) > 1
        if node.op_type in ("Shape", "Size") or not (is_embedding or activations.intersection(read_by(node))):
            continue
        activations.update(node.outputs)
        is_widening = node.op_type == "Cast" and types.dtype(node.outputs[0]) not in NARROW_TYPES
        if is_embedding or not (is_widening or node.op_type in _EXACT_OPERATORS):
            rounded += [value for value in node.outputs if value.name]
        if node.domain == schema.DOMAIN:
            rounded += [value for value in node.inputs if value is not None and value.is_initializer()]
    return list(dict.fromkeys(rounded))


def _add_noise(build: Builder, value: ir.Value, dtype: ir.DataType, spread: float, seed: int) -> None:
    """For the value's readers. A graph's output is left as it is, since one rounding is within any tolerance."""
    uses = list(value.uses())
    wide = build.add("Cast", value, to=int(ir.DataType.FLOAT))
    factors = build.add("RandomUniformLike", wide, low=1 - spread, high=1 + spread, seed=float(seed))
    # A mask may be the lowest number of its type, which must not overflow.
    limit = build.scalar(min(dtype.max, ir.DataType.FLOAT.max) / 2, ir.DataType.FLOAT)
    is_moderate = build.add("Less", build.add("Abs", wide), limit)
    noisy = build.add("Where", is_moderate, build.add("Mul", wide, factors), wide)
    rounded = build.add("Cast", noisy, to=int(dtype))
    for node, index in uses:
        node.replace_input_with(index, rounded)


def _add_approximation_error(build: Builder, seed: int) -> None:
    exact = build.add(build.anchor.op_type, build.anchor.inputs[0])
    errors = build.add(
        "RandomUniformLike", exact, low=-_APPROXIMATION_ERROR, high=_APPROXIMATION_ERROR, seed=float(seed)
    )
    build.replace_anchor([build.add("Add", exact, errors)])


def _add_read_error(pre: ir.Node, build: Builder, seed: int) -> None:
    """In an unfused model, h_in comes through such a sigmoid."""
    exact = build.insert(
        ir.node(pre.op_type, pre.inputs, pre.attributes, domain=pre.domain, num_outputs=len(pre.outputs))
    )
    x = pre.inputs[0]
    errors = build.add("RandomUniformLike", x, low=-_APPROXIMATION_ERROR, high=_APPROXIMATION_ERROR, seed=float(seed))
    leaked = build.add("ReduceSum", build.add("Mul", x, errors), build.integers(-2), keepdims=0)
    build.replace_anchor([build.add("Add", exact.outputs[0], leaked), *exact.outputs[1:]])
