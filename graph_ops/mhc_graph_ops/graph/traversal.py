"""Walking a model: its graphs, nodes and tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import onnx_ir as ir

__all__ = ["all_graphs", "all_nodes", "all_tensors", "read_by", "subgraphs"]


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.is_ref():
            continue
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def read_by(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, and those of every node in its subgraphs."""
    readers = [node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())]
    return [value for reader in readers for value in reader.inputs if value is not None]


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, the local functions' bodies and every graph nested in them, each before its children."""
    pending = [model.graph, *(function.graph for function in model.functions.values())][::-1]
    while pending:
        graph = pending.pop()
        yield graph
        pending += [child for node in graph for child in subgraphs(node)][::-1]


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    return itertools.chain.from_iterable(all_graphs(model))


def all_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Initializers and tensor attributes."""
    for graph in all_graphs(model):
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
        for attribute in (attribute for node in graph for attribute in node.attributes.values()):
            if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                yield attribute.as_tensor()
            elif attribute.type == ir.AttributeType.TENSORS and not attribute.is_ref():
                yield from attribute.as_tensors()
