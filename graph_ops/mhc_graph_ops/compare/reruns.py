"""Running the reference again, with some of its values replaced or with simulated rounding."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import ml_dtypes
import numpy as np
import onnx_ir as ir

from mhc_graph_ops.analysis import Shapes
from mhc_graph_ops.compare.choices import Choice
from mhc_graph_ops.compare.precision import MOVING_OPERATORS
from mhc_graph_ops.compare.subjects import Arrays, Subject, expose, run_by_name
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.editing import remove_unused
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import read_by
from mhc_graph_ops.ops import schema
from mhc_graph_ops.passes.widening import NARROW_TYPES
from mhc_graph_ops.runtime.session import Session

__all__ = ["Rerun"]

# Equal(x, ReduceMax(x)) must stay true, so what only picks a value is left exact.
_EXACT_OPERATORS = MOVING_OPERATORS | {"Abs", "Clip", "Max", "MaxPool", "Min", "Neg", "Pad", "Relu", "TopK"}
_EXACT_OPERATORS |= {"Ceil", "Floor", "ReduceMax", "ReduceMin", "Round", "ScatterElements", "ScatterND", "Sign"}
# float32 sums in another order differ by more than one rounding.
_FLOAT32_NOISE = 2.0**-21


class Rerun:
    """A session that returns the values named in `wanted`.

    Whatever reads a value in `replaced` gets the array given there, while the value itself is still computed and can
    be wanted. With `rounding`, a type's name, each run moves every result at random by about one rounding.
    """

    def __init__(
        self,
        subject: Subject,
        wanted: Collection[str],
        replaced: Mapping[str, np.ndarray],
        rounding: str | None = None,
    ) -> None:
        model = subject.model.clone()
        old_outputs = list(model.graph.outputs)
        model.graph.outputs.clear()
        expose(model, wanted)
        names = Names(model)
        if rounding is not None:
            _add_rounding(model, rounding, subject.precision, names)
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        self._replacements = {_replace(values[name], array, names): array for name, array in replaced.items()}
        remove_unused([*old_outputs, *(values[name] for name in replaced)])
        self._session = Session(model, threads=subject.threads)

    def run(self, feeds: Mapping[str, np.ndarray]) -> Arrays:
        return run_by_name(self._session, {**feeds, **self._replacements})


def _replace(value: ir.Value, array: np.ndarray, names: Names) -> str:
    """Gives the readers of `value` a new input, and returns its name."""
    assert value.graph is not None
    name = names.fresh(f"{value.name}/replaced")
    replacement = ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape)
    value.graph.inputs.append(replacement)
    _redirect(value.uses(), replacement)
    node = value.producer()
    if node is not None and node.op_identifier() == ("", "TopK", "") and value is node.outputs[1]:
        build = Builder(node, names)
        picked = build.add("GatherElements", node.inputs[0], replacement, axis=Choice(node).axis)
        _redirect(node.outputs[0].uses(), picked)
    return name


def _redirect(uses: Iterable[tuple[ir.Node, int]], value: ir.Value) -> None:
    for node, index in list(uses):
        node.replace_input_with(index, value)


def _add_rounding(model: ir.Model, dtype: str, own_dtype: str, names: Names) -> None:
    """A model that is as narrow as `dtype` itself shows which of its values are rounded. In another, all may be."""
    types = Shapes(model)
    spread = _FLOAT32_NOISE if dtype == "float32" else float(ml_dtypes.finfo(np.dtype(dtype)).eps) / 2
    only_narrow = dtype == own_dtype != "float32"
    # A graph's inputs and weights have no producer, and get their noise before the first node.
    next_nodes: dict[ir.Node | None, ir.Node] = dict(zip([None, *model.graph], model.graph, strict=False))
    for seed, value in enumerate(_rounded_values(model, types)):
        value_type = types.dtype(value)
        if value_type is None or not value_type.is_floating_point() or value_type.itemsize < 2:
            continue
        if value.uses() and (value_type in NARROW_TYPES or not only_narrow or value.is_initializer()):
            build = Builder(next_nodes[value.producer()], names, prefix=f"{value.name}/rounded")
            _add_noise(build, value, value_type, spread, seed)


def _rounded_values(model: ir.Model, types: Shapes) -> list[ir.Value]:
    """The activations that arithmetic makes, and the weights of our nodes.

    What follows from positions and masks alone is spared. Rotary angles are float32 in any model, and rounded to 16
    bits they would excuse almost any error.
    """
    inputs = [value for value in model.graph.inputs if not value.is_initializer() and "mask" not in str(value.name)]
    rounded = [value for value in inputs if value.dtype is not None and value.dtype.is_floating_point()]
    activations = set(rounded)
    for node in model.graph:
        table = node.inputs[0] if node.op_type == "Gather" else None
        is_embedding = table is not None and table.is_initializer() and table.shape is not None and len(table.shape) > 1
        if node.op_type in ("Shape", "Size") or not (is_embedding or activations.intersection(read_by(node))):
            continue
        activations.update(node.outputs)
        is_widening = node.op_type == "Cast" and types.dtype(node.outputs[0]) not in NARROW_TYPES
        if is_embedding or not (is_widening or node.op_type in _EXACT_OPERATORS):
            rounded += [value for value in node.outputs if value.name]
        if node.domain == schema.DOMAIN:
            rounded += [value for value in node.inputs if value is not None and value.is_initializer()]
    return list(dict.fromkeys(rounded))


def _add_noise(build: Builder, value: ir.Value, dtype: ir.DataType, spread: float, seed: int) -> None:
    """For the value's readers. A graph's output is left as it is, since one rounding is within any tolerance."""
    uses = list(value.uses())
    wide = build.add("Cast", value, to=int(ir.DataType.FLOAT))
    factors = build.add("RandomUniformLike", wide, low=1 - spread, high=1 + spread, seed=float(seed))
    # A mask may be the lowest number of its type, which must not overflow.
    limit = build.scalar(min(dtype.max, ir.DataType.FLOAT.max) / 2, ir.DataType.FLOAT)
    is_moderate = build.add("Less", build.add("Abs", wide), limit)
    noisy = build.add("Where", is_moderate, build.add("Mul", wide, factors), wide)
    _redirect(uses, build.add("Cast", noisy, to=int(dtype)))
