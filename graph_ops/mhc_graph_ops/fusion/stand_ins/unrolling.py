"""Stand-ins for a Loop with a constant count and an If with a constant condition, where they could hold Sinkhorn.

Our own function bodies have both, so this is what a fused file holds once another tool has inlined them.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.fusion import marks
from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.operations import VIEWS
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.traversal import subgraphs

__all__ = ["could_normalise", "write_unrolled"]

_CONTROL_FLOW = {"If", "Loop"}
_NORMALISERS = {"Div", "LogSoftmax", "Reciprocal", "ReduceLogSumExp", "Softmax"}
# With no root and no matrix product, a body cannot hold a whole site, which would be fused where it is.
_IN_SINKHORN = _CONTROL_FLOW | _NORMALISERS | VIEWS | {"Add", "Clip", "Constant", "Exp", "Log", "Max", "Mul", "Neg"}
_IN_SINKHORN |= {"Abs", "ReduceL1", "ReduceMax", "ReduceSum", "Sub"}
_MAX_NODES = 20_000  # 1000 iterations of up to 20 nodes


def could_normalise(node: ir.Node) -> bool:
    if node.op_type not in _CONTROL_FLOW or node.domain:
        return False
    inner = [member for body in subgraphs(node) for member in body.all_nodes()]
    if any(member.domain or any(a.is_ref() for a in member.attributes.values()) for member in inner):
        return False
    op_types = {member.op_type for member in inner}
    return op_types <= _IN_SINKHORN and not op_types.isdisjoint(_NORMALISERS)


def write_unrolled(build: Builder, facts: Facts) -> list[ir.Value]:
    """Raises NoMatchError if a count or a condition is only known at run time."""
    results: list[ir.Value] = []
    for value in _Unroller(build, facts).control_flow(build.anchor):
        # Each result takes over a name, so it must be a value of its own.
        is_own = value.producer() in build.nodes and value not in results
        results.append(value if is_own else build.add("Identity", value))
    if len(results) != len(build.anchor.outputs):
        raise NoMatchError("has scan outputs")
    return results


class _Unroller:
    def __init__(self, build: Builder, facts: Facts) -> None:
        self._build = build
        self._facts = facts
        self._copies: dict[ir.Value, ir.Value] = {}  # the latest of each value in a body
        self._steps = 0

    def control_flow(self, node: ir.Node) -> list[ir.Value]:
        if not node.inputs or not any(subgraphs(node)):
            raise NoMatchError("is malformed")
        if node.op_type == "Loop":
            return self._loop(node)
        branch = node.attributes.get("then_branch" if self._scalar(node.inputs[0]) else "else_branch")
        if branch is None:
            raise NoMatchError("is malformed")
        return self._body(branch.as_graph(), [])

    def _loop(self, node: ir.Node) -> list[ir.Value]:
        body = next(subgraphs(node))
        count, condition, *initial = (*node.inputs, None)[: max(len(node.inputs), 2)]
        if len(body.inputs) != len(initial) + 2 or len(body.outputs) != len(initial) + 1 or None in initial:
            raise NoMatchError("has scan outputs")
        if (condition is not None and not self._scalar(condition)) or not self._always_goes_on(body):
            raise NoMatchError("may end early")
        carried = [self._copy_of(value) for value in initial if value is not None]
        going_on = self._build.constant(np.array(True))
        for index in range(int(self._scalar(count))):
            _, *carried = self._body(body, [self._build.scalar(index), going_on, *carried])
        return carried

    def _always_goes_on(self, body: ir.Graph) -> bool:
        value: ir.Value | None = body.outputs[0]
        while value is not None and (node := value.producer()) is not None and node.op_type == "Identity":
            value = node.inputs[0]
        return value is body.inputs[1] or bool(self._scalar(value))

    def _body(self, body: ir.Graph, arguments: Sequence[ir.Value]) -> list[ir.Value]:
        self._steps += len(body) + 1
        if self._steps > _MAX_NODES or len(arguments) != len(body.inputs):
            raise NoMatchError("is too long to unroll")
        self._copies.update(zip(body.inputs, arguments, strict=True))
        for value in body.initializers.values():
            if value not in self._copies and value.const_value is not None:
                self._copies[value] = self._build.add("Constant", value=value.const_value)
        for node in body:
            results = self.control_flow(node) if node.op_type in _CONTROL_FLOW else self._copy(node)
            if len(results) != len(node.outputs):
                raise NoMatchError("is malformed")
            self._copies.update(zip(node.outputs, results, strict=True))
        return list(map(self._copy_of, body.outputs))

    def _copy(self, node: ir.Node) -> Sequence[ir.Value]:
        inputs = [None if value is None else self._copy_of(value) for value in node.inputs]
        copy = ir.Node("", node.op_type, inputs, list(node.attributes.values()), num_outputs=len(node.outputs))
        marks.set_original(copy, node)
        return self._build.insert(copy).outputs

    def _copy_of(self, value: ir.Value) -> ir.Value:
        return self._copies.get(value, value)

    def _scalar(self, value: ir.Value | None) -> int | float:
        constants = self._facts.constants
        array = constants.get(value) if value is not None and constants.is_constant(value) else None
        if array is None or array.size != 1 or not np.isfinite(array).all():
            raise NoMatchError("has a count or a condition that is not constant")
        return array.item()
