"""bfloat16 arrays into and out of onnxruntime, whose own `run` knows only NumPy's types.

onnxruntime's Python classes take longer than a small model does, so this uses the native ones behind them.
"""

from __future__ import annotations

import ctypes
import functools
import math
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
    arrays = []  # a value does not keep its array alive
    inputs = {}
    for name, feed in feeds.items():
        arrays.append(array := np.asarray(feed))
        code = _FLOAT_CODES.get(array.dtype)
        inputs[name] = _value_of_type(array, code) if code else ort.OrtValue.ortvalue_from_numpy(array)._get_c_value()
    outputs = session._sess.run_with_ort_values(inputs, names, None)
    results = []
    for index, name in enumerate(names):  # iterating over `outputs` ends in a C++ exception, which is slow
        value = outputs[index]
        result = _view_bfloat16(value) if value.element_type() == _BFLOAT16_CODE else value.numpy()
        # An input that is also an output comes back in memory that it does not own.
        results.append(result.copy() if name in feeds else result)
    return results


def _view_bfloat16(value: Any) -> np.ndarray:
    shape = value.shape()
    if 0 in shape:
        return np.empty(shape, BFLOAT16)
    memory = _buffer_type(*shape).from_address(value.data_ptr())
    memory.owner = value  # the array keeps its buffer alive, and that the value
    return np.ndarray(shape, BFLOAT16, memory)


@functools.lru_cache(maxsize=256)
def _buffer_type(*shape: int) -> Any:
    return ctypes.c_uint16 * math.prod(shape)
