"""The places where a model chooses, as a router chooses experts. Rounding can tip a choice, and so change a token."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.compare.rule import LOWEST_UNMASKED

__all__ = ["Choice", "Chosen", "find_choices", "pair_choices"]


@dataclasses.dataclass(frozen=True)
class Choice:
    """A TopK or an ArgMax. Its methods give arrays with the candidates on the last axis, and the best one largest."""

    node: ir.Node

    @property
    def scores(self) -> ir.Value:
        assert self.node.inputs[0] is not None
        return self.node.inputs[0]

    @property
    def indices(self) -> ir.Value:
        return self.node.outputs[-1]

    @property
    def axis(self) -> int:
        axis = self.node.attributes.get_int("axis")
        return axis if axis is not None else -1 if self.node.op_type == "TopK" else 0

    @property
    def is_sorted(self) -> bool:
        return bool(self.node.attributes.get_int("sorted", 1))

    def score_rows(self, scores: np.ndarray) -> np.ndarray:
        rows = np.moveaxis(scores, self.axis, -1).astype(np.float64)
        return rows if self.node.attributes.get_int("largest", 1) else -rows

    def index_rows(self, indices: np.ndarray) -> np.ndarray:
        if not self.node.attributes.get_int("keepdims", 1):
            return indices[..., None]
        return np.moveaxis(indices, self.axis, -1)

    def from_index_rows(self, rows: np.ndarray) -> np.ndarray:
        if not self.node.attributes.get_int("keepdims", 1):
            return rows[..., 0]
        return np.moveaxis(rows, -1, self.axis)

    def changed_rows(self, run: Mapping[str, np.ndarray], other_indices: np.ndarray) -> np.ndarray:
        """Where the other indices name other candidates than `run` chose. Those that are ruled out are all alike."""
        scores = self.score_rows(run[str(self.scores.name)])

        def chosen(indices: np.ndarray) -> np.ndarray:
            rows = self.index_rows(indices)
            return np.sort(np.where(np.take_along_axis(scores, rows, -1) > LOWEST_UNMASKED, rows, -1))

        return (chosen(run[str(self.indices.name)]) != chosen(other_indices)).any(-1)


@dataclasses.dataclass(frozen=True)
class Chosen:
    """What another run made of a choice."""

    indices: np.ndarray
    scores: np.ndarray | None  # None if they cannot be seen


def find_choices(model: ir.Model) -> list[Choice]:
    """Those of the main graph, in the order in which they run."""
    nodes = (node for node in model.graph if node.domain == "" and node.op_type in ("TopK", "ArgMax"))
    return [Choice(node) for node in nodes if node.outputs[-1].name]


def pair_choices(ours: list[Choice], theirs: list[Choice]) -> dict[Choice, Choice]:
    """By name where one model was made from the other, which may have added choices. Otherwise by order."""
    by_name = {choice.indices.name: choice for choice in theirs}
    named = {choice: by_name[choice.indices.name] for choice in ours if choice.indices.name in by_name}
    if len(named) < len(ours) and [c.node.op_type for c in ours] == [c.node.op_type for c in theirs]:
        named = dict(zip(ours, theirs, strict=True))
    return {choice: match for choice, match in named.items() if choice.is_sorted == match.is_sorted}
