"""Running the reference again, with some of its values replaced or with simulated rounding."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.compare.choices import Choice
from mhc_graph_ops.compare.rounding import add_rounding
from mhc_graph_ops.compare.subjects import Arrays, Subject, expose, run_by_name
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.editing import remove_unused
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.runtime.session import Session

__all__ = ["Rerun"]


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
            add_rounding(model, rounding, subject.precision, names)
        values = ir.convenience.create_value_mapping(model.graph, include_subgraphs=False)
        self._replaced = replaced
        self._input_names = {name: _replace(values[name], array, names) for name, array in replaced.items()}
        remove_unused([*old_outputs, *(values[name] for name in replaced)])
        self._session = Session(model, threads=subject.threads)

    def run(self, feeds: Mapping[str, np.ndarray], instead: Mapping[str, np.ndarray] | None = None) -> Arrays:
        """`instead` has other arrays for some of the replaced values."""
        arrays = {**self._replaced, **(instead or {})}
        return run_by_name(self._session, {**feeds, **{self._input_names[name]: arrays[name] for name in arrays}})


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
