"""A recognised site: which node computes it, from what, and which old values that node's results replace."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Progress
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import Poly
from mhc_graph_ops.fusion.symbolic.layout import Axes, Role
from mhc_graph_ops.fusion.symbolic.tensors import Tensor, given, tensor_of
from mhc_graph_ops.fusion.symbolic.tracing import Trace, readers
from mhc_graph_ops.ops import schema

__all__ = ["Ports", "Site", "make_site"]


class Ports:
    """The layouts of a node whose x is `streams`, and symbolic tensors for its results."""

    def __init__(self, operator: schema.Operator, trace: Trace, streams: Sequence[Poly], fallback: Axes) -> None:
        self.operator, self.n = operator, len(streams)
        self.width = layout.factors_of(fallback, Role.FEATURE)[0].size
        terms = [cell.terms for cell in streams]
        views = [t.axes for t in trace.tensors.values() if [cell.terms for cell in t.cells.flat] == terms]
        ready = [axes for axes in views if axes == self._axes(operator.inputs[0], layout.token_axes(axes))]
        self.tokens = layout.token_axes([*ready, *views, fallback][0])
        self.outputs = {port.name: given(port, self.axes(port)) for port in operator.outputs}

    def _axes(self, port: schema.Port, tokens: Axes) -> Axes:
        return layout.port_axes(port, tokens, self.n, self.width)

    def axes(self, port: schema.Port) -> Axes:
        return self._axes(port, self.tokens)


@dataclasses.dataclass
class Site:
    ports: Ports
    trace: Trace
    inputs: list[Tensor | np.ndarray]
    attributes: Mapping[str, Any]
    stream_type: ir.DataType
    results: dict[ir.Value, Tensor]
    approximation: str = ""


def make_site(
    ports: Ports,
    trace: Trace,
    inputs: Sequence[Sequence[Poly] | np.ndarray],
    attributes: Mapping[str, Any],
    express: Callable[[Poly], Poly | None],
) -> Site:
    """`express` gives an old element in terms of the node's results, or None if it is none of them."""
    arguments = [
        cells if isinstance(cells, np.ndarray) else tensor_of(ports.axes(port), cells)
        for port, cells in zip(ports.operator.inputs, inputs, strict=True)
    ]
    expressed = {}
    for value in trace.steps:
        tensor = trace.tensors[value]
        if express(tensor.cells.flat[0]) is not None and not layout.factors_of(tensor.axes, Role.REPEAT):
            cells = [cell for cell in map(express, tensor.cells.flat) if cell is not None]
            if len(cells) == tensor.cells.size:
                expressed[value] = tensor_of(tensor.axes, cells)
    results = {
        value: tensor
        for value, tensor in expressed.items()
        if value.is_graph_output() or any(out not in expressed for node in readers(value) for out in node.outputs)
    }
    if not results:
        raise NoMatchError("computes gates that nothing reads", progress=Progress.RECOGNISED)
    return Site(ports, trace, arguments, attributes, _stream_type(trace, arguments, results), results)


def _stream_type(
    trace: Trace, inputs: Sequence[Tensor | np.ndarray], results: Mapping[ir.Value, Tensor]
) -> ir.DataType:
    """The streams' own type if all that enters and leaves has it, and otherwise float32, which holds them all."""
    atoms = [a for t in inputs if isinstance(t, Tensor) for c in t.cells.flat for term in c.terms for a in term]
    values = {*results, *(atom.source for atom in atoms if hasattr(atom, "source"))}
    types = {value: trace.facts.shapes.dtype(value) for value in values}
    for value, dtype in types.items():
        if dtype is None or dtype.numpy().name not in schema.STREAM_TYPES:
            has = "no known type" if dtype is None else f"type {dtype.numpy().name}"
            raise NoMatchError(
                f"works on '{value.name}' of {has}, where the nodes compute in float32", progress=Progress.RECOGNISED
            )
    rows = {dtype for v, dtype in types.items() if layout.factors_of(trace.tensors[v].axes, Role.FEATURE)}
    return (rows.pop() if len(rows) == 1 else None) or ir.DataType.FLOAT
