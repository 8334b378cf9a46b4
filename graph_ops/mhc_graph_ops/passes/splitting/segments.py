"""Divides a graph into segments, the smallest parts that a stage can hold.

Segment k ends with the MhcPost that has k others before it. The last segment also has the model's head.

A node is either placed in one segment, or repeated in each that needs it:
1. A node that reads streams, a cache, or anything computed from their contents, is placed. So is one that applies a
   weight to the inputs, as the embedding does, and one that draws random numbers. Each goes as late as its readers
   allow, so a layer that reuses an earlier layer's indices is sent the indices, and not all that it makes of them.
2. The Shape of such a value is placed where that value is. Then a mask that is sized by layer 0's cache costs a later
   stage four integers, and the cache stays where it is.
3. Every other node is repeated: masks, rotary tables, arithmetic on shapes, and the Transpose of a tied embedding.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from mhc_graph_ops.graph.traversal import subgraphs
from mhc_graph_ops.io.stages import past_of
from mhc_graph_ops.ops import schema

__all__ = ["Segments", "span"]

# A constant that is larger is a weight. Rotary frequencies and index ranges take a few hundred bytes.
_MAX_SMALL_BYTES = 4096

_MEASURING = {"Shape", "Size"}
_RANDOM = {
    *("Bernoulli", "Dropout", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
}


class _Source(enum.Flag):
    """What a value is computed from. One that has none of these comes from small constants."""

    INPUTS = enum.auto()
    WEIGHTS = enum.auto()
    ACTIVATIONS = enum.auto()


def span(start: int, stop: int) -> int:
    """A set of segments is an integer with a bit for each. This is the set of those from `start` to before `stop`."""
    return (1 << stop) - (1 << start)


def _first(segments: int) -> int:
    return (segments & -segments).bit_length() - 1


class Segments:
    """Where each node of a sorted model runs. Nodes that no output depends on run nowhere."""

    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        self.reads = _live_reads(model.graph)
        self.nodes = list(self.reads)
        self._inner = {node: list(_inner_graphs(node, model)) for node in self.nodes}
        self._earliest = self._count_posts_before()
        self._posts = {node: self._earliest[node] for node in self.nodes if _is_post(node)}
        self.count = max(self._posts.values(), default=0) + 1
        inputs = {value.name: value for value in model.graph.inputs}
        self._pasts = {value: inputs.get(past_of(value.name or "")) for value in model.graph.outputs}
        self.placed = self._find_placed()
        self.of_node: dict[ir.Node, int] = {}  # the segments that run it
        self.of_value: dict[ir.Value, int] = {}  # the segments that read it, or return it
        self.of_output: dict[ir.Value, int] = {}  # the one segment that returns it
        self._place()

    def tensors(self) -> Iterator[tuple[ir.TensorProtocol, int]]:
        """Each tensor that the model stores, with segments that need it. A tensor may come more than once."""
        for value in self._graph.initializers.values():
            if value.const_value is not None and value in self.of_value:
                yield value.const_value, self.of_value[value]
        for node in self.nodes:
            for tensor in self._tensors_in(node):
                yield tensor, self.of_node[node]

    def carried(self) -> Iterator[tuple[ir.Value, int, int]]:
        """Each value that a later segment reads, with the segment that writes it and the last that reads it."""
        for node in filter(self.placed.__contains__, self.nodes):
            written = _first(self.of_node[node])
            for value in node.outputs:
                last_read = self.of_value.get(value, 0).bit_length() - 1
                if last_read > written:
                    yield value, written, last_read

    def _count_posts_before(self) -> dict[ir.Node, int]:
        counts: dict[ir.Node, int] = {}
        for node in self.nodes:
            producers = (value.producer() for value in self.reads[node])
            counts[node] = max((counts[other] + _is_post(other) for other in producers if other is not None), default=0)
        return counts

    def _tensors_in(self, node: ir.Node) -> Iterator[ir.TensorProtocol]:
        yield from _attribute_tensors(node)
        for graph in self._inner[node]:
            yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
            for inner in graph:
                yield from _attribute_tensors(inner)

    def _find_placed(self) -> set[ir.Node]:
        sources: dict[ir.Value, _Source] = collections.defaultdict(lambda: _Source(0))
        for value in self._graph.initializers.values():
            if value.const_value is not None and value.const_value.nbytes > _MAX_SMALL_BYTES:
                sources[value] = _Source.WEIGHTS
        for value in self._graph.inputs:
            is_streams = any(user.domain == schema.DOMAIN and port == 0 for user, port in value.uses())
            sources[value] = _Source.ACTIVATIONS if is_streams else _Source.INPUTS
        sources.update({past: _Source.ACTIVATIONS for past in self._pasts.values() if past is not None})
        placed = set()
        for node in self.nodes:
            source = self._own_source(node)
            for value in self.reads[node]:
                source |= sources[value]
            if _Source.ACTIVATIONS in source or (_Source.INPUTS | _Source.WEIGHTS) in source:
                placed.add(node)
                source = _Source.INPUTS if _is_measuring(node) else _Source.ACTIVATIONS
            sources.update(dict.fromkeys(node.outputs, source))
        return placed

    def _own_source(self, node: ir.Node) -> _Source:
        nodes = [node, *(inner for graph in self._inner[node] for inner in graph)]
        if any(inner.domain == schema.DOMAIN or inner.op_type in _RANDOM for inner in nodes):
            return _Source.ACTIVATIONS
        if any(tensor.nbytes > _MAX_SMALL_BYTES for tensor in self._tensors_in(node)):
            return _Source.WEIGHTS
        return _Source(0)

    def _place(self) -> None:
        # 1. The sites alone, which shows where each cache is read.
        self._assign({})
        # 2. The outputs too, each with its cache.
        self.of_output = self._output_segments()
        self._assign({})
        # 3. Each Shape with its operand.
        deadlines = self._measuring_deadlines()
        self._assign(deadlines)
        # 4. An output that had to be computed sooner is returned from there.
        for value in self._graph.outputs:
            if (producer := value.producer()) is not None and producer in self.placed:
                self.of_output[value] = self.of_node[producer]
        self._assign(deadlines)
        self._keep_unread_inputs()

    def _assign(self, deadlines: Mapping[ir.Node, int]) -> None:
        """From the last node to the first, gives each the segments of its readers, or the first of them."""
        self.of_value = dict(self.of_output)
        for node in reversed(self.nodes):
            segments = 0
            for value in node.outputs:
                segments |= self.of_value.get(value, 0)
            if (deadline := self._posts.get(node, deadlines.get(node))) is not None:
                segments |= 1 << deadline
            if segments and node in self.placed:
                segments = 1 << _first(segments)
            self.of_node[node] = segments
            for value in self.reads[node]:
                self.of_value[value] = self.of_value.get(value, 0) | segments

    def _earliest_segment(self, value: ir.Value) -> int:
        producer = value.producer()
        return 0 if producer is None else min(self._earliest[producer], self.count - 1)

    def _homes(self) -> dict[ir.Value | None, int]:
        """For each graph input, the first segment that needs more of it than its shape."""
        segments = collections.defaultdict(int, self.of_output)
        for node in self.nodes:
            if not _is_measuring(node):
                for value in self.reads[node]:
                    segments[value] |= self.of_node[node]
        return {value: _first(segments[value]) for value in self._graph.inputs if segments[value]}

    def _output_segments(self) -> dict[ir.Value, int]:
        homes = self._homes()
        return {
            output: 1 << max(self._earliest_segment(output), homes.get(past, 0)) for output, past in self._pasts.items()
        }

    def _measuring_deadlines(self) -> dict[ir.Node, int]:
        homes = self._homes()
        deadlines = {}
        for node in filter(_is_measuring, self.placed):
            (operand,) = self.reads[node]
            if (producer := operand.producer()) is not None:
                # The streams at a cut are sent anyway, so their shape is taken after it.
                deadlines[node] = max(_first(self.of_node[producer]), self._earliest_segment(node.outputs[0]))
            elif operand in homes:
                deadlines[node] = homes[operand]
        return deadlines

    def _keep_unread_inputs(self) -> None:
        """Callers still feed them. A cache that is only written goes where its output does."""
        for present, past in self._pasts.items():
            if past is not None:
                self.of_value.setdefault(past, self.of_output[present])
        for value in self._graph.inputs:
            self.of_value.setdefault(value, 1)


def _is_post(node: ir.Node) -> bool:
    return node.domain == schema.DOMAIN and node.op_type == schema.POST.name


def _is_measuring(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type in _MEASURING


def _live_reads(graph: ir.Graph) -> dict[ir.Node, list[ir.Value]]:
    """The nodes that some output depends on, in order, each with the values of `graph` that it reads."""
    needed = set(graph.outputs)
    reads = {}
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            reads[node] = [value for value in _all_reads(node) if value is not None and value.graph is graph]
            needed.update(reads[node])
    return dict(reversed(reads.items()))


def _all_reads(node: ir.Node) -> Iterator[ir.Value | None]:
    yield from node.inputs
    for graph in subgraphs(node):
        for inner in graph:
            yield from _all_reads(inner)


def _inner_graphs(node: ir.Node, model: ir.Model) -> Iterator[ir.Graph]:
    """The node's subgraphs and the function that it calls, and theirs in turn, each once."""
    seen = set()
    pending = [node]
    while pending:
        holder = pending.pop()
        function = model.functions.get(holder.op_identifier())
        for graph in [*subgraphs(holder), *([] if function is None else [function.graph])]:
            if graph not in seen:
                seen.add(graph)
                pending += graph
                yield graph


def _attribute_tensors(node: ir.Node) -> Iterator[ir.TensorProtocol]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
            yield attribute.as_tensor()
        elif attribute.type == ir.AttributeType.TENSORS and not attribute.is_ref():
            yield from attribute.as_tensors()
