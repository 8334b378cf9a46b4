"""Groups of ONNX element types."""

import onnx_ir as ir

__all__ = ["NARROW_TYPES"]

NARROW_TYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
