"""The standard operators for which ATC is known to have a plugin."""

from __future__ import annotations

import collections

import onnx_ir as ir

from mhc_graph_ops.graph.traversal import all_nodes
from mhc_graph_ops.ops import schema

__all__ = ["count_without_plugin"]

# Registered up to opset 18 in hicann/ops-math (c4193324) and hicann/ops-nn (e5c3fa93), or rewritten by us. What their
# plugins get wrong is in passes/standard_forms/table.py. A release may ship others, which we have not read. The
# sequence operators are left out: their plugins name GE operators that no open package defines.
_KNOWN_NAMES = """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Bernoulli BitShift
    BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu Clip Compress Concat Constant ConstantOfShape
    Conv ConvTranspose Cos Cosh CumSum DepthToSpace Det Div Dropout Einsum Elu Equal Erf Exp Expand EyeLike Flatten
    Floor GRU Gather GatherElements GatherND Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual
    HardSigmoid HardSwish Hardmax Identity If InstanceNormalization IsInf IsNaN LRN LSTM LayerNormalization LeakyRelu
    Less LessOrEqual Log LogSoftmax LpNormalization LpPool MatMul Max MaxPool MaxUnpool Mean MeanVarianceNormalization
    Min Mish Mod Mul Multinomial Neg NonZero Not OneHot Or PRelu Pad Pow RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike Range Reciprocal ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare Relu Reshape Resize ReverseSequence Round ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign
    Sin Sinh Size Slice Softmax SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Tan
    Tanh ThresholdedRelu Tile TopK Transpose Trilu Unique Unsqueeze Where Xor
    ReduceL1 ReduceL2
"""
_KNOWN = frozenset(_KNOWN_NAMES.split())
_UNROLLED = ("Loop", "Scan")  # or else an obstacle, which is reported as one


def count_without_plugin(model: ir.Model) -> dict[str, int]:
    """How many nodes there are of each type that ATC may not parse."""
    types = [
        f"{node.domain}::{node.op_type}" if node.domain else node.op_type
        for node in all_nodes(model)
        if node.domain != schema.DOMAIN and node.op_type not in _UNROLLED
    ]
    return dict(sorted(collections.Counter(name for name in types if name not in _KNOWN).items()))
