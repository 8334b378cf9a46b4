"""The sizes of an mHC node, from whichever of its ports states them."""

from __future__ import annotations

import dataclasses
import math

import onnx_ir as ir

from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import attributes_of, shape_of, type_of

__all__ = ["Sizes", "sizes_of"]


@dataclasses.dataclass(frozen=True)
class Sizes:
    """None is a size that only a run would tell."""

    type: str | None
    rank: int | None  # of x
    streams: int | None
    width: int | None
    is_empty: bool


def sizes_of(node: ir.Node) -> Sizes:
    operator = schema.OPERATORS[node.op_type]
    known: dict[str, int] = {}
    types, is_empty = [], False
    for port, value in zip((*operator.inputs, *operator.outputs), (*node.inputs, *node.outputs), strict=True):
        types += [type_of(value)] if port.has_stream_type else []
        shape = shape_of(value)
        if shape is None:
            continue
        axes = port.layout.split(",")
        if axes[0] == "..." and len(shape) - len(axes) in (0, 1):
            known.setdefault("rank", len(shape) - len(axes) + 3)
            is_empty |= 0 in shape
        for axis, size in zip(reversed(axes), reversed(shape), strict=False):
            if isinstance(size, int):
                known.setdefault(axis, size)
    streams = known.get("N", attributes_of(node).get("hc_mult"))
    if streams is None and "M" in known:
        streams = math.isqrt(known["M"] + 1) - 1
    width = known.get("D", known["N*D"] // streams if streams and "N*D" in known else None)
    return Sizes(next(filter(None, types), None), known.get("rank"), streams, width, is_empty)
