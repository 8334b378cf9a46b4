"""Steps for elementwise functions, reductions and norms."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from mhc_graph_ops.fusion.findings import NoMatchError, Progress
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import Poly
from mhc_graph_ops.fusion.symbolic.steps.step import Call, Kind, Step
from mhc_graph_ops.fusion.symbolic.tensors import Tensor, elementwise

__all__ = ["BUILDERS", "CLAMPS", "RMS_NORMS"]

RMS_NORMS = {"RMSNormalization", "SimplifiedLayerNormalization"}
CLAMPS = "clamps a value, which mHC does not; remove the clamp"


def _fold(kind: Kind, function: Callable[[Poly, Poly], Poly]) -> Callable[[Call], Step]:
    def run(*operands: Tensor) -> Tensor:
        return functools.reduce(functools.partial(elementwise, function), operands)

    return lambda call: Step(kind, call.inputs, run)


def _unary(function: Callable[[Poly], Poly], kind: Kind = Kind.OTHER) -> Callable[[Call], Step]:
    return lambda call: Step(kind, call.inputs, lambda tensor: tensor.map(function))


def _quotient(numerator: Tensor, denominator: Tensor, exponent: float = 1) -> Tensor:
    return elementwise(operator.mul, numerator, denominator.map(lambda cell: cell.power(-exponent)))


def _pow(call: Call) -> Step:
    fixed = 0 if call.facts.constants.is_constant(call.inputs[0]) else 1
    constant, operand = call.parameter(fixed), call.inputs[1 - fixed]
    if constant is None or constant.size != 1 or constant.ndim > len(call.facts.shape(operand)):
        raise NoMatchError("has more than one exponent or base")
    number = float(constant.flat[0])
    if fixed == 1:
        return Step(Kind.OTHER, [operand], lambda tensor: tensor.map(lambda cell: cell.power(number)))
    growth = math.log(number)
    return Step(Kind.OTHER, [operand], lambda tensor: tensor.map(lambda cell: cell.scaled(growth).exp()), None, growth)


def _maximum(call: Call) -> Step:
    if len(call.facts.variables(call.node)) < len(call.inputs):
        raise NoMatchError(CLAMPS, progress=Progress.OPERATOR)
    return _fold(Kind.OTHER, lambda left, right: Poly.maximum((left, right)))(call)


def _unless_negative(cell: Poly, reason: str = "takes the magnitude of a value that may be negative") -> Poly:
    if not cell.is_never_negative():
        raise NoMatchError(reason, progress=Progress.OPERATOR)
    return cell


def _clip(call: Call) -> Step:
    """Only a clamp that can never act is ours."""
    low, high = call.parameter(1), call.parameter(2)
    if not ((low is None or low.item() <= 0) and (high is None or high.item() >= np.finfo(np.float32).max)):
        raise NoMatchError(CLAMPS, progress=Progress.OPERATOR)
    return Step(Kind.OTHER, call.inputs[:1], lambda tensor: tensor.map(lambda cell: _unless_negative(cell, CLAMPS)))


def _square_sum(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    return tensor.map(lambda cell: cell * cell).reduce(axes)


def _mean(total: Tensor, tensor: Tensor, axes: Sequence[int]) -> Tensor:
    count = int(layout.size_of(layout.factors_of(tensor.axes[axis] for axis in axes)))
    return total.map(lambda cell: cell.scaled(1 / count))


def _log_sum_exp(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    return tensor.map(Poly.exp).reduce(axes).map(Poly.log)


def _reduction(kind: Kind, function: Callable[[Tensor, Sequence[int]], Tensor]) -> Callable[[Call], Step]:
    def build(call: Call) -> Step:
        own, parameter = range(len(call.shape)), call.parameter(1)
        chosen = call.attribute("axes", []) if parameter is None else parameter.reshape(-1).tolist()
        if not chosen and call.flag("noop_with_empty_axes"):
            raise NoMatchError("reduces over no axis")
        axes = sorted({own[axis] for axis in chosen} or own)
        dropped = [] if call.flag("keepdims", 1) else axes
        labels = [own, [axis for axis in own if axis not in dropped]]
        return Step(kind, call.inputs[:1], lambda tensor: function(tensor, axes).drop(dropped), labels)

    return build


def _softmax(call: Call) -> Step:
    axes = [call.axis(-1)]

    def run(logits: Tensor) -> Tensor:
        if call.node.op_type == "LogSoftmax":
            return elementwise(operator.sub, logits, _log_sum_exp(logits, axes))
        exponentials = logits.map(Poly.exp)
        return _quotient(exponentials, exponentials.reduce(axes))

    return Step(Kind.OTHER, call.inputs, run)


def _rms_norm(call: Call) -> Step:
    axes, epsilon = range(call.axis(-1), len(call.shape)), Poly.number(call.attribute("epsilon", np.float32(1e-5)))

    def run(tensor: Tensor, weight: Tensor) -> Tensor:
        mean = _mean(_square_sum(tensor, axes), tensor, axes).map(lambda cell: cell + epsilon)
        return elementwise(operator.mul, _quotient(tensor, mean, 0.5), weight)

    return Step(Kind.OTHER, call.inputs, run)


BUILDERS: dict[str, Callable[[Call], Step]] = {
    **dict.fromkeys(RMS_NORMS, _rms_norm),
    "Abs": _unary(_unless_negative),
    "Add": _fold(Kind.SUM, operator.add),
    "Clip": _clip,
    "Div": lambda call: Step(Kind.PRODUCT, call.inputs, _quotient),
    "Exp": _unary(Poly.exp),
    "Log": _unary(Poly.log),
    "LogSoftmax": _softmax,
    "Max": _maximum,
    "Mul": _fold(Kind.PRODUCT, operator.mul),
    "Neg": _unary(operator.neg, Kind.SUM),
    "Pow": _pow,
    "Reciprocal": _unary(lambda cell: cell.power(-1)),
    "ReduceL1": _reduction(Kind.OTHER, lambda t, axes: t.map(_unless_negative).reduce(axes)),
    "ReduceL2": _reduction(Kind.OTHER, lambda t, axes: _square_sum(t, axes).map(lambda cell: cell.power(0.5))),
    "ReduceLogSum": _reduction(Kind.OTHER, lambda t, axes: t.reduce(axes).map(Poly.log)),
    "ReduceLogSumExp": _reduction(Kind.OTHER, _log_sum_exp),
    "ReduceMax": _reduction(Kind.OTHER, lambda t, axes: t.reduce(axes, Poly.maximum)),
    "ReduceMean": _reduction(Kind.SUM, lambda t, axes: _mean(t.reduce(axes), t, axes)),
    "ReduceSum": _reduction(Kind.SUM, Tensor.reduce),
    "ReduceSumSquare": _reduction(Kind.OTHER, _square_sum),
    "Relu": _clip,
    "Sigmoid": _unary(Poly.sigmoid),
    "Softmax": _softmax,
    "Sqrt": _unary(lambda cell: cell.power(0.5)),
    "Sub": _fold(Kind.SUM, operator.sub),
    "Sum": _fold(Kind.SUM, operator.add),
    "Tanh": _unary(Poly.tanh),
}
