"""mhc-onnx inspect"""

import argparse
import collections

from mhc_graph_ops.commands.inspect import PortSummary, inspect
from mhc_graph_ops.ops.schema import format_shape
from mhc_onnx.cli.convert import print_exceptions
from mhc_onnx.cli.options import Commands, add_command
from mhc_onnx.cli.output import print_json, print_line, print_table


def register(commands: Commands) -> None:
    parser = add_command(commands, "inspect", run, "show a model's mHC nodes, and what fuse would do")
    parser.add_argument("model", metavar="MODEL", help="an .onnx file, or a folder of stages")


def _ports(ports: list[PortSummary]) -> list[str]:
    return [f"{port.port} {port.type or '?'}{format_shape(port.shape)}" for port in ports]


def run(args: argparse.Namespace) -> int:
    report = inspect(args.model)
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
    fusable = collections.Counter(finding.op_type for finding in report.findings if finding.verdict == "fused")
    if fusable:
        print_line(f"`mhc-onnx fuse` would add {', '.join(f'{count} {name}' for name, count in fusable.items())}.")
    print_exceptions(report.findings)
    return 0
