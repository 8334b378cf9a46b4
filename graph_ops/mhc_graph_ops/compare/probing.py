"""Tries an unfused model's sites on faint streams. It has no attributes to compare, and only those show `norm_eps`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from mhc_graph_ops.compare.differences import Difference
from mhc_graph_ops.compare.replay import Observation, own_differences
from mhc_graph_ops.compare.reruns import Rerun
from mhc_graph_ops.compare.sites import Role, source_of
from mhc_graph_ops.compare.subjects import Arrays, Subject

__all__ = ["probe_sites"]

# With about this root mean square, the streams weigh as much in the norm as the usual epsilon does.
_FAINT = 1e-3
_X = ("pre", "x")


def probe_sites(
    other: Subject, feeds: Arrays, their_run: Arrays, sites: Sequence[Observation]
) -> list[list[Difference]]:
    """What each site gets wrong there. `their_run` has the source of each site's streams."""
    probed = [
        seen for seen in sites if seen.counterpart_pre is None and seen.is_conclusive and _X in seen.at_counterpart
    ]
    if not probed:
        return [[] for _ in sites]
    replaced = {}
    for seen in probed:
        name = str(source_of(seen.counterpart[_X]).name)
        replaced[name] = _faint(seen.at_counterpart[_X]).astype(their_run[name].dtype).reshape(their_run[name].shape)
    wanted = {str(seen.counterpart[role].name) for seen in probed for role in _results(seen)}
    run = Rerun(other, wanted, replaced).run(feeds)

    def differences(seen: Observation) -> list[Difference]:
        x = replaced[str(source_of(seen.counterpart[_X]).name)].astype(seen.at_counterpart[_X].dtype)
        theirs = {
            role: run[str(seen.counterpart[role].name)].reshape(seen.at_site[role].shape) for role in _results(seen)
        }
        return own_differences(
            dataclasses.replace(seen, at_counterpart=theirs | {_X: x.reshape(seen.at_site[_X].shape)})
        )

    return [differences(seen) if any(seen is each for each in probed) else [] for seen in sites]


def _results(seen: Observation) -> list[Role]:
    return [role for role in seen.at_counterpart if role[0] == "pre" and role != _X]


def _faint(x: np.ndarray) -> np.ndarray:
    wide = np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0)
    sizes = np.sqrt(np.square(wide).mean((-2, -1), keepdims=True))
    return (wide / np.where(sizes > 0, sizes, 1) * _FAINT).astype(x.dtype)
