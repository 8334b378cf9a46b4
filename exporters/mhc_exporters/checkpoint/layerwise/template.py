"""A traced graph in which the weights are still inputs, so that it serves every layer of its kind.

The optimiser therefore never sees a weight, and can neither read a large one nor bake in one layer's values.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn

from mhc_exporters.export.exporting import DEFAULT_OPSET
from mhc_exporters.export.finishing import finish
from mhc_exporters.export.tracing import trace
from mhc_graph_ops.graph.editing import remove_unused
from mhc_graph_ops.graph.traversal import all_nodes

__all__ = ["Axes", "Template", "WeightUse", "trace_template"]

# The names of a tensor's dynamic axes.
Axes = dict[int, str]

_SYMBOL = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")
# A larger weight stays narrow in the file, and is cast when the model runs.
_MOST_VALUES_TO_CAST = 2**22


@dataclasses.dataclass(frozen=True)
class WeightUse:
    """Some rows of a weight are read in `dtype`, and then put through `edits`, such as ("Transpose", (1, 0))."""

    name: str  # within the traced module
    dtype: ir.DataType
    shape: tuple[int, ...]  # of those rows
    first_row: int = 0
    edits: tuple[tuple[str, tuple[int, ...]], ...] = ()


@dataclasses.dataclass(frozen=True)
class Template:
    model: ir.Model
    inputs: dict[str, ir.Value]
    outputs: dict[str, ir.Value]
    weights: dict[ir.Value, WeightUse]


def trace_template(
    traced: nn.Module,
    example: dict[str, Tensor],
    input_axes: Mapping[str, Axes],
    output_names: list[str],
    scratch: Path,
) -> Template:
    """`traced` takes and returns tensors by name."""
    dynamic = {name: dict.fromkeys(input_axes[name], torch.export.Dim.DYNAMIC) for name in example}
    options = {"kwargs": {"inputs": example}, "dynamic_shapes": {"inputs": dynamic}}
    model = trace(traced, (), scratch, opset_version=DEFAULT_OPSET, dynamo=True, route=True, **options)
    graph = model.graph
    inputs = dict(zip(example, graph.inputs, strict=True))
    weights = {}
    for name in traced.state_dict():
        if name in graph.initializers:
            weight = graph.initializers.pop(name)
            weight.const_value = None
            graph.inputs.append(weight)
            assert weight.dtype is not None and weight.shape is not None
            weights[weight] = WeightUse(name, weight.dtype, weight.shape.numpy())
    finish(model)
    _fold_edits(graph, weights)
    _name_sizes(model, {value: input_axes[name] for name, value in inputs.items()})
    outputs = dict(zip(output_names, graph.outputs, strict=True))
    return Template(model, inputs, outputs, {value: use for value, use in weights.items() if value.uses()})


def _fold_edits(graph: ir.Graph, weights: dict[ir.Value, WeightUse]) -> None:
    """Has each weight written as it is used. onnxruntime would otherwise keep a transposed copy in private memory."""
    for node in list(graph):
        source = node.inputs[0] if node.inputs else None
        result = node.outputs[0]
        use = _after(node, weights[source]) if source is not None and source in weights else None
        if use is None:
            continue
        folded = ir.val(f"{result.name}/folded", shape=result.shape, type=result.type)
        weights[folded] = use
        graph.inputs.append(folded)
        result.replace_all_uses_with(folded)
        remove_unused([result])


def _after(node: ir.Node, use: WeightUse) -> WeightUse | None:
    """What `node` makes of a weight, if that can be written to the file instead."""
    result = node.outputs[0].shape
    if node.domain != "" or result is None or not result.is_static():
        return None
    shape = result.numpy()
    if node.op_type == "Slice" and not use.edits:
        start, _, *axis_and_step = (_integers(value) for value in node.inputs[1:])
        if not start or start[0] < 0 or axis_and_step not in ([[0]], [[0], [1]]):
            return None
        return dataclasses.replace(use, shape=shape, first_row=use.first_row + start[0])
    if node.op_type == "Transpose":
        edit = ("Transpose", tuple(node.attributes.get_ints("perm", range(len(shape))[::-1])))
    elif node.op_type in ("Reshape", "Squeeze", "Unsqueeze"):
        edit = ("Reshape", shape)
    elif node.op_type == "Cast" and math.prod(shape) <= _MOST_VALUES_TO_CAST:
        edit = ("Cast", (node.attributes["to"].as_int(),))
    else:
        return None
    return dataclasses.replace(use, edits=(*use.edits, edit))


def _integers(value: ir.Value | None) -> list[int] | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy().tolist()


def _name_sizes(model: ir.Model, inputs: Mapping[ir.Value, Axes]) -> None:
    """Puts our names in place of the tracer's. A size that they do not settle gets no name.

    Runtimes take sizes of one name to be equal, and "unk__0" means another size in each template.
    """
    names = {
        str(value.shape[axis]): name for value, axes in inputs.items() if value.shape for axis, name in axes.items()
    }

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int):
            return size
        if size.value is None or not names.keys() >= set(_SYMBOL.findall(size.value)):
            return None
        return _SYMBOL.sub(lambda symbol: names[symbol[0]], size.value)

    for value in (*inputs, *(value for node in all_nodes(model) for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(map(renamed, value.shape))
