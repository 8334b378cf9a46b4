"""What GE's ONNX plugins and prototypes ignore, refuse or retype, and what we do about each.

Read from hicann/ops-math (c4193324) and hicann/ops-nn (e5c3fa93): NAME_onnx_plugin.cpp for an operator, and
op_graph/NAME_proto.h for the GE operator that it becomes. An operator that `chips/standard_operators.py` lists, and
this file does not, was read and is passed on unchanged, though Det and HardSwish have no open prototype. Scan and Loop
are in `unrolling.py`, and the forms of opsets 11 and 12 in `old_opsets.py`.

TopK's `k` is declared int32 and stays int64, as in every ONNX model that ATC compiles.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import onnx_ir as ir

from mhc_ascend.passes.standard_forms import arithmetic, indexing, shaping
from mhc_ascend.passes.standard_forms.operands import contents, known_type, operand, rank, type_of_operand
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.editing import is_used

__all__ = ["INT32_RESULTS", "MISHANDLED_FORMS", "MISSING_TYPES", "Form"]

_Test = Callable[[ir.Node], bool]


@dataclasses.dataclass(frozen=True)
class Form:
    op_types: str  # separated by spaces
    fault: str  # what GE does with a node of this form
    matches: _Test
    rewrite: Callable[[ir.Node, Builder], None] | None = None  # without one, the node is an obstacle


# The operators whose last output GE makes int32, where ONNX says int64. The 950's ArgMin keeps int64.
INT32_RESULTS = ("TopK", "ArgMin", "Multinomial")

# The types that ONNX allows for an operator's first input, and GE's prototype does not list.
MISSING_TYPES = {
    op_type: {ir.DataType[name.upper()] for name in types.split()}
    for op_types, types in {
        "Abs Add Equal": "uint16 uint32 uint64",
        "Clip Div Mul ReverseSequence Sub": "uint32 uint64",
        "Max Min Mod": "int16 uint16 uint32 uint64",
        "Neg Range": "int16",
        "Expand": "double int16 uint16 uint32 uint64",
        "Gemm MatMul": "double int64 uint32 uint64",
        "Einsum": "bfloat16 double int8 int16 int64 uint8 uint16 uint32 uint64",
        "ReduceL1 ReduceL2 ReduceLogSumExp": "double int32 int64 uint32 uint64",
        "Shrink": "double int8 int16 int32 int64 uint8 uint16 uint32 uint64",
        "BatchNormalization Conv HardSigmoid InstanceNormalization LayerNormalization LpNormalization Mish": "double",
        "Hardmax LRN": "bfloat16 double",
        "GlobalAveragePool": "bfloat16",
        "DepthToSpace ScatterElements SpaceToDepth": "bool",
    }.items()
    for op_type in op_types.split()
}

# For each of those, a type that holds all its values, if GE has one.
_WIDER_TYPES = {
    ir.DataType.BFLOAT16: ir.DataType.FLOAT,
    ir.DataType.BOOL: ir.DataType.INT32,
    ir.DataType.INT8: ir.DataType.INT32,
    ir.DataType.UINT8: ir.DataType.INT32,
    ir.DataType.INT16: ir.DataType.INT32,
    ir.DataType.UINT16: ir.DataType.INT32,
}

# The pairs of coordinate_transformation_mode and nearest_mode that GE's ResizeNearestNeighborV2 computes.
_NEAREST_MODES = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_ceil"),
    ("align_corners", "round_prefer_ceil"),
}


def _always(_: ir.Node) -> bool:
    return True


def _has(*names: str) -> _Test:
    return lambda node: any(name in node.attributes for name in names)


def _lacks(name: str) -> _Test:
    return lambda node: name not in node.attributes


def _is(name: str, *values: int | str) -> _Test:
    return lambda node: name in node.attributes and node.attributes[name].value in values


def _differs(**defaults: float | str) -> _Test:
    """Whether any of these attributes is given with another value."""
    return lambda node: any(a.value != defaults[a.name] for a in node.attributes.values() if a.name in defaults)


def _uses_output(index: int) -> _Test:
    return lambda node: index < len(node.outputs) and is_used(node.outputs[index])


def _is_signed_mod(node: ir.Node) -> bool:
    dtype = type_of_operand(node, 0)
    return not node.attributes.get_int("fmod") and (dtype is None or dtype.is_signed())


def _is_dilated(node: ir.Node) -> bool:
    return any(step != 1 for step in node.attributes.get_ints("dilations") or ())


def _spatial_rank(node: ir.Node) -> int:
    return len(node.attributes.get_ints("kernel_shape") or ())


def _is_training_dropout(node: ir.Node) -> bool:
    training = contents(node, 2)
    return _uses_output(1)(node) or (operand(node, 2) is not None and (training is None or bool(training.any())))


def _is_other_nearest(node: ir.Node) -> bool:
    modes = (
        node.attributes.get_string("coordinate_transformation_mode", "half_pixel"),
        node.attributes.get_string("nearest_mode", "round_prefer_floor"),
    )
    is_nearest = node.attributes.get_string("mode", "nearest") == "nearest"
    return is_nearest and (modes not in _NEAREST_MODES or rank(node, 0) != 4)


def _has_other_activations(node: ir.Node) -> bool:
    given = list(node.attributes.get_strings("activations") or ())
    usual = ["Sigmoid", "Tanh", "Tanh"] if node.op_type == "LSTM" else ["Sigmoid", "Tanh"]
    return given not in ([], usual, usual * 2)


def _has_wider_type(node: ir.Node) -> bool:
    dtype = type_of_operand(node, 0)
    missing = MISSING_TYPES[node.op_type]
    return dtype in missing and dtype in _WIDER_TYPES and _WIDER_TYPES[dtype] not in missing


def _widen(node: ir.Node, build: Builder) -> None:
    arithmetic.compute_in(_WIDER_TYPES[known_type(node, 0)], node, build)


# A node meets its forms in this order, until one replaces it. So those that only edit it come first.
MISHANDLED_FORMS = (
    # Indices
    Form(
        "GatherElements GatherND ScatterElements ScatterND",
        "does not count a negative index from the end",
        indexing.may_have_negative_indices,
        indexing.count_from_the_front,
    ),
    Form("GatherND", "refuses batch_dims", _differs(batch_dims=0), indexing.index_the_batch_too),
    Form(
        "ScatterND",
        "has two plugins for it, of which one ignores the reduction and the other refuses mul",
        _is("reduction", "add", "mul"),
        indexing.scatter_into_rows,
    ),
    Form("ScatterND", "has two plugins for it, of which one ignores the reduction", _is("reduction", "max", "min")),
    Form("ScatterElements", "has no max or min reduction", _is("reduction", "max", "min")),
    Form("ArgMax ArgMin", "refuses select_last_index", _differs(select_last_index=0), indexing.search_backwards),
    Form("TopK ArgMin", "gives int32 indices", _always, indexing.cast_indices),
    Form("OneHot", "wraps an index that is out of range, and mixes types", _always, indexing.one_hot_by_comparing),
    Form("EyeLike", "assumes float32, and miscounts the diagonal", _always, indexing.eye_by_comparing),
    Form("Unique", "ignores axis", _has("axis")),
    Form("Unique", "gives zeros for the indices", _uses_output(1)),
    # Shapes
    Form("Split", "crashes on num_outputs", _has("num_outputs"), shaping.give_split_sizes),
    Form(
        "Split",
        "forbids a size of 0, by ATC's manual",
        lambda node: bool(shaping.needless_parts(node)),
        shaping.drop_needless_parts,
    ),
    Form("Shape", "ignores start and end", _has("start", "end"), shaping.slice_after_shape),
    Form("Transpose", "needs perm", lambda node: not node.attributes.get_ints("perm"), shaping.give_permutation),
    Form(
        "Expand",
        "refuses a shape that is shorter than the input's",
        lambda node: shaping.missing_expand_axes(node) != 0,
        shaping.lengthen_expand_shape,
    ),
    Form("Pad", "refuses axes", lambda node: operand(node, 3) is not None, shaping.pad_every_axis),
    Form("DepthToSpace", "refuses a blocksize of 1", _is("blocksize", 1), shaping.as_identity),
    # Constants and casts
    Form("Constant", "reads only `value`", _lacks("value"), arithmetic.constant_as_tensor),
    Form("ConstantOfShape", "reads 8-bit and 16-bit values only as bytes", _has("value"), arithmetic.fill_as_raw_bytes),
    Form("CastLike", "has no plugin for it in some releases", _always, arithmetic.cast_like_as_cast),
    # Arithmetic
    Form("Mod", "truncates, whatever fmod says", _is_signed_mod, arithmetic.floored_mod),
    Form(
        "Gemm",
        "drops alpha if there is no C",
        lambda node: operand(node, 2) is None and _differs(alpha=1.0)(node),
        arithmetic.scale_after_gemm,
    ),
    Form("MatMul", "takes no rank over 6", lambda node: max(rank(node, 0) or 0, rank(node, 1) or 0) > 6),
    Form("MatMul", "takes no vector", lambda node: 1 in (rank(node, 0), rank(node, 1)), arithmetic.vectors_as_matrices),
    Form(
        "Pow",
        "gives the wider of the two types, not the base's",
        lambda node: len({type_of_operand(node, 0), type_of_operand(node, 1)} - {None}) == 2,
        arithmetic.power_in_one_type,
    ),
    Form("Sum", "neither broadcasts nor takes bfloat16", _always, arithmetic.add_in_pairs),
    Form("Mean", "neither broadcasts nor takes bfloat16", _always, arithmetic.mean_in_pairs),
    Form(
        "ReduceL1 ReduceL2 ReduceSumSquare",
        "ignores axes that are an input, or has no plugin at opset 18",
        _lacks("axes"),
        arithmetic.norm_by_reduce_sum,
    ),
    Form("Clip", "needs a bound", lambda node: not any(node.inputs[1:]), shaping.as_identity),
    Form(
        "IsInf",
        "refuses to look for one sign only",
        _differs(detect_negative=1, detect_positive=1),
        arithmetic.one_sided_infinity,
    ),
    Form("Selu", "refuses other constants than the usual", _has("alpha", "gamma"), arithmetic.selu_by_elu),
    Form("PRelu", "applies the slope along axis 1, without broadcasting", _always, arithmetic.prelu_by_where),
    Form(
        "LayerNormalization",
        "makes a missing bias float32, whatever the input's type",
        lambda node: operand(node, 2) is None,
        arithmetic.give_zero_bias,
    ),
    Form("SoftmaxCrossEntropyLoss", "ignores label 0 by default", _lacks("ignore_index"), arithmetic.ignore_no_label),
    # Training and random numbers
    Form("Dropout", "has no open prototype for its mask or its training mode", _is_training_dropout),
    Form("Dropout", "has no open prototype for it", lambda node: not _is_training_dropout(node), shaping.as_identity),
    Form("BatchNormalization", "ignores momentum in training mode", _differs(training_mode=0)),
    Form("RandomNormalLike RandomUniformLike", "assumes float32", _lacks("dtype"), arithmetic.give_result_type),
    Form("Multinomial", "ignores sample_size", _differs(sample_size=1)),
    Form("Multinomial", "ignores dtype", _is("dtype", ir.DataType.INT64), indexing.cast_indices),
    # Images and recurrent layers
    Form("Conv ConvTranspose", "needs kernel_shape", _lacks("kernel_shape"), arithmetic.give_kernel_shape),
    Form(
        "Conv",
        "refuses auto_pad in three dimensions",
        lambda node: _spatial_rank(node) == 3 and _is("auto_pad", "SAME_UPPER", "SAME_LOWER")(node),
    ),
    Form("ConvTranspose", "lets output_shape change the padding of later nodes too", _has("output_shape")),
    Form("AveragePool LpPool MaxPool", "pads SAME_LOWER as SAME_UPPER", _is("auto_pad", "SAME_LOWER")),
    Form("MaxPool", "refuses to give indices", lambda node: _uses_output(1)(node) or _differs(storage_order=0)(node)),
    Form("MaxPool", "ignores dilations", lambda node: _is_dilated(node) and _spatial_rank(node) < 3),
    Form("LpPool", "ignores dilations and ceil_mode", lambda node: _is_dilated(node) or _differs(ceil_mode=0)(node)),
    Form("GlobalMaxPool", "reduces exactly two axes", lambda node: rank(node, 0) != 4, arithmetic.pool_in_two_axes),
    Form("LRN", "rounds an even size down", lambda node: node.attributes.get_int("size", 1) % 2 == 0),
    Form("Resize", "ignores axes", _has("axes")),
    Form(
        "Resize",
        "ignores antialias, cubic_coeff_a, exclude_outside, extrapolation_value and keep_aspect_ratio_policy",
        _differs(
            antialias=0,
            cubic_coeff_a=-0.75,
            exclude_outside=0,
            extrapolation_value=0.0,
            keep_aspect_ratio_policy="stretch",
        ),
    ),
    Form("Resize", "ignores nearest_mode, and has nearest neighbours only at rank 4", _is_other_nearest),
    Form("GRU LSTM", "ignores activations", _has_other_activations),
    Form("GRU LSTM", "ignores clip", _has("clip")),
    Form(
        "GRU LSTM",
        "ignores input_forget, layout and linear_before_reset",
        _differs(input_forget=0, layout=0, linear_before_reset=0),
    ),
    # Types
    Form(" ".join(MISSING_TYPES), "does not list this type for it", _has_wider_type, _widen),
)
