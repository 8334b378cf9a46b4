"""Decides what becomes of each mHC node, and puts those that stay in the form that the vendor's kernels take."""

from __future__ import annotations

import collections
from collections.abc import Callable

import onnx_ir as ir

from mhc_ascend.chips.kernel_check import Problem, check_sizes, find_cautions, find_problems, needs_only_a_cast
from mhc_ascend.chips.limits import GE_TYPES
from mhc_ascend.chips.names import Chip
from mhc_ascend.chips.sizes import sizes_of
from mhc_ascend.passes.findings import CAST, KERNEL, LOWERED, NO_KERNEL, Findings, Outcome, Verdict
from mhc_ascend.passes.standard_forms.operands import add_copy
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import mhc_nodes
from mhc_graph_ops.passes.lowering import lower_nodes

__all__ = ["SettleMhcNodesPass"]

_Wrapper = Callable[[schema.Port, ir.Value], ir.Value]


class SettleMhcNodesPass(ir.passes.InPlacePass):
    """Takes an annotated model. A float32 node works in `cast` if that is all it lacks."""

    def __init__(self, chip: Chip, cast: ir.DataType | None, lower_unsupported: bool, findings: Findings) -> None:
        self._chip = chip
        self._cast = cast
        self._lower_unsupported = lower_unsupported
        self._findings = findings

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        verdicts = {node: self._verdict(node) for node in mhc_nodes(model)}
        self._findings.verdicts += verdicts.values()
        kept = [node for node, verdict in verdicts.items() if verdict.kernel is not None]
        cautions = collections.Counter(caution for node in kept for caution in find_cautions(node, self._chip))
        self._findings.warnings += [f"{caution} (Nodes: {count}.)" for caution, count in cautions.items()]
        lower_nodes(model, [node for node, verdict in verdicts.items() if verdict.outcome == LOWERED])
        names = Names(model)
        for node in kept:
            if self._cast is not None and verdicts[node].outcome == CAST:
                _fix_shape(_cast_streams(node, self._cast, Builder(node, names)), names)
            else:
                _fix_shape(node, names)
        return ir.passes.PassResult(model, modified=bool(verdicts))

    def _verdict(self, node: ir.Node) -> Verdict:
        check_sizes(node)
        problems = find_problems(node, self._chip)
        outcome = self._outcome(problems)
        kernel = GE_TYPES[node.op_type] if outcome in (KERNEL, CAST) else None
        return Verdict(node.name, node.op_type, outcome, problems, kernel)

    def _outcome(self, problems: list[Problem]) -> Outcome:
        if not problems:
            return KERNEL
        if self._cast is not None and needs_only_a_cast(problems):
            return CAST
        return LOWERED if self._lower_unsupported else NO_KERNEL


def _wrap(node: ir.Node, build: Builder, before: _Wrapper, after: _Wrapper) -> ir.Node:
    """Replaces the node with one of the same name, whose inputs pass through `before` and outputs through `after`."""
    operator = schema.OPERATORS[node.op_type]
    inputs = [before(port, value) for port, value in zip(operator.inputs, node.inputs, strict=True) if value]
    results = add_copy(build, inputs)
    twin = build.nodes[-1]
    build.replace_anchor([after(port, value) for port, value in zip(operator.outputs, results, strict=True)])
    return twin


def _cast_streams(node: ir.Node, dtype: ir.DataType, build: Builder) -> ir.Node:
    """Makes a float32 node work in `dtype`, and returns it. Its weights and gates stay float32."""

    def narrow(port: schema.Port, value: ir.Value) -> ir.Value:
        return build.cast(value, dtype) if port.has_stream_type else value

    def widen(port: schema.Port, value: ir.Value) -> ir.Value:
        if not port.has_stream_type:
            return value
        value.dtype = dtype
        value.shape = node.outputs[value.index() or 0].shape
        return build.cast(value, ir.DataType.FLOAT)

    return _wrap(node, build, narrow, widen)


def _fix_shape(node: ir.Node, names: Names) -> None:
    """Gives x rank 4, the only one that every kernel takes, and an N and D that GE can see.

    GE ignores the shapes in the file. If its own inference loses N, the Pre operators size h_res wrongly, unnoticed.
    """
    sizes = sizes_of(node)
    x = node.inputs[0]
    assert x is not None and sizes.streams is not None and sizes.width is not None
    is_static = x.shape is not None and x.shape.is_static()
    if sizes.rank == 3:
        node = _add_batch_axis(node, Builder(node, names))
    if node.op_type != schema.POST.name and not is_static:
        build = Builder(node, names)
        shape = build.integers(0, 0, sizes.streams, sizes.width)
        node.replace_input_with(0, build.add("Reshape", node.inputs[0], shape))


def _add_batch_axis(node: ir.Node, build: Builder) -> ir.Node:
    first = build.integers(0)

    def on_token_axes(op_type: str) -> _Wrapper:
        return lambda port, value: build.add(op_type, value, first) if port.layout.startswith("...") else value

    return _wrap(node, build, on_token_axes("Unsqueeze"), on_token_axes("Squeeze"))
