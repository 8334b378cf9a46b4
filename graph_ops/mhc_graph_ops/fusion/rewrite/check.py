"""Runs a match's old nodes and their replacement in float64, and measures how far they differ.

The old nodes run on NumPy and onnx's reference implementation, and the fused node on ours. Neither uses the algebra.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis.evaluation import evaluate_node
from mhc_graph_ops.fusion.rewrite.emission import Replacement
from mhc_graph_ops.fusion.rewrite.probes import ProbeShapes, probes
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.layout import Axes, Role
from mhc_graph_ops.fusion.symbolic.operations import RMS_NORMS, Kind
from mhc_graph_ops.fusion.symbolic.tracing import Trace
from mhc_graph_ops.ops import reference, schema
from mhc_graph_ops.ops.definitions import MIN_OPSET

__all__ = ["EXACT", "worst_error"]

# Rounding in float64, with room for logits in the hundreds.
EXACT = 1e-9

_ARITHMETIC = {"Add": np.add, "Div": np.divide, "Mul": np.multiply, "Sub": np.subtract}

Arrays = dict[ir.Value, np.ndarray]


def worst_error(replacement: Replacement) -> float:
    """The largest difference in any token, relative to the token's largest value or, for gates, to at least 1."""
    match = replacement.match
    trace = match.trace
    layouts = [*(tensor.axes for tensor in trace.tensors.values()), *replacement.arranger.layouts.values()]
    # With two token axes, these positions fit every kind of token into one run.
    shapes = ProbeShapes(layouts, positions=2 if match.signature.operator is schema.POST else 3)
    old_nodes = _OldNodes(trace, shapes)
    old_values = _needed_old_values(replacement)
    inputs = [value for value in old_values if value not in trace.derivations]
    errors: list[float] = []
    with np.errstate(all="ignore"):
        for arrays in probes(match, inputs, shapes):
            for value in old_values:
                if value not in arrays:
                    arrays[value] = old_nodes.compute(value, arrays)
            _run_new_nodes(replacement, shapes, arrays)
            for old, new in replacement.values.items():
                errors += _errors_by_token(arrays[old], arrays[new], match.results[old].axes, shapes)
    return max(errors, default=math.inf)


def _errors_by_token(expected: np.ndarray, got: np.ndarray, axes: Axes, shapes: ProbeShapes) -> list[float]:
    """Leaves out tokens for which the old nodes overflow, as a bare exp may. A NaN from the new ones is infinite."""
    expected = shapes.to_tokens(expected, axes)
    got = shapes.to_tokens(got, axes)
    scale = np.maximum(np.abs(expected).max(1), 1e-300 if layout.has_features(axes) else 1)
    errors = np.abs(got - expected).max(1) / scale
    return np.where(np.isnan(errors), math.inf, errors)[np.isfinite(scale)].tolist()


def _needed_old_values(replacement: Replacement) -> list[ir.Value]:
    """Those that are replaced, those that the new nodes read, and all that they are made from; operands first."""
    trace = replacement.match.trace
    needed = {*replacement.values, *(value for node in replacement.build.nodes for value in node.inputs)}
    for value, derivation in reversed(trace.derivations.items()):
        if value in needed:
            needed.update(derivation.operation.operands)
    return [value for value in trace.tensors if value in needed]


def _run_new_nodes(replacement: Replacement, shapes: ProbeShapes, arrays: Arrays) -> None:
    match = replacement.match
    layouts = replacement.arranger.layouts
    arrays.update(replacement.arranger.constants)
    for node in replacement.build.nodes:
        result = node.outputs[0]
        if result not in layouts:  # it computes a shape, and the probes have shapes of their own
            continue
        inputs = [arrays[value] for value in node.inputs if value in arrays]
        if node is replacement.node:
            results = reference.evaluate(match.signature.operator, inputs, match.attributes)
            arrays.update(zip(node.outputs, results, strict=True))
        elif node.op_type == "Expand":
            arrays[result] = np.broadcast_to(inputs[0], shapes.shape(layouts[result]))
        elif node.op_type in ("Cast", "Reshape"):
            arrays[result] = inputs[0].reshape(shapes.shape(layouts[result]))
        else:
            arrays[result] = evaluate_node(node, inputs, max(match.trace.facts.opset, MIN_OPSET))[0]


class _OldNodes:
    """Computes traced values from their operands, without rounding and at the probes' shapes."""

    def __init__(self, trace: Trace, shapes: ProbeShapes) -> None:
        self._trace = trace
        self._shapes = shapes

    def compute(self, value: ir.Value, arrays: Arrays) -> np.ndarray:
        operation, operand_axes = self._trace.derivations[value]
        node = value.producer()
        assert node is not None
        operands = {}
        for operand, axes in zip(operation.operands, operand_axes, strict=True):
            if operand in self._trace.tensors:
                operands[operand] = _with_repeats(arrays[operand], axes, operation.kind)
            else:
                operands[operand] = self._fixed_operand(operand, axes)
        first = operands[operation.operands[0]]
        # 1. Nodes that take a shape, which the file gives for other token counts. Casts are among them.
        if operation.kind in (Kind.RESHAPE, Kind.REPEAT):
            shape = self._shapes.shape(self._trace.tensors[value].axes)
            return first.reshape(shape) if operation.kind is Kind.RESHAPE else _tiled(first, shape)
        # 2. The norm, which onnx's own implementation narrows to float32.
        if node.op_type in RMS_NORMS:
            return _rms_norm(node, first) * operands[operation.operands[1]]
        # 3. Plain arithmetic, which is most of a site. onnx does the same with it, only slower.
        if node.op_type in _ARITHMETIC:
            return _ARITHMETIC[node.op_type](*(operands[operand] for operand in operation.operands))
        # 4. Any other node, as it is.
        return self._run(node, operands)[value.index() or 0]

    def _run(self, node: ir.Node, operands: Mapping[ir.Value, np.ndarray]) -> list[np.ndarray]:
        inputs = [None if value is None else self._input(value, operands) for value in node.inputs]
        return evaluate_node(node, inputs, self._trace.facts.opset)

    def _input(self, value: ir.Value, operands: Mapping[ir.Value, np.ndarray]) -> np.ndarray:
        if value in operands:
            return operands[value]
        producer = value.producer()
        if producer is not None and producer.op_type == "SplitToSequence":
            return self._run(producer, operands)[0]
        array = self._constant(value)
        return array if array.dtype.kind in "iub" else array.astype(np.float64)

    def _constant(self, value: ir.Value) -> np.ndarray:
        array = self._trace.facts.constants.get(value)
        assert array is not None
        return array

    def _fixed_operand(self, value: ir.Value, axes: Axes) -> np.ndarray:
        """A constant, for the probes' tokens. Tracing has shown it to be the same for each of the file's."""
        repeats = [any(factor.role in (Role.TOKEN, Role.REPEAT) for factor in axis) for axis in axes]
        one_token = self._constant(value)[tuple(slice(1) if repeated else slice(None) for repeated in repeats)]
        return np.broadcast_to(np.asarray(one_token, np.float64), self._shapes.shape(axes))


def _with_repeats(array: np.ndarray, axes: Axes, kind: Kind) -> np.ndarray:
    """An axis that only repeats is kept at size 1. A product broadcasts it, but a sum or a slice needs the copies."""
    if kind is Kind.PRODUCT or not layout.factors_of(axes, Role.REPEAT):
        return array
    repeats = [axis[0].size if axis and axis[0].role is Role.REPEAT else 1 for axis in axes]
    return np.tile(array, [size if isinstance(size, int) and size <= layout.MAX_SMALL else 1 for size in repeats])


def _tiled(array: np.ndarray, shape: list[int]) -> np.ndarray:
    padded = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
    return np.tile(padded, [size // own for size, own in zip(shape, padded.shape, strict=True)])


def _rms_norm(node: ir.Node, array: np.ndarray) -> np.ndarray:
    first_axis = node.attributes.get_int("axis", -1) % array.ndim
    epsilon = float(np.float32(node.attributes.get_float("epsilon", 1e-5)))
    return array / np.sqrt((array**2).mean(tuple(range(first_axis, array.ndim)), keepdims=True) + epsilon)
