"""Operations for elementwise functions, reductions and norms."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import Poly
from mhc_graph_ops.fusion.symbolic.operations.operation import Kind, NodeReader, Operation
from mhc_graph_ops.fusion.symbolic.tensors import SymbolicTensor, elementwise

__all__ = ["CLAMPS", "DESCRIBERS", "RMS_NORMS"]

RMS_NORMS = {"RMSNormalization", "SimplifiedLayerNormalization"}
CLAMPS = "clamps a value, which mHC does not; remove the clamp"


def _fold(kind: Kind, function: Callable[[Poly, Poly], Poly]) -> Callable[[NodeReader], Operation]:
    def run(*operands: SymbolicTensor) -> SymbolicTensor:
        return functools.reduce(functools.partial(elementwise, function), operands)

    return lambda reader: Operation(kind, reader.inputs, run)


def _unary(function: Callable[[Poly], Poly], kind: Kind = Kind.OTHER) -> Callable[[NodeReader], Operation]:
    return lambda reader: Operation(kind, reader.inputs, lambda tensor: tensor.map(function))


def _quotient(numerator: SymbolicTensor, denominator: SymbolicTensor, exponent: float = 1) -> SymbolicTensor:
    return elementwise(operator.mul, numerator, denominator.map(lambda cell: cell.power(-exponent)))


def _pow(reader: NodeReader) -> Operation:
    fixed = 0 if reader.facts.constants.is_constant(reader.inputs[0]) else 1
    constant = reader.parameter(fixed)
    operand = reader.inputs[1 - fixed]
    if constant is None or constant.size != 1 or constant.ndim > len(reader.facts.shape(operand)):
        raise NoMatchError("has more than one exponent or base")
    number = float(constant.flat[0])
    if fixed == 1:
        return Operation(Kind.OTHER, [operand], lambda tensor: tensor.map(lambda cell: cell.power(number)))
    growth = math.log(number)
    return Operation(
        Kind.OTHER, [operand], lambda tensor: tensor.map(lambda cell: cell.scaled(growth).exp()), None, growth
    )


def _maximum(reader: NodeReader) -> Operation:
    if len(reader.facts.variables(reader.node)) < len(reader.inputs):
        raise NoMatchError(CLAMPS, reached=Reached.OPERATOR)
    return _fold(Kind.OTHER, lambda left, right: Poly.maximum((left, right)))(reader)


def _unless_negative(cell: Poly) -> Poly:
    if not cell.is_never_negative():
        raise NoMatchError(CLAMPS, reached=Reached.OPERATOR)
    return cell


def _clip(reader: NodeReader) -> Operation:
    """Only a clamp that can never act is ours."""
    low = reader.parameter(1)
    high = reader.parameter(2)
    if not ((low is None or low.item() <= 0) and (high is None or high.item() >= np.finfo(np.float32).max)):
        raise NoMatchError(CLAMPS, reached=Reached.OPERATOR)
    return Operation(Kind.OTHER, reader.inputs[:1], lambda tensor: tensor.map(_unless_negative))


def _square_sum(tensor: SymbolicTensor, axes: Sequence[int]) -> SymbolicTensor:
    return tensor.map(lambda cell: cell * cell).reduce(axes)


def _mean(total: SymbolicTensor, tensor: SymbolicTensor, axes: Sequence[int]) -> SymbolicTensor:
    count = int(layout.size_of(layout.factors_of(tensor.axes[axis] for axis in axes)))
    return total.map(lambda cell: cell.scaled(1 / count))


def _log_sum_exp(tensor: SymbolicTensor, axes: Sequence[int]) -> SymbolicTensor:
    return tensor.map(Poly.exp).reduce(axes).map(Poly.log)


def _reduction(
    kind: Kind, function: Callable[[SymbolicTensor, Sequence[int]], SymbolicTensor]
) -> Callable[[NodeReader], Operation]:
    def build(reader: NodeReader) -> Operation:
        own = range(len(reader.shape))
        parameter = reader.parameter(1)
        chosen: list[int] = reader.attribute("axes", []) if parameter is None else parameter.reshape(-1).tolist()
        if not chosen and reader.flag("noop_with_empty_axes"):
            raise NoMatchError("reduces over no axis")
        axes = sorted({own[axis] for axis in chosen} or own)
        dropped = [] if reader.flag("keepdims", 1) else axes
        labels = [own, [axis for axis in own if axis not in dropped]]
        return Operation(kind, reader.inputs[:1], lambda tensor: function(tensor, axes).drop(dropped), labels)

    return build


def _softmax(reader: NodeReader) -> Operation:
    axes = [reader.axis(-1)]

    def run(logits: SymbolicTensor) -> SymbolicTensor:
        if reader.node.op_type == "LogSoftmax":
            return elementwise(operator.sub, logits, _log_sum_exp(logits, axes))
        exponentials = logits.map(Poly.exp)
        return _quotient(exponentials, exponentials.reduce(axes))

    return Operation(Kind.OTHER, reader.inputs, run)


def _rms_norm(reader: NodeReader) -> Operation:
    axes = range(reader.axis(-1), len(reader.shape))
    epsilon = Poly.number(reader.attribute("epsilon", float(np.float32(1e-5))))

    def run(tensor: SymbolicTensor, weight: SymbolicTensor) -> SymbolicTensor:
        mean = _mean(_square_sum(tensor, axes), tensor, axes).map(lambda cell: cell + epsilon)
        return elementwise(operator.mul, _quotient(tensor, mean, 0.5), weight)

    return Operation(Kind.OTHER, reader.inputs, run)


DESCRIBERS: dict[str, Callable[[NodeReader], Operation]] = {
    **dict.fromkeys(RMS_NORMS, _rms_norm),
    "Abs": _unary(Poly.magnitude),
    "Add": _fold(Kind.SUM, operator.add),
    "Clip": _clip,
    "Div": lambda reader: Operation(Kind.PRODUCT, reader.inputs, _quotient),
    "Exp": _unary(Poly.exp),
    "Log": _unary(Poly.log),
    "LogSoftmax": _softmax,
    "Max": _maximum,
    "Mul": _fold(Kind.PRODUCT, operator.mul),
    "Neg": _unary(operator.neg, Kind.SUM),
    "Pow": _pow,
    "Reciprocal": _unary(lambda cell: cell.power(-1)),
    "ReduceL1": _reduction(Kind.OTHER, lambda t, axes: t.map(Poly.magnitude).reduce(axes)),
    "ReduceL2": _reduction(Kind.OTHER, lambda t, axes: _square_sum(t, axes).map(lambda cell: cell.power(0.5))),
    "ReduceLogSum": _reduction(Kind.OTHER, lambda t, axes: t.reduce(axes).map(Poly.log)),
    "ReduceLogSumExp": _reduction(Kind.OTHER, _log_sum_exp),
    "ReduceMax": _reduction(Kind.OTHER, lambda t, axes: t.reduce(axes, Poly.maximum)),
    "ReduceMean": _reduction(Kind.SUM, lambda t, axes: _mean(t.reduce(axes), t, axes)),
    "ReduceSum": _reduction(Kind.SUM, SymbolicTensor.reduce),
    "ReduceSumSquare": _reduction(Kind.OTHER, _square_sum),
    "Relu": _clip,
    "Sigmoid": _unary(Poly.sigmoid),
    "Softmax": _softmax,
    "Sqrt": _unary(lambda cell: cell.power(0.5)),
    "Sub": _fold(Kind.SUM, operator.sub),
    "Sum": _fold(Kind.SUM, operator.add),
    "Tanh": _unary(Poly.tanh),
}
