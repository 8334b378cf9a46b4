"""Attaches the definitions of our nodes to a model, and inlines the model's own functions."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_graphs, all_nodes, subgraphs
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.definitions import detach_functions, make_function
from mhc_graph_ops.ops.nodes import check_node, mhc_nodes, write_default_attributes
from mhc_graph_ops.passes.experts import is_experts_function
from mhc_graph_ops.passes.opset import raise_opset
from mhc_graph_ops.passes.running import GraphPass

__all__ = ["add_default_attributes", "attach_functions", "drop_definitions", "import_domain", "inline_functions"]

_FIRST_IR_WITH_FUNCTIONS = 8
_INLINED_BY_ONNXRUNTIME = "_inlfunc_Mhc"


@GraphPass
def inline_functions(model: ir.Model) -> bool:
    """Inlines the model's own functions and drops ours, leaving our nodes and the layers of experts whole."""
    had_definitions = detach_functions(model)
    if all(map(is_experts_function, model.functions.values())):
        return had_definitions
    experts = {key: function for key, function in model.functions.items() if is_experts_function(function)}
    for key in experts:
        del model.functions[key]
    try:
        InlinePass()(model)
    except (ValueError, ir.passes.PassError) as error:
        cause = first_line(error.__cause__ or error)
        raise MhcError(f"A local function cannot be inlined: {cause}. Export the model without functions.") from error
    model.functions.update(experts)
    _rename_shadows(model.graph, set(), Names(model))
    for node in mhc_nodes(model):
        check_node(node)  # attributes that callers supplied are only known now
    return True


def _rename_shadows(graph: ir.Graph, outer: set[str | None], names: Names) -> None:
    """The inliner can give a new value the name of one in a later If's branch, which is invalid."""
    own = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    for value in own:
        if value.name and value.name in outer:
            value.name = names.fresh(value.name)
    visible = outer | {value.name for value in own}
    for child in (child for node in graph for child in subgraphs(node)):
        _rename_shadows(child, visible, names)


def _free_inlined_names(model: ir.Model) -> None:
    """A file that onnxruntime has saved has values from our bodies, under names that it will give out again."""
    values = [value for node in all_nodes(model) for value in node.outputs]
    values += [value for graph in all_graphs(model) for value in graph.initializers.values()]
    taken = [value for value in values if str(value.name).startswith(_INLINED_BY_ONNXRUNTIME)]
    if not taken:
        return
    names = Names(model)
    for value in taken:
        if not (value.graph is model.graph and (value.is_graph_input() or value.is_graph_output())):
            value.name = names.fresh(f"inlined/{str(value.name).removeprefix('_inlfunc_')}")


@GraphPass
def add_default_attributes(model: ir.Model) -> bool:
    """Writes out the attributes that our nodes omit."""
    completed = [node for node in mhc_nodes(model) if write_default_attributes(node)]
    return bool(completed)


@GraphPass
def drop_definitions(model: ir.Model) -> bool:
    """Removes the definitions of our nodes, which are no part of the user's graph."""
    return detach_functions(model)


@GraphPass
def import_domain(model: ir.Model) -> bool:
    """Lists our domain among the model's opsets, if it has any of our nodes."""
    is_needed = model.opset_imports.get(schema.DOMAIN) != schema.VERSION and bool(mhc_nodes(model))
    if is_needed:
        model.opset_imports[schema.DOMAIN] = schema.VERSION
    return is_needed


@GraphPass
def attach_functions(model: ir.Model) -> bool:
    """Makes the model carry the definition of each mHC operator that it uses."""
    had_definitions = detach_functions(model)
    nodes = mhc_nodes(model)
    if not nodes:
        return had_definitions
    opset = raise_opset(model)
    _free_inlined_names(model)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)
    model.opset_imports[schema.DOMAIN] = schema.VERSION
    for function in model.functions.values():
        if any(node.domain == schema.DOMAIN for node in function.all_nodes()):
            function.opset_imports[schema.DOMAIN] = schema.VERSION
    for node in nodes:
        node.overload = ""
        write_default_attributes(node)
    for name in sorted({node.op_type for node in nodes}):
        function = make_function(schema.OPERATORS[name], opset)
        model.functions[function.identifier()] = function
    return True
