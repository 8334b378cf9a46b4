"""What an open session says of its model."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.runtime.runner import ArgumentInfo, Runner

__all__ = ["signature_model"]


def signature_model(session: Runner) -> ir.Model:
    """A model with the session's inputs, outputs and metadata, and no nodes. Inputs can be generated from it."""
    defaults = list(map(_value, session.get_overridable_initializers()))
    for value in defaults:
        value.const_value = ir.tensor([0], name=value.name)  # the real default stays with the session
    inputs = [*map(_value, session.get_inputs()), *defaults]
    graph = ir.Graph(inputs, list(map(_value, session.get_outputs())), nodes=[], initializers=defaults)
    return ir.Model(graph, ir_version=10, metadata_props=dict(session.get_modelmeta().custom_metadata_map))


def _value(argument: ArgumentInfo) -> ir.Value:
    if not argument.type.startswith("tensor("):
        return ir.Value(name=argument.name, shape=ir.Shape([]))
    element_type = ir.DataType[argument.type.removeprefix("tensor(").removesuffix(")").upper()]
    shape = ir.Shape(argument.shape) if argument.shape else None  # onnxruntime gives [] for an unknown rank too
    return ir.Value(name=argument.name, type=ir.TensorType(element_type), shape=shape)
