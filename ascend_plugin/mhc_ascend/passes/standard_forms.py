"""Rewrites the forms of standard operators that GE mishandles. Each rewrite computes the same values.

1. Split with num_outputs crashes the parser.
2. Shape's start and end are ignored.
3. A Constant without `value` becomes an empty tensor.
4. ConstantOfShape reads a 16-bit or boolean value only from raw bytes.
5. CastLike has no plugin in some releases.
6. An output that depends on no input is dropped.
7. A weight file's path is resolved only in the main graph.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, LiftSubgraphInitializersToMainGraphPass

from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_nodes, read_by

__all__ = ["rewrite_standard_forms"]

_END = 2**31 - 1  # past any rank, and safe in the 32 bits to which GE may narrow it
_MIN_LIFTED_VALUES = 64  # anything smaller is saved inside the .onnx


def rewrite_standard_forms(model: ir.Model) -> None:
    """Takes an annotated model."""
    names = Names(model)
    for node in list(all_nodes(model)):
        if node.domain == "" and node.op_type in _REWRITES:
            _REWRITES[node.op_type](node, Builder(node, names))
    _tie_constant_outputs(model.graph, names)
    LiftConstantsToInitializersPass(size_limit=_MIN_LIFTED_VALUES)(model)
    LiftSubgraphInitializersToMainGraphPass()(model)


def _slice_of_shape(build: Builder, value: ir.Value | None, start: int, end: int) -> ir.Value:
    bounds = (build.integers(bound) for bound in (max(start, -_END), min(end, _END), 0, 1))
    return build.add("Slice", build.add("Shape", value), *bounds)


def _split(node: ir.Node, build: Builder) -> None:
    if node.attributes.pop("num_outputs", None) is None:
        return
    source, axis, full_parts = node.inputs[0], node.attributes.get_int("axis", 0) or 0, len(node.outputs) - 1
    size = source.shape[axis] if source is not None and source.shape is not None else None
    # Every part but the last has the size rounded up.
    if isinstance(size, int):
        part = (size + full_parts) // (full_parts + 1)
        sizes = build.integers(*[part] * full_parts, size - part * full_parts)
    else:
        total = _slice_of_shape(build, source, axis, axis + 1 or _END)
        full = build.add("Div", build.add("Add", total, build.integers(full_parts)), build.integers(full_parts + 1))
        last = build.add("Sub", total, build.add("Mul", full, build.integers(full_parts)))
        sizes = build.add("Concat", *[full] * full_parts, last, axis=0)
    node.resize_inputs(2)
    node.replace_input_with(1, sizes)


def _shape(node: ir.Node, build: Builder) -> None:
    start, end = node.attributes.get_int("start", 0) or 0, node.attributes.get_int("end")
    node.attributes.clear()
    if start != 0 or end is not None:
        build.replace_anchor([_slice_of_shape(build, node.inputs[0], start, _END if end is None else end)])


def _constant(node: ir.Node, _: Builder) -> None:
    tensor = ir.convenience.get_const_tensor(node.outputs[0])
    if tensor is not None:
        node.attributes.clear()
        node.attributes.add(ir.AttrTensor("value", tensor))


def _constant_of_shape(node: ir.Node, _: Builder) -> None:
    fill = node.attributes.get_tensor("value")
    if fill is not None:
        node.attributes.add(ir.AttrTensor("value", ir.Tensor(fill.numpy(), fill.dtype)))


def _cast_like(node: ir.Node, build: Builder) -> None:
    source, like = node.inputs
    if like is not None and like.dtype is not None:
        build.replace_anchor([build.add("Cast", source, to=int(like.dtype))])


_REWRITES: dict[str, Callable[[ir.Node, Builder], None]] = {
    "CastLike": _cast_like,
    "Constant": _constant,
    "ConstantOfShape": _constant_of_shape,
    "Shape": _shape,
    "Split": _split,
}


def _tie_constant_outputs(graph: ir.Graph, names: Names) -> None:
    """Passes each such output through a Gather whose index, always 0, is computed from the first input."""
    dependent: set[ir.Value | None] = set(graph.inputs)
    for node in graph:
        if not dependent.isdisjoint(read_by(node)):
            dependent.update(node.outputs)
    for index, output in enumerate(list(graph.outputs)):
        if output in dependent:
            continue
        name = output.name
        output.name = names.fresh(f"{name}/constant")
        gather = ir.node(
            "Gather", [None, None], {"axis": 0}, outputs=[ir.val(name, shape=output.shape, type=output.type)]
        )
        graph.append(gather)
        build = Builder(gather, names)
        size = build.add("Size", graph.inputs[0])
        gather.replace_input_with(0, build.add("Unsqueeze", output, build.integers(0)))
        gather.replace_input_with(1, build.add("Sub", size, size))
        graph.outputs[index] = gather.outputs[0]
