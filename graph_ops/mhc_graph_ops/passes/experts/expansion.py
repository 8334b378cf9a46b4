"""Turns every compact form of experts into the block form, for readers that know only standard operators."""

from __future__ import annotations

from pathlib import Path

import onnx
import onnx_ir as ir

from mhc_graph_ops.analysis import Shapes, infer_node
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.editing import remove_unused, replace_value
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_nodes, all_tensors
from mhc_graph_ops.io.loading import PathLike
from mhc_graph_ops.io.saving import require_free_disk, writing
from mhc_graph_ops.io.streaming import StreamedTensor, disk_bytes
from mhc_graph_ops.ops.nodes import label
from mhc_graph_ops.passes.experts import block_form, calls, loop_form, loop_functions, moe_form, qmoe_form
from mhc_graph_ops.passes.experts.layer import Layer, OtherFormError, add_weight, require
from mhc_graph_ops.passes.running import GraphPass

__all__ = ["expand_experts", "require_disk_for_experts"]

_READERS = {
    (qmoe_form.DOMAIN, "QMoE"): qmoe_form.read,
    (calls.DOMAIN, moe_form.NAME): moe_form.read,
    (calls.DOMAIN, loop_functions.HALF): loop_form.read,
    (calls.DOMAIN, loop_functions.FP8): loop_form.read,
}
_VERSIONS = {qmoe_form.DOMAIN: qmoe_form.VERSION, calls.DOMAIN: calls.VERSION}
_EXPANDED = ".expanded"
_CAST = ("", "Cast", "")
_OLDEST_RUNTIME_IR = 10  # the newest that onnxruntime 1.20 loads
_LAST_TYPE_OF_THAT_IR = ir.DataType.INT4


@GraphPass
def expand_experts(model: ir.Model) -> bool:
    """The weights get the model's type, and are read only on saving. A QMoE or MoE from another tool is left alone."""
    nodes = [node for node in model.graph.all_nodes() if _may_be_ours(node)]
    if not nodes:
        return False
    _annotate(model, nodes)
    names = Names(model)
    expanded = False
    for node in nodes:
        layer = _read(model, node)
        if layer is not None:
            _expand(model, node, layer, names)
            expanded = True
    if expanded:
        _drop_requirements(model)
    return expanded


def require_disk_for_experts(model: ir.Model, target: PathLike) -> None:
    """Refuses as `save` would, but says why the output is so much larger than the input."""
    tensors = list(all_tensors(model))
    expanded = [tensor for tensor in tensors if isinstance(tensor, StreamedTensor) and _EXPANDED in str(tensor.name)]
    if not expanded:
        return
    with writing(Path(target)):
        try:
            require_free_disk(Path(target), sum(map(disk_bytes, tensors)))
        except MhcError as error:
            raise MhcError(
                f"{error} The experts take {sum(map(disk_bytes, expanded)) / 2**30:,.1f} GiB of that, as standard "
                f"operators need them in {expanded[0].dtype.numpy().name}."
            ) from error


def _may_be_ours(node: ir.Node) -> bool:
    return node.domain == calls.DOMAIN or (node.domain, node.op_type) in _READERS


def _annotate(model: ir.Model, nodes: list[ir.Node]) -> None:
    """Restores the types and shapes around the nodes, if another tool has dropped them."""
    inputs = [value for node in nodes for value in node.inputs if value is not None]
    sources = filter(None, (value.producer() for value in inputs))
    values = [*inputs, *(value for source in sources for value in source.inputs if value is not None)]
    bare = [value for value in values if value.type is None or value.shape is None]
    if bare:
        shapes = Shapes(model)
        for value in bare:
            shapes.annotate(value)


def _read(model: ir.Model, node: ir.Node) -> Layer | None:
    try:
        require(
            (node.domain, node.op_type) in _READERS and model.opset_imports.get(node.domain) == _VERSIONS[node.domain]
        )
        layer = _READERS[node.domain, node.op_type](node)
        types = (ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.FLOAT)
        for value, dtype in zip(layer.routing, types, strict=True):
            require(value.dtype == dtype and value.shape is not None and len(value.shape) == 2)
    except OtherFormError:
        if node.domain != calls.DOMAIN:
            return None
        raise MhcError(
            f"{label(node)} is not a layer of experts as this release writes one, so it cannot be expanded. "
            "Upgrade mhc-onnx, or export the model again."
        ) from None
    return layer


def _expand(model: ir.Model, node: ir.Node, layer: Layer, names: Names) -> None:
    x, last = _without_casts(node, layer.routing.x)
    assert x.dtype is not None
    gate, up, down = (
        add_weight(model, names, projection.name + _EXPANDED, projection.pieces(x.dtype), x.dtype, projection.shape)
        for projection in (layer.gate, layer.up, layer.down)
    )
    build = Builder(node, names, infer=infer_node)
    result = block_form.write(build, layer.routing._replace(x=x), gate, up, down, layer.limit)
    replace_value(last.outputs[0], result)
    remove_unused([last.outputs[0]])


def _without_casts(node: ir.Node, x: ir.Value) -> tuple[ir.Value, ir.Node]:
    """The layer's input in the model's type, and the node that gives its result in that type."""
    widening = x.producer()
    readers = node.outputs[0].consumers()
    if widening is None or len(readers) != 1 or node.outputs[0].is_graph_output():
        return x, node
    (rounding,) = readers
    if widening.op_identifier() != _CAST or rounding.op_identifier() != _CAST:
        return x, node
    narrow = widening.inputs[0]
    if narrow is None or narrow.dtype not in loop_form.HALF_TYPES or rounding.attributes.get_int("to") != narrow.dtype:
        return x, node
    return narrow, rounding


def _drop_requirements(model: ir.Model) -> None:
    """Removes what only the compact forms needed, so that older runtimes load the model."""
    for key, function in list(model.functions.items()):
        if calls.is_experts_function(function):
            del model.functions[key]
    for domain in {calls.DOMAIN, qmoe_form.DOMAIN} - {node.domain for node in all_nodes(model)}:
        model.opset_imports.pop(domain, None)
    types = {tensor.dtype for tensor in all_tensors(model)}
    types.update(
        value.dtype for node in all_nodes(model) for value in (*node.inputs, *node.outputs) if value and value.dtype
    )
    if max(types) <= _LAST_TYPE_OF_THAT_IR:
        needed = onnx.helper.OP_SET_ID_VERSION_MAP.get(("ai.onnx", model.opset_imports[""]), model.ir_version)
        model.ir_version = min(model.ir_version, max(needed, _OLDEST_RUNTIME_IR))
