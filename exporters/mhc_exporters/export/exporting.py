"""torch.onnx.export, with every mHC site fused and a file that can be trusted."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

from mhc_exporters.export import optimizer
from mhc_exporters.export.bfloat16 import widen_invalid_bfloat16
from mhc_exporters.export.log_filters import quiet
from mhc_exporters.export.tracing import trace
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.fusion import Finding, fuse_model
from mhc_graph_ops.io import save, scratch_beside
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.definitions import MIN_OPSET
from mhc_graph_ops.ops.nodes import mhc_nodes
from mhc_graph_ops.passes.functions import attach_functions
from mhc_graph_ops.progress import progress
from mhc_graph_ops.runtime.session import Session

__all__ = ["DEFAULT_OPSET", "export", "finish"]

DEFAULT_OPSET = 18

# Of an output's largest value, by the narrowest type among the model's inputs, outputs and weights.
_VERIFY_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def export(
    model: torch.nn.Module | torch.export.ExportedProgram,
    args: Any,
    path: str | os.PathLike[str],
    *,
    fuse: bool = True,
    opset_version: int | None = DEFAULT_OPSET,
    dynamo: bool = True,
    optimize: bool = True,
    external_data: bool = False,
    export_params: bool = True,
    keep_initializers_as_inputs: bool = False,
    verify: bool = False,
    **options: Any,
) -> list[Finding]:
    """Exports `model` to `path`, with `ai.mhc` nodes for its mHC, however that is written. `model` is left as it was.

    Takes torch.onnx.export's options. These are new, or differ:

    Args:
        fuse: if False, mHC that is written in plain PyTorch stays as standard operators.
        optimize: applies to both exporters, and makes only changes that are exact.
        external_data: if False, the weights go in a data file only when they are too large for the .onnx.
        verify: runs the file on `args`, and writes nothing unless it agrees with PyTorch.

    Returns:
        A finding for each mHC node in the file, and for each site that was left alone, with the reason.
    """
    opset = DEFAULT_OPSET if opset_version is None else opset_version
    if opset < MIN_OPSET:
        raise MhcError(f"opset_version is {opset}, and the mHC definitions need {MIN_OPSET} or later.")
    if not isinstance(path, str | os.PathLike):
        raise MhcError(f"path is a {type(path).__name__}. Name the .onnx file to write.")
    if verify and not export_params:
        raise MhcError("A model without its weights cannot be verified. Leave out verify or export_params.")
    check = functools.partial(_verify, model, args, options.get("kwargs") or {}) if verify else None
    with scratch_beside(path) as scratch, quiet():
        options["keep_initializers_as_inputs"] = keep_initializers_as_inputs or not export_params
        graph = trace(model, args, scratch, opset_version=opset, dynamo=dynamo, route=fuse, **options)
        if options["keep_initializers_as_inputs"]:
            _expose_weights(graph, keep_values=export_params)
        findings = finish(graph, fuse=fuse, optimize=optimize)
        save(graph, path, external_data=external_data, verify=check)
    return findings


def finish(graph: ir.Model, *, fuse: bool = True, optimize: bool = True) -> list[Finding]:
    """Makes a traced graph ready to save."""
    optimizer.name_nodes(graph)
    findings = [Finding(node.op_type, "fused", node.name or "", "Written while tracing.") for node in mhc_nodes(graph)]
    if fuse:
        findings += fuse_model(graph)
    if mhc_nodes(graph):  # shape inference needs the import
        graph.opset_imports[schema.DOMAIN] = schema.VERSION
    if optimize:
        with progress("Optimising"):
            optimizer.optimize(graph)
    widen_invalid_bfloat16(graph)
    attach_functions(graph)
    return findings


def _expose_weights(graph: ir.Model, keep_values: bool) -> None:
    """Makes the weights inputs. That comes before fusion, which must not bake in a value that the user may replace."""
    weights = list(graph.graph.initializers.values())
    graph.graph.inputs.extend([weight for weight in weights if not weight.is_graph_input()])
    if not keep_values:
        graph.graph.initializers.clear()
        for weight in weights:
            weight.const_value = None


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


@torch.no_grad()
def _verify(model: Any, args: Any, kwargs: dict[str, Any], path: Path) -> None:
    module = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    args = (args,) if isinstance(args, torch.Tensor) else args
    inputs, session = _tensors((args, kwargs)), Session(path)
    if len(inputs) != len(session.get_inputs()):
        raise MhcError("verify needs an example tensor for each input of the graph, and none that the model ignores.")
    arrays = (ir.tensor(tensor.detach().cpu()).numpy() for tensor in inputs)
    results = session.run(None, {value.name: array for value, array in zip(session.get_inputs(), arrays, strict=True)})
    expected = _tensors(module(*args, **kwargs))
    tolerance = max(_VERIFY_TOLERANCES.get(tensor.dtype, 1e-4) for tensor in [*inputs, *expected, *module.parameters()])
    # A transformers model returns its cache too, which the graph does not.
    for value, result, tensor in zip(session.get_outputs(), results, expected, strict=False):
        wanted = tensor.cpu().double().numpy()
        bound = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        if result.shape != wanted.shape or not np.allclose(result.astype(np.float64), wanted, rtol=0, atol=bound):
            raise MhcError(
                f"Nothing was written: output '{value.name}' differs from PyTorch's by more than {tolerance} of its "
                "largest value. Call model.eval(), and look for Python state or randomness in forward."
            )
