"""Writing norms in a form that no supported onnxruntime misreads in a user's own session.

onnxruntime merges `x / Sqrt(ReduceMean(Pow(x, 2)) + epsilon)` into one operator. Release 1.20 looks for the epsilon
only as a float32 constant on the right of the Add, and otherwise takes 1e-5 for it. Such a norm is written with
`Mul(x, x)`, which has the same value and is not merged.
"""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.graph.traversal import all_nodes

__all__ = ["protect_epsilons"]


def protect_epsilons(model: ir.Model) -> None:
    for node in all_nodes(model):
        if _is_square(node) and _has_misread_epsilon(node):
            node.op_type = "Mul"
            node.replace_input_with(1, node.inputs[0])


def _is_square(node: ir.Node) -> bool:
    if node.op_identifier() != ("", "Pow", ""):
        return False
    base, power = node.inputs
    exponent = _constant(power)
    if base is None or exponent is None or exponent.size != 1:
        return False
    adds_axes = len(exponent.shape) > len(base.shape or ())
    return not adds_axes and exponent.numpy().item() == 2


def _has_misread_epsilon(square: ir.Node) -> bool:
    for mean in _readers(square, "ReduceMean"):
        for add in _readers(mean, "Add"):
            is_norm = any(_readers(root, "Div") for root in _readers(add, "Sqrt"))
            epsilon = _constant(add.inputs[1])
            if is_norm and (epsilon is None or epsilon.dtype != ir.DataType.FLOAT):
                return True
    return False


def _readers(node: ir.Node, op_type: str) -> list[ir.Node]:
    return [reader for reader in node.successors() if reader.op_type == op_type]


def _constant(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Not an input's default, which a caller may replace, nor a function's attribute."""
    if value is None or value.is_graph_input():
        return None
    producer = value.producer()
    if producer is not None and any(attribute.is_ref() for attribute in producer.attributes.values()):
        return None
    return ir.convenience.get_const_tensor(value)
