"""Applies the table to a model."""

from __future__ import annotations

import collections

import onnx_ir as ir

from mhc_ascend.passes.findings import Findings, reading
from mhc_ascend.passes.standard_forms.operands import NotKnownError
from mhc_ascend.passes.standard_forms.table import MISHANDLED_FORMS, Form
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_nodes

__all__ = ["RewriteStandardFormsPass"]


class RewriteStandardFormsPass(ir.passes.InPlacePass):
    """Rewrites each node that GE would mishandle, or else refuses it. Takes an annotated model."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._forms: dict[str, list[Form]] = collections.defaultdict(list)
        for form in MISHANDLED_FORMS:
            for op_type in form.op_types.split():
                self._forms[op_type].append(form)

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        names = Names(model)
        modified = False
        for node in [node for node in all_nodes(model) if node.domain == ""]:
            for form in self._forms[node.op_type]:
                with reading(node):
                    if node.graph is not None and form.matches(node):
                        modified |= self._apply(form, node, names)
        return ir.passes.PassResult(model, modified)

    def _apply(self, form: Form, node: ir.Node, names: Names) -> bool:
        if form.rewrite is None:
            self._findings.refuse(node, f"GE {form.fault}. Compute it in another way in the model, and export again.")
            return False
        try:
            form.rewrite(node, Builder(node, names))
        except NotKnownError as error:
            self._findings.refuse(node, f"GE {form.fault}, and rewriting it needs {error}. Export it with that fixed.")
            return False
        return True
