"""The closed list of operators that fusion can follow, each as a step on symbolic tensors."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Progress
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.steps import arithmetic, contractions, views
from mhc_graph_ops.fusion.symbolic.steps.arithmetic import CLAMPS, RMS_NORMS
from mhc_graph_ops.fusion.symbolic.steps.step import Call, Kind, Step
from mhc_graph_ops.fusion.symbolic.steps.views import RESHAPES

__all__ = ["CONTRACTIONS", "RESHAPES", "RMS_NORMS", "VIEWS", "Kind", "Step", "describe"]

VIEWS = RESHAPES | {"Expand", "Gather", "SequenceAt", "Slice", "Split", "SplitToSequence", "Tile", "Transpose"}
CONTRACTIONS = set(contractions.BUILDERS)

_BUILDERS = views.BUILDERS | arithmetic.BUILDERS | contractions.BUILDERS
_ADVICE = {
    "Min": CLAMPS,
    "Where": "masks or clamps a value, which mHC does not",
    **dict.fromkeys(("Loop", "Scan", "If"), "hides part of the site in control flow; export it unrolled"),
    **dict.fromkeys(("ScatterND", "ScatterElements"), "assigns into a tensor; stack the pieces instead"),
}


def describe(result: ir.Value, facts: Facts) -> Step:
    """The step that computes `result`. Raises NoMatchError for anything outside the list."""
    node = result.producer()
    if node is None or not facts.is_local(node):
        raise NoMatchError("is computed outside this graph")
    builder = _BUILDERS.get(node.op_type) if node.domain == "" else None
    if builder is None:
        raise NoMatchError(_ADVICE.get(node.op_type, "is not part of mHC's formulas"), progress=Progress.OPERATOR)
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        raise NoMatchError("takes an attribute from the function's caller")
    if result.index() and node.op_type != "Split":
        raise NoMatchError("has a second result that mHC does not compute")
    return builder(Call(facts, node, result))
