"""Puts stand-ins in the graph while fusion runs, and takes out again those that no fused node has replaced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from mhc_graph_ops.fusion import marks
from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.fusion.stand_ins import fused_matmul, quantised, unrolling
from mhc_graph_ops.fusion.stand_ins.squeezes import decided_squeezes
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.editing import is_used, remove_unused, replace_value
from mhc_graph_ops.graph.traversal import subgraphs

__all__ = ["showing_stand_ins"]

# Adds the stand-ins for the builder's anchor, and returns a value for each of its outputs.
_Writer = Callable[[Builder, Facts], list[ir.Value]]
_WRITERS: dict[tuple[str, str], _Writer] = {
    ("", "DequantizeLinear"): quantised.write_dequantized,
    ("com.microsoft", "FusedMatMul"): fused_matmul.write_matmul,
    ("com.microsoft", "MatMulNBits"): quantised.write_matmul,
}


@contextlib.contextmanager
def showing_stand_ins(model: ir.Model, graphs: Sequence[ir.Graph]) -> Iterator[Facts]:
    """Gives the facts of the model as it is with stand-ins in `graphs`."""
    facts = Facts(model)
    with contextlib.ExitStack() as stack:
        shown = False
        for node in [node for graph in graphs for node in graph]:
            write = _writer_for(node)
            if write is None or marks.is_hidden(node) or not any(map(is_used, node.outputs)):
                continue
            build = Builder(node, facts.names, deferred=True)
            try:
                results = write(build, facts)
            except NoMatchError:
                build.discard()
                continue
            stack.enter_context(_standing_in(build, results))
            shown = True
        if shown:
            facts = Facts(model)
        stack.enter_context(decided_squeezes(facts))
        yield facts


def _writer_for(node: ir.Node) -> _Writer | None:
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        return None
    if unrolling.could_normalise(node):
        return unrolling.write_unrolled
    return _WRITERS.get((node.domain, node.op_type))


@contextlib.contextmanager
def _standing_in(build: Builder, results: list[ir.Value]) -> Iterator[None]:
    """The original keeps its inputs meanwhile, so that they stay in the graph and follow any replacement."""
    original = build.anchor
    family = [original, *(node for body in subgraphs(original) for node in body.all_nodes())]
    build.commit()
    for node in build.nodes:
        marks.set_original(node, marks.original_of(node) or original)
    for node in family:
        marks.set_hidden(node, True)
    for old, new in zip(original.outputs, results, strict=True):
        replace_value(old, new)
    try:
        yield
    finally:
        for node in family:
            marks.set_hidden(node, False)
        is_needed = any(map(is_used, results))
        if is_needed:
            for old, new in zip(original.outputs, results, strict=True):
                if new.producer() in build.nodes and new.graph is not None:
                    replace_value(new, old)
        remove_unused(value for node in build.nodes for value in node.outputs)
        if not is_needed:
            _remove(family)


def _remove(family: list[ir.Node]) -> None:
    """Removes a node with its subgraphs, and whatever served only them."""
    node = family[0]
    inner = set(family)
    read = [
        value for member in family for value in member.inputs if value is not None and value.producer() not in inner
    ]
    for member in family:
        member.resize_inputs(0)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
    remove_unused(read)
