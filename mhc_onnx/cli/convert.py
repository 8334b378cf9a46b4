"""mhc-onnx fuse and mhc-onnx lower"""

from __future__ import annotations

import argparse

import mhc_onnx
from mhc_onnx.cli.findings import print_findings
from mhc_onnx.cli.options import Commands, add_command
from mhc_onnx.cli.output import format_bytes, print_json, print_line, print_table


def register(commands: Commands) -> None:
    summary = "replace mHC, however it is spelled, with fused nodes"
    parser = add_command(commands, "fuse", _fuse, summary, example="fuse model.onnx fused.onnx")
    _add_files(parser)
    add_fusion_options(parser)

    summary = "replace fused nodes and experts with standard operators"
    _add_files(add_command(commands, "lower", _lower, summary, example="lower fused.onnx standard.onnx"))


def _add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN.onnx")
    parser.add_argument("target", metavar="OUT.onnx", help="may be IN.onnx")
    parser.add_argument("--no-check", dest="check", action="store_false", help="write even if onnx.checker objects")


def add_fusion_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--approximate", action="store_true", help="also fuse sites whose epsilons are only nearly ours"
    )
    parser.add_argument(
        "--inline-functions", action="store_true", help="inline local functions, to reach sites in them"
    )


def _fuse(args: argparse.Namespace) -> int:
    report = mhc_onnx.fuse(
        args.source,
        args.target,
        approximate=args.approximate,
        inline_functions=args.inline_functions,
        check=args.check,
    )
    _print_report(report, args)
    return 0


def _lower(args: argparse.Namespace) -> int:
    _print_report(mhc_onnx.lower(args.source, args.target, check=args.check), args)
    return 0


def _print_report(report: mhc_onnx.ConversionReport, args: argparse.Namespace) -> None:
    if args.json:
        print_json(report)
        return
    sides = (report.before, report.after)
    names = sorted({*report.before.operators, *report.after.operators}, key=lambda op: (not op.startswith("Mhc"), op))
    counts = [(name, *(side.operators.get(name, 0) for side in sides)) for name in names]
    rows = [
        *(row for row in counts if row[1] != row[2]),
        ("all nodes", *(side.nodes for side in sides)),
        ("weights", *(format_bytes(side.weight_bytes) for side in sides)),
        ("opset", *(side.opset for side in sides)),
    ]
    print_findings(report.findings, args)
    print_table(["", "before", "after"], rows)
    print_line(f"Wrote {args.target} in {report.seconds:.1f} s.")
