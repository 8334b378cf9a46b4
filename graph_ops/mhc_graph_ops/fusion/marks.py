"""Marks for the nodes that `stand_ins` hides or adds while fusion runs. They are never saved."""

from __future__ import annotations

import onnx_ir as ir

__all__ = ["is_hidden", "is_unrolled", "original_of", "set_hidden", "set_original"]

_HIDDEN = "mhc.hidden"
_ORIGINAL = "mhc.original"


def is_hidden(node: ir.Node) -> bool:
    """Whether stand-ins do this node's work for now, so that recognition must not see it."""
    return node.meta.get(_HIDDEN, False)


def set_hidden(node: ir.Node, hidden: bool) -> None:
    node.meta[_HIDDEN] = hidden


def original_of(node: ir.Node) -> ir.Node | None:
    """The node in the user's file that this one stands in for, if it does."""
    return node.meta.get(_ORIGINAL)


def is_unrolled(node: ir.Node) -> bool:
    """Whether this is a copy of a node in the body of a Loop or an If."""
    original = original_of(node)
    return original is not None and original.graph is not node.graph


def set_original(stand_in: ir.Node, original: ir.Node) -> None:
    stand_in.meta[_ORIGINAL] = original
