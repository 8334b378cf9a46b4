"""Checks a match and, if it holds, puts the fused node in its place."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis.sizes import Size
from mhc_graph_ops.fusion.findings import Finding, NoMatchError, Reached, name_of
from mhc_graph_ops.fusion.recognise.match import Match
from mhc_graph_ops.fusion.rewrite.check import EXACT, worst_error
from mhc_graph_ops.fusion.rewrite.emission import Replacement
from mhc_graph_ops.fusion.rewrite.sizes import RunTimeSizes
from mhc_graph_ops.fusion.rewrite.tokens_last import move_tokens_last
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.editing import is_used, remove_unused, replace_value
from mhc_graph_ops.ops import schema
from mhc_graph_ops.passes.opset import raise_opset

__all__ = ["rewrite"]

# A near miss may be far off on some probe, but an error beyond this means that the check itself went wrong.
_MAX_APPROXIMATE_ERROR = 1e3


def rewrite(match: Match, name: str) -> Finding:
    """Raises NoMatchError, with the graph untouched, if the site must stay."""
    facts = match.trace.facts
    replacement = Replacement(match, facts.names.fresh(name))
    try:
        replacement.emit()
        error = _checked_error(replacement)
        raise_opset(facts.model)
    except BaseException as failure:
        replacement.build.discard()
        if isinstance(failure, NoMatchError):
            failure.reached = Reached.RECOGNISED
        raise
    facts.commit(replacement.build)
    for old, new in replacement.values.items():
        replace_value(old, new)
    remove_unused(replacement.values)
    _remove_values_kept_for_their_shape(replacement)
    node = replacement.node
    if match.signature.operator is schema.PRE:
        _speed_up_mixing_step(replacement)
    if match.approximation:
        return Finding(node.op_type, "approximated", name_of(node), f"The site {match.approximation}.", error)
    return Finding(node.op_type, "fused", name_of(node))


def _checked_error(replacement: Replacement) -> float:
    rounded = (value.const_value.numpy() for value in replacement.build.initializers if value.const_value is not None)
    if not all(np.isfinite(array).all() for array in rounded):
        raise NoMatchError("has weights that are not finite once they are multiplied together")
    try:
        error = worst_error(replacement)
    except Exception as failure:  # whatever onnx's reference implementation raises
        raise NoMatchError("could not be run for the numeric check") from failure
    if not error <= (_MAX_APPROXIMATE_ERROR if replacement.match.approximation else EXACT):
        raise NoMatchError(f"differs from the fused node by {error:.1e} in float64")
    return error


def _speed_up_mixing_step(replacement: Replacement) -> None:
    match = replacement.match
    for old, new in replacement.values.items():
        if not layout.has_features(match.results[old].axes):
            move_tokens_last(new, match.trace.facts)


def _remove_values_kept_for_their_shape(replacement: Replacement) -> None:
    """`logits.shape[0]` in the model's code would keep the whole old projection alive, so x is measured instead."""
    trace = replacement.match.trace
    for value in reversed(trace.derivations):
        nodes = list(value.consumers())
        if value.is_graph_output() or not all(node.op_type == "Shape" and trace.facts.is_local(node) for node in nodes):
            continue
        for node in nodes:
            _replace_shape_node(node, replacement.sizes.proved_shape(trace.tensors[value].axes), replacement)


def _replace_shape_node(node: ir.Node, shape: tuple[Size, ...], replacement: Replacement) -> None:
    facts = replacement.match.trace.facts
    old = node.outputs[0]
    if is_used(old):
        at_hand = (replacement.node.inputs[0], *replacement.sizes.measurable)
        measurable = [value for value in at_hand if value is not None and facts.position(value) < facts.position(node)]
        build = Builder(node, facts.names, prefix=replacement.name, deferred=True)
        sizes = RunTimeSizes(build, facts, measurable)
        wanted = shape[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
        try:
            new = sizes.add("Identity", sizes.shape(wanted), length=len(wanted))
        except NoMatchError:
            build.discard()
            return
        facts.commit(build)
        replace_value(old, new)
        facts.shapes.copy_contents(old, new)
    remove_unused([old])
