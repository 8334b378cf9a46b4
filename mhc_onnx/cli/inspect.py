"""mhc-onnx inspect"""

from __future__ import annotations

import argparse

import mhc_onnx
from mhc_onnx.cli.findings import count_operators, print_findings
from mhc_onnx.cli.options import Commands, add_command
from mhc_onnx.cli.output import print_json, print_line, print_table


def register(commands: Commands) -> None:
    summary = "show a model's mHC nodes, and what fuse would do"
    parser = add_command(commands, "inspect", run, summary, example="inspect model.onnx")
    parser.add_argument("model", metavar="MODEL", help="an .onnx file, or a folder of stages")


def _ports(ports: list[mhc_onnx.PortSummary]) -> list[str]:
    from mhc_graph_ops.ops.schema import format_shape

    return [f"{port.port} {port.type or '?'}{format_shape(port.shape)}" for port in ports]


def run(args: argparse.Namespace) -> int:
    report = mhc_onnx.inspect(args.model)
    if args.json:
        print_json(report)
        return 0
    rows = [
        (
            [node.name or "(unnamed)", node.op_type],
            _ports(node.inputs),
            _ports(node.outputs),
            [f"{name}={value}" for name, value in node.attributes.items()],
        )
        for node in report.nodes
    ]
    if rows:
        print_table(["node", "inputs", "outputs", "attributes"], rows)
    print_line(f"mHC nodes: {len(report.nodes)}.")
    fusable = [finding.op_type for finding in report.findings if finding.verdict == "fused"]
    if fusable:
        print_line(f"`mhc-onnx fuse` would add {count_operators(fusable)}.")
    print_findings(report.findings, args)
    return 0
