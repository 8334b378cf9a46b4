"""mhc-onnx inspect"""

from __future__ import annotations

import argparse

import mhc_onnx
from mhc_onnx.cli.findings import (
    add_fusion_options,
    count_operators,
    print_findings,
    strict_status,
    summarise_findings,
)
from mhc_onnx.cli.grouping import Note, Row, print_notes, print_rows
from mhc_onnx.cli.options import Commands, add_command
from mhc_onnx.cli.output import format_array, print_json, print_line


def register(commands: Commands) -> None:
    summary = "show a model's mHC nodes, and what fuse would do"
    parser = add_command(commands, "inspect", _inspect, summary, example="inspect model.onnx --approximate")
    parser.add_argument("model", metavar="MODEL", help="an .onnx file, or a folder of stages")
    add_fusion_options(parser)


def _inspect(args: argparse.Namespace) -> int:
    report = mhc_onnx.inspect(args.model, approximate=args.approximate, inline_functions=args.inline_functions)
    if args.json:
        print_json(report)
    else:
        _print_report(report, args)
    return strict_status(report.fully_fused, report.findings, args)


def _print_report(report: mhc_onnx.Inspection, args: argparse.Namespace) -> None:
    print_findings(report.findings, args, max_lines=8)
    if args.verbose:
        print_rows(["node", "inputs", "outputs", "operator"], map(_full_row, report.nodes), verbose=True)
    else:
        print_notes(map(_note, report.nodes), verbose=False, max_lines=11)
    if report.nodes:
        print_line(f"mHC nodes: {count_operators([node.op_type for node in report.nodes])}.")
    has_nodes = bool(report.nodes)
    print_line(summarise_findings(report.findings, "`mhc-onnx fuse` would add", "leave", has_nodes=has_nodes))


def _note(node: mhc_onnx.NodeSummary) -> Note:
    """The other ports' types and shapes follow from x's."""
    text = ", ".join([*_ports(node.inputs[:1]), *_attributes(node)])
    return Note(node.op_type, node.name or "(unnamed)", text, is_problem=False)


def _full_row(node: mhc_onnx.NodeSummary) -> Row:
    cells = [_ports(node.inputs), _ports(node.outputs), [node.op_type, *_attributes(node)]]
    return Row(node.name or "(unnamed)", cells)


def _attributes(node: mhc_onnx.NodeSummary) -> list[str]:
    return [f"{name}={value}" for name, value in node.attributes.items()]


def _ports(ports: list[mhc_onnx.PortSummary]) -> list[str]:
    return [f"{port.port}={format_array(port.type, port.shape)}" for port in ports]
