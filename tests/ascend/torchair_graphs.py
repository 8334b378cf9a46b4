"""Prints, as JSON, the GE graphs that the real torchair builds of one block. torchair must be on the path.

Its three native modules need CANN, so they are replaced. Nothing is compiled for an NPU, or run. It changes torch as
it is imported, which is why this is a process of its own.
"""

import json
import sys
import tempfile
from unittest import mock

import numpy as np
import torch

from mhc_exporters.ops import cpu_kernels, npu_kernels
from support.torch_cases import random_block

CASES = {
    "fixed": {"shape": (2, 3, 4, 128)},
    "dynamic": {"shape": (5, 4, 128), "dynamic": True},
    "odd width": {"shape": (2, 3, 4, 136), "num_iters": 1},
    "few iterations": {"shape": (2, 3, 4, 128), "num_iters": 1},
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


if __name__ == "__main__":
    # CPU tensors stand in for those of an Atlas A2.
    npu_kernels.DEVICE_TYPE = "cpu"
    cpu_kernels.STREAM_TYPES = ()
    torch.cpu.get_device_name = lambda device: "Ascend910B3"
    modules = import_torchair()
    print("graphs:", json.dumps({name: graph_of(*modules, **case) for name, case in CASES.items()}))
