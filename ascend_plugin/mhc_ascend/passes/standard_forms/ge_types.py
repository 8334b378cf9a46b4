"""Follows element types through a graph as GE gives them, which is not always as ONNX does.

GE takes no type from the file but those of inputs and weights. So if TopK's int32 indices are reshaped and then
compared with an int64 tensor, the Equal has a mixed pair, on which ATC stops with "op dtype is not same".
"""

from __future__ import annotations

import onnx_ir as ir

from mhc_ascend.passes.findings import Findings, reading
from mhc_ascend.passes.standard_forms.ports import TypeRule, is_defined, ports_of
from mhc_ascend.passes.standard_forms.table import INT32_RESULTS, MISSING_TYPES
from mhc_graph_ops.graph.traversal import subgraphs

__all__ = ["CheckGeTypesPass"]


class CheckGeTypesPass(ir.passes.InPlacePass):
    """Refuses each node that would get mixed types, or a type that GE's operator lacks. It changes nothing."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._types: dict[ir.Value, ir.DataType] = {}

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self._follow(model.graph)
        return ir.passes.PassResult(model, modified=False)

    def _type(self, value: ir.Value | None) -> ir.DataType | None:
        if value is None or not isinstance(value.type, ir.TensorType | None):
            return None
        return self._types.get(value, value.dtype)

    def _follow(self, graph: ir.Graph) -> None:
        for node in graph:
            for branch in subgraphs(node):
                self._follow(branch)
            if is_defined(node):
                with reading(node):
                    self._visit(node)
        # A branch's results must keep their declared types too, or an If could give either of two.
        for output in graph.outputs:
            found = self._type(output)
            source = output.producer()
            if source is not None and found is not None and output.dtype not in (None, found):
                self._refuse_mixed(source, {found, output.dtype or found})

    def _visit(self, node: ir.Node) -> None:
        inputs, outputs = ports_of(node)
        groups: dict[str | None, set[ir.DataType]] = {}
        for value, rule in zip(node.inputs, inputs, strict=True):
            dtype = self._type(value)
            if dtype is not None and rule.group is not None:
                # ONNX lets Pow's two differ, and GE would then give the wider.
                group = inputs[0].group if node.op_type == "Pow" else rule.group
                groups.setdefault(group, set()).update({dtype, rule.only_type or dtype})
        for types in groups.values():
            if len(types) > 1:
                self._refuse_mixed(node, types)
        self._require_listed_type(node)
        for value, rule in zip(node.outputs, outputs, strict=True):
            dtype = _result_type(node, value, rule, groups.get(rule.group, set()))
            if dtype is not None:
                self._types[value] = dtype

    def _require_listed_type(self, node: ir.Node) -> None:
        dtype = self._type(node.inputs[0]) if node.inputs else None
        if dtype is not None and dtype in MISSING_TYPES.get(node.op_type, ()):
            self._findings.refuse(node, f"GE's operator does not take {_name(dtype)}. Use another type in the model.")

    def _refuse_mixed(self, node: ir.Node, types: set[ir.DataType]) -> None:
        pair = " and ".join(sorted(map(_name, types)))
        self._findings.refuse(node, f"in GE it would have {pair} where one type is needed. Add a Cast to the model.")


def _result_type(node: ir.Node, value: ir.Value, rule: TypeRule, operands: set[ir.DataType]) -> ir.DataType | None:
    """None where the declared type stands, as it does after a mixed pair, so that one fault is reported once."""
    if node.op_type in INT32_RESULTS and value is node.outputs[-1]:
        return ir.DataType.INT32
    if node.op_type == "Cast":
        return ir.DataType(node.attributes.get_int("to", 0))
    return rule.only_type or (next(iter(operands)) if len(operands) == 1 else None)


def _name(dtype: ir.DataType) -> str:
    return "float32" if dtype == ir.DataType.FLOAT else dtype.name.lower()
