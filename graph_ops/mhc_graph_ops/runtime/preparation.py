"""The edits that a Session makes to its copy of a model, before onnxruntime sees it."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.io.transpose_forms import separate_transposes
from mhc_graph_ops.passes.annotation import add_missing_types
from mhc_graph_ops.passes.functions import add_default_attributes, inline_functions
from mhc_graph_ops.passes.running import GraphPass, run_passes
from mhc_graph_ops.passes.widening import may_hold_narrow_values, widen

__all__ = ["prepare_for_runtime"]

_SEPARATE_TRANSPOSES = GraphPass(separate_transposes)
_FOR_FLOAT32 = (add_default_attributes, _SEPARATE_TRANSPOSES)
_FOR_16_BITS = (
    add_default_attributes,
    inline_functions,  # each call of a function can have its own types
    add_missing_types,
    widen,
    _SEPARATE_TRANSPOSES,
)


def prepare_for_runtime(model: ir.Model) -> bool:
    """Reads no weight. Returns whether onnxruntime needs the edited model; if not, it may open the file itself."""
    effective = run_passes(model, _FOR_16_BITS if may_hold_narrow_values(model) else _FOR_FLOAT32)
    return any(edit in effective for edit in (add_default_attributes, widen, _SEPARATE_TRANSPOSES))
