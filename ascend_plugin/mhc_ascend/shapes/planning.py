"""What ATC is told about each file's input shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from mhc_ascend.shapes.settling import GivenShapes, SettledShapes, settle_shapes
from mhc_ascend.shapes.size_range import ANY_SIZE, SizeRange
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.runtime.fixed_length import FixedLength
from mhc_graph_ops.runtime.inputs import required_inputs

__all__ = ["ShapePlan", "plan_shapes"]


@dataclasses.dataclass(frozen=True)
class ShapePlan:
    shapes: SettledShapes  # of every input
    stated: list[str]  # the inputs that ATC's --input_shape names
    gears: list[list[int]]  # each has a size for every axis that takes any size, in order

    def stated_shapes(self, renamed: Mapping[str, str]) -> SettledShapes:
        return {renamed.get(name, name): self.shapes[name] for name in self.stated}

    def in_gear(self, index: int) -> SettledShapes:
        sizes = (SizeRange(size, size) for size in self.gears[index])
        return {
            name: [next(sizes) if size == ANY_SIZE else size for size in shape] for name, shape in self.shapes.items()
        }


def plan_shapes(models: Sequence[ir.Model], given: GivenShapes, gears: str | None) -> list[ShapePlan]:
    """A plan for one model, or for each of its stages. `gears` is the user's value for ATC's --dynamic_dims."""
    _require_shapes(given)
    length = FixedLength.read(models[0].metadata_props)
    if length is not None and (given or gears is not None):
        raise MhcError("A fixed `max_length` settles every shape. Leave out `input_shapes`, and any gears.")
    if gears is not None and len(models) > 1:
        raise MhcError("One list of gears cannot serve stages with different inputs. Give `max_length`, or ranges.")
    inputs = [required_inputs(model) for model in models]
    # An input with a default becomes a constant, so a shape for it settles nothing.
    defaults = {value.name for model in models for value in model.graph.inputs if value.is_initializer()}
    given = {name: sizes for name, sizes in given.items() if name not in defaults}
    shapes = settle_shapes({name: value for own in inputs for name, value in own.items()}, given)
    plans = []
    for own in inputs:
        own_shapes = {name: shapes[name] for name in own}
        open_inputs = [name for name, value in own.items() if value.shape is None or not value.shape.is_static()]
        open_axes = sum(shape.count(ANY_SIZE) for shape in own_shapes.values())
        if length is None:
            plans.append(ShapePlan(own_shapes, list(own) if open_inputs else [], _parse_gears(gears, open_axes)))
        else:
            # pyACL selects a gear by the sizes of all stated inputs, and has room for 128: too few to state caches.
            own_gears = [[size] * open_axes for size in length.step_sizes] if open_axes else []
            plans.append(ShapePlan(own_shapes, open_inputs, own_gears))
    return plans


def _require_shapes(given: GivenShapes) -> None:
    def is_list(sizes: object) -> bool:
        return isinstance(sizes, Collection) and not isinstance(sizes, str)

    if not isinstance(given, Mapping) or not all(map(is_list, given.values())):
        raise MhcError(f"`input_shapes` is {given!r}. Give a list of sizes for each name, such as {{'x': [1, '1~8']}}.")


def _parse_gears(text: str | None, open_axes: int) -> list[list[int]]:
    gears = [] if text is None else [gear.split(",") for gear in text.strip("; ").split(";")]
    for gear in gears:
        if len(gear) != open_axes or not all(size.strip().isdecimal() for size in gear):
            raise MhcError(
                f"The gear '{','.join(gear)}' must be {open_axes} numbers, one for each axis that takes any size. "
                "Correct it, or fix more axes with `input_shapes`."
            )
    return [list(map(int, gear)) for gear in gears]
