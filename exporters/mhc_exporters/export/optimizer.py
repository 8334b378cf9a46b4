"""Tidying an exported graph without changing what it computes."""

import ast

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_nodes
from mhc_graph_ops.ops.nodes import mhc_nodes

__all__ = ["name_nodes", "optimize"]

# onnxscript's default list also drops `x + c` for |c| <= 1e-8 and `x * c` for c within 1e-5 of 1, and so epsilons.
_EXACT_RULES = (
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
    rules.squeeze_reshape_1d_rule,
)


def optimize(model: ir.Model) -> None:
    """Inlines functions, folds constants, and removes repeated and idle nodes."""
    passes.InlinePass()(model)
    for _ in range(2):  # shapes found in one round let more fold in the next
        optimizer.fold_constants(model, onnx_shape_inference=True)
        rewriter.RewritePass(_EXACT_RULES)(model)
        passes.IdentityEliminationPass()(model)
        passes.RemoveUnusedNodesPass()(model)
    ir.passes.Sequential(
        passes.RemoveUnusedFunctionsPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)


def name_nodes(model: ir.Model) -> None:
    """Names the mHC nodes that dynamo wrote after their modules, and drops stack traces, which hold local paths."""
    names = Names(model)
    for node in mhc_nodes(model):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if len(scopes) >= 2:
            node.name = names.fresh(f"{scopes[-2]}/{node.op_type}".lstrip("/"))
    for node in all_nodes(model):
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
