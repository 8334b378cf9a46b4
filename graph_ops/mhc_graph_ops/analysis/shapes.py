"""Types, symbolic shapes and the contents of shape tensors for every value of a model, with or without value_info."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from mhc_graph_ops.analysis.inference import Inference, require_working_library
from mhc_graph_ops.analysis.sizes import Size, Symbols, to_size
from mhc_graph_ops.graph.traversal import all_graphs, all_nodes
from mhc_graph_ops.ops.definitions import detach_functions

__all__ = ["Shapes"]

logger = logging.getLogger(__name__)


class Shapes:
    """What inference finds, kept beside the model. The file's value_info only fills the gaps, as it can be stale.

    `of` gives what is proved, and is all that `annotate` writes. `assumed` also takes sizes that meet to be equal: to
    it the sum of [p,8] and [q,8] is [p,8]. That serves to recognise a pattern, never to describe or build a graph.
    """

    def __init__(self, model: ir.Model) -> None:
        require_working_library()
        self._symbols = Symbols()
        self._shapes: dict[ir.Value, tuple[Size, ...]] = {}
        self._types: dict[ir.Value, ir.TypeProtocol] = {}
        self._integers: dict[ir.Value, list[int]] = {}

        # Inference writes on the values, so it gets a copy, in which each value of the model has a twin.
        clone = model.clone()
        twins = dict(zip(_all_values(model), _all_values(clone), strict=True))
        for twin in twins.values():
            twin.type = copy.copy(twin.type)  # the clone shares it, and setting a dtype changes it in place
            if twin.shape is not None:
                twin.shape = ir.Shape([self._symbols.adopt(dim) for dim in twin.shape])
        detach_functions(clone)
        bodies = [function.graph for function in clone.functions.values()]
        stand_ins = _inline_calls(clone) if bodies else {}

        inference = Inference(dict(model.opset_imports))
        for graph in (clone.graph, *bodies):
            inference.run(graph)
        inference.log_failures()
        self._broadcasts = inference.context.broadcasts
        for value, twin in twins.items():
            self._read(value, stand_ins.get(twin, twin), inference)
        self._input_sizes = {size for value in model.graph.inputs for size in self.of(value) or ()}

    def _read(self, value: ir.Value, twin: ir.Value, inference: Inference) -> None:
        if twin.type is None or twin.dtype in (None, ir.DataType.UNDEFINED):
            return
        self._types[value] = twin.type
        if not isinstance(twin.type, ir.TensorType):
            return
        if twin.shape is not None and not twin.shape.has_unknown_dim():
            self._shapes[value] = tuple(map(to_size, twin.shape))
        integers = inference.context.integers(twin)
        if integers is not None:
            self._integers[value] = integers

    def of(self, value: ir.Value) -> tuple[Size, ...] | None:
        """The shape on every run, or None if not even the rank is known."""
        return self._shapes.get(value)

    def assumed(self, value: ir.Value) -> tuple[Size, ...] | None:
        """The shape on those runs in which no dynamic size is 1 and broadcast to another."""
        shape = self.of(value)
        return None if shape is None else tuple(map(self._broadcasts.assume, shape))

    def broadcast(self, sizes: Iterable[Size]) -> Size:
        """The proved size of an axis on which `sizes` meet."""
        return self._broadcasts.join(sizes)

    def is_input_size(self, size: Size) -> bool:
        """Whether a caller can set this size: it is that of a graph input's axis, or was broadcast from one."""
        return not self._input_sizes.isdisjoint(self._broadcasts.members(size))

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        """The element type of a tensor. A sequence has none."""
        known = self._types.get(value)
        return known.dtype if isinstance(known, ir.TensorType) else None

    def integers(self, value: ir.Value) -> list[int] | None:
        """The contents of a shape-like tensor, if they are the same on every run."""
        return self._integers.get(value)

    def copy_contents(self, source: ir.Value, target: ir.Value) -> None:
        if source in self._integers:
            self._integers[target] = self._integers[source]

    def annotate_type(self, value: ir.Value) -> None:
        """Writes the inferred type on `value`, if there is one."""
        if value in self._types and value.type != self._types[value]:
            value.type = copy.copy(self._types[value])

    def annotate(self, value: ir.Value, dtype: ir.DataType | None = None, shape: Sequence[Size] | None = None) -> None:
        """Writes the proved type and shape on `value`. For a new value, give them: they are remembered as proved."""
        if dtype is not None:
            self._types[value] = ir.TensorType(dtype)
        if shape is not None:
            self._shapes[value] = tuple(shape)
        self.annotate_type(value)
        if value in self._shapes:
            value.shape = ir.Shape([self._symbols.spell(size) for size in self._shapes[value]])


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
    try:
        InlinePass()(model)
    except (ValueError, ir.passes.PassError) as error:
        logger.warning("Local functions cannot be inlined (%s), so their results keep their declared shapes.", error)
    return stand_ins
