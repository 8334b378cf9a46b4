"""Our nodes as plain standard operators, for runtimes that know neither them nor functions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis import Shapes
from mhc_graph_ops.graph.editing import remove_unused, replace_value
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.definitions import detach_functions, make_function
from mhc_graph_ops.ops.nodes import attributes_of, mhc_nodes
from mhc_graph_ops.passes.experts import expand_experts
from mhc_graph_ops.passes.functions import inline_functions
from mhc_graph_ops.passes.opset import raise_opset

__all__ = ["lower_model", "lower_nodes"]


def lower_model(model: ir.Model) -> int:
    """Lowers every mHC node, inlines every function, expands the experts, and returns the number of mHC nodes."""
    inline_functions(model)
    nodes = mhc_nodes(model)
    lower_nodes(model, nodes)
    expand_experts(model)
    return len(nodes)


def lower_nodes(model: ir.Model, nodes: Iterable[ir.Node]) -> None:
    """Replaces `nodes`, which must not be inside a function, with their definitions. Sinkhorn is unrolled."""
    names, nodes = Names(model), list(nodes)
    if nodes:
        opset = raise_opset(model)
        added = [new for node in nodes for new in _splice(node, opset, names)]
        remove_unused(value for node in added for value in node.outputs)
        _specialise(added, Shapes(model), names)
    if not mhc_nodes(model):
        detach_functions(model)
        model.opset_imports.pop(schema.DOMAIN, None)


def _splice(node: ir.Node, opset: int, names: Names) -> list[ir.Node]:
    graph, attributes = node.graph, attributes_of(node)
    assert graph is not None
    function = make_function(schema.OPERATORS[node.op_type], opset, attributes)
    values: dict[ir.Value | None, ir.Value | None] = dict(zip(function.inputs, node.inputs, strict=True))
    added = []
    for step in function:
        arguments: dict[str, Any] = dict(step.attributes)
        if (epsilon := step.attributes.get("value_float")) is not None:  # the only references that an unrolled body has
            arguments = {"value": ir.tensor(np.array(attributes[str(epsilon.ref_attr_name)], np.float32))}
        outputs = [ir.Value(name=names.fresh(f"{node.name or node.op_type}/{value.name}")) for value in step.outputs]
        name = names.fresh(f"{outputs[0].name}/{step.op_type}")
        added.append(ir.node(step.op_type, [values[v] for v in step.inputs], arguments, outputs=outputs, name=name))
        values.update(zip(step.outputs, outputs, strict=True))
    graph.insert_before(node, added)
    for old, result in zip(node.outputs, function.outputs, strict=True):
        new = values[result]
        assert new is not None
        if old.name:
            replace_value(old, new)
    graph.remove(node, safe=True)
    return added


def _specialise(added: list[ir.Node], shapes: Shapes, names: Names) -> None:
    """Writes sizes that never vary as constants and CastLike as Cast, and gives each value its type and shape."""
    for node in reversed(added):
        if node.graph is None:
            continue
        result = node.outputs[0]
        integers, dtype = shapes.integers(result), shapes.dtype(result)
        for value in node.outputs:
            if not value.is_graph_output():
                shapes.annotate(value)
        if node.op_type == "CastLike" and dtype is not None:
            simpler = ir.node("Cast", node.inputs[:1], {"to": int(dtype)})
        elif node.op_type != "Constant" and integers is not None:
            simpler = ir.node("Constant", [], {"value": ir.tensor(np.array(integers, np.int64))})
        else:
            continue
        simpler.name, simpler.outputs[0].name = names.fresh(f"{result.name}/{simpler.op_type}"), names.fresh("replaced")
        node.graph.insert_before(node, simpler)
        replace_value(result, simpler.outputs[0])
        remove_unused([result])
