"""Inputs for the numeric check: a few tokens, each hard on a wrong fusion in its own way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.fusion.recognise.match import Match
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.layout import Axes, Factor, Role
from mhc_graph_ops.fusion.symbolic.tensors import SymbolicTensor

__all__ = ["ProbeShapes", "probes"]

_WIDTH_IF_UNKNOWN = 5
_ALIGNED_SIZE = 30  # of the part of a token that follows phi, beside a random part of size 1


class _Token(NamedTuple):
    scale: float
    alignment: float = 0  # how strongly it follows a row of phi, which drives that logit to its extreme


class ProbeShapes:
    """Gives each token axis a few positions, so that the check's cost does not depend on the sizes in the file."""

    def __init__(self, layouts: Iterable[Axes], positions: int) -> None:
        # The tokens are cut wherever any layout cuts them, and each piece gets `positions`.
        # So beside [B,S], which becomes [3,3], the layout [B*S] becomes [9].
        tokens = {factor for axes in set(layouts) for factor in layout.factors_of(axes, Role.TOKEN)}
        cuts = {factor.stride for factor in tokens} | {factor.stride * factor.size for factor in tokens}
        rank = {cut: sum(layout.divides(other, cut) for other in cuts) for cut in cuts}
        self._token_sizes = {f: positions ** (rank[f.stride * f.size] - rank[f.stride]) for f in tokens}

    def shape(self, axes: Axes) -> list[int]:
        return [math.prod(map(self._size, axis)) for axis in axes]

    def token_count(self, axes: Axes) -> int:
        return math.prod(map(self._size, layout.factors_of(axes, Role.TOKEN)))

    def to_tokens(self, array: np.ndarray, axes: Axes) -> np.ndarray:
        """`array`, which has the layout `axes`, as a matrix with a row for each token."""
        if list(array.shape) != self.shape(axes):
            raise ValueError(f"shape {array.shape} where {self.shape(axes)} was traced")
        by_factor = array.reshape(list(map(self._size, layout.factors_of(axes))))
        return by_factor.transpose(_order_by_role(axes)).reshape(self.token_count(axes), -1)

    def from_tokens(self, array: np.ndarray, axes: Axes) -> np.ndarray:
        """The inverse of `to_tokens`."""
        order = _order_by_role(axes)
        sizes = list(map(self._size, layout.factors_of(axes)))
        return array.reshape([sizes[i] for i in order]).transpose(np.argsort(order)).reshape(self.shape(axes))

    def _size(self, factor: Factor) -> int:
        if factor.role is Role.REPEAT:
            return 1
        if factor in self._token_sizes:
            return self._token_sizes[factor]
        return factor.size if isinstance(factor.size, int) else _WIDTH_IF_UNKNOWN


def probes(match: Match, inputs: Sequence[ir.Value], shapes: ProbeShapes) -> Iterator[dict[ir.Value, np.ndarray]]:
    """Arrays for `inputs`, as often as it takes to fit in every kind of token.

    Gates are random from -1 to 1. Stochastic ones would hide a sum over the wrong axis.
    """
    random = np.random.default_rng(0)
    kinds = _token_kinds(match)
    count = shapes.token_count(match.signature.tokens)
    for start in range(0, len(kinds), count):
        tokens = list(itertools.islice(itertools.cycle(kinds), start, start + count))
        arrays = {}
        for value in inputs:
            tensor = match.trace.tensors[value]
            noise = random.uniform(-1, 1, math.prod(shapes.shape(tensor.axes)))
            array = noise.reshape(shapes.token_count(tensor.axes), tensor.cells.size, -1)
            if layout.has_features(tensor.axes) and len(array) == count:
                _shape_rows(array, tensor, match, tokens, start)
            arrays[value] = shapes.from_tokens(array, tensor.axes)
        yield arrays


def _token_kinds(match: Match) -> list[_Token]:
    kinds = [_Token(1), _Token(1e-3), _Token(1e4)]
    if "norm_eps" in match.attributes:
        # A norm's epsilon only shows on tokens about as small as its root.
        kinds += [_Token(math.sqrt(match.attributes["norm_eps"]) or 1e-9), _Token(1e-12)]
        kinds += [_Token(1, 1), _Token(1, -1), _Token(1e-3, 1), _Token(1, 0.1)]
    return kinds


def _shape_rows(rows: np.ndarray, tensor: SymbolicTensor, match: Match, tokens: list[_Token], start: int) -> None:
    """Gives each token of `rows`, which is noise of the shape [token, cell, D], its alignment and its scale."""
    phi = match.inputs[1]
    if isinstance(phi, np.ndarray):
        stream_index = {cell.key(): index for index, cell in enumerate(match.x.flat())}
        streams = [stream_index.get(cell.key(), 0) for cell in tensor.flat()]
        for index, token in enumerate(tokens):
            # Every fifth row, so that a few tokens reach read, write and mixing logits.
            direction = phi[((start + index) * 5 - 1) % len(phi)].reshape(match.x.cells.size, -1)
            if token.alignment and direction.any():
                rows[index] += _ALIGNED_SIZE * token.alignment * direction[streams] / np.abs(direction).max()
    rows *= np.array([token.scale for token in tokens])[:, None, None]


def _order_by_role(axes: Axes) -> list[int]:
    """The factors' positions: tokens, then small ones, then the hidden size."""
    roles = [factor.role for factor in layout.factors_of(axes)]
    return sorted(range(len(roles)), key=roles.__getitem__)
