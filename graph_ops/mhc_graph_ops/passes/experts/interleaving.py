"""MoE and QMoE take gate and up as one matrix, whose rows alternate: gate's first, up's first, gate's second..."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from mhc_graph_ops.io.streaming import Piece
from mhc_graph_ops.passes.experts.layer import Projection, Stack

__all__ = ["interleave", "separate"]


def interleave(gate: Piece, up: Piece, rows: int) -> Piece:
    def read() -> np.ndarray:
        return np.stack([piece.content().reshape(rows, -1) for piece in (gate, up)], axis=1)

    is_hole = gate.read is None and up.read is None
    return Piece(gate.nbytes + up.nbytes, None if is_hole else read)


def separate(
    shape: tuple[int, int, int], stacks: Sequence[Stack], decode: Callable[..., np.ndarray]
) -> tuple[Projection, Projection]:
    """Gate and up, each of `shape`, from interleaved stacks."""

    def alternate_rows(first: int, *parts: np.ndarray) -> np.ndarray:
        return decode(*(part[first::2] for part in parts))

    name = stacks[0].name.removesuffix(".gate_up")
    gate = Projection(f"{name}.gate", shape, stacks, functools.partial(alternate_rows, 0))
    up = Projection(f"{name}.up", shape, stacks, functools.partial(alternate_rows, 1))
    return gate, up
