"""Writes out each step of a Scan or a Loop. Of the operators with subgraphs, GE's parser takes only If."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import LiftSubgraphInitializersToMainGraphPass

from mhc_ascend.passes.findings import Findings, reading
from mhc_graph_ops.analysis import Constants, Shapes
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import subgraphs

__all__ = ["MAX_NEW_NODES", "UnrollLoopsPass"]

MAX_NEW_NODES = 200_000

_NO_FIXED_COUNT = (
    "GE has no loops, so it must be unrolled, and that needs a fixed number of steps, from 1 up. Fix the sizes with "
    "`input_shapes`. For a language model, give `max_length` with `chunk_size=1`."
)
_TOO_LARGE = f"GE has no loops, and unrolling would add over {MAX_NEW_NODES:,} nodes. Compile for fewer steps."


class UnrollLoopsPass(ir.passes.InPlacePass):
    """An inner loop is unrolled after the outer one, whose step may settle its count."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._room = MAX_NEW_NODES

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if not _outermost_loops(model.graph):
            return ir.passes.PassResult(model, modified=False)
        LiftSubgraphInitializersToMainGraphPass()(model)  # so that the steps share their weights
        names = Names(model)
        tried: set[ir.Node] = set()
        while loops := [node for node in _outermost_loops(model.graph) if node not in tried]:
            tried.update(loops)
            shapes = Shapes(model)
            constants = Constants(model, shapes)
            for node in loops:
                with reading(node):
                    steps = _scan_length(node, shapes) if node.op_type == "Scan" else _trip_count(node, constants)
                    self._unroll_or_refuse(node, steps, names)
        return ir.passes.PassResult(model, modified=True)

    def _unroll_or_refuse(self, node: ir.Node, steps: int, names: Names) -> None:
        nodes_of_a_step = len(list(_body(node).all_nodes())) + 2 * (len(node.inputs) + len(node.outputs))
        if steps < 1:
            self._findings.refuse(node, _NO_FIXED_COUNT)
        elif steps * nodes_of_a_step > self._room:
            self._findings.refuse(node, _TOO_LARGE)
        else:
            self._room -= steps * nodes_of_a_step
            _unroll(node, steps, names)


def _outermost_loops(graph: ir.Graph) -> list[ir.Node]:
    loops = []
    for node in graph:
        if node.domain == "" and node.op_type in ("Scan", "Loop"):
            loops.append(node)
        else:
            loops += [loop for branch in subgraphs(node) for loop in _outermost_loops(branch)]
    return loops


def _body(node: ir.Node) -> ir.Graph:
    return node.attributes["body"].as_graph()


def _sequences(scan: ir.Node) -> list[tuple[ir.Value | None, int, int]]:
    """Each input that is scanned, with its axis, and whether it is read backwards."""
    count = scan.attributes["num_scan_inputs"].as_int()
    axes = _listed(scan, "scan_input_axes", count)
    return list(zip(scan.inputs[-count:], axes, _listed(scan, "scan_input_directions", count), strict=True))


def _listed(node: ir.Node, name: str, count: int) -> Sequence[int]:
    return node.attributes.get_ints(name) or [0] * count


def _scan_length(scan: ir.Node, shapes: Shapes) -> int:
    """0 if it is not fixed."""
    for value, axis, _ in _sequences(scan):
        shape = None if value is None else shapes.of(value)
        if shape is not None and isinstance(length := shape[axis], int):
            return length
    return 0


def _trip_count(loop: ir.Node, constants: Constants) -> int:
    """0 if it is not fixed, or if the condition could end the loop early."""

    def number(value: ir.Value | None) -> int:
        array = constants.get(value) if value is not None and constants.is_constant(value) else None
        return 0 if array is None or array.size != 1 else int(array.item())

    count, condition, *_ = loop.inputs
    next_condition: ir.Value | None = _body(loop).outputs[0]
    while next_condition is not None and (source := next_condition.producer()) and source.op_type == "Identity":
        next_condition = source.inputs[0]
    starts = condition is None or number(condition)
    goes_on = next_condition is _body(loop).inputs[1] or number(next_condition)
    return number(count) if starts and goes_on else 0


def _unroll(node: ir.Node, steps: int, names: Names) -> None:
    build = Builder(node, names)
    is_scan = node.op_type == "Scan"
    states = list(node.inputs[: -len(_sequences(node))] if is_scan else node.inputs[2:])
    rows = []  # for each step, its part of every stacked output
    for step in range(steps):
        if is_scan:
            results = _copy_body(node, [*states, *_slices(node, step, steps, build)], build, names)
        else:
            counter = [build.scalar(step), build.scalar(True, ir.DataType.BOOL)]
            results = _copy_body(node, [*counter, *states], build, names)[1:]
        rows.append(results[len(states) :])
        states = results[: len(states)]
    outputs = [build.add("Identity", state) for state in states]
    axes = _listed(node, "scan_output_axes", len(rows[0]))
    directions = _listed(node, "scan_output_directions", len(rows[0]))
    for parts, axis, is_backwards in zip(zip(*rows, strict=True), axes, directions, strict=True):
        new_axis = build.integers(axis)
        lifted = [build.add("Unsqueeze", part, new_axis) for part in (reversed(parts) if is_backwards else parts)]
        outputs.append(build.add("Concat", *lifted, axis=axis))
    build.replace_anchor(outputs)
    for inner in _body(node).all_nodes():
        inner.resize_inputs(0)  # or else it would still count as a reader of outer values


def _slices(scan: ir.Node, step: int, steps: int, build: Builder) -> list[ir.Value]:
    return [
        build.add("Gather", value, build.scalar(steps - 1 - step if is_backwards else step), axis=axis)
        for value, axis, is_backwards in _sequences(scan)
    ]


def _copy_body(
    loop: ir.Node, arguments: Sequence[ir.Value | None], build: Builder, names: Names
) -> list[ir.Value | None]:
    """Adds one step, and returns its results."""
    body = _body(loop).clone(allow_outer_scope_values=True)
    for node in body.all_nodes():
        node.name = names.fresh(node.name or node.op_type)
        inner_inputs = [value for graph in subgraphs(node) for value in graph.inputs]
        for value in (*node.outputs, *inner_inputs):
            value.name = value.name and names.fresh(value.name)
        for value in node.outputs:
            value.shape = None  # a state's shape may change from step to step
    actual = dict(zip(body.inputs, arguments, strict=True))
    results = [actual.get(value, value) for value in body.outputs]
    body.outputs.clear()
    for formal, argument in actual.items():
        for reader, port in list(formal.uses()):
            reader.replace_input_with(port, argument)
    nodes = list(body)
    body.remove(nodes)
    for node in nodes:
        build.insert(node)
    return results
