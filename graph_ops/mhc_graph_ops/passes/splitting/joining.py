"""Puts stages together again, for the commands that look at a model as a whole."""

from __future__ import annotations

import onnx_ir as ir

from mhc_graph_ops.io import ModelSource, load
from mhc_graph_ops.io.stages import Stages, check_wiring, is_staged, read_stages

__all__ = ["join_stages", "load_whole"]


def load_whole(source: ModelSource, repair: ir.passes.PassBase | None = None) -> ir.Model:
    """As `load`, but a folder of stages will do too."""
    return join_stages(read_stages(source)) if is_staged(source) else load(source, repair)


def join_stages(stages: Stages) -> ir.Model:
    """Values keep their names, and what several stages repeat is there once."""
    models = stages.load()
    inputs = [[value.name or "" for value in model.graph.inputs] for model in models]
    outputs = [[value.name or "" for value in model.graph.outputs] for model in models]
    check_wiring(stages, inputs, outputs)
    whole = models[0]
    known = {value.name: value for value in _values(whole.graph)}
    for model in models[1:]:
        _move_into(whole.graph, model.graph, known)
        whole.functions.update(model.functions)
        whole.opset_imports.update(model.opset_imports)
    whole.graph.inputs.clear()
    whole.graph.inputs.extend(known[name] for name in stages.inputs)
    whole.graph.outputs.clear()
    whole.graph.outputs.extend(known[name] for name in stages.outputs)
    return whole


def _values(graph: ir.Graph) -> list[ir.Value]:
    results = (value for node in graph for value in node.outputs if value.name)
    return list(dict.fromkeys([*graph.inputs, *graph.initializers.values(), *results]))


def _move_into(whole: ir.Graph, stage: ir.Graph, known: dict[str | None, ir.Value]) -> None:
    values = _values(stage)
    weights = list(stage.initializers.values())
    nodes = list(stage)
    stage.inputs.clear()
    stage.outputs.clear()
    stage.initializers.clear()
    stage.remove(nodes)
    for value in values:
        if known.setdefault(value.name, value) is not value:
            value.replace_all_uses_with(known[value.name])
    for value in weights:
        if known[value.name] is value:
            whole.register_initializer(value)
    for node in nodes:
        if any(known.get(value.name) is value for value in node.outputs):
            whole.append(node)
        else:
            node.resize_inputs(0)  # a repeat, which must not stay on as a reader
