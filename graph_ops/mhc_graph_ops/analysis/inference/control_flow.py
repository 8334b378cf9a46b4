"""The types and shapes that go into and come out of If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from mhc_graph_ops.analysis.inference.context import Context

__all__ = ["CONTROL_FLOW_RULES", "describe_body_inputs"]

_FIRST_SCAN_WITHOUT_BATCH = 9


def describe_body_inputs(context: Context, node: ir.Node) -> None:
    """A body need not declare its inputs. A Loop's state may change its shape with each round, and a Scan's may not."""
    if node.domain != "":
        return
    body = node.attributes["body"].as_graph()
    for inner, outer in zip(reversed(body.inputs), reversed(node.inputs), strict=False):
        if inner.type is None and outer is not None:
            inner.type = outer.type
    if node.op_type == "Scan" and context.opset >= _FIRST_SCAN_WITHOUT_BATCH:
        _shape_scan_inputs(node, body)


def _shape_scan_inputs(node: ir.Node, body: ir.Graph) -> None:
    """The body sees the state whole, and each sequence without the axis that is scanned."""
    sequence_count = min(node.attributes.get_int("num_scan_inputs", 0), len(node.inputs))
    axes = node.attributes.get_ints("scan_input_axes") or [0] * sequence_count
    state_count = len(node.inputs) - sequence_count
    for inner, outer, axis in zip(body.inputs, node.inputs, [*[None] * state_count, *axes], strict=False):
        if outer is not None and outer.shape is not None:
            scanned = () if axis is None else (axis, axis + len(outer.shape))
            inner.shape = ir.Shape([dim for index, dim in enumerate(outer.shape) if index not in scanned])


def _common_shape(values: Sequence[ir.Value | None]) -> ir.Shape | None:
    """What holds whichever of `values` is the result: [p,4] or [p,8] is [p,?]."""
    shapes = [value.shape for value in values if value is not None and value.shape is not None]
    if len(shapes) < len(values) or len(set(map(len, shapes))) > 1:
        return None
    return ir.Shape([dims[0] if len(set(dims)) == 1 else None for dims in zip(*shapes, strict=True)])


def _if(context: Context, node: ir.Node) -> None:
    """Only a branch that can run counts. The legacy exporter writes `squeeze` as an If on a size that we often know."""
    names = ["else_branch", "then_branch"]
    condition = context.integers(node.inputs[0])
    if condition:
        names = [names[bool(condition[0])]]
    branches = [node.attributes[name].as_graph() for name in names]
    for index, value in enumerate(node.outputs):
        candidates = [branch.outputs[index] for branch in branches]
        value.type = candidates[0].type or candidates[-1].type or value.type
        value.shape = _common_shape(candidates)


def _loop(_: Context, node: ir.Node) -> None:
    """A Loop may stop early, or never start. So its count of rounds is open, and its state may be the initial one."""
    initial_state = node.inputs[2:]
    results = node.attributes["body"].as_graph().outputs[1:]
    for index, (value, result) in enumerate(zip(node.outputs, results, strict=False)):
        value.type = result.type or value.type
        if index < len(initial_state):
            value.shape = _common_shape([initial_state[index], result])
        elif result.shape is not None:
            value.shape = ir.Shape([None, *result.shape])


CONTROL_FLOW_RULES: dict[str, Callable[[Context, ir.Node], None]] = {"If": _if, "Loop": _loop}
