"""16-bit and FP8 experts, in their stored type, as a call of one of the functions in loop_functions.py.

Each matrix is cut into tiles of 128 rows. Zeros fill the last tile, and the last block of columns.
- 16-bit weights are [E, tiles, rows, columns].
- FP8 codes are uint8 [E, tiles, bands, rows, blocks, columns], where a band is the rows of a tile that share their
  scales. The scales are float32 [E, tiles, bands, 1, blocks, 1].

So 256 matrices [2048,4096] with blocks of 128 by 128 are [256,16,1,128,32,128], with their bytes in the same order.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.io.stored import StoredTensor
from mhc_graph_ops.io.streaming import Piece
from mhc_graph_ops.passes.experts.calls import read_call, write_call
from mhc_graph_ops.passes.experts.layer import Layer, OtherFormError, Projection, Routing, Stack, add_weight, require
from mhc_graph_ops.passes.experts.loop_functions import FP8, FP8_DEFINITION, HALF_DEFINITION, TILE_ROWS
from mhc_graph_ops.passes.experts.weights import ExpertWeights

__all__ = ["HALF_TYPES", "fits_fp8", "read", "write_fp8", "write_half"]

HALF_TYPES = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)

_FP8_VALUES = np.arange(256, dtype=np.uint8).view(ir.DataType.FLOAT8E4M3FN.numpy()).astype(np.float32)


def fits_fp8(weights: ExpertWeights) -> bool:
    return all(
        matrix.dtype == ir.DataType.FLOAT8E4M3FN and matrix.scales is not None and matrix.block == matrices[0].block
        for matrices in _by_role(weights).values()
        for matrix in matrices
    )


def write_half(
    model: ir.Model, build: Builder, names: Names, routing: Routing, weights: ExpertWeights, dtype: ir.DataType
) -> ir.Value:
    stacks = []
    for role, matrices in _by_role(weights).items():
        rows, columns = matrices[0].shape
        tiles, height = _tiling(rows)
        filler = Piece((tiles * height - rows) * columns * 2, None)
        pieces = [piece for matrix in matrices for piece in (matrix.piece(dtype), filler)]
        shape = (len(matrices), tiles, height, columns)
        stacks.append(add_weight(model, names, f"{weights.name}.{role}", pieces, dtype, shape))
    return write_call(model, build, HALF_DEFINITION, [*routing, *stacks], _attributes(weights))


def write_fp8(model: ir.Model, build: Builder, names: Names, routing: Routing, weights: ExpertWeights) -> ir.Value:
    codes = []
    scales = []
    for role, matrices in _by_role(weights).items():
        name = f"{weights.name}.{role}"
        layout = _fp8_layout(matrices[0])
        pieces = [_padded_codes(matrix, layout) for matrix in matrices]
        codes.append(add_weight(model, names, name, pieces, ir.DataType.UINT8, (len(matrices), *layout)))
        pieces = [_scales_by_band(matrix, layout) for matrix in matrices]
        shape = _scales_shape((len(matrices), *layout))
        scales.append(add_weight(model, names, f"{name}_scales", pieces, ir.DataType.FLOAT, shape))
    return write_call(model, build, FP8_DEFINITION, [*routing, *codes, *scales], _attributes(weights))


def _by_role(weights: ExpertWeights) -> dict[str, Sequence[StoredTensor]]:
    return {"gate": weights.gate, "up": weights.up, "down": weights.down}


def _attributes(weights: ExpertWeights) -> dict[str, int | float]:
    _, inner, hidden = weights.sizes
    return {"limit": float(weights.limit), "inner_size": inner, "hidden_size": hidden}


def _tiling(rows: int) -> tuple[int, int]:
    """The number of tiles and their height."""
    return math.ceil(rows / TILE_ROWS), min(rows, TILE_ROWS)


def _fp8_layout(matrix: StoredTensor) -> tuple[int, ...]:
    rows, columns = matrix.shape
    tiles, height = _tiling(rows)
    # A band never crosses the edge of a tile or of a block: blocks of 48 rows give bands of 16.
    band = height if matrix.block[0] >= rows else math.gcd(height, matrix.block[0])
    width = min(matrix.block[1], columns)
    return tiles, height // band, band, math.ceil(columns / width), width


def _scales_shape(codes_shape: Sequence[int]) -> tuple[int, ...]:
    count, tiles, bands, _, blocks, _ = codes_shape
    return count, tiles, bands, 1, blocks, 1


def _padded_codes(matrix: StoredTensor, layout: Sequence[int]) -> Piece:
    def read_codes() -> np.ndarray:
        rows, columns = matrix.shape
        padded = np.zeros((math.prod(layout[:3]), math.prod(layout[3:])), np.uint8)
        padded[:rows, :columns] = matrix.data.read().reshape(rows, columns)
        return padded

    return Piece.computed(math.prod(layout), read_codes, [matrix.data])


def _scales_by_band(matrix: StoredTensor, layout: Sequence[int]) -> Piece:
    tiles, bands, band, blocks, _ = layout

    def read_scales() -> np.ndarray:
        assert matrix.scales is not None
        first_rows = np.arange(tiles * bands) * band
        return matrix.scales.read(ir.DataType.FLOAT).take(first_rows // matrix.block[0], axis=0, mode="clip")

    return Piece.computed(4 * tiles * bands * blocks, read_scales, matrix.sources)


def read(node: ir.Node) -> Layer:
    is_fp8 = node.op_type == FP8
    routing, weights, limit = read_call(node, 6 if is_fp8 else 3)
    inner = _size(node, "inner_size")
    hidden = _size(node, "hidden_size")
    projections = []
    for index, (rows, columns) in enumerate([(inner, hidden), (inner, hidden), (hidden, inner)]):
        if is_fp8:
            stacks = [Stack(weights[index], 6, ir.DataType.UINT8), Stack(weights[index + 3], 6, ir.DataType.FLOAT)]
            require(stacks[1].shape == _scales_shape(stacks[0].shape))
        else:
            stacks = [Stack(weights[index], 4, *HALF_TYPES)]
        count, *layout = stacks[0].shape
        row_axes = 3 if is_fp8 else 2
        width = math.prod(layout[row_axes:])
        require(math.prod(layout[:row_axes]) >= rows and width >= columns)
        decode = functools.partial(_decode, rows, columns, width)
        projections.append(Projection(stacks[0].name, (count, rows, columns), stacks, decode))
    gate, up, down = projections
    require(gate.shape[0] == up.shape[0] == down.shape[0])
    return Layer(routing, gate, up, down, limit)


def _size(node: ir.Node, name: str) -> int:
    attribute = node.attributes.get(name)
    if attribute is None or attribute.type != ir.AttributeType.INT or attribute.as_int() < 1:
        raise OtherFormError
    return attribute.as_int()


def _decode(rows: int, columns: int, width: int, stored: np.ndarray, scales: np.ndarray | None = None) -> np.ndarray:
    values = stored if scales is None else _FP8_VALUES.take(stored) * scales
    return values.reshape(-1, width)[:rows, :columns]
