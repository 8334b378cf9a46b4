"""torch.onnx.export, with every mHC site fused and a file that can be trusted."""

from __future__ import annotations

import functools
import os
from typing import Any

import onnx_ir as ir
import torch

from mhc_exporters.export import verifying
from mhc_exporters.export.finishing import finish
from mhc_exporters.export.log_filters import quiet
from mhc_exporters.export.tracing import trace
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.fusion import Finding
from mhc_graph_ops.io import save, scratch_beside
from mhc_graph_ops.ops.definitions import MIN_OPSET

__all__ = ["DEFAULT_OPSET", "export"]

DEFAULT_OPSET = 18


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
    check = functools.partial(verifying.verify, model, args, options.get("kwargs") or {}, dynamo) if verify else None
    with scratch_beside(path) as scratch, quiet():
        options["keep_initializers_as_inputs"] = keep_initializers_as_inputs or not export_params
        graph = trace(model, args, scratch, opset_version=opset, dynamo=dynamo, route=fuse, **options)
        if options["keep_initializers_as_inputs"]:
            _expose_weights(graph, keep_values=export_params)
        findings = finish(graph, fuse=fuse, optimize=optimize)
        save(graph, path, external_data=external_data, verify=check)
    return findings


def _expose_weights(graph: ir.Model, keep_values: bool) -> None:
    """Makes the weights inputs. That comes before fusion, which must not bake in a value that the user may replace."""
    weights = list(graph.graph.initializers.values())
    graph.graph.inputs.extend([weight for weight in weights if not weight.is_graph_input()])
    if not keep_values:
        graph.graph.initializers.clear()
        for weight in weights:
            weight.const_value = None
