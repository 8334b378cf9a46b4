"""For the Ascend tests: small models, the unpacked torch_npu wheel, and a folder laid out like a CANN toolkit."""

import os
import sys
from pathlib import Path

import numpy as np
import onnx

from mhc_graph_ops.ops import schema
from support.cli import mhc_onnx_command
from support.operators import one_node_model, random_inputs
from support.toolchain import unavailable

STAND_IN = Path(__file__).parents[1] / "ascend" / "stand_in"
A2 = "Ascend910B3"


def torch_npu_package():
    """The folder `torch_npu` of the wheel, which is unpacked but never installed."""
    wheel = os.environ.get("MHC_TORCH_NPU_WHEEL")
    if not wheel:
        unavailable("MHC_TORCH_NPU_WHEEL names no unpacked torch_npu wheel")
    return Path(wheel) / "torch_npu"


def lay_out_stand_in_toolkit(home):
    """Has the stand-in atc and register.h, but neither GE's own headers nor a usable library."""
    for folder in ("bin", "include", "lib64"):
        (home / folder).mkdir(parents=True)
    (home / "bin/atc").write_text(f"#!{sys.executable} -IS\n" + (STAND_IN / "stand_in_atc.py").read_text())
    (home / "bin/atc").chmod(0o755)
    (home / "include/register").symlink_to(STAND_IN / "register")
    (home / "lib64/libregister.so").touch()
    return home


def site(operator=schema.PRE_SINKHORN, x_shape=(1, 2, 4, 128), dtype=np.float16, **attributes):
    return one_node_model(operator, random_inputs(operator, x_shape, dtype), **attributes)


def saved(model, folder, name="model.onnx", **options):
    onnx.save(model, folder / name, **options)
    return folder / name


def ascend(command, *arguments, soc=A2):
    return mhc_onnx_command("ascend", command, "--soc", soc, *arguments)


def atc_copy(model, folder, *options, soc=A2):
    """Runs `ascend prepare`, and returns the proto that it wrote."""
    result = ascend("prepare", saved(model, folder), folder / "atc.onnx", *options, soc=soc)
    assert result.status == 0, result
    return onnx.load(folder / "atc.onnx")


def every_node(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from every_node(attribute.g)


def parser_keys(model):
    """What GE looks up for each node that it does not parse itself."""
    versions = {entry.domain: entry.version for entry in model.opset_import}
    nodes = (node for node in every_node(model.graph) if node.op_type != "Constant")
    return {f"{node.domain}::{versions[node.domain]}::{node.op_type}" for node in nodes}
