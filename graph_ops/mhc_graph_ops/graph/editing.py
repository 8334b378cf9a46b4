"""Replacing and removing values."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from mhc_graph_ops.graph.traversal import subgraphs

__all__ = ["is_used", "remove_unused", "replace_value"]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def replace_value(old: ir.Value, new: ir.Value) -> None:
    """Gives `new`, a value just made, the name, the annotations and the readers of `old`."""
    old.name, new.name = new.name, old.name
    new.type = old.type or new.type
    if old.shape is not None or old.is_graph_output():
        new.shape = old.shape
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def remove_unused(values: Iterable[ir.Value | None]) -> None:
    """Removes those of `values` that nothing reads, and whatever served only them. Other dead code stays."""
    pending = list(values)
    while pending:
        value = pending.pop()
        if value is None or is_used(value) or value.is_graph_input():
            continue
        node = value.producer()
        if node is None:
            if value.is_initializer() and value.graph is not None and value.name is not None:
                del value.graph.initializers[value.name]
        elif node.graph is not None and not any(map(is_used, node.outputs)) and not any(subgraphs(node)):
            pending += node.inputs
            node.graph.remove(node, safe=True)
