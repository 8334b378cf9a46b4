"""Our nodes as models, and any model as a call through onnxruntime that copies and allocates no input or output."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from unittest import mock

import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from torch import Tensor

from harness.timing import CORES
from harness.workloads import Workload
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import make_node
from mhc_onnx import Session, get_library_path

Call = Callable[[], Sequence[Tensor]]

TYPES = {torch.float32: ir.DataType.FLOAT, torch.float16: ir.DataType.FLOAT16, torch.bfloat16: ir.DataType.BFLOAT16}


def bind(
    model: onnx.ModelProto,
    feeds: Sequence[Tensor],
    outputs: Sequence[Tensor],
    threads: int = 1,
    library: str | None = None,
) -> Call:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if threads == 2:  # onnxruntime counts cores from 1
        options.add_session_config_entry("session.intra_op_thread_affinities", str(CORES[0] + 1))
    options.register_custom_ops_library(library or get_library_path())
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for attach, values, tensors in (
        (binding.bind_input, session.get_inputs(), feeds),
        (binding.bind_output, session.get_outputs(), outputs),
    ):
        for value, tensor in zip(values, tensors, strict=True):
            attach(value.name, "cpu", 0, TYPES[tensor.dtype].value, list(tensor.shape), tensor.data_ptr())

    def call(_kept_alive: object = feeds) -> Sequence[Tensor]:
        session.run_with_iobinding(binding)
        return outputs

    return call


def declare(name: str, tensor: Tensor) -> ir.Value:
    return ir.val(name, TYPES[tensor.dtype], ir.Shape(tensor.shape))


def model_of(inputs: Sequence[ir.Value], nodes: Sequence[ir.Node]) -> onnx.ModelProto:
    """Its outputs are the last node's."""
    constants = {value: None for node in nodes for value in node.inputs if value and value.const_value is not None}
    opsets = {"": 18} | {node.domain: 1 for node in nodes if node.domain}
    graph = ir.Graph(
        inputs, nodes[-1].outputs, nodes=nodes, initializers=list(constants), opset_imports=opsets, name="g"
    )
    return ir.to_proto(ir.Model(graph, ir_version=10))


def _constant(name: str, tensor: Tensor) -> ir.Value:
    return ir.val(name, const_value=ir.tensor(tensor.numpy()))


def _one_node(workload: Workload, feeds: Sequence[Tensor]) -> onnx.ModelProto:
    values = [
        (declare if index < len(feeds) else _constant)(port.name, tensor)
        for index, (port, tensor) in enumerate(zip(workload.operator.inputs, workload.inputs, strict=True))
    ]
    node = make_node(workload.operator, values, {"hc_mult": workload.streams}, "site")
    return model_of(values[: len(feeds)], [node])


def ours(
    workload: Workload,
    threads: int = 1,
    isa: str | None = None,
    feed_phi: bool = False,
    library: str | None = None,
    outputs: Sequence[Tensor] = (),
) -> Call:
    """One node, checked against float64."""
    feeds = workload.inputs if feed_phi else workload.feeds
    outputs = [output.zero_() for output in outputs] or workload.empty_outputs()
    with mock.patch.dict(os.environ, {"MHC_ONNX_ISA": isa} if isa else {}):
        call = bind(_one_node(workload, feeds), feeds, outputs, threads, library)
    workload.check("ours", call())
    return call


def through_session(workload: Workload) -> Call:
    """The same node through `Session.run`, which takes arrays and makes new ones."""
    session = Session(_one_node(workload, workload.feeds), threads=1)
    ports = zip(workload.operator.inputs, workload.feeds, strict=False)
    call = functools.partial(session.run, None, {port.name: ir.tensor(feed).numpy() for port, feed in ports})
    workload.check("Session.run", [output.astype("float32") for output in call()])
    return call


def post_then_pre(pre: Workload) -> Call:
    """The two nodes that lie between one sublayer and the next."""
    post = dataclasses.replace(pre, operator=schema.POST)
    inputs = [declare(port.name, feed) for port, feed in zip(schema.POST.inputs, post.feeds, strict=True)]
    write = make_node(schema.POST, inputs, {}, "post")
    weights = [_constant(f"weight{i}", weight) for i, weight in enumerate(pre.weights())]
    read = make_node(schema.PRE_SINKHORN, [write.outputs[0], *weights], {"hc_mult": pre.streams}, "pre")
    call = bind(model_of(inputs, [write, read]), post.feeds, pre.empty_outputs())
    apart = dataclasses.replace(pre)
    apart.inputs[0].copy_(ours(post)()[0])
    apart.check("the pair", call())
    return call


def chain(pre: Workload, pairs: int, threads: int = 1) -> Call:
    """Pre and Post in turn, each pair with its own phi, and h_in standing in for the sublayer's output."""
    n, (x,) = pre.streams, pre.feeds
    first = streams = declare("x", x)
    square = _constant("square", torch.tensor([0, n, n]))
    nodes = []
    for index in range(pairs):
        phi, alpha, bias = pre.weights(index)
        bias[n : 2 * n] -= 4  # or the streams would overflow
        weights = [_constant(f"weight{index}.{i}", weight) for i, weight in enumerate((phi, alpha, bias))]
        read = make_node(schema.PRE_SINKHORN, [streams, *weights], {"hc_mult": n}, f"pre{index}")
        h_in, h_post, h_res = read.outputs
        reshape = ir.node("Reshape", [h_res, square])
        write = make_node(schema.POST, [streams, reshape.outputs[0], h_in, h_post], {}, f"post{index}")
        nodes += [read, reshape, write]
        streams = write.outputs[0]
    call = bind(model_of([first], nodes), [x], [torch.zeros_like(x)], threads)
    if not call()[0].isfinite().all():
        raise AssertionError("the chain overflowed")
    return call
