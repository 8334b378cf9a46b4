"""Tidying an exported graph without changing what it computes."""

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from mhc_graph_ops.passes.running import GraphPass, run_passes
from mhc_graph_ops.progress import progress

__all__ = ["optimize_exactly"]

# onnxscript's default list also drops `x + c` for |c| <= 1e-8 and `x * c` for c within 1e-5 of 1, and so epsilons.
_EXACT_RULES = (
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
    rules.squeeze_reshape_1d_rule,
)


@GraphPass
def _fold_constants(model: ir.Model) -> bool:
    return optimizer.fold_constants(model, onnx_shape_inference=True).modified


@GraphPass
def optimize_exactly(model: ir.Model) -> bool:
    """Inlines functions, folds constants, and removes repeated and idle nodes."""
    simplify = [
        _fold_constants,
        rewriter.RewritePass(_EXACT_RULES),
        passes.IdentityEliminationPass(),
        passes.RemoveUnusedNodesPass(),
    ]
    in_order = [
        passes.InlinePass(),
        *simplify,
        *simplify,  # shapes found in one round let more fold in the next
        passes.RemoveUnusedFunctionsPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    ]
    with progress("Optimising"):
        return bool(run_passes(model, in_order))
