"""What an operation is, and the reader of a node that one is described from."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis.sizes import Size
from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.tensors import SymbolicTensor

__all__ = ["Kind", "Labels", "NodeReader", "Operation"]

Labels = Sequence[Hashable]
_T = TypeVar("_T")


class Kind(enum.Enum):
    RESHAPE = enum.auto()  # keeps the elements and their order
    REPEAT = enum.auto()
    VIEW = enum.auto()  # picks or reorders elements
    SUM = enum.auto()
    PRODUCT = enum.auto()
    OTHER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Operation:
    """What one node does to symbolic tensors. `run` takes a tensor for each of `operands`.

    `labels` name each operand's axes, then the result's, as in einsum. Without them, axes line up from the right.
    """

    kind: Kind
    operands: Sequence[ir.Value]
    run: Callable[..., SymbolicTensor]
    labels: Sequence[Labels] | None = None
    growth: float = 1.0  # of an exponential, the logarithm of its base


@dataclasses.dataclass(frozen=True)
class NodeReader:
    """Reads the inputs and attributes of the node that computes `result`."""

    facts: Facts
    node: ir.Node
    result: ir.Value

    @property
    def inputs(self) -> list[ir.Value]:
        return [value for value in self.node.inputs if value is not None]

    @property
    def shape(self) -> tuple[Size, ...]:
        """The first input's."""
        return self.facts.shape(self.inputs[0])

    def attribute(self, name: str, default: _T) -> _T:
        attribute = self.node.attributes.get(name)
        return default if attribute is None else attribute.value

    def flag(self, name: str, default: int = 0) -> bool:
        """Runtimes disagree about other values than 0 and 1."""
        if self.attribute(name, default) not in (0, 1):
            raise NoMatchError(f"has a {name} that is neither 0 nor 1")
        return bool(self.attribute(name, default))

    def axis(self, default: int) -> int:
        return range(len(self.shape))[self.attribute("axis", default)]

    def parameter(self, index: int) -> np.ndarray | None:
        """An optional input that must be a constant."""
        value = self.node.inputs[index] if index < len(self.node.inputs) else None
        if value is None:
            return None
        array = self.facts.constants.get(value) if self.facts.constants.is_constant(value) else None
        if array is None:
            raise NoMatchError(f"needs '{value.name}' to be a constant")
        return array
