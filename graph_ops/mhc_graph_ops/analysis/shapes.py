"""Symbolic shapes, types and shape-tensor contents for every value, with or without value_info."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from mhc_graph_ops.analysis.inference import Inference
from mhc_graph_ops.analysis.sizes import Size, Symbols
from mhc_graph_ops.graph.traversal import all_graphs, all_nodes
from mhc_graph_ops.ops.definitions import detach_functions

__all__ = ["Shapes"]


class Shapes:
    """What inference finds, kept beside the model. The file's value_info only fills the gaps, as it can be stale."""

    def __init__(self, model: ir.Model) -> None:
        self._symbols = Symbols()
        self._shapes: dict[ir.Value, tuple[Size, ...]] = {}
        self._types: dict[ir.Value, ir.DataType] = {}
        self._integers: dict[ir.Value, list[int]] = {}
        copy = model.clone()
        twins = dict(zip(_all_values(model), _all_values(copy), strict=True))
        for twin in twins.values():
            twin.shape = None if twin.shape is None else ir.Shape([self._symbols.adopt(dim) for dim in twin.shape])
        detach_functions(copy)
        bodies = [function.graph for function in copy.functions.values()]
        if bodies:
            stand_ins = _inline_calls(copy)
            twins = {value: stand_ins.get(twin, twin) for value, twin in twins.items()}
        inference = Inference(dict(model.opset_imports))
        for graph in (copy.graph, *bodies):
            inference.run(graph)
        for value, twin in twins.items():
            self._read(value, twin, inference)

    def _read(self, value: ir.Value, twin: ir.Value, inference: Inference) -> None:
        if not isinstance(twin.type, ir.TensorType) or twin.dtype in (None, ir.DataType.UNDEFINED):
            return
        self._types[value] = twin.type.dtype
        if twin.shape is not None and not twin.shape.has_unknown_dim():
            self._shapes[value] = tuple(map(Symbols.size, twin.shape))
        contents = inference.contents(twin)
        if contents is not None and all(isinstance(item, int) for item in contents):
            self._integers[value] = contents

    def of(self, value: ir.Value) -> tuple[Size, ...] | None:
        return self._shapes.get(value)

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        return self._types.get(value)

    def integers(self, value: ir.Value) -> list[int] | None:
        """The contents of a shape-like tensor, if they are the same on every run."""
        return self._integers.get(value)

    def copy_contents(self, source: ir.Value, target: ir.Value) -> None:
        if source in self._integers:
            self._integers[target] = self._integers[source]

    def leave_unnamed(self, size: Size) -> None:
        """Runtimes take sizes of one name to be equal, so a size that may have been broadcast gets none."""
        self._symbols.forget_names(size)

    def annotate(self, value: ir.Value, dtype: ir.DataType | None = None, shape: Sequence[Size] | None = None) -> None:
        """Writes a type and shape on `value`, by default the inferred ones, and remembers them."""
        dtype, shape = dtype or self.dtype(value), self.of(value) if shape is None else shape
        if dtype is not None:
            self._types[value] = value.dtype = dtype
        if shape is not None:
            self._shapes[value] = tuple(shape)
            value.shape = ir.Shape([self._symbols.dim(size) for size in shape])


def _all_values(model: ir.Model) -> Iterator[ir.Value]:
    for graph in all_graphs(model):
        yield from graph.inputs
        yield from graph.initializers.values()
        for node in graph:
            yield from node.outputs


def _inline_calls(model: ir.Model) -> dict[ir.Value, ir.Value]:
    """Inlines every function, and returns for each call's result a value that outlives the call."""
    stand_ins = {}
    for node in list(all_nodes(model)):
        if node.op_identifier() in model.functions and node.graph is not None:
            for result in node.outputs:
                stand_in = ir.node("Identity", [result])
                stand_ins[result] = stand_in.outputs[0]
                node.graph.insert_after(node, stand_in)
    # A call that cannot be inlined keeps the shapes that the file declares.
    with contextlib.suppress(ValueError, ir.passes.PassError):
        InlinePass()(model)
    return stand_ins
