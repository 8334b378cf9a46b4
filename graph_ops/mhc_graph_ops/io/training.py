"""Carrying a model's `training_info` from loading to saving, since onnx-ir has no place for it."""

from __future__ import annotations

import copy
from collections.abc import Iterable

import onnx
import onnx_ir as ir

from mhc_graph_ops.io.protos import bodies

__all__ = ["lost_training_values", "remember_training_info", "training_info"]

_INFO = "mhc.training_info"
_NEEDED = "mhc.training_needs"


def remember_training_info(model: ir.Model, proto: onnx.ModelProto) -> None:
    if not proto.training_info:
        return
    model.meta[_INFO] = copy.deepcopy(list(proto.training_info))
    model.meta[_NEEDED] = _names_in(proto.training_info) & _value_names(model)


def training_info(model: ir.Model) -> list[onnx.TrainingInfoProto]:
    return model.meta.get(_INFO, [])


def lost_training_values(model: ir.Model) -> list[str]:
    """The values that training reads or updates, and that an edit has since removed, such as a folded weight."""
    return sorted(model.meta[_NEEDED] - _value_names(model)) if _NEEDED in model.meta else []


def _names_in(infos: Iterable[onnx.TrainingInfoProto]) -> set[str]:
    holder = onnx.ModelProto(training_info=infos)
    names = {name for body in bodies(holder) for node in body.node for name in node.input}
    for info in holder.training_info:
        names.update(output.name for output in info.algorithm.output)
        for binding in (*info.initialization_binding, *info.update_binding):
            names.update((binding.key, binding.value))
    return names


def _value_names(model: ir.Model) -> set[str]:
    return set(ir.convenience.create_value_mapping(model.graph, include_subgraphs=False))
