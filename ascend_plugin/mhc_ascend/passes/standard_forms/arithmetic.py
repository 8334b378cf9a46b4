"""Rewrites of operators that compute. Each gives the values that ONNX defines for the original."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from mhc_ascend.passes.standard_forms.operands import (
    END,
    NotKnownError,
    add_copy,
    add_sizes,
    contents,
    known_rank,
    known_size,
    known_type,
    operand,
    rank,
    set_operand,
)
from mhc_ascend.passes.standard_forms.ports import ports_of
from mhc_graph_ops.graph.builder import Builder

_FLOAT = ir.DataType.FLOAT
_DOUBLE = ir.DataType.DOUBLE
_NO_LABEL = -END
_LARGEST_EXACT_IN_FLOAT = 2**24


def compute_in(dtype: ir.DataType, node: ir.Node, build: Builder) -> None:
    """Casts the operands that share the first one's type, and casts the results back."""
    original = known_type(node, 0)
    inputs, outputs = ports_of(node)
    group = inputs[0].group
    operands = [
        build.cast(value, dtype) if value is not None and port.group == group else value
        for value, port in zip(node.inputs, inputs, strict=True)
    ]
    results = zip(add_copy(build, operands), outputs, strict=True)
    build.replace_anchor([build.cast(value, original) if port.group == group else value for value, port in results])


def floored_mod(node: ir.Node, build: Builder) -> None:
    """Adds the divisor to a remainder of the other sign: -5 % 4 truncates to -1, and -1 + 4 is 3."""
    divisor = node.inputs[1]
    zero = build.scalar(0, known_type(node, 0))
    (remainder,) = add_copy(build, node.inputs, fmod=1)
    too_low = build.add("And", build.add("Less", remainder, zero), build.add("Greater", divisor, zero))
    too_high = build.add("And", build.add("Greater", remainder, zero), build.add("Less", divisor, zero))
    corrected = build.add("Add", remainder, divisor)
    build.replace_anchor([build.add("Where", build.add("Or", too_low, too_high), corrected, remainder)])


def scale_after_gemm(node: ir.Node, build: Builder) -> None:
    """alpha is a float32, whatever the matrices are: as an int32, 0.5 would be 0."""
    dtype = known_type(node, 0)
    product_type = _FLOAT if dtype == ir.DataType.FLOAT16 else dtype  # it could overflow before alpha shrinks it
    scaling_type = _DOUBLE if dtype.is_integer() else _at_least_32_bits(dtype)
    (product,) = add_copy(build, [value and build.cast(value, product_type) for value in node.inputs], alpha=1.0)
    product.dtype = product_type
    alpha = build.scalar(node.attributes["alpha"].as_float(), scaling_type)
    scaled = build.add("Mul", build.cast(product, scaling_type), alpha)
    scaled.dtype = scaling_type
    build.replace_anchor([build.cast(scaled, dtype)])


def _at_least_32_bits(dtype: ir.DataType) -> ir.DataType:
    return _FLOAT if dtype.bitwidth == 16 else dtype


def vectors_as_matrices(node: ir.Node, build: Builder) -> None:
    left, right = node.inputs
    added_axes = []
    if rank(node, 0) == 1:
        left = build.add("Unsqueeze", left, build.integers(0))
        added_axes.append(-2)
    if rank(node, 1) == 1:
        right = build.add("Unsqueeze", right, build.integers(1))
        added_axes.append(-1)
    (product,) = add_copy(build, [left, right])
    build.replace_anchor([build.add("Squeeze", product, build.integers(*added_axes))])


def power_in_one_type(node: ir.Node, build: Builder) -> None:
    base = known_type(node, 0)
    types = [base, known_type(node, 1)]
    if all(dtype.is_integer() for dtype in types):
        common = ir.DataType.INT64
    elif base.is_integer() or _DOUBLE in types or _may_have_large_exponent(node):
        common = _DOUBLE  # float32 would round the larger integers
    else:
        common = _FLOAT
    (power,) = add_copy(build, [value and build.cast(value, common) for value in node.inputs])
    power.dtype = common
    build.replace_anchor([build.cast(power, base)])


def _may_have_large_exponent(node: ir.Node) -> bool:
    """An odd integer that float32 would round to an even one changes the sign of the power."""
    dtype = known_type(node, 1)
    if not dtype.is_integer() or dtype.bitwidth < 32:
        return False
    exponent = contents(node, 1)
    return exponent is None or bool((np.abs(exponent.astype(np.float64)) > _LARGEST_EXACT_IN_FLOAT).any())


def add_in_pairs(node: ir.Node, build: Builder) -> None:
    build.replace_anchor([build.add("Identity", _total(build, node.inputs))])


def mean_in_pairs(node: ir.Node, build: Builder) -> None:
    """A 16-bit sum could overflow where the mean does not, so it is widened."""
    dtype = known_type(node, 0)
    working_type = _at_least_32_bits(dtype)
    total = _total(build, [value and build.cast(value, working_type) for value in node.inputs])
    mean = build.add("Div", total, build.scalar(len(node.inputs), working_type))
    mean.dtype = working_type
    build.replace_anchor([build.cast(mean, dtype)])


def _total(build: Builder, terms: Sequence[ir.Value | None]) -> ir.Value | None:
    return functools.reduce(functools.partial(build.add, "Add"), terms)


def norm_by_reduce_sum(node: ir.Node, build: Builder) -> None:
    """For ReduceL1, ReduceL2 and ReduceSumSquare at opset 18. 16-bit squares could overflow, so those are widened."""
    dtype = known_type(node, 0)
    needs_float = dtype.bitwidth == 16 or (node.op_type == "ReduceL2" and dtype.is_integer())
    x, *axes = node.inputs
    assert x is not None
    if not any(axes) and x.shape and not node.attributes.get_int("noop_with_empty_axes"):
        axes = [build.integers(*range(len(x.shape)))]  # the plugin would write an empty tensor
    working_type = _FLOAT if needs_float else dtype
    x = build.cast(x, working_type)
    terms = build.add("Abs", x) if node.op_type == "ReduceL1" else build.add("Mul", x, x)
    total = build.add("ReduceSum", terms, *axes, **node.attributes)
    if node.op_type == "ReduceL2":
        total = build.add("Sqrt", total)
    total.dtype = working_type
    build.replace_anchor([build.cast(total, dtype)])


def pool_in_two_axes(node: ir.Node, build: Builder) -> None:
    """Folds the spatial axes into the two that the plugin reduces."""
    spatial_rank = known_rank(node, 0) - 2
    (largest,) = add_copy(build, [build.add("Reshape", node.inputs[0], build.integers(0, 0, 1, -1))])
    build.replace_anchor([build.add("Reshape", largest, build.integers(0, 0, *[1] * spatial_rank))])


def give_zero_bias(node: ir.Node, build: Builder) -> None:
    zero = ir.tensor(np.zeros(1, known_type(node, 1).numpy()))
    set_operand(node, 2, build.add("ConstantOfShape", add_sizes(build, node.inputs[1], 0, END), value=zero))


def give_kernel_shape(node: ir.Node, _: Builder) -> None:
    sizes = [known_size(node, 1, axis) for axis in range(2, known_rank(node, 1))]
    node.attributes.add(ir.AttrInt64s("kernel_shape", sizes))


def give_result_type(node: ir.Node, _: Builder) -> None:
    node.attributes.add(ir.AttrInt64("dtype", int(known_type(node, 0))))


def ignore_no_label(node: ir.Node, _: Builder) -> None:
    node.attributes.add(ir.AttrInt64("ignore_index", _NO_LABEL))


def one_sided_infinity(node: ir.Node, build: Builder) -> None:
    x = node.inputs[0]
    zero = build.scalar(0, known_type(node, 0))
    sides = {"Greater": "detect_positive", "Less": "detect_negative"}
    wanted = [op_type for op_type, name in sides.items() if node.attributes.get_int(name, 1)]
    on_side = build.add(wanted[0], x, zero) if wanted else build.scalar(False, ir.DataType.BOOL)
    build.replace_anchor([build.add("And", build.add("IsInf", x), on_side)])


def selu_by_elu(node: ir.Node, build: Builder) -> None:
    gamma = build.scalar(node.attributes.get_float("gamma", 1.0507009873554805), known_type(node, 0))
    curve = build.add("Elu", node.inputs[0], alpha=node.attributes.get_float("alpha", 1.6732632423543772))
    build.replace_anchor([build.add("Mul", curve, gamma)])


def prelu_by_where(node: ir.Node, build: Builder) -> None:
    x, slope = node.inputs
    is_negative = build.add("Less", x, build.scalar(0, known_type(node, 0)))
    build.replace_anchor([build.add("Where", is_negative, build.add("Mul", x, slope), x)])


def cast_like_as_cast(node: ir.Node, build: Builder) -> None:
    build.replace_anchor([build.add("Cast", operand(node, 0), to=int(known_type(node, 1)))])


def constant_as_tensor(node: ir.Node, _: Builder) -> None:
    tensor = None if "sparse_value" in node.attributes else ir.convenience.get_const_tensor(node.outputs[0])
    if tensor is None:
        raise NotKnownError("its value as a dense tensor")
    node.attributes.clear()
    node.attributes.add(ir.AttrTensor("value", tensor))


def fill_as_raw_bytes(node: ir.Node, _: Builder) -> None:
    fill = node.attributes["value"].as_tensor()
    node.attributes.add(ir.AttrTensor("value", ir.Tensor(fill.numpy(), fill.dtype)))
