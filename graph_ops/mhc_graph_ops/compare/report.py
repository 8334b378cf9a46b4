"""What a comparison reports."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Literal

from mhc_graph_ops.compare.differences import Difference

__all__ = ["Cause", "Comparison", "Divergence", "SiteErrors"]

Cause = Literal["site", "sublayer", "before", "unknown"]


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


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The figures are those of `step`: the first of `steps` that failed, or else the first of all."""

    passed: bool
    outputs: list[Difference]
    skipped: list[str]  # outputs that only one side has
    missing: list[str]  # those of `skipped` that the reference computed, and the other side lacks
    generated: list[str] = dataclasses.field(default_factory=list)  # inputs
    axes: dict[str, int] = dataclasses.field(default_factory=dict)
    untried: list[str] = dataclasses.field(default_factory=list)  # inputs that were empty or all zeros in every step
    precision: str = "float32"  # the narrowest type that either side computes in
    step: str = ""
    steps: list[str] = dataclasses.field(default_factory=list)  # such as "a batch of two" and "decoding one token"
    near_ties: int = 0  # top-k choices that differ because rounding tipped them, or an earlier one
    wrong_choices: list[Difference] = dataclasses.field(default_factory=list)  # those that rounding does not explain
    files: dict[str, Path] = dataclasses.field(default_factory=dict)  # the file that each saved output was read from
    sites: list[SiteErrors] = dataclasses.field(default_factory=list)  # empty unless the models' sites correspond
    divergence: Divergence | None = None
    site_tolerance: float | None = None  # the usual tolerance of `precision`; None with `atol` or `rtol`
