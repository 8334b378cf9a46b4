"""Follows the arithmetic on shapes that the legacy exporter writes, and that the library gives up on.

`x.expand(-1, 4)` is exported as Expand(x, Where(Equal(target, -ones), ones, target)), with `ones` from ConstantOfShape.
The result's shape is only known if the contents of each of those small tensors are.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis.evaluation import evaluate_node
from mhc_graph_ops.analysis.inference.context import MAX_SHAPE_LENGTH, Context, operand
from mhc_graph_ops.analysis.sizes import Dim

__all__ = ["CONTENT_RULES"]


def _columns(context: Context, node: ir.Node) -> list[tuple[Dim, ...]] | None:
    """The operands' contents, position by position: [p,8] and [2] give (p,2) and (8,2)."""
    rows = []
    for value in node.inputs:
        contents = context.contents(value)
        if contents is None:
            return None
        rows.append(contents)
    length = max((len(row) for row in rows if len(row) != 1), default=1)
    return list(zip(*(row * length if len(row) == 1 else row for row in rows), strict=True))


def _may_be_negative(item: Dim) -> bool:
    return "-" in str(item)


def _constant_of_shape(context: Context, node: ir.Node) -> list[Dim] | None:
    """1. A short vector of one integer: [2] filled with 1 is [1,1]."""
    shape = context.integers(node.inputs[0])
    fill = node.attributes.get_tensor("value")
    if shape is None or len(shape) > 1 or sum(shape) > MAX_SHAPE_LENGTH:
        return None
    if fill is None or fill.dtype.is_floating_point():
        return None
    return [int(fill.numpy().item())] * (shape[0] if shape else 1)


def _equal(context: Context, node: ir.Node) -> list[Dim] | None:
    """2. A size is never negative, so [p,-1] == -1 is [0,1]. Whether p == 3 depends on the run."""
    columns = _columns(context, node)
    if columns is None:
        return None
    results: list[Dim] = []
    for left, right in columns:
        number, other = (left, right) if isinstance(left, int) else (right, left)
        if isinstance(other, int):
            results.append(int(number == other))
        elif isinstance(number, int) and number < 0 and not _may_be_negative(other):
            results.append(0)
        else:
            return None
    return results


def _where(context: Context, node: ir.Node) -> list[Dim] | None:
    """3. A known condition picks from known contents: Where([0,1], [1,1], [p,-1]) is [p,1]."""
    columns = _columns(context, node)
    if columns is None or context.integers(node.inputs[0]) is None:
        return None
    return [chosen if condition else other for condition, chosen, other in columns]


def _div(context: Context, node: ir.Node) -> list[Dim] | None:
    """4. Div rounds towards zero, which for sizes is down: 8*p divided by 4 is 2*p."""
    columns = _columns(context, node)
    if columns is None:
        return None
    if any(_may_be_negative(size) or _may_be_negative(divisor) or divisor == 0 for size, divisor in columns):
        return None
    return [size // divisor for size, divisor in columns]  # type: ignore[operator]


def _reduce_prod(context: Context, node: ir.Node) -> list[Dim] | None:
    """5. The number of elements, as `numel` is exported: [p,8] gives 8*p."""
    contents = context.contents(node.inputs[0])
    return None if contents is None else [functools.reduce(operator.mul, contents, 1)]


def _slice(context: Context, node: ir.Node) -> list[Dim] | None:
    """6. Part of a shape: [p,q,8][::-1] is [8,q,p]. The library loses the first element when it goes backwards."""
    contents = context.contents(node.inputs[0])
    starts = context.integers(operand(node, 1))
    ends = context.integers(operand(node, 2))
    steps = [1] if operand(node, 4) is None else context.integers(node.inputs[4])
    if contents is None or not starts or not ends or not steps:
        return None
    return contents[max(starts[0], -len(contents)) : ends[0] : steps[0]]


def _run_on_integers(context: Context, node: ir.Node) -> list[Dim] | None:
    """7. An operator whose operands are all plain numbers is simply run: 7 Mod 4 is 3."""
    arrays = []
    for value in node.inputs:
        integers = context.integers(value)
        if value is None or value.dtype is None or value.shape is None or integers is None:
            return None
        arrays.append(np.array(integers, value.dtype.numpy()).reshape(value.shape.numpy()))
    (result,) = evaluate_node(node, arrays, context.opset)
    return list(map(int, result.flat))


CONTENT_RULES: dict[str, Callable[[Context, ir.Node], list[Dim] | None]] = {
    **dict.fromkeys(("Greater", "GreaterOrEqual", "Less", "LessOrEqual"), _run_on_integers),
    **dict.fromkeys(("And", "CumSum", "Mod", "Not", "Or"), _run_on_integers),
    "ConstantOfShape": _constant_of_shape,
    "Div": _div,
    "Equal": _equal,
    "ReduceProd": _reduce_prod,
    "Slice": _slice,
    "Where": _where,
}
