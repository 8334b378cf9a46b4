"""Any stretch of a quantised matrix, in pieces of any size, has the values of its codes times their scales."""

import math

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mhc_graph_ops.io import stored
from mhc_graph_ops.io.streaming import FileRange

sizes = st.integers(1, 12)


@given(rows=sizes, columns=sizes, height=sizes, width=sizes, start=sizes, piece_bytes=st.integers(1, 200))
def test_fp8_rows(tmp_path_factory, rows, columns, height, width, start, piece_bytes):
    rng = np.random.default_rng(0)
    codes = rng.standard_normal((rows, columns)).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.random((math.ceil(rows / height), math.ceil(columns / width)), np.float32)
    path = tmp_path_factory.getbasetemp() / "stored"
    path.write_bytes(codes.tobytes() + scales.tobytes())
    grid = stored.StoredTensor(FileRange(path, codes.nbytes, scales.nbytes), ir.DataType.FLOAT, scales.shape)
    matrix = stored.StoredTensor(
        FileRange(path, 0, codes.nbytes), ir.DataType.FLOAT8E4M3FN, codes.shape, grid, (height, width)
    )
    start %= rows
    expected = [
        [np.float32(codes[i, j]) * scales[i // height, j // width] for j in range(columns)] for i in range(start, rows)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored, "PIECE_BYTES", piece_bytes)
        pieces = matrix.rows(start, rows).pieces(ir.DataType.FLOAT)
    np.testing.assert_array_equal(np.concatenate([piece.read() for piece in pieces]), expected)
