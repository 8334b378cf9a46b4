"""The passes that change the model's inputs, and tie its outputs to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from mhc_ascend.passes.findings import Findings
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import read_by
from mhc_graph_ops.passes.running import GraphPass

__all__ = ["FixInputSizesPass", "RenameInputsPass", "tie_constant_outputs"]


class FixInputSizesPass(ir.passes.InPlacePass):
    """Writes sizes on the inputs, so that later passes can see them. None leaves an axis as it is."""

    def __init__(self, sizes: Mapping[str, Sequence[int | None]]) -> None:
        self._sizes = sizes

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        for value in model.graph.inputs:
            if value.name in self._sizes:
                sizes = self._sizes[str(value.name)]
                declared = [None] * len(sizes) if value.shape is None else value.shape.dims
                value.shape = ir.Shape([size or dim for size, dim in zip(sizes, declared, strict=True)])
        return ir.passes.PassResult(model, modified=bool(self._sizes))


class RenameInputsPass(ir.passes.InPlacePass):
    """Renames the inputs that --input_shape cannot carry.

    ATC splits that option at semicolons, takes a tilde for a range, and trims each name.
    """

    def __init__(self, findings: Findings) -> None:
        self._renamed = findings.renamed_inputs

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        names = Names(model)
        for value in model.graph.inputs:
            name = value.name or ""
            carried = "".join(c if c.isprintable() and c not in ";~" else "_" for c in name).strip() or "input"
            if carried != name:
                value.name = self._renamed[name] = names.fresh(carried)
        return ir.passes.PassResult(model, modified=bool(self._renamed))


@GraphPass
def tie_constant_outputs(model: ir.Model) -> bool:
    """GE silently drops an output that depends on no input.

    So each of those passes through a Gather whose index, always 0, is computed from the first input.
    """
    graph = model.graph
    if not graph.inputs:
        return False
    dependent = set(graph.inputs)
    for node in graph:
        if not dependent.isdisjoint(read_by(node)):
            dependent.update(node.outputs)
    constant = [index for index, output in enumerate(graph.outputs) if output not in dependent]
    names = Names(model)
    for index in constant:
        graph.outputs[index] = _tied(graph.outputs[index], graph, names)
    return bool(constant)


def _tied(output: ir.Value, graph: ir.Graph, names: Names) -> ir.Value:
    tied = ir.val(output.name, shape=output.shape, type=output.type)
    output.name = names.fresh(f"{output.name}/constant")
    gather = ir.node("Gather", [None, None], {"axis": 0}, outputs=[tied])
    graph.append(gather)
    build = Builder(gather, names)
    size = build.add("Size", graph.inputs[0])
    gather.replace_input_with(0, build.add("Unsqueeze", output, build.integers(0)))
    gather.replace_input_with(1, build.add("Sub", size, size))
    return tied
