"""What the passes find as they go. The report is made from it."""

from __future__ import annotations

import dataclasses
from typing import Final, Literal, TypeAlias

import onnx_ir as ir

from mhc_ascend.chips.kernel_check import Problem
from mhc_graph_ops.ops.nodes import label

__all__ = ["CAST", "KERNEL", "LOWERED", "NO_KERNEL", "Findings", "Outcome", "Verdict"]

Outcome: TypeAlias = Literal["kernel", "kernel, with casts", "lowered", "no kernel"]

KERNEL: Final = "kernel"
CAST: Final = "kernel, with casts"
LOWERED: Final = "lowered"
NO_KERNEL: Final = "no kernel"


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What becomes of one mHC node."""

    name: str | None
    op_type: str
    outcome: Outcome
    problems: list[Problem]
    kernel: str | None = None  # the vendor's operator that computes it


@dataclasses.dataclass
class Findings:
    verdicts: list[Verdict] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    renamed_inputs: dict[str, str] = dataclasses.field(default_factory=dict)
    _refused: dict[tuple[str, str], list[str]] = dataclasses.field(default_factory=dict)

    def refuse(self, node: ir.Node, reason: str) -> None:
        """Notes that a node cannot be compiled. `reason` has the remedy too, and does not name the node."""
        self._refused.setdefault((node.op_type, reason), []).append(label(node))

    @property
    def obstacles(self) -> list[str]:
        """One for all the nodes of a type that were refused for the same reason."""
        obstacles = []
        for (_, reason), (first, *others) in self._refused.items():
            more = f" and {len(others)} more" if others else ""
            obstacles.append(f"ATC cannot take {first}{more}: {reason}")
        return obstacles
