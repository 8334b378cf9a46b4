"""Times `mhc-onnx fuse` at DeepSeek-V4's depth and width, beside onnxruntime's time to load the unfused file.

python benchmarks/fusion.py [--sites 86] [--other-gigabytes 5]
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import torch
from rich.console import Console
from rich.table import Table
from transformers import DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

STREAMS = 4
WIDTH = 4096
LOAD = "import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1])"
FUSE = """
import mhc_onnx, sys
after = mhc_onnx.fuse(sys.argv[1], sys.argv[2]).after.operators
assert after["MhcPreSinkhorn"] == after["MhcPost"] == int(sys.argv[3]), after
"""
# A child of this process would start from its high-water mark, so a small one in between does the measuring.
MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-c", *sys.argv[1:]], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)
"""


class Cost(NamedTuple):
    seconds: float
    peak_bytes: float


class Block(torch.nn.Module):
    """transformers' own mHC module and its decoder layer's mix, around a sublayer with no weights."""

    def __init__(self) -> None:
        super().__init__()
        self.connection = DeepseekV4HyperConnection(DeepseekV4Config(hidden_size=WIDTH, hc_mult=STREAMS))
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        post, comb, h_in = self.connection(x)
        return post.unsqueeze(-1) * h_in.sin().unsqueeze(-2) + comb.transpose(-1, -2) @ x


def export_site() -> ir.Graph:
    shapes = ({0: "batch", 1: "sequence"},)
    program = torch.onnx.export(
        Block().eval(), (torch.randn(2, 3, STREAMS, WIDTH),), dynamic_shapes=shapes, verbose=False
    )
    assert program is not None
    ir.passes.common.ClearMetadataAndDocStringPass()(program.model)
    return program.model.graph


def write_chain(site: ir.Graph, count: int, other_gigabytes: int, path: Path) -> None:
    """`count` copies of the site in a row, each with its own weights, and then unrelated weights of 1 GB each."""
    x = ir.val("x", site.inputs[0].dtype, site.inputs[0].shape)
    graph = ir.Graph([x], [], nodes=[], opset_imports=site.opset_imports, name="chain")
    for index in range(count):
        copy = site.clone()
        weights = list(copy.initializers.values())
        nodes = list(copy)
        copy.inputs[0].replace_all_uses_with(x)
        x = copy.outputs.pop()
        copy.initializers.clear()
        copy.remove(nodes)
        for value in weights:
            assert value.const_value is not None
            value.const_value = ir.Tensor(value.const_value.numpy())
        for item in (*weights, *nodes, *(value for node in nodes for value in node.outputs)):
            item.name = f"site{index}/{item.name}"
        graph.initializers.update({str(value.name): value for value in weights})
        graph.extend(nodes)
    graph.outputs.append(x)
    for index in range(other_gigabytes):
        tensor = ir.LazyTensor(
            lambda: ir.Tensor(np.ones(250_000_000, np.float32)), ir.DataType.FLOAT, ir.Shape([250_000_000])
        )
        graph.register_initializer(weight := ir.Value(name=f"other{index}", const_value=tensor))
        graph.append(total := ir.node("ReduceSum", [weight], outputs=[ir.val(f"sum{index}", ir.DataType.FLOAT, [1])]))
        graph.outputs.append(total.outputs[0])
    ir.save(ir.Model(graph, ir_version=10), path, external_data=f"{path.name}.data")


def measure(program: str, *arguments: object) -> Cost:
    """The CPU time and peak memory of a whole new process, imports included."""
    command = [sys.executable, "-c", MEASURE, program, *map(str, arguments)]
    return Cost(*map(float, subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()))


def fuse_chain(site: ir.Graph, count: int, other_gigabytes: int = 0, load: bool = False) -> list[Cost]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "chain.onnx"
        write_chain(site, count, other_gigabytes, path)
        return [measure(FUSE, path, path.with_name("fused.onnx"), count), *([measure(LOAD, path)] if load else [])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=86)
    parser.add_argument("--other-gigabytes", type=int, default=5)
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    site = export_site()
    fusing, loading = fuse_chain(site, args.sites, load=True)
    (deep,) = fuse_chain(site, 10 * args.sites)
    (heavy,) = fuse_chain(site, args.sites, args.other_gigabytes)
    table = Table("case", "measured", title=f"{len(site)} nodes a site, D={WIDTH}, onnx {onnx.__version__}")
    table.add_row(f"onnxruntime loads {args.sites} unfused sites", f"{loading.seconds:.1f} s")
    table.add_row(f"fuse {args.sites} sites", f"{fusing.seconds:.1f} s")
    table.add_row(f"fuse {10 * args.sites} sites", f"{deep.seconds / fusing.seconds:.1f} times that")
    table.add_row(f"peak memory with {args.other_gigabytes} GB more", f"{heavy.peak_bytes / 1e9:.2f} GB")
    Console().print(table)


if __name__ == "__main__":
    main()
