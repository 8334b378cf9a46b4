"""Writes the mHC nodes as our GE plugin needs them. After this, they may no longer follow their schema."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx
import onnx_ir as ir

from mhc_ascend.chips.sizes import sizes_of
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import attributes_of, mhc_nodes

__all__ = ["WriteVendorNodesPass"]

_ATC_DOMAIN = "ai.mhc.atc"
_TRAINING = "MhcPreSinkhornTraining"
_FIRST_IR_WITH_FUNCTIONS = 8

# The vendor's MhcPreSinkhorn with need_backward, up to its sixth output. Our plugin maps the node to that operator,
# and GE ignores this definition, which is there so that the copy runs on CPU.
_TRAINING_DEFINITION = """
<domain: "{domain}", opset_import: ["": {opset}, "ai.mhc": 1]>
{name} <hc_mult, num_iters, hc_eps, norm_eps> (x, phi, alpha, bias)
    => (h_in, h_post, h_res, h_pre, hc_before_norm, inv_rms) {{
    h_in, h_post, h_res = ai.mhc.MhcPreSinkhorn <
        hc_mult: int = @hc_mult, num_iters: int = @num_iters, hc_eps: float = @hc_eps, norm_eps: float = @norm_eps
    > (x, phi, alpha, bias)

    zero = Constant <value = int64[1] {{0}}> ()
    one = Constant <value = int64[1] {{1}}> ()
    last_axis = Constant <value = int64[1] {{2}}> ()
    width = Shape <start = 1> (phi)
    token_axes = Constant <value = int64[2] {{0, 0}}> ()
    row_shape = Concat <axis = 0> (token_axes, width)
    wide = Cast <to = 1> (x)
    rows = Reshape (wide, row_shape)
    columns = Transpose <perm = [1, 0]> (phi)
    hc_before_norm = MatMul (rows, columns)

    squares = Mul (rows, rows)
    total = ReduceSum (squares, last_axis)
    count = Cast <to = 1> (width)
    mean = Div (total, count)
    under_root = Constant <value_float: float = @norm_eps> ()
    guarded = Add (mean, under_root)
    rms = Sqrt (guarded)
    inv_rms = Reciprocal (rms)

    streams = Shape <start = 2> (h_post)
    pre_projection = Slice (hc_before_norm, zero, streams, last_axis)
    pre_alpha = Slice (alpha, zero, one)
    pre_bias = Slice (bias, zero, streams)
    normalised = Mul (pre_projection, inv_rms)
    scaled = Mul (normalised, pre_alpha)
    logits = Add (scaled, pre_bias)
    gates = Sigmoid (logits)
    least_gate = Constant <value_float: float = @hc_eps> ()
    h_pre = Add (gates, least_gate)
}}
"""


class WriteVendorNodesPass(ir.passes.InPlacePass):
    """Takes nodes whose x has rank 4. `flags` are attributes of the vendor's MhcPreSinkhorn that were asked for."""

    def __init__(self, flags: Mapping[str, bool]) -> None:
        self._flags = flags

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        names = Names(model)
        nodes = [node for node in mhc_nodes(model) if node.op_type != schema.POST.name]
        if any(node.op_type == schema.PRE.name for node in nodes):
            _define_training_node(model)
        for node in nodes:
            is_pre = node.op_type == schema.PRE.name
            written = _pre_from_training_outputs(node, Builder(node, names)) if is_pre else node
            _keep_every_digit(written)
            for name, flag in self._flags.items():
                written.attributes.add(ir.AttrInt64(name, int(flag)))
        return ir.passes.PassResult(model, modified=bool(nodes))


def _define_training_node(model: ir.Model) -> None:
    text = _TRAINING_DEFINITION.format(domain=_ATC_DOMAIN, name=_TRAINING, opset=model.opset_imports[""])
    function = ir.serde.deserialize_function(onnx.parser.parse_function(text))
    model.functions[function.identifier()] = function
    model.opset_imports[_ATC_DOMAIN] = schema.VERSION
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)


def _pre_from_training_outputs(node: ir.Node, build: Builder) -> ir.Node:
    """MhcPre's h_in and h_post are MhcPreSinkhorn's. Its logits are the last N*N of

    hc_before_norm * inv_rms * alpha[2] + bias
    """
    streams = sizes_of(node).streams
    assert streams is not None
    _, _, alpha, bias = node.inputs
    attributes = {**schema.PRE_SINKHORN.defaults, **attributes_of(node), "hc_mult": streams}
    training = ir.node(_TRAINING, node.inputs, attributes, domain=_ATC_DOMAIN, num_outputs=6, name=node.name)
    h_in, h_post, _, _, hc_before_norm, inv_rms = build.insert(training).outputs

    def logit_part(value: ir.Value | None, axis: int) -> ir.Value:
        bounds = (2 * streams, streams * (streams + 2), axis)
        return build.add("Slice", value, *map(build.integers, bounds))

    normalised = build.add("Mul", logit_part(hc_before_norm, axis=2), inv_rms)
    scaled = build.add("Mul", normalised, build.add("Gather", alpha, build.integers(2)))
    logits = build.add("Add", scaled, logit_part(bias, axis=0))
    build.replace_anchor([h_in, h_post, build.add("Reshape", logits, build.integers(0, 0, streams, streams))])
    return training


def _keep_every_digit(node: ir.Node) -> None:
    """GE hands the plugin a float rounded to six digits, but a list of floats whole."""
    for name, attribute in list(node.attributes.items()):
        number = attribute.value
        if attribute.type == ir.AttributeType.FLOAT and np.float32(f"{number:g}") != np.float32(number):
            node.attributes.add(ir.AttrFloat32s(name, [number]))
