"""Running either of torch.onnx.export's exporters, for a graph that no optimiser has touched yet."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from mhc_exporters import compat
from mhc_exporters.families.adapt import exportable, family_of
from mhc_exporters.families.delta_rule import expand_delta_rules
from mhc_exporters.families.example_lengths import stretch_example
from mhc_exporters.ops import registration  # noqa: F401 (a saved ExportedProgram may name them)
from mhc_exporters.vendor.interception import vendor_operators_as_ours
from mhc_exporters.vendor.merging import merge_pre_nodes
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.garbage_collection import collecting_rarely
from mhc_graph_ops.progress import progress

__all__ = ["trace"]


def trace(
    model: Any, args: Any, scratch: Path, *, opset_version: int, dynamo: bool, route: bool, **options: Any
) -> ir.Model:
    """The model's graph. Its weights may stay in the folder `scratch`. `route` allows direct_sites.py's shortcut."""
    dynamo = dynamo or isinstance(model, torch.export.ExportedProgram)
    if not dynamo and not compat.has_legacy_exporter():
        raise MhcError(f"torch {torch.__version__} no longer has the legacy exporter. Leave out dynamo=False.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(_own_errors_first())
        stack.enter_context(progress("Tracing"))
        stack.enter_context(collecting_rarely())
        stack.enter_context(vendor_operators_as_ours())
        if isinstance(model, torch.nn.Module):
            args, options["kwargs"] = stretch_example(model, args, options)
            stack.enter_context(_keeping_modes(model))
            stack.enter_context(exportable(model, dynamo=dynamo, route=route and dynamo))
        options |= {"opset_version": opset_version}
        graph = _with_dynamo(model, args, options) if dynamo else _with_torchscript(model, args, scratch, options)
    if graph.opset_imports.get("", opset_version) != opset_version:
        raise MhcError(
            f"torch could not write this model at opset {opset_version}, and gave {graph.opset_imports['']}. "
            "Ask for that opset, or pass dynamo=False."
        )
    graph.opset_imports[""] = opset_version
    expand_delta_rules(graph)
    merge_pre_nodes(graph)
    return graph


def _with_dynamo(model: Any, args: Any, options: dict[str, Any]) -> ir.Model:
    options.setdefault("verbose", False)
    program = torch.onnx.export(model, args, optimize=False, **options)
    assert program is not None
    return program.model


def _with_torchscript(model: Any, args: Any, scratch: Path, options: dict[str, Any]) -> ir.Model:
    if family_of(model):
        model = _GivenArguments(model, args, options.pop("kwargs", None) or {})
        args = tuple(model.tensors.values())
    path = scratch / "traced.onnx"
    if options.get("keep_initializers_as_inputs"):  # folding would rename and transpose weights that the user will feed
        options["do_constant_folding"] = False
    torch.onnx.export(model, args, str(path), dynamo=False, **options)
    return ir.load(path)  # past 2 GB, the weights are in files beside it


class _GivenArguments(torch.nn.Module):
    """The legacy exporter passes every default by position, which transformers' decorators reject."""

    def __init__(self, model: torch.nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        names = list(inspect.signature(model.forward).parameters)
        self.given = dict(zip(names, args, strict=False)) | {name: kwargs[name] for name in names if name in kwargs}
        self.given |= kwargs
        self.tensors = {name: value for name, value in self.given.items() if _holds_tensors(value)}

    def forward(self, *tensors: Any) -> Any:
        return self.model(**self.given | dict(zip(self.tensors, tensors, strict=True)))


def _holds_tensors(value: Any) -> bool:
    return compat.tree_any(torch.is_tensor, value)


@contextlib.contextmanager
def _keeping_modes(model: torch.nn.Module) -> Iterator[None]:
    """The legacy exporter leaves every submodule in the root's mode."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def _own_errors_first() -> Iterator[None]:
    """Dynamo wraps what the model raises in a page of advice on reporting bugs to PyTorch."""
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, MhcError):
            cause = cause.__cause__
        if cause is None:
            raise
        raise cause from None
