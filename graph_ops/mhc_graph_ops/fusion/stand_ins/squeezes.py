"""The legacy exporter writes `squeeze` as an If on the axis's size. Where that size is known, the If is a reshape."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.graph.traversal import all_nodes, subgraphs

__all__ = ["decided_squeezes"]


@contextlib.contextmanager
def decided_squeezes(facts: Facts) -> Iterator[None]:
    """Shows each such If as a Squeeze for a while. Those that fusion does not remove are then as they were."""
    with contextlib.ExitStack() as stack:
        for node in [node for node in all_nodes(facts.model) if _is_decided_squeeze(node, facts)]:
            stack.enter_context(_as_squeeze(node))
        yield


def _branch_results(node: ir.Node) -> list[ir.Node]:
    return [result for branch in subgraphs(node) for result in branch if result.op_type != "Constant"]


def _is_decided_squeeze(node: ir.Node, facts: Facts) -> bool:
    if node.op_type != "If" or node.inputs[0] is None or facts.shapes.integers(node.inputs[0]) is None:
        return False
    results = _branch_results(node)
    return (
        [list(branch.outputs) for branch in subgraphs(node)] == [list(result.outputs) for result in results]
        and all(result.op_type in ("Identity", "Squeeze") and not result.domain for result in results)
        and len({result.inputs[0] for result in results}) == 1
    )


@contextlib.contextmanager
def _as_squeeze(node: ir.Node) -> Iterator[None]:
    results = _branch_results(node)
    branches = dict(node.attributes)
    condition = node.inputs[0]
    node.op_type = "Squeeze"
    node.attributes.clear()
    node.resize_inputs(2)
    node.replace_input_with(0, results[0].inputs[0])
    node.replace_input_with(1, condition)
    for result in results:
        result.replace_input_with(0, None)
    try:
        yield
    finally:
        for result in results:
            result.replace_input_with(0, node.inputs[0])
        node.op_type = "If"
        node.attributes.update(branches)
        node.replace_input_with(0, node.inputs[1])
        node.resize_inputs(1)
