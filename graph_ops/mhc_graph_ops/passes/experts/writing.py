"""Writes a layer's experts into a graph, in the first of these forms that holds their values.

1. FP4 in blocks of 32 with E8M0 scales: QMoE.
2. FP8 with scales: a Loop over the codes.
3. Unquantised, in a 16-bit model: a Loop over weights of the model's type.
4. All of one 16-bit type, in a float32 model: a Loop over weights of that type.
5. Anything else: MoE, in float32.

Every form computes in float32, so a 16-bit model gets a Cast on either side and its result is rounded once.
"""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.analysis import infer_node
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.passes.experts import loop_form, moe_form, qmoe_form
from mhc_graph_ops.passes.experts.layer import Routing
from mhc_graph_ops.passes.experts.weights import ExpertWeights

__all__ = ["write_experts"]


def write_experts(model: ir.Model, placeholder: ir.Node, weights: ExpertWeights, names: Names) -> None:
    """Replaces `placeholder`, a node of the main graph at opset 18. No weight is read until the model is saved.

    Its inputs are those of a Routing, each with a type and a shape, and its one output is like x.
    """
    x, indices, shares = placeholder.inputs
    assert x is not None and indices is not None and shares is not None and x.dtype is not None
    build = Builder(placeholder, names, infer=infer_node)
    routing = Routing(build.cast(x, ir.DataType.FLOAT), indices, shares)
    if qmoe_form.fits(weights):
        result = qmoe_form.write(model, build, names, routing, weights)
    elif loop_form.fits_fp8(weights):
        result = loop_form.write_fp8(model, build, names, routing, weights)
    elif (dtype := _half_type(weights, x.dtype)) is not None:
        result = loop_form.write_half(model, build, names, routing, weights, dtype)
    else:
        result = moe_form.write(model, build, names, routing, weights)
    result.dtype = ir.DataType.FLOAT
    result.shape = x.shape
    build.replace_anchor([build.cast(result, x.dtype)])


def _half_type(weights: ExpertWeights, model_type: ir.DataType) -> ir.DataType | None:
    if any(matrix.scales is not None for matrix in weights.matrices):
        return None
    if model_type in loop_form.HALF_TYPES:
        return model_type
    stored = {matrix.dtype for matrix in weights.matrices}
    return next((dtype for dtype in loop_form.HALF_TYPES if stored == {dtype}), None)
