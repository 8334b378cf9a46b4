"""bfloat16 arrays into and out of onnxruntime, whose own `run` knows only NumPy's types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state

from mhc_graph_ops.io.tensor_files import BFLOAT16

__all__ = ["run_with_bfloat16"]

_BFLOAT16_CODE = onnx.TensorProto.BFLOAT16
_FLOAT_CODES = {BFLOAT16: _BFLOAT16_CODE, np.dtype(np.float32): onnx.TensorProto.FLOAT}

_value_of_type = onnxruntime_pybind11_state.OrtValue.ortvalue_from_numpy_with_onnx_type


def run_with_bfloat16(
    session: ort.InferenceSession, names: Sequence[str], feeds: Mapping[str, Any]
) -> list[np.ndarray]:
    """As `session.run`, for tensors only. Nothing is copied, so the feeds must be dense."""
    # A value does not keep its array alive.
    arrays = list(map(np.asarray, feeds.values()))
    # onnxruntime's Python classes take longer than a small model does, so this uses the native ones behind them.
    values = session._sess.run_with_ort_values(dict(zip(feeds, map(_to_value, arrays), strict=True)), names, None)
    # By index: iterating ends in a C++ exception, which is slow too.
    # An input that is also an output comes back in memory that it does not own.
    return [_to_array(values[i]).copy() if name in feeds else _to_array(values[i]) for i, name in enumerate(names)]


def _to_value(array: np.ndarray) -> Any:
    code = _FLOAT_CODES.get(array.dtype)
    return _value_of_type(array, code) if code else ort.OrtValue.ortvalue_from_numpy(array)._get_c_value()


class _Memory:
    """Shows NumPy a 16-bit value's memory, and keeps that alive."""

    def __init__(self, value: Any, shape: tuple[int, ...]) -> None:
        self.value = value
        self.__array_interface__ = {"version": 3, "typestr": "<u2", "shape": shape, "data": (value.data_ptr(), False)}


def _to_array(value: Any) -> np.ndarray:
    if value.element_type() != _BFLOAT16_CODE:
        return value.numpy()
    shape = tuple(value.shape())
    return np.empty(shape, BFLOAT16) if 0 in shape else np.asarray(_Memory(value, shape)).view(BFLOAT16)
