"""Runs two models on the same inputs, or one model beside saved outputs, and reports how they differ."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.compare.differences import DEFAULT_TOLERANCES, Difference, Tolerance, measure
from mhc_graph_ops.compare.divergence import Divergence, Observation, SiteErrors, trace_sites
from mhc_graph_ops.compare.saved_outputs import check_exists, read_saved_outputs
from mhc_graph_ops.compare.sites import Port, Site, counterparts, find_sites
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.traversal import all_nodes
from mhc_graph_ops.io import ModelSource, PathLike, load
from mhc_graph_ops.io.stages import Stages, is_staged, read_stages
from mhc_graph_ops.io.tensor_files import is_float
from mhc_graph_ops.ops.nodes import attributes_of, type_of
from mhc_graph_ops.ops.schema import DOMAIN
from mhc_graph_ops.passes.functions import inline_functions
from mhc_graph_ops.passes.splitting import join_stages
from mhc_graph_ops.passes.widening import NARROW_TYPES
from mhc_graph_ops.progress import progress
from mhc_graph_ops.runtime.inputs import Inputs, InputShapes, make_inputs, read_inputs, required_inputs
from mhc_graph_ops.runtime.session import Session

__all__ = ["Comparison", "compare"]

Arrays = dict[str, np.ndarray]

# On a model that was joined from stages, those stages. They are what runs.
_STAGES = "mhc.stages"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """`passed` goes by the outputs alone: some were compared, none is out of tolerance, and none is `missing`."""

    passed: bool
    outputs: list[Difference]
    skipped: list[str]  # outputs that only one side has, or that are not numeric
    generated: list[str]  # inputs
    axes: dict[str, int]
    missing: list[str]  # those of `skipped` that the reference computed, and the other side lacks
    files: dict[str, Path] = dataclasses.field(default_factory=dict)  # the file that each saved output was read from
    sites: list[SiteErrors] = dataclasses.field(default_factory=list)  # empty unless the models' sites correspond
    divergence: Divergence | None = None
    site_tolerance: float | None = None  # as a share of the largest value; None with `atol` or `rtol`


def compare(
    a: ModelSource,
    b: ModelSource | None = None,
    *,
    against: PathLike | None = None,
    inputs: Mapping[str, np.ndarray] | PathLike | Sequence[PathLike] = (),
    input_shapes: InputShapes | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    seed: int = 0,
    threads: int | None = None,
) -> Comparison:
    """Compares model `a`, the reference, with model `b` or with the outputs saved in `against`.

    `inputs` are arrays by name, or files as the command takes them; the others are generated. A model may be a
    folder of stages, which all run in this process.
    """
    if (b is None) == (against is None):
        raise MhcError("Give either a second model or the saved outputs to compare against, and not both.")
    models = [_load(source) for source in (a, b) if source is not None]
    tolerance = Tolerance(max(DEFAULT_TOLERANCES[_narrowest_type(model)] for model in models), atol, rtol)
    files = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    given = files if isinstance(files, Mapping) else read_inputs(models[0], map(str, files))
    feeds = make_inputs(models[0], given, input_shapes, seed)
    if against is None:
        return _compare_models(models, feeds, tolerance, seed, threads)
    check_exists(against)
    names = _output_names(models[0])
    ours = _run(models[0], feeds.arrays, [], threads)
    theirs, files_read = read_saved_outputs(against, ours)
    return dataclasses.replace(_judge(names, ours, theirs, feeds, tolerance), files=files_read)


def _load(source: ModelSource) -> ir.Model:
    if is_staged(source):
        stages = read_stages(source)
        model = join_stages(stages)
        model.meta[_STAGES] = stages
        return model
    model = load(source)
    inline_functions(model)  # so that the sites inside them can be watched
    return model


def _narrowest_type(model: ir.Model) -> str:
    computed = (value for node in all_nodes(model) for value in node.outputs)
    types = {type_of(value) for value in (*required_inputs(model).values(), *computed)}
    # A file need not declare the types of its inner values, so those are also read off its weights and casts.
    for node in all_nodes(model):
        if node.op_identifier() == ("", "Cast", "") and (to := node.attributes.get_int("to")) in NARROW_TYPES:
            types.add(ir.DataType(to).numpy().name)
        elif node.op_type != "Cast" and node.domain == "":
            tensors = (ir.convenience.get_const_tensor(value) for value in node.inputs if value is not None)
            types.update(
                tensor.dtype.numpy().name for tensor in tensors if tensor is not None and tensor.dtype in NARROW_TYPES
            )
    return next((name for name in DEFAULT_TOLERANCES if name in types), "float32")


def _output_names(model: ir.Model) -> list[str]:
    return [value.name or "" for value in model.graph.outputs]


def _run(model: ir.Model, feeds: Arrays, watched: Iterable[ir.Value], threads: int | None) -> Arrays:
    """The model's outputs and its `watched` values, as far as they are numeric tensors."""
    for value in watched:
        if not value.is_graph_output():
            model.graph.outputs.append(value)
    names = _output_names(model)
    with progress("Running"):
        source = _returning(model.meta[_STAGES], names) if _STAGES in model.meta else model
        results = zip(names, Session(source, threads=threads, distributed=False).run(None, feeds), strict=True)
    return {name: array for name, array in results if isinstance(array, np.ndarray) and not array.dtype.hasobject}


def _returning(stages: Stages, names: list[str]) -> Stages:
    """The stages with `names` as their outputs. Each new one comes from the first stage that has the value."""
    models = stages.load()
    missing = set(names).difference(*map(_output_names, models))
    for model in models:
        for name, value in ir.convenience.create_value_mapping(model.graph, include_subgraphs=False).items():
            if name in missing:
                missing.remove(name)
                model.graph.outputs.append(value)
    return Stages(stages.inputs, names, models)


def _judge(names: Sequence[str], ours: Arrays, theirs: Arrays, feeds: Inputs, tolerance: Tolerance) -> Comparison:
    shared = [name for name in names if name in ours and name in theirs]
    outputs = [measure(name, ours[name], theirs[name], tolerance) for name in shared]
    skipped = [name for name in names if name not in shared]
    missing = [name for name in skipped if name in ours and ours[name].size]
    passed = any(output.compared for output in outputs) and not any(output.problem for output in outputs)
    return Comparison(passed and not missing, outputs, skipped, feeds.generated, feeds.axes, missing)


def _compare_models(
    models: list[ir.Model], feeds: Inputs, tolerance: Tolerance, seed: int, threads: int | None
) -> Comparison:
    arrays, feeds = _share_inputs(feeds, models[1], seed)
    names = [_output_names(model) for model in models]
    # The model with more sites leads, and the other one is searched for their counterparts.
    lead = int(len(find_sites(models[1])) > len(find_sites(models[0])))
    sites = find_sites(models[lead])
    matches = counterparts(sites, models[1 - lead]) or []
    watched = {lead: [site.values for site in sites] if matches else [], 1 - lead: matches}
    drift = _drift_tolerance(models, matches, tolerance)
    results = [
        _run(model, arrays[side], (value for ports in watched[side] for value in ports.values()), threads)
        for side, model in enumerate(models)
    ]
    outputs = [{name: results[side][name] for name in names[side] if name in results[side]} for side in (0, 1)]
    if len(names[0]) == len(names[1]) == 1:  # there is no doubt about the pair, whatever the exporter called them
        outputs[1] = dict(zip(names[0], outputs[1].values(), strict=False))
        names[1] = names[0]
    report = _judge(list(dict.fromkeys(names[0] + names[1])), outputs[0], outputs[1], feeds, tolerance)
    if not matches:
        return report
    pairs = zip(sites, matches, strict=True)
    rows, first = trace_sites([_observe(site, results[lead], match, results[1 - lead]) for site, match in pairs], drift)
    site_tolerance = drift.share if drift.is_default else None
    return dataclasses.replace(report, sites=rows, divergence=first, site_tolerance=site_tolerance)


def _share_inputs(feeds: Inputs, other: ir.Model, seed: int) -> tuple[list[Arrays], Inputs]:
    """Each model's feeds, and an account of both. Where their types differ, both get the rounded values."""
    taken = {value.name for value in other.graph.inputs}
    shared = {name: array for name, array in feeds.arrays.items() if name in taken}
    if feeds.arrays and not shared:
        raise MhcError(
            f"The models share no input: one takes {', '.join(feeds.arrays)} and the other "
            f"{', '.join(required_inputs(other))}. Export them with the same input names."
        )
    theirs = make_inputs(other, shared, seed=seed)
    rounded = {name: theirs.arrays[name].astype(array.dtype) for name, array in shared.items() if is_float(array.dtype)}
    both = Inputs(feeds.arrays, feeds.generated + theirs.generated, theirs.axes | feeds.axes)
    return [feeds.arrays | rounded, theirs.arrays], both


def _drift_tolerance(models: list[ir.Model], matches: list[dict[Port, ir.Value]], tolerance: Tolerance) -> Tolerance:
    """Two fused models of one type run the same kernels, so not even 16-bit rounding may part them."""
    both_fused = any(port[1] == "h_post" for match in matches for port in match)
    if both_fused and _narrowest_type(models[0]) == _narrowest_type(models[1]):
        return dataclasses.replace(tolerance, share=DEFAULT_TOLERANCES["float32"])
    return tolerance


def _observe(site: Site, our_run: Arrays, match: Mapping[Port, ir.Value], their_run: Arrays) -> Observation:
    ours = {port: our_run[value.name or ""] for port, value in site.values.items()}
    found = {port: their_run.get(value.name or "") for port, value in match.items() if port in ours}
    theirs = {
        port: array.reshape(ours[port].shape)
        for port, array in found.items()
        if array is not None and array.size == ours[port].size and is_float(array.dtype)
    }
    node = match["pre", "h_post"].producer() if ("pre", "h_post") in match else None
    return Observation(site, ours, theirs, attributes_of(node) if node and node.domain == DOMAIN else {})
