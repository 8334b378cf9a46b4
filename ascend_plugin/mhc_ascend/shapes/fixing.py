"""Gives every cache of an exported language model a fixed size.

The mask gets L columns and is padded on the left, so to the graph the text always has L tokens. Then:
1. A compressed cache has ceil(L / rate) entries on both sides. It counts real tokens only, so it fills from the front.
2. A cache with an entry for each token has L on both sides. The graph appends S new ones, so the oldest S, which are
   padding, are dropped first. With L = 5 and S = 2, `...ab` is cut to `.ab` and comes back as `.abcd`.
3. Any other cache has a fixed size already.

S stays open unless the chunk is one token. ATC compiles a gear for each of its two values.
"""

from __future__ import annotations

import math

import onnx_ir as ir

from mhc_ascend.shapes.axes import BATCH, NEW_TOKENS, PAST_TOKENS, TOTAL_TOKENS, group_size
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_nodes
from mhc_graph_ops.runtime.decoder import PADDING_ANYWHERE
from mhc_graph_ops.runtime.fixed_length import FixedLength
from mhc_graph_ops.runtime.inputs import required_inputs

__all__ = ["FixLengthPass", "length_pass"]

DEFAULT_CHUNK_SIZE = 128

_LARGEST = 2**31 - 1  # the NPU counts tokens in int32


def length_pass(max_length: int | None, chunk_size: int | None, batch_size: int | None) -> FixLengthPass | None:
    """The pass that a command's three options ask for, if any."""
    if max_length is not None:
        return FixLengthPass(_choose_length(max_length, chunk_size), 1 if batch_size is None else batch_size)
    for name, value in (("chunk_size", chunk_size), ("batch_size", batch_size)):
        if value is not None:
            raise MhcError(f"`{name}` means nothing without `max_length`. Add that, or leave this out.")
    return None


def _choose_length(max_length: int, chunk_size: int | None) -> FixedLength:
    _require_count("max_length", max_length, least=2)
    if chunk_size is None:
        return FixedLength(max_length, min(DEFAULT_CHUNK_SIZE, max_length // 2))
    _require_count("chunk_size", chunk_size, least=1)
    if chunk_size >= max_length:
        # Otherwise the past that a chunk is appended to would have a size of 0.
        raise MhcError(f"`chunk_size` is {chunk_size}; it must be less than `max_length`, which is {max_length}.")
    return FixedLength(max_length, chunk_size)


def _require_count(name: str, value: object, least: int) -> None:
    if type(value) is not int or not least <= value <= _LARGEST:
        raise MhcError(f"`{name}` is {value!r}; it must be a whole number from {least} to {_LARGEST}.")


class FixLengthPass(ir.passes.InPlacePass):
    """Takes a whole model, a part of one, or a stage."""

    def __init__(self, length: FixedLength, batch_size: int = 1) -> None:
        _require_count("batch_size", batch_size, least=1)
        self._length = length
        self._batch_size = batch_size

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        inputs = list(required_inputs(model).values())
        self._require_fixable(model, inputs)
        names = Names(model)
        for value in inputs:
            if PAST_TOKENS in _axes(value):
                self._drop_oldest(model.graph, value, inputs, names)
        results = [value for node in all_nodes(model) for value in node.outputs]
        for value in (*inputs, *results):
            if value.shape is not None:
                value.shape = ir.Shape([self._size(str(dim)) or dim for dim in value.shape])
        model.metadata_props.update(self._length.as_metadata())
        return ir.passes.PassResult(model, modified=True)

    def _size(self, axis: str) -> int | None:
        if (rate := group_size(axis)) is not None:
            return math.ceil(self._length.max_length / rate)
        if axis == NEW_TOKENS and self._length.chunk_size == 1:
            return 1
        return {BATCH: self._batch_size, TOTAL_TOKENS: self._length.max_length}.get(axis)

    def _require_fixable(self, model: ir.Model, inputs: list[ir.Value]) -> None:
        if (earlier := FixedLength.read(model.metadata_props)) is not None:
            raise MhcError(
                f"The model's length is fixed already, at {earlier.max_length}. Leave out `max_length`, or start from "
                "the exported model."
            )
        if PADDING_ANYWHERE not in model.metadata_props.items() or not any(NEW_TOKENS in _axes(v) for v in inputs):
            raise MhcError(
                "`max_length` needs a language model that skips padding, as `mhc-onnx export` writes it. Export the "
                "checkpoint again with this version. For any other model, give `input_shapes`."
            )
        for value in inputs:
            for axis in _axes(value) if value.shape is not None else ["?"]:
                if not axis.isdecimal() and axis not in (NEW_TOKENS, PAST_TOKENS) and self._size(axis) is None:
                    raise MhcError(
                        f"`max_length` does not settle the axis '{axis}' of input '{value.name}'. Give `input_shapes` "
                        "instead."
                    )

    def _drop_oldest(self, graph: ir.Graph, cache: ir.Value, inputs: list[ir.Value], names: Names) -> None:
        assert cache.shape is not None
        tokens = next(value for value in inputs if NEW_TOKENS in _axes(value))
        readers = list(cache.uses())
        build = Builder(graph[0], names, prefix=f"{cache.name}/drop_oldest")
        count = build.add("Gather", build.add("Shape", tokens), build.integers(_axes(tokens).index(NEW_TOKENS)))
        axis = _axes(cache).index(PAST_TOKENS)
        past = build.add("Slice", cache, count, build.integers(self._length.max_length), build.integers(axis))
        past.type = cache.type
        past.shape = cache.shape
        cache.shape = ir.Shape([TOTAL_TOKENS if index == axis else dim for index, dim in enumerate(past.shape)])
        for node, port in readers:
            node.replace_input_with(port, past)


def _axes(value: ir.Value) -> list[str]:
    return [str(dim) for dim in value.shape or ()]
