"""The one definition of the `ai.mhc` operators: names, ports, attributes, shape and type rules."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from mhc_graph_ops.errors import MhcError

__all__ = [
    "DOMAIN",
    "MAX_ITERS",
    "MAX_STREAMS",
    "OPERATORS",
    "POST",
    "PRE",
    "PRE_SINKHORN",
    "PRE_SINKHORN_PREMIX",
    "STREAM_TYPES",
    "VERSION",
    "Operator",
    "Port",
    "format_shape",
]

DOMAIN = "ai.mhc"
VERSION = 1
STREAM_TYPES = ("float32", "float16", "bfloat16")
MAX_STREAMS = 16
MAX_ITERS = 1000

# Each size is an int, or any other object for one that is only known at run time.
Shape = Sequence[Any]


def format_shape(shape: Shape | None) -> str:
    return "[?]" if shape is None else "[" + ",".join("?" if str(size) == "None" else str(size) for size in shape) + "]"


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output. `...` stands for x's token axes, (T) or (B,S); M is N*N + 2*N."""

    name: str
    layout: str
    has_stream_type: bool = False  # otherwise float32

    def shape(self, x_shape: Shape) -> list[Any]:
        """This port's shape beside an x of `x_shape`; None for a size that cannot be told."""
        *tokens, n, d = x_shape
        sizes = {"...": tokens, "N": [n], "D": [d], "3": [3]}
        if isinstance(n, int):
            sizes |= {"N*N": [n * n], "M": [n * (n + 2)], "N*D": [n * d if isinstance(d, int) else None]}
        return [size for axis in self.layout.split(",") for size in sizes.get(axis, [None])]


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    name: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    defaults: Mapping[str, int | float]

    def check_attributes(self, attributes: Mapping[str, int | float], where: str) -> None:
        for name, value in attributes.items():
            if name in _INTEGER_LIMITS and not 1 <= value <= _INTEGER_LIMITS[name]:
                raise MhcError(f"{where}: {name} is {value}; it must be from 1 to {_INTEGER_LIMITS[name]}.")
            if not 0 <= value < math.inf:
                raise MhcError(f"{where}: {name} is {value}; it must be finite and not negative.")

    def check_types(self, types: Sequence[str | None], where: str) -> None:
        """Checks the inputs' element types, named as in NumPy; None is unknown."""
        if types[0] not in (*STREAM_TYPES, None):
            raise MhcError(f"{where}: x is {types[0]}; cast it to one of {', '.join(STREAM_TYPES)}.")
        for port, got in zip(self.inputs, types, strict=True):
            needed = types[0] if port.has_stream_type else "float32"
            if None not in (got, needed) and got != needed:
                raise MhcError(f"{where}: {port.name} is {got}; cast it to {needed}.")

    def check_shapes(self, shapes: Sequence[Shape | None], attributes: Mapping[str, int | float], where: str) -> None:
        """Checks the inputs' shapes as far as they are known."""
        x = shapes[0]
        if x is None:
            return
        if len(x) not in (3, 4):
            raise MhcError(f"{where}: x has shape {format_shape(x)}; it must be [T,N,D] or [B,S,N,D].")
        n = x[-2]
        if isinstance(n, int) and not 1 <= n <= MAX_STREAMS:
            raise MhcError(f"{where}: x of shape {format_shape(x)} has {n} streams; N must be from 1 to {MAX_STREAMS}.")
        if isinstance(n, int) and attributes.get("hc_mult", n) != n:
            raise MhcError(
                f"{where}: hc_mult is {attributes['hc_mult']} but x of shape {format_shape(x)} has {n} streams; "
                "the two must be equal."
            )
        for port, got in zip(self.inputs, shapes, strict=True):
            needed = port.shape(x)
            if got is not None and _conflict(got, needed):
                raise MhcError(
                    f"{where}: {port.name} has shape {format_shape(got)}; beside x of shape {format_shape(x)} "
                    f"it must be {format_shape(needed)}."
                )


def _conflict(got: Shape, needed: Shape) -> bool:
    if len(got) != len(needed):
        return True
    return any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(got, needed, strict=True))


_INTEGER_LIMITS = {"hc_mult": MAX_STREAMS, "num_iters": MAX_ITERS}
_EPSILONS = {"hc_eps": 1e-6, "norm_eps": 1e-6}

_X = Port("x", "...,N,D", has_stream_type=True)
_PRE_INPUTS = (_X, Port("phi", "M,N*D"), Port("alpha", "3"), Port("bias", "M"))
_H_IN = Port("h_in", "...,D", has_stream_type=True)
_H_POST = Port("h_post", "...,N")
_SQUARE_H_RES = Port("h_res", "...,N,N")

PRE_SINKHORN = Operator(
    "MhcPreSinkhorn",
    _PRE_INPUTS,
    (_H_IN, _H_POST, Port("h_res", "...,N*N")),
    {"hc_mult": 4, "num_iters": 20, **_EPSILONS},
)
PRE_SINKHORN_PREMIX = Operator(
    "MhcPreSinkhornPremix",
    (*_PRE_INPUTS, Port("premix", "...,N")),
    (*PRE_SINKHORN.outputs, Port("h_pre", "...,N")),
    PRE_SINKHORN.defaults,
)
PRE = Operator("MhcPre", _PRE_INPUTS, (_H_IN, _H_POST, _SQUARE_H_RES), _EPSILONS)
POST = Operator(
    "MhcPost",
    (_X, _SQUARE_H_RES, Port("h_out", "...,D", has_stream_type=True), _H_POST),
    (Port("y", "...,N,D", has_stream_type=True),),
    {},
)

OPERATORS = {operator.name: operator for operator in (PRE_SINKHORN, PRE_SINKHORN_PREMIX, PRE, POST)}
