"""Which of a standard node's inputs and outputs must have one type, as ONNX defines it."""

from __future__ import annotations

import functools
from typing import NamedTuple

import onnx_ir as ir
from onnx import defs

from mhc_ascend.passes.new_opsets import ATC_OPSET

__all__ = ["TypeRule", "is_defined", "ports_of"]


class TypeRule(NamedTuple):
    group: str | None  # such as "T", for ports that have one type; None where each may have its own, as in If
    only_type: ir.DataType | None  # if ONNX allows no other


def is_defined(node: ir.Node) -> bool:
    return node.domain == "" and defs.has(node.op_type, ATC_OPSET)


def ports_of(node: ir.Node) -> tuple[list[TypeRule], list[TypeRule]]:
    """A rule for each input, and one for each output. The last that ONNX declares stands for any more."""
    inputs, outputs = _declared(node.op_type)
    return _repeat_last(inputs, len(node.inputs)), _repeat_last(outputs, len(node.outputs))


def _repeat_last(rules: list[TypeRule], count: int) -> list[TypeRule]:
    return [*rules, *(rules[-1:] or [TypeRule(None, None)]) * count][:count]


@functools.cache
def _declared(op_type: str) -> tuple[list[TypeRule], list[TypeRule]]:
    definition = defs.get_schema(op_type, ATC_OPSET)
    return list(map(_rule, definition.inputs)), list(map(_rule, definition.outputs))


def _rule(port: defs.OpSchema.FormalParameter) -> TypeRule:
    only_type = None
    if port.types in ({"tensor(bool)"}, {"tensor(int64)"}):
        only_type = ir.DataType.BOOL if "tensor(bool)" in port.types else ir.DataType.INT64
    return TypeRule(port.type_str if port.is_homogeneous else None, only_type)
