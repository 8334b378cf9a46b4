"""Checks a recognised site and, if it holds, puts the fused node in its place."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis.sizes import Size
from mhc_graph_ops.fusion.findings import Finding, NoMatchError, name_of
from mhc_graph_ops.fusion.recognise.site import Site
from mhc_graph_ops.fusion.rewrite.check import EXACT, worst_error
from mhc_graph_ops.fusion.rewrite.draft import Draft
from mhc_graph_ops.fusion.rewrite.emission import Replacement
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.graph.editing import is_used, remove_unused, replace_value
from mhc_graph_ops.passes.opset import raise_opset

__all__ = ["rewrite"]


def rewrite(site: Site, name: str, *, approximate: bool) -> Finding:
    """Raises NoMatchError, with the graph untouched, if the site must stay."""
    facts = site.trace.facts
    replacement = Replacement(site, facts.names.fresh(name))
    try:
        replacement.build()
        error = _checked_error(replacement, approximate)
        raise_opset(facts.model)
    except BaseException:
        replacement.discard()
        raise
    assert replacement.anchor is not None
    replacement.insert_before(replacement.anchor)
    for old, new in replacement.values.items():
        replace_value(old, new)
    remove_unused(replacement.values)
    _release_measured(site, replacement)
    op_type, node = replacement.node.op_type, name_of(replacement.node)
    if site.approximation:
        return Finding(op_type, "approximated", node, f"The site {site.approximation}.", error)
    return Finding(op_type, "fused", node)


def _checked_error(replacement: Replacement, approximate: bool) -> float:
    note = replacement.site.approximation
    rounded = (value.const_value.numpy() for value in replacement.constants if value.const_value is not None)
    if not all(np.isfinite(array).all() for array in rounded):
        raise NoMatchError("has weights that are not finite once they are multiplied together")
    try:
        error = worst_error(replacement)
    except Exception as failure:  # whatever onnx's reference implementation raises
        raise NoMatchError("could not be run for the numeric check") from failure
    if note and not approximate:
        raise NoMatchError(f"{note}; --approximate fuses it, with a worst error found of {error:.1e}")
    if not error <= (EXACT if not note else 1e3):
        raise NoMatchError(f"differs from the fused node by {error:.1e} in float64")
    return error


def _release_measured(site: Site, replacement: Replacement) -> None:
    """Lets go of old values that only survive because a Shape node measures them."""
    facts = site.trace.facts
    for value in reversed(site.trace.steps):
        measures = list(value.consumers())
        if value.is_graph_output() or not all(n.op_type == "Shape" and facts.is_local(n) for n in measures):
            continue
        for node in measures:
            _replace_shape(node, replacement.shape_of(site.trace.tensors[value].axes), facts, replacement)


def _replace_shape(node: ir.Node, shape: tuple[Size, ...], facts: Facts, replacement: Replacement) -> None:
    old, x = node.outputs[0], replacement.node.inputs[0]
    measurable = [
        value
        for value in (x, *replacement.measurable)
        if value is not None and facts.position(value) < facts.position(node)
    ]
    draft = Draft(facts, replacement.name, measurable)
    wanted = shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
    try:
        new = draft.add("Identity", [draft.sizes(wanted)], ir.DataType.INT64, [len(wanted)]) if is_used(old) else None
    except NoMatchError:
        draft.discard()
        return
    if new is not None:
        draft.insert_before(node)
        replace_value(old, new)
        facts.shapes.copy_contents(old, new)
    remove_unused([old])
