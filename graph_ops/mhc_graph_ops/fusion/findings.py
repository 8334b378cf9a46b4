"""What fusion reports about a site."""

from __future__ import annotations

import dataclasses
import enum
from typing import Literal

import onnx_ir as ir

from mhc_graph_ops.fusion.marks import original_of

__all__ = ["Finding", "NoMatchError", "Reached", "left_alone", "name_of"]


@dataclasses.dataclass(frozen=True)
class Finding:
    """`node` is the new node of a fused site, or the node at fault in one that was left alone."""

    op_type: str
    verdict: Literal["fused", "approximated", "left"]
    node: str
    reason: str = ""
    worst_error: float | None = None


class Reached(enum.IntEnum):
    """How far a reading of a site got before it failed.

    Most readings are wrong guesses, which fail early for reasons that would mislead: "reduces across tokens", say,
    where the streams were taken for tokens. So the reason that is reported is that of the reading which got furthest.
    """

    NONE = enum.auto()
    STREAMS = enum.auto()
    LOGITS = enum.auto()
    TERMS = enum.auto()
    PROJECTION = enum.auto()
    OPERATOR = enum.auto()  # met one that is not ours however the streams are read
    SINKHORN = enum.auto()
    NORM = enum.auto()
    GATES = enum.auto()
    RECOGNISED = enum.auto()


class NoMatchError(Exception):
    """Why a site is not ours. `reason` is worded to follow "This Clip" or, where there is no `node`, "The site"."""

    def __init__(self, reason: str, node: ir.Node | None = None, reached: Reached = Reached.NONE) -> None:
        super().__init__(reason)
        self.reason = reason
        self.node = node
        self.reached = reached

    @property
    def sentence(self) -> str:
        subject = "The site" if self.node is None else f"This {self.node.op_type}"
        return f"{subject} {self.reason}."


def left_alone(op_type: str, refusal: NoMatchError, place: ir.Node, function: ir.Function | None) -> Finding:
    """`place` is any node of the site, to name if the refusal blames none. `function` is the one that holds it."""
    reason = refusal.sentence
    if function is not None:
        reason += f" It is in the local function '{function.name}'"
        reason += "; `inline_functions=True` shows it its weights and shapes."
    return Finding(op_type, "left", name_of(refusal.node or place), reason)


def name_of(node: ir.Node) -> str:
    """A stand-in goes by the name of its original, which the user can find in the file."""
    node = original_of(node) or node
    return node.name or f"{node.op_type} -> {node.outputs[0].name}"
