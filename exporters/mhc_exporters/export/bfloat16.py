"""Keeping a bfloat16 model valid at its opset. Both exporters write nodes, such as Softplus at 18, that are not."""

import functools

import onnx
import onnx_ir as ir

from mhc_graph_ops.passes.running import GraphPass
from mhc_graph_ops.passes.widening import widen_nodes

__all__ = ["widen_invalid_bfloat16"]


@GraphPass
def widen_invalid_bfloat16(model: ir.Model) -> bool:
    """Where the opset has no bfloat16 form of an operator, computes it in float32 and rounds, as PyTorch does."""
    return widen_nodes(model, functools.partial(_lacks_bfloat16, opset=model.opset_imports[""]))


def _lacks_bfloat16(node: ir.Node, opset: int) -> bool:
    if node.domain != "":
        return False
    sides = zip((node.inputs, node.outputs), _ports_without_bfloat16(node.op_type, opset), strict=True)
    return any(
        value is not None and value.dtype == ir.DataType.BFLOAT16 and ports[min(index, len(ports) - 1)]
        for values, ports in sides
        for index, value in enumerate(values)
    )


@functools.cache
def _ports_without_bfloat16(op_type: str, opset: int) -> tuple[list[bool], list[bool]]:
    """For each input and output of the operator, whether it takes float32 but not bfloat16."""
    if not onnx.defs.has(op_type, opset):  # left for the checker to report
        return [False], [False]
    schema = onnx.defs.get_schema(op_type, opset)
    inputs, outputs = (
        ["tensor(float)" in port.types and "tensor(bfloat16)" not in port.types for port in ports]
        for ports in (schema.inputs, schema.outputs)
    )
    return inputs, outputs
