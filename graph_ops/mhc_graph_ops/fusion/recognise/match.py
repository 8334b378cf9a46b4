"""What recognition hands to the rewrite: the node that computes part of a site, and the old values that it replaces."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import Given, Poly
from mhc_graph_ops.fusion.symbolic.layout import Axes, Role
from mhc_graph_ops.fusion.symbolic.tensors import SymbolicTensor, given, tensor_of
from mhc_graph_ops.fusion.symbolic.tracing import Trace, readers
from mhc_graph_ops.ops import schema

__all__ = ["Match", "Signature", "make_match", "sources_of"]


class Signature:
    """The layout at each port of a new node whose x is `streams`, and a symbolic tensor for each of its outputs."""

    def __init__(self, operator: schema.Operator, trace: Trace, streams: Sequence[Poly], fallback: Axes) -> None:
        self.operator = operator
        self.n = len(streams)
        self.width = layout.width_of(fallback)
        # The token axes are those of a value that the node can read as it is, if there is one.
        views = [tensor.axes for tensor in trace.tensors.values() if tensor.holds(streams)]
        ready = [axes for axes in views if axes == self._axes(operator.inputs[0], layout.token_axes(axes))]
        self.tokens = layout.token_axes([*ready, *views, fallback][0])
        self.outputs = {port.name: given(port, self.axes(port)) for port in operator.outputs}

    def _axes(self, port: schema.Port, tokens: Axes) -> Axes:
        return layout.port_axes(port, tokens, self.n, self.width)

    def axes(self, port: schema.Port) -> Axes:
        return self._axes(port, self.tokens)


@dataclasses.dataclass
class Match:
    signature: Signature
    trace: Trace
    inputs: list[SymbolicTensor | np.ndarray]  # in the order of the ports; an array is a weight
    attributes: Mapping[str, int | float]
    stream_type: ir.DataType
    results: dict[ir.Value, SymbolicTensor]  # each old value to replace, in terms of the node's outputs
    approximation: str = ""  # how the site differs from the node, if it does

    @property
    def x(self) -> SymbolicTensor:
        streams = self.inputs[0]
        assert isinstance(streams, SymbolicTensor)
        return streams

    def dtype(self, port: schema.Port) -> ir.DataType:
        return self.stream_type if port.has_stream_type else ir.DataType.FLOAT


def make_match(
    signature: Signature,
    trace: Trace,
    inputs: Sequence[Sequence[Poly] | np.ndarray],
    attributes: Mapping[str, int | float],
    express: Callable[[Poly], Poly | None],
) -> Match:
    """`express` gives an old cell in terms of the node's outputs, or None if it is none of them."""
    arguments = [
        cells if isinstance(cells, np.ndarray) else tensor_of(signature.axes(port), cells)
        for port, cells in zip(signature.operator.inputs, inputs, strict=True)
    ]
    expressed = _expressed_values(trace, express)
    # Of h_post and a reshaping of it, only the reshaping needs to be replaced, unless something else reads h_post too.
    results = {value: tensor for value, tensor in expressed.items() if _is_read_outside(value, expressed)}
    if not results:
        raise NoMatchError("computes gates that nothing reads", reached=Reached.RECOGNISED)
    read = sources_of(argument for argument in arguments if isinstance(argument, SymbolicTensor))
    return Match(signature, trace, arguments, attributes, _stream_type(trace, [*read, *results]), results)


def sources_of(tensors: Iterable[SymbolicTensor]) -> Iterator[ir.Value]:
    """The values that these tensors are made from, with repeats."""
    for cell in (cell for tensor in tensors for cell in tensor.cells.flat):
        for atom in (atom for atoms in cell.terms for atom in atoms):
            if isinstance(atom, Given) and isinstance(atom.source, ir.Value):
                yield atom.source


def _expressed_values(trace: Trace, express: Callable[[Poly], Poly | None]) -> dict[ir.Value, SymbolicTensor]:
    expressed = {}
    for value in trace.derivations:
        tensor = trace.tensors[value]
        if express(tensor.first) is None or layout.factors_of(tensor.axes, Role.REPEAT):
            continue
        cells = [cell for cell in map(express, tensor.cells.flat) if cell is not None]
        if len(cells) == tensor.cells.size:
            expressed[value] = tensor_of(tensor.axes, cells)
    return expressed


def _is_read_outside(value: ir.Value, group: Mapping[ir.Value, SymbolicTensor]) -> bool:
    return value.is_graph_output() or any(out not in group for node in readers(value) for out in node.outputs)


def _stream_type(trace: Trace, boundary: Iterable[ir.Value]) -> ir.DataType:
    """The type of the rows that enter and leave if they all have one, and otherwise float32, which holds them all."""
    row_types = set()
    for value in dict.fromkeys(boundary):
        dtype = trace.facts.shapes.dtype(value)
        if dtype is None or dtype.numpy().name not in schema.STREAM_TYPES:
            has = "no known type" if dtype is None else f"type {dtype.numpy().name}"
            reason = f"works on '{value.name}' of {has}, where the nodes compute in float32"
            raise NoMatchError(reason, reached=Reached.RECOGNISED)
        if layout.has_features(trace.tensors[value].axes):
            row_types.add(dtype)
    return row_types.pop() if len(row_types) == 1 else ir.DataType.FLOAT
