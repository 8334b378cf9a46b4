"""The input shapes that a model is compiled for: fixed sizes, ranges such as 1~8, or -1 for any size."""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from mhc_graph_ops.analysis.binding import bind_axes
from mhc_graph_ops.errors import MhcError

__all__ = ["ANY_SIZE", "InputShapes", "format_shapes", "named_range_shape", "resolve_shapes"]

ANY_SIZE = "-1"

InputShapes = Mapping[str, Sequence[str]]

_SIZE = re.compile(r"-1|[1-9]\d{0,17}|(\d{1,18})~([1-9]\d{0,17})", re.ASCII)


def named_range_shape(text: str) -> tuple[str, list[str]]:
    """Parses NAME:[1,1~8,-1], for argparse."""
    match = re.fullmatch(r"(.+):\[([^\[\]]*)\]", text, re.DOTALL)
    sizes = [size.strip() for size in match[2].split(",")] if match and match[2].strip() else []
    parsed = [_SIZE.fullmatch(size) for size in sizes]
    if match is None or any(size is None or (size[1] and int(size[1]) > int(size[2])) for size in parsed):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not of the form NAME:[1,128]; a size is 1 or more, a range such as 1~8, or -1"
        )
    return match[1], sizes


def resolve_shapes(model: ir.Model, given: InputShapes) -> list[list[str]]:
    """Each input's shape, in order. An axis not given follows a given one of the same name, or takes any size."""
    inputs = {value.name: value for value in model.graph.inputs if not value.is_initializer()}
    axes: dict[str, str] = {}
    for name, sizes in given.items():
        if name not in inputs:
            raise MhcError(f"The model has no input '{name}'. Its inputs are: {', '.join(map(str, inputs))}.")
        bind_axes(inputs[name], sizes, axes)
    shapes = []
    for value in inputs.values():
        if value.name in given:
            shapes.append(list(given[str(value.name)]))
        elif value.shape is None:
            raise MhcError(f"Input '{value.name}' has no declared shape. Give one with --input-shapes.")
        else:
            shapes.append([str(dim) if isinstance(dim, int) else axes.get(str(dim), ANY_SIZE) for dim in value.shape])
    return shapes


def format_shapes(shapes: Mapping[str, Sequence[object]]) -> str:
    """As ATC and ais_bench take them."""
    return ";".join(f"{name}:{','.join(map(str, sizes))}" for name, sizes in shapes.items())
