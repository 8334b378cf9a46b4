"""A model's inputs: read from files where given, and otherwise generated so that the model accepts them."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io.tensor_files import convert, is_float, read_named, read_npy
from mhc_graph_ops.ops.schema import format_shape

__all__ = ["MAX_GENERATED_BYTES", "Inputs", "input_files", "make_inputs", "read_inputs", "required_inputs"]

MAX_GENERATED_BYTES = 4 * 2**30
DEFAULT_BATCH = 1
DEFAULT_LENGTH = 16

_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "input_streams")
_KEEP_INDICES = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}

Shapes = Mapping[str, Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Inputs:
    arrays: dict[str, np.ndarray]  # in the model's order
    generated: list[str]
    axes: dict[str, int]  # the size that each dynamic axis got


def required_inputs(model: ir.Model) -> dict[str, ir.Value]:
    return {value.name or "": value for value in model.graph.inputs if not value.is_initializer()}


def _split(source: str) -> tuple[str | None, Path]:
    name, equals, file = source.partition("=")
    return (name, Path(file)) if equals and not Path(source).exists() else (None, Path(source))


def input_files(sources: Iterable[str]) -> list[Path]:
    """Every file that `read_inputs` reads."""
    paths = [path for _, path in map(_split, sources)]
    return [file for path in paths for file in (path.glob("*.npy") if path.is_dir() else [path])]


def read_inputs(model: ir.Model, sources: Iterable[str]) -> dict[str, np.ndarray]:
    """Each source is NAME=FILE.npy, an .npz, a folder of .npy files, or an .npy that is named after its input.

    For a model with one input, an .npy may have any name.
    """
    names = [value.name or "" for value in model.graph.inputs]
    required = list(required_inputs(model))
    arrays: dict[str, np.ndarray] = {}
    for name, path in map(_split, sources):
        if name is None and path.suffix == ".npy":
            name = required[0] if len(required) == 1 and path.stem not in names else path.stem
        found = read_named(path, names) if name is None else {name: read_npy(path)}
        if not found:
            raise MhcError(f"'{path}' holds no arrays. Name an .npz, an .npy, or a folder of .npy files.")
        arrays |= found
    return arrays


def make_inputs(
    model: ir.Model, given: Mapping[str, np.ndarray] | None = None, shapes: Shapes | None = None, seed: int = 0
) -> Inputs:
    """The `given` arrays in the model's types, and generated ones for its other inputs.

    Dynamic axes follow `given` and `shapes`. Otherwise a batch is 1, a cache is empty and any other axis is 16.
    """
    values = {value.name or "": value for value in model.graph.inputs}
    given, shapes = dict(given or {}), dict(shapes or {})
    if seed < 0:
        raise MhcError(f"The seed is {seed}; it must not be negative.")
    for name in sorted({*given, *shapes} - set(values)):
        raise MhcError(f"The model has no input '{name}'. Its inputs are: {', '.join(required_inputs(model))}.")
    for name in sorted(set(shapes).difference(given, required_inputs(model))):
        raise MhcError(f"Input '{name}' has a default, and is not generated. Give its values, or leave out its shape.")
    for name in set(given) & set(shapes):
        if tuple(shapes[name]) != np.shape(given[name]):
            raise MhcError(
                f"Input '{name}' is given with shape {format_shape(np.shape(given[name]))} and asked to have "
                f"{format_shape(shapes[name])}. Leave out one of the two."
            )
    values = {name: value for name, value in values.items() if name in given or not value.is_initializer()}
    sizes = _Sizes(values, shapes | {name: np.shape(array) for name, array in given.items()})
    generated = [name for name in values if name not in given]
    _check_size({name: (sizes.shapes[name], _dtype(values[name])) for name in generated})
    arrays = {
        name: convert(np.asarray(given[name]), _dtype(value), f"Input '{name}'")
        if name in given
        else _generate(value, sizes, seed)
        for name, value in values.items()
    }
    return Inputs(arrays, generated, sizes.axes)


def _dtype(value: ir.Value) -> np.dtype:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype in (ir.DataType.STRING, ir.DataType.UNDEFINED):
        raise MhcError(f"Input '{value.name}' is not a numeric tensor. Feed it through Session.run.")
    return value.type.dtype.numpy()


def _check_size(wanted: Mapping[str, tuple[tuple[int, ...], np.dtype]]) -> None:
    # An empty axis counts as 1, since the other axes of an empty array must not overflow either.
    sizes = {name: math.prod(max(n, 1) for n in shape) * dtype.itemsize for name, (shape, dtype) in wanted.items()}
    if sum(sizes.values()) > MAX_GENERATED_BYTES:
        largest = max(sizes, key=lambda name: sizes[name])
        raise MhcError(
            f"Generated inputs are limited to {MAX_GENERATED_BYTES // 2**30} GiB in all, and '{largest}' alone has "
            f"shape {format_shape(wanted[largest][0])}. Choose smaller --input-shapes, or give the inputs as files."
        )


def _is_cache(name: str) -> bool:
    return name.startswith(("past", "cache")) and "position" not in name


def _tokens_per_entry(symbol: str) -> int:
    """`mhc-onnx export` names the axis of a compressed cache past_groups_of_4, say."""
    match = re.search(r"groups_of_([1-9]\d{0,8})$", symbol)
    return int(match[1]) if match else 1


class _Sizes:
    """Settles every input's shape, so that axes with one name have one size."""

    def __init__(self, values: Mapping[str, ir.Value], known: Shapes) -> None:
        self.axes: dict[str, int] = {}
        self.shapes = {name: tuple(shape) for name, shape in known.items()}
        self.past = 0  # tokens already in the cache
        self._values = values
        for name in self.shapes:
            self._bind(name)
        self._settle([name for name in values if name in _TOKEN_INPUTS])
        self.past = self._cached_tokens()
        self._settle(filter(_is_cache, values))
        self._settle(values)

    def _declared(self, name: str) -> ir.Shape:
        shape = self._values[name].shape
        if shape is None:
            raise MhcError(f"Input '{name}' has no declared shape. Give one with --input-shapes {name}:[...].")
        return shape

    def _bind(self, name: str) -> None:
        declared, shape = self._values[name].shape, self.shapes[name]
        if declared is None:
            return
        needed = [dim if isinstance(dim, int) else None for dim in declared]
        if len(shape) != len(needed) or any(n < 0 or m not in (None, n) for n, m in zip(shape, needed, strict=True)):
            raise MhcError(
                f"Input '{name}' has shape {format_shape(shape)}; it must be {format_shape(list(declared))}."
            )
        for axis, (dim, size) in enumerate(zip(declared, shape, strict=True)):
            if isinstance(dim, int):
                continue
            symbol = dim.value or f"{name}[{axis}]"
            if self.axes.setdefault(symbol, size) != size:
                raise MhcError(
                    f"Axis '{symbol}' is {size} in input '{name}' and {self.axes[symbol]} in another. Make them equal."
                )

    def _settle(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.shapes:
                self.shapes[name] = tuple(self._size(name, axis) for axis in range(len(self._declared(name))))
                self._bind(name)

    def _tokens(self) -> int | None:
        shapes = [self.shapes[name] for name in _TOKEN_INPUTS if len(self.shapes.get(name, ())) > 1]
        return shapes[0][1] if shapes else None

    def _cached_tokens(self) -> int:
        mask, tokens = self.shapes.get("attention_mask"), self._tokens()
        if mask and tokens:
            return max(mask[-1] - tokens, 0)
        lengths = [
            size * _tokens_per_entry(str(dim))
            for name in filter(_is_cache, self.shapes)
            for dim, size in list(zip(self._values[name].shape or (), self.shapes[name], strict=False))[1:]
            if not isinstance(dim, int)
        ]
        return min(lengths, default=0)  # a compressed cache rounds its length up

    def _size(self, name: str, axis: int) -> int:
        dim = self._declared(name)[axis]
        if isinstance(dim, int):
            return dim
        if dim.value in self.axes:
            return self.axes[dim.value]
        # A name such as "past + sequence". Powers are left out because they can take forever.
        with contextlib.suppress(ValueError, ArithmeticError):
            if dim.value and not dim.value.isidentifier() and "**" not in dim.value:
                size = dim.evaluate(self.axes)
                if isinstance(size, int):
                    return size
        return self._default(name, axis, dim.value or "")

    def _default(self, name: str, axis: int, symbol: str) -> int:
        rank, tokens = len(self._declared(name)), self._tokens()
        is_batch_axis = axis == 0 and (_is_cache(name) or name in (*_TOKEN_INPUTS, "attention_mask", "position_ids"))
        if "batch" in symbol.lower() or (is_batch_axis and rank > 1):
            return next((self.shapes[name][0] for name in _TOKEN_INPUTS if self.shapes.get(name)), DEFAULT_BATCH)
        if _is_cache(name):
            return -(-self.past // _tokens_per_entry(symbol))
        if tokens is None:
            return (self.shapes.get("attention_mask") or [DEFAULT_LENGTH])[-1]
        return self.past + tokens if "mask" in name and axis == rank - 1 else tokens


def _table_rows(indices: ir.Value) -> int | None:
    """The size of the smallest table that `indices` looks up, such as a vocabulary."""
    sizes, pending = [], [indices]
    while pending:
        for node, port in pending.pop().uses():
            table = node.inputs[0]
            if node.op_type in _KEEP_INDICES and port == 0:
                pending.append(node.outputs[0])
            elif node.op_type == "Gather" and port == 1 and table is not None and table.shape:
                sizes += list(table.shape)[node.attributes.get_int("axis", 0) or 0 :][:1]
    return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)


def _generate(value: ir.Value, sizes: _Sizes, seed: int) -> np.ndarray:
    name, dtype = value.name or "", _dtype(value)
    shape = sizes.shapes[name]
    # Seeded by name, so that an input has the same values whatever the other inputs are.
    rng = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if "mask" in name:
        is_additive = is_float(dtype) and len(shape) == 4
        return np.full(shape, not is_additive, dtype)
    if _is_cache(name) and not sizes.past:
        return np.zeros(shape, dtype)  # a state of fixed size starts so
    if is_float(dtype):
        return np.asarray(rng.standard_normal(shape, np.float32)).astype(dtype, copy=False)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(sizes.past, sizes.past + shape[-1]), shape).astype(dtype)
    if _is_cache(name) or dtype.kind not in "iu":
        return np.zeros(shape, dtype)
    rows = min(_table_rows(value) or 2, np.iinfo(dtype).max)
    return np.asarray(rng.integers(0, rows, shape, dtype))
