"""Notices a release of onnx-shape-inference that no longer works as we drive it.

On a user's graph, a fault in the library looks like an odd node: sizes go missing, and sites are left unfused. So once
in each process we run it on a graph whose shapes we know, made of the operators that sites are written in.
"""

from __future__ import annotations

import functools

import onnx
import onnx_ir as ir
import onnx_shape_inference

from mhc_graph_ops.analysis.inference.driver import Inference
from mhc_graph_ops.errors import MhcError

__all__ = ["require_working_library"]

_KNOWN_GRAPH = """
<ir_version: 10, opset_import: ["": 18]>
known (float[named0, 4, 8] x, float16[32, 24] phi) => (y) {
    first = Constant <value = int64[1] {0}> ()
    last = Constant <value = int64[1] {-1}> ()
    four = Constant <value = int64[1] {4}> ()
    groups = Constant <value = int64[2] {8, 16}> ()
    shape = Shape (x)
    tokens = Gather (shape, first)
    flat = Flatten (x)
    weights = Cast <to = 1> (phi)
    projected = MatMul (flat, weights)
    gates, logits = Split <axis = 1> (projected, groups)
    square_shape = Concat <axis = 0> (tokens, four, last)
    square = Reshape (logits, square_shape)
    balanced = Softmax (square)
    transposed = Transpose <perm = [0, 2, 1]> (balanced)
    mixed = Einsum <equation = "tij,tjd->tid"> (transposed, x)
    energy = ReduceMean (mixed, last)
    root = Sqrt (energy)
    row = Squeeze (root, last)
    gate = Sigmoid (row)
    column = Unsqueeze (gate, last)
    y = Exp (column)
}
"""
_KNOWN_RESULT = (ir.DataType.FLOAT, ir.Shape(["named0", 4, 1]))


@functools.cache
def require_working_library() -> None:
    model = ir.from_proto(onnx.parser.parse_model(_KNOWN_GRAPH))
    try:
        inference = Inference(model.opset_imports)
        inference.run(model.graph)
    except Exception as error:  # its interface changed
        raise _broken(repr(error)) from error
    for node, failure in inference.failures.items():
        raise _broken(f"{node.op_type} raises {failure!r}") from failure
    (y,) = model.graph.outputs
    if (y.dtype, y.shape) != _KNOWN_RESULT:
        raise _broken(f"it finds the shape {y.shape} where {_KNOWN_RESULT[1]} is right")


def _broken(cause: str) -> MhcError:
    return MhcError(
        f"onnx-shape-inference {onnx_shape_inference.__version__} does not work with this release of mhc-onnx: "
        f"{cause}. Upgrade mhc-onnx, or run `pip install onnx-shape-inference==0.4.0`."
    )
