"""Runs a site's old nodes and their replacement in float64, on a few tokens that are hard on both."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis.evaluation import evaluate_node
from mhc_graph_ops.fusion.rewrite.emission import Replacement
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.layout import Axes, Role
from mhc_graph_ops.fusion.symbolic.steps import RMS_NORMS, Kind
from mhc_graph_ops.fusion.symbolic.tensors import Tensor
from mhc_graph_ops.ops import reference, schema

__all__ = ["EXACT", "worst_error"]

# Rounding in float64, with room for logits in the hundreds.
EXACT = 1e-9

_WIDTH_IF_UNKNOWN = 5


def worst_error(replacement: Replacement) -> float:
    """The largest difference in any token, relative to the token's largest value or, for gates, to 1."""
    run = _Run(replacement)
    worst, compared = 0.0, False
    with np.errstate(all="ignore"):
        for arrays in run.probes():
            run.evaluate(arrays)
            for old, new in replacement.values.items():
                axes = replacement.site.results[old].axes
                expected, got = (run.by_token(arrays[value], axes) for value in (old, new))
                is_row = bool(layout.factors_of(axes, Role.FEATURE))
                scale = np.maximum(np.abs(expected).max(1), 1e-300 if is_row else 1)
                errors = (np.abs(got - expected).max(1) / scale)[np.isfinite(scale)]  # a bare exp may overflow
                worst = max(worst, np.nan_to_num(errors, nan=math.inf).max(initial=0))
                compared |= bool(errors.size)
    return float(worst) if compared else math.inf


class _Run:
    """Token axes shrink to a few positions each, so the cost does not depend on the sizes in the file."""

    def __init__(self, replacement: Replacement) -> None:
        self._replacement, self._site, self._trace = replacement, replacement.site, replacement.site.trace
        layouts = [*(tensor.axes for tensor in self._trace.tensors.values()), *replacement.layouts.values()]
        tokens = {factor for axes in set(layouts) for factor in layout.factors_of(axes, Role.TOKEN)}
        cuts = {factor.stride for factor in tokens} | {factor.stride * factor.size for factor in tokens}
        rank = {cut: sum(layout.divides(other, cut) for other in cuts) for cut in cuts}
        per_axis = 2 if self._site.ports.operator is schema.POST else 3  # enough for all probes in one run
        self._sizes = {f: per_axis ** (rank[f.stride * f.size] - rank[f.stride]) for f in tokens}
        self._random = np.random.default_rng(0)
        self._old = self._old_values()

    def _old_values(self) -> list[ir.Value]:
        needed = {*self._replacement.values, *(value for node in self._replacement.nodes for value in node.inputs)}
        for value in reversed(self._trace.steps):
            if value in needed:
                needed.update(self._trace.steps[value][0].operands)
        return [value for value in self._trace.tensors if value in needed]

    def _size(self, factor: layout.Factor) -> int:
        if factor.role is Role.REPEAT:
            return 1
        return self._sizes.get(factor) or (factor.size if isinstance(factor.size, int) else _WIDTH_IF_UNKNOWN)

    def _shape(self, axes: Axes) -> list[int]:
        return [math.prod(map(self._size, axis)) for axis in axes]

    def _order(self, axes: Axes) -> list[int]:
        """The factors' positions: tokens, then small ones, then the hidden size."""
        roles = [factor.role for factor in layout.factors_of(axes)]
        return sorted(range(len(roles)), key=roles.__getitem__)

    def by_token(self, array: np.ndarray, axes: Axes) -> np.ndarray:
        if list(array.shape) != self._shape(axes):
            raise ValueError(f"shape {array.shape} where {self._shape(axes)} was traced")
        tokens = math.prod(map(self._size, layout.factors_of(axes, Role.TOKEN)))
        return (
            array.reshape(list(map(self._size, layout.factors_of(axes))))
            .transpose(self._order(axes))
            .reshape(tokens, -1)
        )

    def _from_tokens(self, array: np.ndarray, axes: Axes) -> np.ndarray:
        order, sizes = self._order(axes), list(map(self._size, layout.factors_of(axes)))
        return array.reshape([sizes[i] for i in order]).transpose(np.argsort(order)).reshape(self._shape(axes))

    def probes(self) -> Iterator[dict[ir.Value, Any]]:
        """Inputs of ordinary, tiny and huge size, and ones that point along phi. Gates are not stochastic."""
        norm_eps = self._site.attributes.get("norm_eps", 0)
        # Each kind is a scale, and how strongly it follows a row of phi.
        kinds: list[tuple[float, float]] = [(1, 0), (1e-3, 0), (1e4, 0)]
        if self._site.attributes:
            kinds += [(math.sqrt(norm_eps) or 1e-9, 0), (1e-12, 0), (1, 1), (1, -1), (1e-3, 1), (1, 0.1)]
        tokens = math.prod(map(self._size, layout.factors_of(self._site.ports.tokens)))
        for start in range(0, len(kinds), tokens):
            chosen = np.array(list(itertools.islice(itertools.cycle(kinds), start, start + tokens)), float)
            inputs = (value for value in self._old if value not in self._trace.steps)
            yield {value: self._probe(self._trace.tensors[value], chosen, start) for value in inputs}

    def _probe(self, tensor: Tensor, kinds: np.ndarray, start: int) -> np.ndarray:
        tokens = math.prod(map(self._size, layout.factors_of(tensor.axes, Role.TOKEN)))
        size = math.prod(self._shape(tensor.axes))
        array = (self._random.random(size) * 2 - 1).reshape(tokens, tensor.cells.size, -1)
        if not layout.factors_of(tensor.axes, Role.FEATURE) or tokens != len(kinds):
            return self._from_tokens(array, tensor.axes)
        x, phi = self._site.inputs[:2]
        if isinstance(phi, np.ndarray) and isinstance(x, Tensor):
            rows = phi[(np.arange(start, start + tokens) * 5 - 1) % len(phi)].reshape(tokens, x.cells.size, -1)
            rows = rows / (np.abs(rows).max((1, 2), keepdims=True) + 1e-300)
            places = {cell.key(): i for i, cell in enumerate(x.flat())}
            for i, cell in enumerate(tensor.flat()):
                array[:, i] += 30 * kinds[:, 1:] * rows[:, places.get(cell.key(), 0)]
        return self._from_tokens(array * kinds[:, :1, None], tensor.axes)

    def evaluate(self, arrays: dict[ir.Value, Any]) -> None:
        """Adds every old and new value of the site to `arrays`, which holds its inputs."""
        for value in self._old:
            if value not in arrays:
                arrays[value] = self._old_value(value, arrays)
        arrays.update(self._replacement.constants)
        for node in self._replacement.nodes:
            inputs: list[Any] = [arrays.get(value) for value in node.inputs if value is not None]
            result = node.outputs[0]
            if node is self._replacement.node:
                results = reference.evaluate(self._site.ports.operator, inputs, self._site.attributes)
                arrays.update(zip(node.outputs, results, strict=True))
            elif result not in self._replacement.layouts:  # shape arithmetic
                continue
            elif node.op_type in ("Cast", "Reshape", "Expand"):
                arrays[result] = self._laid_out(inputs[0], self._replacement.layouts[result], node.op_type == "Expand")
            else:
                arrays[result] = evaluate_node(node, inputs, max(self._trace.facts.opset, 15))[0]

    def _laid_out(self, array: Any, axes: Axes, repeats: bool) -> np.ndarray:
        return np.broadcast_to(array, self._shape(axes)) if repeats else np.reshape(array, self._shape(axes))

    def _old_value(self, value: ir.Value, arrays: dict[ir.Value, Any]) -> Any:
        step, layouts = self._trace.steps[value]
        node, axes = value.producer(), self._trace.tensors[value].axes
        assert node is not None
        operands = {
            operand: self._operand(operand, own, arrays, step.kind)
            for operand, own in zip(step.operands, layouts, strict=True)
        }
        first = operands[step.operands[0]]
        if step.kind is Kind.RESHAPE or (step.kind is Kind.REPEAT and node.op_type == "Expand"):
            return self._laid_out(first, axes, step.kind is Kind.REPEAT)
        if step.kind is Kind.REPEAT:
            padded = first.reshape((1,) * (len(axes) - first.ndim) + first.shape)
            return np.tile(padded, [size // own for size, own in zip(self._shape(axes), padded.shape, strict=True)])
        if node.op_type in RMS_NORMS:  # onnx's own implementation narrows to float32
            reduced = tuple(range(range(first.ndim)[node.attributes.get_int("axis", -1)], first.ndim))
            epsilon = float(np.float32(node.attributes.get_float("epsilon", 1e-5)))
            return first / np.sqrt((first**2).mean(reduced, keepdims=True) + epsilon) * operands[step.operands[1]]
        return self._run_node(node, operands)[value.index() or 0]

    def _run_node(self, node: ir.Node, operands: dict[ir.Value, Any]) -> list[Any]:
        def argument(value: ir.Value | None) -> Any:
            if value is None or value in operands:
                return operands.get(value)  # type: ignore[arg-type]
            producer = value.producer()
            if producer is not None and producer.op_type == "SplitToSequence":
                return self._run_node(producer, operands)[0]
            return self._constant(value)

        return evaluate_node(node, list(map(argument, node.inputs)), self._trace.facts.opset)

    def _constant(self, value: ir.Value) -> np.ndarray:
        array = self._trace.facts.constants.get(value)
        assert array is not None
        return array if array.dtype.kind in "iub" else array.astype(np.float64)

    def _operand(self, value: ir.Value, axes: Axes, arrays: dict[ir.Value, Any], kind: Kind) -> np.ndarray:
        if value in self._trace.tensors:
            array = arrays[value]
            if kind is not Kind.PRODUCT and layout.factors_of(axes, Role.REPEAT):
                repeated = [axis[0].size if axis and axis[0].role is Role.REPEAT else 1 for axis in axes]
                sizes = [size if isinstance(size, int) and size <= layout.MAX_SMALL else 1 for size in repeated]
                return np.tile(array, sizes)
            return array
        constant = self._trace.facts.constants.get(value)
        assert constant is not None
        repeats = [any(factor.role in (Role.TOKEN, Role.REPEAT) for factor in axis) for axis in axes]
        one_token = constant[tuple(slice(1) if repeated else slice(None) for repeated in repeats)]
        return np.broadcast_to(np.asarray(one_token, np.float64), self._shape(axes))
