"""Choosing the values of a generated input, so that a model that ignored it would give other results."""

from __future__ import annotations

import re
import zlib

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io.tensor_files import is_float
from mhc_graph_ops.runtime.inputs.sizes import InputSizes

__all__ = ["generate", "input_dtype"]

_KEEP_INDICES = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_MASKED_OUT = -1e4  # fits float16, even after a score is added
_MOST_LEFT_PADDING = 3


def input_dtype(value: ir.Value) -> np.dtype:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        raise MhcError(f"Input '{value.name}' is not a numeric tensor. Feed it through Session.run.")
    return value.type.dtype.numpy()


def generate(value: ir.Value, sizes: InputSizes, mask: np.ndarray | None, seed: int) -> np.ndarray:
    """`mask` is the attention mask, if there is one. A cache gets noise, for when the model cannot fill it."""
    name = value.name or ""
    dtype = input_dtype(value)
    shape = sizes.shapes[name]
    # Seeded by name, so that an input has the same values whatever the other inputs are.
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if re.search("mask(?!ed)", name) and shape and name not in sizes.caches:
        return _mask(name, shape, dtype, sizes)
    if is_float(dtype):
        return np.asarray(rng.standard_normal(shape, np.float32)).astype(dtype, copy=False)
    if "position" in name and shape:
        return np.broadcast_to(_positions(name, shape, sizes, mask), shape).astype(dtype)
    if name == "use_cache_branch":
        return np.full(shape, sizes.past > 0, dtype)
    if sizes.caches and name.startswith(("past", "cache")) and "length" in name:
        return np.full(shape, sizes.past, dtype)
    rows = min(_table_rows(value) or 2, np.iinfo(dtype).max if dtype.kind in "iu" else 2)
    array = np.asarray(rng.integers(0, rows, shape)).astype(dtype)
    if array.size and rows > 1 and not array.any():
        array.flat[-1] = 1
    return array


def _mask(name: str, shape: tuple[int, ...], dtype: np.dtype, sizes: InputSizes) -> np.ndarray:
    """There are three cases. With . for padding:

    1. A mask of queries by keys is causal.
    2. With a cache, the padding is on the left, in the past: `...ppppp` then `nn`. A first prompt has none, and
       nor has every second row.
    3. Otherwise the last quarter is padding: `nnnnnn..`. On the left, it would have no token to attend to.
    """
    length = shape[-1]
    if len(shape) > 2 and any(word in name for word in ("attention", "attn", "causal")):
        is_seen = np.tri(shape[-2], length, length - shape[-2], bool)
        is_additive = is_float(dtype) and len(shape) == 4
        return np.broadcast_to(np.where(is_seen, 0, _MASKED_OUT) if is_additive else is_seen, shape).astype(dtype)
    mask = np.ones(shape, dtype)
    if sizes.caches and len(shape) > 1:
        mask[::2, ..., : min(sizes.past // 4, _MOST_LEFT_PADDING)] = 0
    else:
        mask[..., length - length // 4 :] = 0
    return mask


def _positions(name: str, shape: tuple[int, ...], sizes: InputSizes, mask: np.ndarray | None) -> np.ndarray:
    length = shape[-1]
    counts_real_tokens = len(shape) > 1 and "cache" not in name
    if counts_real_tokens and mask is not None and mask.shape == (shape[-2], sizes.past + length):
        return np.maximum((mask != 0).cumsum(1) - 1, 0)[:, sizes.past :]
    if sizes.caches:
        return np.arange(sizes.past, sizes.past + length)
    # Two texts packed into one row, since a model that ignored its positions would count up by itself.
    return np.arange(length) % max(length - length // 4, 1)


def _table_rows(indices: ir.Value) -> int | None:
    """The size of the smallest table that `indices` looks up, such as a vocabulary."""
    sizes = []
    pending = [indices]
    while pending:
        for node, port in pending.pop().uses():
            table = node.inputs[0]
            if node.op_type in _KEEP_INDICES and port == 0:
                pending.append(node.outputs[0])
            elif node.op_type == "Gather" and port == 1 and table is not None and table.shape:
                sizes += list(table.shape)[node.attributes.get_int("axis", 0) or 0 :][:1]
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)
