"""Enlarging an example along its dynamic axes.

A tracer takes a size that is 1 in the example to be 1 always, without a word. Here that is not only a batch of one:
any text shorter than 129 tokens gives DeepSeek-V4 a single compressed entry.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from mhc_exporters.families.adapt import family_of
from mhc_exporters.families.indexing import steps

__all__ = ["stretch_example"]


def stretch_example(model: nn.Module, args: Any, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The `args` and `kwargs` to trace with, given torch.onnx.export's `options`. Other models keep their own."""
    kwargs = dict(options.get("kwargs") or {})
    modules = [module for module in model.modules() if family_of(module)]
    if not modules:
        return args, kwargs
    args = (args,) if isinstance(args, Tensor) else tuple(args)
    if args and isinstance(args[-1], dict) and not kwargs:  # the older way to give keywords
        args, kwargs = args[:-1], args[-1]
    group = max(getattr(module, "compress_rate", getattr(module, "index_kpool", 1)) for module in modules)

    names = list(inspect.signature(model.forward).parameters)
    keys: list[int | str] = [*range(len(args)), *sorted(kwargs, key=lambda key: [*names, key].index(key))]
    values = {key: args[key] if isinstance(key, int) else kwargs[key] for key in keys}
    for key, axes in _dynamic_axes(values, names, options).items():
        for axis, dim in axes.items():
            values[key] = _stretch(values[key], axis, dim, group)
    return tuple(values[index] for index in range(len(args))), {key: values[key] for key in kwargs}


def _dynamic_axes(values: dict[Any, Any], names: list[str], options: Mapping[str, Any]) -> dict[Any, dict[int, Any]]:
    """What the options say of each axis of each tensor among `values`, the arguments by position or keyword."""
    tensors = [key for key, value in values.items() if isinstance(value, Tensor)]
    shapes = options.get("dynamic_shapes")
    if isinstance(shapes, Mapping):
        by_position = {index: shapes.get(name) for index, name in enumerate(names)}
        specs = by_position | dict(shapes)
    elif isinstance(shapes, tuple | list):
        specs = dict(zip(values, shapes, strict=False))
    else:
        by_name = options.get("dynamic_axes") or {}
        listed = zip(tensors, (by_name.get(name, ()) for name in options.get("input_names") or ()), strict=False)
        specs = {key: dict.fromkeys(axes, Dim.DYNAMIC) for key, axes in listed}
    found = {key: specs.get(key) or {} for key in tensors}
    return {key: spec if isinstance(spec, dict) else dict(enumerate(spec)) for key, spec in found.items()}


def _stretch(tensor: Tensor, axis: int, dim: Any, group: int) -> Tensor:
    size = tensor.shape[axis]
    if size == 0 or dim is None or isinstance(dim, int) or dim is Dim.STATIC or (dim is Dim.AUTO and axis > 1):
        return tensor
    # Adding the same to each axis keeps those that were equal so, and those that differed apart.
    wanted = max(size, 2) if axis == 0 else size + group
    limit = getattr(dim, "max", None) or wanted
    with torch.no_grad():
        return tensor.index_select(axis, steps(int(min(wanted, limit)), tensor) % size)
