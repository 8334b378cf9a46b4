"""The closed list of operators that fusion can follow, each as an operation on symbolic tensors."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.operations import arithmetic, contractions, views
from mhc_graph_ops.fusion.symbolic.operations.arithmetic import CLAMPS, RMS_NORMS
from mhc_graph_ops.fusion.symbolic.operations.operation import Kind, NodeReader, Operation
from mhc_graph_ops.fusion.symbolic.operations.views import RESHAPES

__all__ = ["CONTRACTIONS", "RESHAPES", "RMS_NORMS", "VIEWS", "Kind", "Operation", "describe", "refuse_quantised"]

VIEWS = RESHAPES | {"Expand", "Gather", "SequenceAt", "Slice", "Split", "SplitToSequence", "Tile", "Transpose"}
CONTRACTIONS = set(contractions.DESCRIBERS)

_DESCRIBERS = views.DESCRIBERS | arithmetic.DESCRIBERS | contractions.DESCRIBERS
_QUANTISERS = {"DequantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulInteger", "QuantizeLinear"}
_QUANTISERS |= {"MatMulIntegerToFloat", "QGemm", "QLinearAdd", "QLinearMatMul", "QLinearMul", "QLinearSigmoid"}
_QUANTISED = "works on quantised activations, which the fused nodes do not; fuse first, and quantise afterwards"
_ADVICE = {
    **dict.fromkeys(_QUANTISERS, _QUANTISED),
    "Min": CLAMPS,
    "Where": "masks or clamps a value, which mHC does not",
    **dict.fromkeys(
        ("Loop", "Scan", "If"), "hides part of the site; give it a constant count or condition, or unroll it"
    ),
    **dict.fromkeys(("ScatterND", "ScatterElements"), "assigns into a tensor; stack the pieces instead"),
}


def refuse_quantised(node: ir.Node) -> None:
    """For the searches that go by operators alone, which would otherwise blame whatever lies beyond such a node."""
    if node.op_type in _QUANTISERS:
        raise NoMatchError(_QUANTISED, node, Reached.OPERATOR)


def describe(result: ir.Value, facts: Facts) -> Operation:
    """The operation that computes `result`. Raises NoMatchError for anything outside the list."""
    node = result.producer()
    if node is None or not facts.is_local(node):
        raise NoMatchError("is computed outside this graph")
    describer = _DESCRIBERS.get(node.op_type) if node.domain == "" else None
    if describer is None:
        raise NoMatchError(_ADVICE.get(node.op_type, "is not part of mHC's formulas"), reached=Reached.OPERATOR)
    if any(attribute.is_ref() for attribute in node.attributes.values()):
        raise NoMatchError("takes an attribute from the function's caller")
    if result.index() and node.op_type != "Split":
        raise NoMatchError("has a second result that mHC does not compute")
    return describer(NodeReader(facts, node, result))
