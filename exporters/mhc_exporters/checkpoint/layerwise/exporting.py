"""The whole way: account for the tensors, trace, assemble, write, check, and only then put the model in place."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from mhc_exporters.checkpoint.layerwise.assembling import assemble
from mhc_exporters.checkpoint.layerwise.check.checking import check_layers
from mhc_exporters.checkpoint.layerwise.compatibility import blaming_transformers, require_same_results
from mhc_exporters.checkpoint.layerwise.outline import Outline
from mhc_exporters.checkpoint.layerwise.tracing import trace_parts
from mhc_exporters.checkpoint.layerwise.weights import Weights
from mhc_exporters.checkpoint.report import CheckFailedError, ExportReport, failed_path
from mhc_exporters.checkpoint.source import Checkpoint
from mhc_exporters.families.adapt import family_of
from mhc_exporters.families.deepseek_v4 import DeepseekV4
from mhc_exporters.families.family import Family
from mhc_exporters.families.glm5_next import Glm5Next
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.fusion import Finding
from mhc_graph_ops.garbage_collection import collecting_rarely
from mhc_graph_ops.io.resumable import partial_output
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import mhc_nodes

__all__ = ["Layers", "export_layerwise", "outline_of"]

# As in a slice, None stands for the first layer or for the end.
Layers = tuple[int | None, int | None]

_FAMILIES: dict[str | None, Family] = {"deepseek_v4": DeepseekV4(), "glm5_next": Glm5Next()}


def outline_of(checkpoint: Checkpoint, layers: Layers | None = None) -> Outline | None:
    """None if the model is of no family that can be exported layer by layer."""
    model = checkpoint.outline()
    family = _FAMILIES.get(family_of(model))
    if family is None:
        return None
    _refuse_own_code(model)
    config = model.config.get_text_config()
    count = config.num_hidden_layers
    start, stop = layers or (None, None)
    chosen = range(start or 0, count if stop is None else stop)
    if not 0 <= chosen.start < chosen.stop <= count:
        raise MhcError(f"The model has no layers {chosen.start}:{chosen.stop}. Choose a stretch within 0:{count}.")
    for index in (chosen.start, chosen.stop):
        if index < count and family.selection_width(config, index) is not None:
            raise MhcError(f"Layer {index} shares the indexer of the layer before it. Cut the model at another layer.")
    attributes = {"hc_mult": config.hc_mult, "num_iters": config.hc_sinkhorn_iters, "hc_eps": config.hc_eps}
    schema.PRE_SINKHORN.check_attributes(attributes, f"The config of '{checkpoint.source}'")
    return Outline(model, family, getattr(torch, checkpoint.dtype), chosen)


def export_layerwise(checkpoint: Checkpoint, outline: Outline, path: Path, *, check: bool) -> ExportReport:
    seconds: dict[str, float] = {}
    with blaming_transformers():
        weights = Weights(checkpoint.shards, outline)
    require_same_results(outline)
    with partial_output(path) as output:
        output.require_room(weights.least_disk_bytes())
        with _timed(seconds, "tracing"), collecting_rarely():
            assembly = assemble(outline, trace_parts(outline, output.folder), weights)
        model = assembly.model
        with _timed(seconds, "writing"):
            output.write(model, assembly.parts, checkpoint.shards.opened)
        with _timed(seconds, "checking"):
            checks = check_layers(output.staged, outline, weights, output.notes) if check else []
        report = ExportReport(
            model_type=checkpoint.config.model_type,
            dtype=checkpoint.dtype,
            parameters=weights.parameters,
            dequantised=checkpoint.is_quantised,
            nodes=len(model.graph),
            sites=[Finding(node.op_type, "fused", node.name or "") for node in mhc_nodes(model)],
            checks=checks,
            unused=dict(weights.unused),
            seconds=seconds,
        )
        if not all(result.passed for result in checks):
            output.publish(model, failed_path(path))
            raise CheckFailedError(report, failed_path(path))
        output.publish(model, path)
    return report


def _refuse_own_code(model: Any) -> None:
    """One trace serves every layer of a kind, and the loop over the layers is ours, so both must be transformers'."""
    for module in model.modules():
        owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
        if "forward" in vars(module) or not owner.__module__.startswith(("torch.", "transformers.")):
            raise MhcError(
                f"The checkpoint's own code changes the forward of {type(module).__name__}, so it cannot be exported "
                "layer by layer. Export it from Python, with mhc_onnx.torch.export."
            )


@contextlib.contextmanager
def _timed(seconds: dict[str, float], phase: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[phase] = time.perf_counter() - start
