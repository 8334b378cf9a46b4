"""The weights of one layer's experts, as they lie in a checkpoint."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from mhc_graph_ops.io.stored import StoredTensor

__all__ = ["ExpertWeights"]


@dataclasses.dataclass(frozen=True)
class ExpertWeights:
    """Expert e computes down[e] @ (silu(min(gate[e] @ x, limit)) * clip(up[e] @ x, -limit, limit)).

    `gate` and `up` hold one matrix [I,D] for each expert, and `down` one [D,I]. `limit` may be infinite. The names of
    the initializers start with `name`.
    """

    name: str
    gate: Sequence[StoredTensor]
    up: Sequence[StoredTensor]
    down: Sequence[StoredTensor]
    limit: float

    @property
    def sizes(self) -> tuple[int, int, int]:
        """E, I and D."""
        inner, hidden = self.gate[0].shape
        return len(self.gate), inner, hidden

    @property
    def matrices(self) -> list[StoredTensor]:
        return [*self.gate, *self.up, *self.down]
