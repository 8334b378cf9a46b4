"""Our nodes as plain standard operators, for runtimes that know neither them nor functions."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis import Shapes
from mhc_graph_ops.graph.builder import Attribute, Builder
from mhc_graph_ops.graph.editing import remove_unused, replace_value
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.definitions import detach_functions, make_function
from mhc_graph_ops.ops.nodes import attributes_of, mhc_nodes
from mhc_graph_ops.passes.opset import raise_opset
from mhc_graph_ops.passes.running import GraphPass

__all__ = ["lower_all_nodes", "lower_nodes"]


@GraphPass
def lower_all_nodes(model: ir.Model) -> bool:
    had_import = schema.DOMAIN in model.opset_imports
    nodes = mhc_nodes(model)
    lower_nodes(model, nodes)
    return had_import or bool(nodes)


def lower_nodes(model: ir.Model, nodes: Iterable[ir.Node]) -> None:
    """Replaces `nodes`, which must not be inside a function, with their definitions. Sinkhorn is unrolled."""
    nodes = list(nodes)
    if nodes:
        names = Names(model)
        opset = raise_opset(model)
        added = [new for node in nodes for new in _splice(node, opset, names)]
        remove_unused(value for node in added for value in node.outputs)
        _specialise(added, Shapes(model), names)
    if not mhc_nodes(model):
        detach_functions(model)
        model.opset_imports.pop(schema.DOMAIN, None)


def _splice(node: ir.Node, opset: int, names: Names) -> list[ir.Node]:
    """Puts a copy of the node's definition in its place. The copy's values keep their names, after the node's."""
    attributes = attributes_of(node)
    function = make_function(schema.OPERATORS[node.op_type], opset, attributes)
    build = Builder(node, names)
    copies = dict(zip(function.inputs, node.inputs, strict=True))
    for original in function:
        arguments: dict[str, Attribute] = dict(original.attributes)
        epsilon = original.attributes.get("value_float")
        if epsilon is not None:  # the only references that an unrolled body has
            arguments = {"value": ir.tensor(np.array(attributes[str(epsilon.ref_attr_name)], np.float32))}
        inputs = [copies[value] for value in original.inputs if value is not None]
        outputs = [ir.val(names.fresh(f"{node.name or node.op_type}/{value.name}")) for value in original.outputs]
        name = names.fresh(f"{outputs[0].name}/{original.op_type}")
        build.insert(ir.node(original.op_type, inputs, arguments, outputs=outputs, name=name))
        copies.update(zip(original.outputs, outputs, strict=True))
    build.replace_anchor(list(filter(None, map(copies.get, function.outputs))))
    return build.nodes


def _specialise(added: list[ir.Node], shapes: Shapes, names: Names) -> None:
    """Writes sizes that never vary as constants and CastLike as Cast, and gives each value its type and shape."""
    for node in reversed(added):
        if node.graph is None:
            continue
        for value in node.outputs:
            if not value.is_graph_output():
                shapes.annotate(value)
        result = node.outputs[0]
        integers = shapes.integers(result)
        dtype = shapes.dtype(result)
        build = Builder(node, names, prefix=result.name)
        if node.op_type == "CastLike" and dtype is not None:
            simpler = build.add("Cast", node.inputs[0], to=int(dtype))
        elif node.op_type != "Constant" and integers is not None:
            simpler = build.integers(*integers)
        else:
            continue
        replace_value(result, simpler)
        remove_unused([result])
