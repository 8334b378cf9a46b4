"""What the passes find as they go. The report is made from it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Final, Literal, TypeAlias

import onnx_ir as ir

from mhc_ascend.chips.kernel_check import Problem
from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.ops.nodes import label

__all__ = ["CAST", "KERNEL", "LOWERED", "NO_KERNEL", "Findings", "Outcome", "Verdict", "reading"]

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


@contextlib.contextmanager
def reading(node: ir.Node) -> Iterator[None]:
    """Blames `node` for an axis or a count that is out of range. Loading checks each node only by itself."""
    where = label(node)
    try:
        yield
    except (IndexError, ValueError) as error:
        raise MhcError(f"The model has a malformed node, {where}: {first_line(error)}. Export it again.") from error
