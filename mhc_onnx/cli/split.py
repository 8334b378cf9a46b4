"""mhc-onnx split"""

from __future__ import annotations

import argparse

import mhc_onnx
from mhc_onnx.cli.options import Commands, add_command
from mhc_onnx.cli.output import format_bytes, print_json, print_line, print_table


def register(commands: Commands) -> None:
    summary = "cut a fused model into stages, one for each device"
    parser = add_command(commands, "split", _split, summary, example="split model.onnx stages/ --max-size 56GiB")
    parser.add_argument("source", metavar="MODEL")
    parser.add_argument("target", metavar="DIR", help="a new folder, or one from an earlier split")
    amount = parser.add_mutually_exclusive_group(required=True)
    amount.add_argument("--stages", type=int, metavar="N", help="the number of stages")
    amount.add_argument("--max-size", metavar="SIZE", help="the most weights that one stage may hold, such as 56GiB")
    parser.add_argument("--no-check", dest="check", action="store_false", help="write even if onnx.checker objects")


def _row(stage: mhc_onnx.StageSummary) -> list[object]:
    sites = f"{stage.first_site} to {stage.last_site}" if stage.last_site > stage.first_site else stage.first_site
    return [stage.file, sites, f"{stage.nodes:,}", format_bytes(stage.weight_bytes), stage.received]


def _split(args: argparse.Namespace) -> int:
    report = mhc_onnx.split(args.source, args.target, stages=args.stages, max_size=args.max_size, check=args.check)
    if args.json:
        print_json(report)
        return 0
    print_table(["stage", "sites", "nodes", "weights", "from earlier stages"], map(_row, report.stages))
    print_line(f"Wrote {args.target}{', with the tokenizer,' if report.tokenizer else ''} in {report.seconds:.1f} s.")
    return 0
