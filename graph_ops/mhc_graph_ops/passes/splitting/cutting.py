"""Cuts a fused model into stages, each a model of its own."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedFunctionsPass

from mhc_graph_ops.analysis import Shapes
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import mhc_nodes
from mhc_graph_ops.passes.functions import attach_functions, inline_functions
from mhc_graph_ops.passes.splitting.balancing import Part, balance, fewest_stages
from mhc_graph_ops.passes.splitting.segments import Segments, span

__all__ = ["Stage", "split_model"]


@dataclasses.dataclass(frozen=True)
class Stage:
    model: ir.Model
    sites: range
    received: list[str]  # the inputs that earlier stages write


def split_model(model: ir.Model, *, count: int | None = None, max_bytes: int | None = None) -> list[Stage]:
    """`count` stages, or else the fewest with at most `max_bytes` of weights each. They share `model`'s tensors."""
    if any(node.graph is not model.graph for node in mhc_nodes(model)):
        inline_functions(model)  # a site inside a function cannot be cut from its neighbours
    attach_functions(model)
    segments = Segments(model)
    if not any(node.domain == schema.DOMAIN and node.op_type == schema.POST.name for node in segments.nodes):
        raise MhcError(
            "The model has no MhcPost node outside loops and branches, so there is nowhere to cut it. Fuse it first."
        )
    _annotate_carried(model, segments)
    bounds = _possible_bounds(segments)
    parts = _weigh(segments, bounds)
    if count is None:
        assert max_bytes is not None
        _check_fit(parts, bounds, max_bytes)
        count = fewest_stages(parts, max_bytes)
    _check_count(count, len(parts), segments)
    chosen = [*(bounds[index] for index in balance(parts, count)), segments.count]
    return [_extract(model, segments, range(start, stop)) for start, stop in itertools.pairwise(chosen)]


def _is_declarable(value: ir.Value) -> bool:
    """onnx.checker wants a type and a rank for every input and output."""
    return isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.UNDEFINED and value.shape is not None


def _annotate_carried(model: ir.Model, segments: Segments) -> None:
    """Inference takes longer than all the rest, so it runs only if the file's own shapes will not do."""
    carried = [value for value, _, _ in segments.carried()]
    streams = [node.outputs[0] for node in segments.nodes if node.domain == schema.DOMAIN]
    # Inputs are often made dynamic after the shapes were written. A stage would enforce the old sizes.
    may_be_stale = not all(map(_is_static, model.graph.inputs)) and any(map(_is_static, streams))
    if all(map(_is_declarable, carried)) and not may_be_stale:
        return
    shapes = Shapes(model)
    for value in carried:
        if not value.is_graph_output():
            shapes.annotate(value)


def _is_static(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def _possible_bounds(segments: Segments) -> list[int]:
    """The segments at which a stage can start, then the number of segments."""
    blocked: set[int] = set()
    for value, written, last_read in segments.carried():
        if not _is_declarable(value):
            blocked.update(range(written + 1, last_read + 1))
    return [bound for bound in range(segments.count + 1) if bound not in blocked]


def _weigh(segments: Segments, bounds: Sequence[int]) -> list[Part]:
    sizes = {}
    needed_by: dict[int, int] = collections.defaultdict(int)
    for tensor, needing in segments.tensors():
        sizes[id(tensor)] = tensor.nbytes
        needed_by[id(tensor)] |= needing
    # Weights that the same segments need always go together, and so count as one.
    groups: collections.Counter[int] = collections.Counter()
    for key, needing in needed_by.items():
        groups[needing] += sizes[key]
    spans = itertools.starmap(span, itertools.pairwise(bounds))
    return [{needing: size for needing, size in groups.items() if needing & part} for part in spans]


def _check_fit(parts: Sequence[Part], bounds: Sequence[int], max_bytes: int) -> None:
    sizes = [sum(part.values()) for part in parts]
    if max(sizes) > max_bytes:
        raise MhcError(
            f"The stage with site {bounds[sizes.index(max(sizes))]} cannot have less than {max(sizes):,} bytes of "
            f"weights, and the limit is {max_bytes:,}. Allow at least that size."
        )


def _check_count(count: int, most: int, segments: Segments) -> None:
    if count <= most:
        return
    undeclared = [value.name for value, _, _ in segments.carried() if not _is_declarable(value)]
    reason = "it is cut only between one mHC site and the next"
    if undeclared:
        reason += f", and only where all that passes is a tensor of known type and rank, which '{undeclared[0]}' is not"
    raise MhcError(f"The number of stages is {count}, and this model allows at most {most}: {reason}. Ask for fewer.")


def _extract(model: ir.Model, segments: Segments, sites: range) -> Stage:
    graph = model.graph
    ours = span(sites.start, sites.stop)

    def is_read(value: ir.Value) -> bool:
        return bool(segments.of_value.get(value, 0) & ours)

    received = []
    sent = []
    for value, written, last_read in segments.carried():
        if written < sites.start and is_read(value):
            received.append(value)
        elif written in sites and last_read >= sites.stop:
            sent.append(value)
    returned = [value for value in graph.outputs if segments.of_output[value] & ours]
    view = ir.GraphView(
        [*received, *filter(is_read, graph.inputs)],
        list(dict.fromkeys(sent + returned)),
        nodes=[node for node in segments.nodes if segments.of_node[node] & ours],
        initializers=list(filter(is_read, graph.initializers.values())),
        doc_string=graph.doc_string,
        opset_imports=graph.opset_imports,
        name=graph.name,
        metadata_props=graph.metadata_props,
    )
    stage = ir.Model(
        view.clone(),
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        functions=list(model.functions.values()),
        metadata_props=dict(model.metadata_props),
    )
    RemoveUnusedFunctionsPass()(stage)
    return Stage(stage, sites, [value.name or "" for value in received])
