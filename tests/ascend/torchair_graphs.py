"""Prints, as JSON, the GE graphs that the real torchair builds of our operators. torchair must be on the path.

Its three native modules need CANN, so they are replaced. Nothing is compiled for an NPU, or run. It changes torch as
it is imported, which is why this is a process of its own.
"""

import json
import sys
import tempfile
from unittest import mock

import numpy as np
import torch

from mhc_exporters.ops import cpu_eager, cpu_kernels, npu_kernels
from mhc_graph_ops.ops import schema
from support import stand_in_vendor
from support.torch_cases import FUNCTIONS, as_list, random_block, random_tensors

CASES = {
    "fixed": {"shape": (2, 3, 4, 128)},
    "dynamic": {"shape": (5, 4, 128), "dynamic": True},
    "odd width": {"shape": (2, 3, 4, 136), "num_iters": 1},
    "few iterations": {"shape": (2, 3, 4, 128), "num_iters": 1},
}
CASES_WITH_THE_PACKAGE = {
    "train pre_sinkhorn": (schema.PRE_SINKHORN, True),
    "train premix": (schema.PRE_SINKHORN_PREMIX, True),
    "train post": (schema.POST, True),
    "premix": (schema.PRE_SINKHORN_PREMIX, False),
    "pre": (schema.PRE, False),
}


class NativeGraph:
    """It would load and run a graph, which an export never asks for."""

    def __init__(self, name):
        self.name = name


def import_torchair():
    native = mock.MagicMock(TorchNpuGraphBase=NativeGraph)
    for name in ("_torchair", "_npu_graph_executor", "_npu_utils"):
        sys.modules[f"torchair.core.{name}"] = native
    import torchair

    return torchair, native


def integers_of(node):
    """Those of a constant shape."""
    if node.type != "Const" or list(node.attr["value"].t.desc.shape.dim) != [4]:
        return None
    data = node.attr["value"].t.data
    return np.frombuffer(data, f"i{len(data) // 4}").tolist()


def describe(node):
    attributes = {name: value for name, value in node.attr.items() if not name.startswith("_")}
    return {
        "name": node.name,
        "type": node.type,
        "inputs": dict(zip((port.name for port in node.input_desc), node.input, strict=False)),
        "outputs": len(node.output_desc),
        "shape": list(node.output_desc[0].shape.dim) if node.type == "Data" else None,
        "integers": integers_of(node),
        "attributes": {
            name: getattr(value, kind)
            for name, value in attributes.items()
            if (kind := value.WhichOneof("value")) in ("i", "f", "b")
        },
    }


def graph_of(torchair, native, shape, dynamic=False, **attributes):
    from torchair._ge_concrete_graph.ge_ir_pb2 import ModelDef

    block = random_block(shape[-1], hc_eps=2**-10, norm_eps=2**-20, **attributes)
    block.sublayer.bfloat16()
    native.export.reset_mock()
    with tempfile.TemporaryDirectory() as folder:
        torchair.dynamo_export(torch.randn(shape).bfloat16(), model=block, export_path=folder, dynamic=dynamic)
    (graph,) = ModelDef.FromString(native.export.call_args.args[0]).graph
    return [describe(node) for node in graph.op]


def compiled_graphs_of(torchair, operator, training):
    """The forward graph, and the backward one in training. PyTorch and the stand-ins then run in their place."""
    from torchair._ge_concrete_graph.fx2ge_converter import GeConcreteGraph

    config = torchair.CompilerConfig()
    config.debug.run_eagerly = True
    attributes = {"hc_eps": 2**-10, "norm_eps": 2**-20} if operator.defaults else {}
    inputs = [tensor.requires_grad_(training) for tensor in random_tensors(operator, (2, 3, 4, 128), torch.bfloat16)]
    function = torch.compile(FUNCTIONS[operator], backend=torchair.get_npu_backend(compiler_config=config))
    last_step = GeConcreteGraph.optimize_graph_without_runtime
    with mock.patch.object(GeConcreteGraph, last_step.__name__, autospec=True, side_effect=last_step) as spy:
        results = as_list(function(*inputs, **attributes))
        if training:
            sum(result.sum() for result in results).backward()
    return [[describe(node) for node in call.args[0].graph.op] for call in spy.call_args_list]


if __name__ == "__main__":
    # CPU tensors stand in for those of an Atlas A2.
    npu_kernels.DEVICE_TYPE = "cpu"
    cpu_kernels.STREAM_TYPES = ()
    cpu_eager.PLAIN_TYPES = ()
    torch.cpu.get_device_name = lambda device: "Ascend910B3"
    modules = import_torchair()
    graphs = {name: graph_of(*modules, **case) for name, case in CASES.items()}
    npu_kernels._function.cache_clear()
    with stand_in_vendor.installed():
        for name, case in CASES_WITH_THE_PACKAGE.items():
            graphs[name] = compiled_graphs_of(modules[0], *case)
    print("graphs:", json.dumps(graphs))
