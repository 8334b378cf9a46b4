"""`export(verify=True)`: the written file against PyTorch, on the example."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from mhc_exporters import compat
from mhc_graph_ops.compare import compare
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import load
from mhc_graph_ops.runtime.inputs import required_inputs

__all__ = ["verify"]


@torch.no_grad()
def verify(
    model: torch.nn.Module | torch.export.ExportedProgram, args: Any, kwargs: dict[str, Any], dynamo: bool, path: Path
) -> None:
    """Raises MhcError unless the file at `path` agrees with `model`. Neither the model nor the example is changed."""
    args = (args,) if isinstance(args, torch.Tensor) else tuple(args)
    if isinstance(model, torch.export.ExportedProgram):
        order = list(model.call_spec.in_spec.child(1).context)
        model = model.module()
    elif dynamo:
        order = list(kwargs)
    else:
        if args and isinstance(args[-1], dict) and not kwargs:  # the legacy exporter's own way to give keywords
            kwargs = args[-1]
            args = args[:-1]
        order = list(inspect.signature(model.forward).parameters) if kwargs else []
    # The graph's inputs come in that order, whatever the order of the user's keywords.
    kwargs = {name: kwargs[name] for name in order if name in kwargs} | kwargs

    graph = load(path)
    names = list(required_inputs(graph))
    inputs = _arrays((args, kwargs))
    if len(inputs) < len(names) and not dynamo:  # the legacy exporter makes inputs of numbers too, and of defaults
        arguments = inspect.signature(model.forward).bind(*args, **kwargs)
        arguments.apply_defaults()
        inputs = _arrays(compat.tree_map_only((bool, int, float), torch.tensor, list(arguments.arguments.values())))
    if len(inputs) != len(names):
        raise MhcError("verify needs an example tensor for each input of the graph, and none that the model ignores.")
    results = _run(model, args, kwargs)

    # A transformers model returns its cache too, which the graph does not.
    expected = dict(zip((str(value.name) for value in graph.graph.outputs), results, strict=False))
    report = compare(graph, against=expected, inputs=dict(zip(names, inputs, strict=True)))
    problems = [
        f"output '{output.name}' differs from PyTorch's: {output.problem}"
        for output in report.outputs
        if output.problem
    ]
    problems += [f"PyTorch returns nothing for output '{name}'" for name in report.missing]
    if not report.passed:
        raise MhcError(
            f"Nothing was written, as {problems[0] if problems else 'every output is empty'}. "
            "Call model.eval(), and look for Python state or randomness in forward."
        )


def _run(model: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> list[np.ndarray]:
    """A forward pass may write to its arguments, and in training mode a BatchNorm updates its buffers."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    args, kwargs = compat.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
    try:
        return [array.copy() for array in _arrays(model(*args, **kwargs))]
    finally:
        for buffer, saved in buffers:
            buffer.copy_(saved)


def _arrays(tree: Any) -> list[np.ndarray]:
    tensors = (leaf for leaf in compat.tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return [ir.tensor(tensor.detach().cpu()).numpy() for tensor in tensors]
