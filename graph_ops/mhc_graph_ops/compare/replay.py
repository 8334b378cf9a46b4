"""Judges a site on its own: one model's nodes are replayed in float64 on the inputs that the other's site had.

Whatever then differs from the other's results is the site's own doing. The gates are float32 in a model of any type,
so this shows faults that are far smaller than a 16-bit output's rounding.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import ml_dtypes
import numpy as np
import onnx_ir as ir

from mhc_graph_ops.compare import rule
from mhc_graph_ops.compare.differences import Difference, judged_by_tokens, summarise
from mhc_graph_ops.compare.precision import precision_of_nodes
from mhc_graph_ops.compare.sites import GATES, Role, Site, aliases, source_of
from mhc_graph_ops.ops import reference, schema
from mhc_graph_ops.ops.nodes import attributes_of

__all__ = ["Observation", "changes", "own_differences"]

_WEIGHTS = ("phi", "alpha", "bias")
_TWO_ROUNDINGS = 2.0**-7
# A gate's error is absolute, so what gates this small let through is known less well, for its size.
_NEARLY_SHUT = 1e-2


@dataclasses.dataclass(frozen=True)
class Observation:
    """A site of a fused model, its counterpart in the other, and what both held. Either may be the reference."""

    site: Site
    counterpart: Mapping[Role, ir.Value]
    at_site: Mapping[Role, np.ndarray]
    at_counterpart: Mapping[Role, np.ndarray]
    site_precision: str
    counterpart_precision: str

    @property
    def counterpart_pre(self) -> ir.Node | None:
        """The other model's node, if it has one of the same kind."""
        value = self.counterpart.get(("pre", "h_post"))
        node = None if value is None else value.producer()
        is_alike = node is not None and node.op_identifier() == self.site.nodes["pre"].op_identifier()
        return node if is_alike and ("pre", "phi") in self.at_counterpart else None

    @property
    def wide_gates(self) -> list[Role]:
        """The other model's gates that it computes in float32, from weights that can be taken for ours."""
        if self.counterpart_pre is None and self.site_precision != self.counterpart_precision:
            return []
        gates = [role for role in self.at_counterpart if role[1] in GATES]
        return [role for role in gates if self.counterpart_precision == "float32" or self._is_wide(role)]

    @property
    def is_conclusive(self) -> bool:
        """Whether the replay alone can fail the site. Gates that were computed in 16 bits can be far off."""
        return bool(self.wide_gates) or self.site_precision == self.counterpart_precision == "float32"

    def _is_wide(self, role: Role) -> bool:
        x = self.counterpart.get(("pre", "x"))
        if x is None or ("pre", "x") not in self.at_counterpart:
            return False
        streams = dict.fromkeys(aliases(x), ir.DataType.from_numpy(self.at_counterpart["pre", "x"].dtype))
        return precision_of_nodes(_nodes_between(streams, self.counterpart[role]), streams) == "float32"


def _nodes_between(streams: Mapping[ir.Value, ir.DataType], gate: ir.Value) -> list[ir.Node]:
    """The standard nodes that make `gate` from the streams, each after those that it reads."""
    ordered: dict[ir.Node, None] = {}
    pending = [gate]
    while pending:
        node = pending[-1].producer()
        if node is None or node in ordered or node.domain == schema.DOMAIN or pending[-1] in streams:
            pending.pop()
            continue
        inputs = [value for value in node.inputs if value is not None and value not in streams]
        waiting = [v for v in inputs if (p := v.producer()) and p not in ordered and p.domain != schema.DOMAIN]
        if waiting:
            pending += waiting
        else:
            ordered[node] = None
    return list(ordered)


def changes(seen: Observation) -> tuple[list[str], list[str]]:
    """The weights, and the attributes, that differ between two fused sites."""
    if seen.counterpart_pre is None:
        return [], []
    weights = [
        name for name in _WEIGHTS if not _is_same(seen.at_site["pre", name], seen.at_counterpart["pre", name], seen)
    ]
    ours = attributes_of(seen.site.nodes["pre"])
    theirs = attributes_of(seen.counterpart_pre)
    return weights, [name for name in ours if not _is_same_attribute(ours[name], theirs[name])]


def _is_same_attribute(ours: float, theirs: float) -> bool:
    return ours == theirs if isinstance(ours, int) else _is_rounding_of(np.float32(ours), np.float32(theirs))


def _is_same(ours: np.ndarray, theirs: np.ndarray, seen: Observation) -> bool:
    """Loading a checkpoint in 16 bits may round its weights, and that is no change."""
    if seen.site_precision != seen.counterpart_precision and np.allclose(ours, theirs, rtol=_TWO_ROUNDINGS, atol=0):
        return True  # fusion may have multiplied two rounded weights
    return _is_rounding_of(ours, theirs)


def _is_rounding_of(a: np.ndarray | np.float32, b: np.ndarray | np.float32) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(a, b, equal_nan=True) or any(
            (np.array_equal(a.astype(dtype), b) or np.array_equal(a, b.astype(dtype))) and bool(a.any() and b.any())
            for dtype in (np.float16, ml_dtypes.bfloat16)
        )


def own_differences(seen: Observation) -> list[Difference]:
    replayed = _replay(seen)
    differences = []
    if changes(seen)[0] and ("pre", "h_in") in replayed:
        # The read gate is not an output, and 16-bit rounding could hide what a changed weight does to it.
        weights = {role: array for role, array in seen.at_counterpart.items() if role[1] in _WEIGHTS}
        exact = _replay(dataclasses.replace(seen, at_site={**seen.at_site, **weights}))["pre", "h_in"]
        errors = rule.length_errors(exact, replayed["pre", "h_in"])
        summary = summarise("h_in", replayed["pre", "h_in"], exact)
        differences.append(judged_by_tokens(summary, errors, rule.GATE_TOLERANCE))
    for role in (role for role in replayed if role in seen.at_counterpart):
        summary = summarise(role[1], replayed[role], seen.at_counterpart[role])
        if role in seen.wide_gates:
            differences += _judge_gate(summary, replayed[role], seen.at_counterpart[role], seen)
        elif role[1] not in GATES:
            errors = _stream_errors(seen, role, replayed[role])
            differences.append(judged_by_tokens(summary, errors, _stream_tolerance(seen, role)))
    return differences


def _judge_gate(summary: Difference, exact: np.ndarray, theirs: np.ndarray, seen: Observation) -> list[Difference]:
    differences = [judged_by_tokens(summary, rule.gate_errors(theirs, exact), rule.GATE_TOLERANCE)]
    attributes = attributes_of(seen.site.nodes["pre"])
    if summary.name == "h_res" and "num_iters" in attributes and seen.counterpart_pre is None:
        flat = (-1, attributes["hc_mult"] ** 2)
        errors = rule.column_sum_errors(theirs.reshape(flat), exact.reshape(flat))
        differences.append(judged_by_tokens(summary, errors, rule.COLUMN_SUM_TOLERANCE))
    return differences


def _stream_errors(seen: Observation, role: Role, exact: np.ndarray) -> np.ndarray:
    x = seen.at_counterpart[role[0], "x"]
    tokens = (math.prod(x.shape[:-2]), math.prod(exact.shape[x.ndim - 2 :]))
    streams = x.reshape(tokens[0], math.prod(x.shape[-2:])).astype(np.float64)
    shortest = _NEARLY_SHUT * np.linalg.norm(streams, axis=1)
    return rule.length_errors(seen.at_counterpart[role].reshape(tokens), exact.reshape(tokens), shortest)


def _stream_tolerance(seen: Observation, role: Role) -> float:
    """Our kernels round once. Standard operators may round at each step. Both inherit the gates' errors."""
    producer = seen.counterpart[role].producer()
    if producer is not None and producer.domain == schema.DOMAIN:
        return max(rule.weighted_sum_tolerance(seen.at_counterpart[role].dtype.name), rule.GATE_TOLERANCE)
    return max(rule.usual_tolerance(seen.counterpart_precision), rule.GATE_TOLERANCE)


def _replay(seen: Observation) -> dict[Role, np.ndarray]:
    """The results of our nodes on the other model's streams, and the gates as they should reach its Post."""
    results: dict[Role, np.ndarray] = {}
    for stage, node in seen.site.nodes.items():
        operator = schema.OPERATORS[node.op_type]
        needed = [port.name for port in operator.inputs if port.has_stream_type or port.name == "premix"]
        if any((stage, name) not in seen.at_counterpart for name in needed):
            break
        if stage == "post":
            results |= _wired_gates(seen, results)
        inputs = [_input(seen, (stage, port.name), results) for port in operator.inputs]
        with np.errstate(all="ignore"):
            outputs = reference.evaluate(operator, inputs, attributes_of(node))
        results |= {(stage, port.name): array for port, array in zip(operator.outputs, outputs, strict=True)}
    return results


def _input(seen: Observation, role: Role, replayed: Mapping[Role, np.ndarray]) -> np.ndarray:
    ours = seen.at_site[role]
    theirs = seen.at_counterpart.get(role, ours)
    if role[1] in _WEIGHTS:
        return theirs if _is_same(ours, theirs, seen) else ours
    return replayed.get(role, theirs)


def _wired_gates(seen: Observation, replayed: Mapping[Role, np.ndarray]) -> dict[Role, np.ndarray]:
    """The replayed gates that go from Pre to Post as they are, or transposed."""
    values = seen.site.values
    gates = {}
    for name in ("h_post", "h_res"):
        if ("pre", name) not in replayed:
            continue
        gate = replayed["pre", name].reshape(seen.at_site["post", name].shape)
        source = source_of(values["post", name])
        node = source.producer()
        if name == "h_res" and node is not None and _swaps_last_axes(node) and node.inputs[0] is not None:
            gate = gate.swapaxes(-1, -2)
            source = source_of(node.inputs[0])
        if source is values.get(("pre", name)):
            gates["post", name] = gate
    return gates


def _swaps_last_axes(node: ir.Node) -> bool:
    order = list(node.attributes.get_ints("perm") or ()) if node.op_type == "Transpose" else []
    return len(order) > 1 and [*order[:-2], order[-1], order[-2]] == sorted(order)
