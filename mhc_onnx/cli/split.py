"""mhc-onnx split"""

from __future__ import annotations

import argparse

import mhc_onnx
from mhc_onnx.cli.grouping import Row, join_names, print_rows
from mhc_onnx.cli.options import Commands, add_command
from mhc_onnx.cli.output import counted, format_bytes, print_json, print_line


def register(commands: Commands) -> None:
    summary = "cut a fused model into stages, one for each device"
    parser = add_command(commands, "split", _split, summary, example="split model.onnx stages/ --max-size 56GiB")
    parser.add_argument("source", metavar="MODEL", help="a fused .onnx file, or a folder of stages")
    parser.add_argument("target", metavar="DIR", help="a new folder, or one from an earlier split")
    amount = parser.add_mutually_exclusive_group(required=True)
    amount.add_argument("--stages", type=int, metavar="N", help="the number of stages")
    amount.add_argument("--max-size", metavar="SIZE", help="the most weights that one stage may hold, such as 56GiB")
    parser.add_argument("--no-check", dest="check", action="store_false", help="write even if onnx.checker objects")


def _row(stage: mhc_onnx.StageSummary, verbose: bool) -> Row:
    sites = f"{stage.first_site} to {stage.last_site}" if stage.last_site > stage.first_site else stage.first_site
    received = join_names(stage.received, verbose=verbose, most=1)
    return Row(stage.file, [sites, f"{stage.nodes:,}", format_bytes(stage.weight_bytes), received])


def _split(args: argparse.Namespace) -> int:
    report = mhc_onnx.split(args.source, args.target, stages=args.stages, max_size=args.max_size, check=args.check)
    if args.json:
        print_json(report)
        return 0
    rows = [_row(stage, args.verbose) for stage in report.stages]
    print_rows(["stage", "sites", "nodes", "weights", "from earlier stages"], rows, verbose=args.verbose, max_lines=17)
    largest = format_bytes(max(stage.weight_bytes for stage in report.stages))
    print_line(f"{counted(len(report.stages), 'stage')}, of which the largest has {largest} of weights.")
    tokenizer = ", with the tokenizer," if report.tokenizer else ""
    print_line(f"Wrote '{args.target}'{tokenizer} in {report.seconds:.1f} s.")
    return 0
