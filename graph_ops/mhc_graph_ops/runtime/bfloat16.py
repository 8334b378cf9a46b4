"""bfloat16 arrays into and out of onnxruntime, whose own `run` knows only NumPy's types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from mhc_graph_ops.io.tensor_files import BFLOAT16

__all__ = ["run_with_bfloat16"]

_BFLOAT16_CODE = onnx.TensorProto.BFLOAT16


def run_with_bfloat16(
    session: ort.InferenceSession, names: Sequence[str], feeds: Mapping[str, Any]
) -> list[np.ndarray]:
    """As `session.run`, for tensors only. Nothing is copied, so the feeds must be dense."""
    binding = session.io_binding()
    arrays = {name: np.asarray(feed) for name, feed in feeds.items()}
    for name, array in arrays.items():
        if array.dtype == BFLOAT16:
            value = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), _BFLOAT16_CODE)
        else:  # not bind_cpu_input, which does not find an input that has a default
            value = ort.OrtValue.ortvalue_from_numpy(array)
        binding.bind_ortvalue_input(name, value)
    distinct = list(dict.fromkeys(names))
    for name in distinct:
        binding.bind_output(name)
    session.run_with_iobinding(binding)
    # By index: iterating ends in a C++ exception, which takes longer than a small model does.
    values = binding.get_outputs_as_ortvaluevector()
    results = {name: _to_array(values[index]) for index, name in enumerate(distinct)}
    # An input that is also an output comes back in memory that it does not own.
    return [results[name].copy() if name in feeds else results[name] for name in names]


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
