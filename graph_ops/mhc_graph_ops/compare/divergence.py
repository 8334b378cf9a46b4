"""Finds the first site at which two runs part, and what is to blame.

A difference in a site's results may only be inherited. To tell, the site of one model is replayed in float64 on the
inputs that it had in the other. What then still differs from the other's results is the site's own doing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import ml_dtypes
import numpy as np

from mhc_graph_ops.compare.differences import DEFAULT_TOLERANCES, Difference, Tolerance, measure
from mhc_graph_ops.compare.sites import Port, Site, source_of
from mhc_graph_ops.ops import reference, schema
from mhc_graph_ops.ops.nodes import attributes_of

__all__ = ["Divergence", "Observation", "SiteErrors", "trace_sites"]

Cause = Literal["site", "sublayer", "before", "unknown"]

_WEIGHTS = ("phi", "alpha", "bias")


@dataclasses.dataclass(frozen=True)
class Observation:
    """One site, with what its ports held in its own model and in the other."""

    site: Site
    ours: Mapping[Port, np.ndarray]
    theirs: Mapping[Port, np.ndarray]
    their_attributes: Mapping[str, Any]  # empty where the other model has no node


@dataclasses.dataclass(frozen=True)
class SiteErrors:
    """The largest errors at one site, as shares of each tensor's largest value; None for what cannot be seen."""

    index: int
    name: str
    x: float | None
    h_in: float | None
    h_out: float | None
    y: float | None
    own: float | None  # left when both models' sites get the same inputs


@dataclasses.dataclass(frozen=True)
class Divergence:
    index: int
    name: str
    cause: Cause
    explanation: str


def trace_sites(observations: Sequence[Observation], drift: Tolerance) -> tuple[list[SiteErrors], Divergence | None]:
    rows, first = [], None
    for index, seen in enumerate(observations):
        streams = {port[1]: difference for port, difference in reversed(_stream_differences(seen, drift).items())}
        changes = _changes(seen)
        own = _own_differences(seen, drift, changes)
        errors = [streams[name].relative_error if name in streams else None for name in ("x", "h_in", "h_out", "y")]
        own_error = max((difference.relative_error for difference in own), default=None)
        rows.append(SiteErrors(index, seen.site.name, errors[0], errors[1], errors[2], errors[3], own_error))
        if first is None and (blame := _blame(streams, own, changes)):
            first = Divergence(index, seen.site.name, *blame)
    return rows, first


def _blame(streams: Mapping[str, Difference], own: list[Difference], changes: list[str]) -> tuple[Cause, str] | None:
    parted = {name for name, difference in streams.items() if difference.problem}
    if "x" in parted:
        return "before", "The cause lies before it: the streams already differ when they arrive."
    if any(difference.problem for difference in own) or (changes and parted):
        detail = f"its {' and '.join(changes)} differ{'s' * (len(changes) == 1)}" if changes else "its results differ"
        return "site", f"The site itself is the cause: {detail}, while the streams that arrive agree."
    if not parted:
        return None
    if not own:
        return "unknown", "The cause cannot be told: the two models do not share the names of its inputs."
    if "h_out" in parted and "h_in" not in parted:
        return "sublayer", "Its sublayer is the cause: that differs, or magnifies a smaller difference in h_in."
    return "before", "The cause lies before it: the site is sound, and smaller differences have added up."


def _stream_differences(seen: Observation, tolerance: Tolerance) -> dict[Port, Difference]:
    ports = [port for port in seen.ours if port in seen.theirs and port[1] in ("x", "h_in", "h_out", "y")]
    return {port: measure(port[1], seen.ours[port], seen.theirs[port], tolerance) for port in ports}


def _same_weight(a: np.ndarray, b: np.ndarray) -> bool:
    """Loading a checkpoint in 16 bits may round its weights, and that is no change."""
    with np.errstate(over="ignore"):
        return np.array_equal(a, b, equal_nan=True) or any(
            np.array_equal(a.astype(dtype), b) or np.array_equal(a, b.astype(dtype))
            for dtype in (np.float16, ml_dtypes.bfloat16)
        )


def _changes(seen: Observation) -> list[str]:
    """The weights and attributes that differ between two fused sites."""
    if not seen.their_attributes:
        return []
    weights = [port for port in seen.theirs if port[1] in _WEIGHTS]
    changed = [port[1] for port in weights if not _same_weight(seen.ours[port], seen.theirs[port])]
    ours = attributes_of(seen.site.nodes["pre"])
    return changed + [name for name in ours if np.float32(ours[name]) != np.float32(seen.their_attributes[name])]


def _own_differences(seen: Observation, drift: Tolerance, changes: list[str]) -> list[Difference]:
    replayed = _replay(seen, as_theirs=False)
    # A site that is known to differ is replayed on both sides, since 16-bit rounding could hide a small change.
    theirs = _replay(seen, as_theirs=True) if changes else seen.theirs
    differences = []
    for port in (port for port in replayed if port in theirs):
        a_few_roundings = 2 * float(ml_dtypes.finfo(theirs[port].dtype).eps)
        tolerance = dataclasses.replace(drift, share=max(DEFAULT_TOLERANCES["float32"], a_few_roundings))
        differences.append(measure(port[1], replayed[port], theirs[port], tolerance))
    return differences


def _replay(seen: Observation, as_theirs: bool) -> dict[Port, np.ndarray]:
    """The site's results on the other model's streams: with our weights and attributes, or with theirs."""
    results: dict[Port, np.ndarray] = {}
    for stage, node in seen.site.nodes.items():
        operator = schema.OPERATORS[node.op_type]
        if any(port.has_stream_type and (stage, port.name) not in seen.theirs for port in operator.inputs):
            break
        inputs = [_replay_input(seen, (stage, port.name), results, as_theirs) for port in operator.inputs]
        source = seen.their_attributes if as_theirs else attributes_of(node)
        attributes = {name: source[name] for name in operator.defaults}
        with np.errstate(all="ignore"):
            outputs = reference.evaluate(operator, inputs, attributes)
        results |= {(stage, port.name): array for port, array in zip(operator.outputs, outputs, strict=True)}
    return results


def _replay_input(seen: Observation, port: Port, replayed: Mapping[Port, np.ndarray], as_theirs: bool) -> np.ndarray:
    ours, values = seen.ours[port], seen.site.values
    theirs, gate = seen.theirs.get(port, ours), ("pre", port[1])
    if port[1] in _WEIGHTS:
        return theirs if as_theirs or _same_weight(ours, theirs) else ours
    if gate in replayed and source_of(values[port]) is values.get(gate):
        return replayed[gate].reshape(ours.shape)
    return theirs
