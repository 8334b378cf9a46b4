"""mhc-onnx fuse and mhc-onnx lower"""

import argparse
from collections.abc import Sequence

from rich.filesize import decimal

from mhc_graph_ops.commands.convert import ConversionReport, fuse, lower
from mhc_graph_ops.fusion import Finding
from mhc_onnx.cli.options import Commands, add_command
from mhc_onnx.cli.output import print_json, print_line, print_table


def register(commands: Commands) -> None:
    fuser = add_command(commands, "fuse", _fuse, "replace mHC, however it is spelled, with fused nodes")
    lowerer = add_command(commands, "lower", _lower, "replace fused nodes and experts with standard operators")
    for parser in (fuser, lowerer):
        parser.add_argument("source", metavar="IN.onnx")
        parser.add_argument("target", metavar="OUT.onnx", help="may be IN.onnx")
        parser.add_argument("--no-check", dest="check", action="store_false", help="write even if onnx.checker objects")
    fuser.add_argument("--approximate", action="store_true", help="also fuse sites whose epsilons are only nearly ours")
    fuser.add_argument("--inline-functions", action="store_true", help="inline local functions, to reach sites in them")


def _fuse(args: argparse.Namespace) -> int:
    options = {"approximate": args.approximate, "inline_functions": args.inline_functions, "check": args.check}
    _print_report(fuse(args.source, args.target, **options), args)
    return 0


def _lower(args: argparse.Namespace) -> int:
    _print_report(lower(args.source, args.target, check=args.check), args)
    return 0


def print_exceptions(findings: Sequence[Finding]) -> None:
    """One line for each site that was not fused exactly."""
    for finding in findings:
        if finding.verdict == "left":
            print_line(f"Left alone: {finding.op_type} at node '{finding.node}'. {finding.reason}")
        elif finding.verdict == "approximated":
            print_line(
                f"Approximated: '{finding.node}'. {finding.reason} Worst error found: {finding.worst_error:.1e}."
            )


def _print_report(report: ConversionReport, args: argparse.Namespace) -> None:
    if args.json:
        print_json(report)
        return
    sides = (report.before, report.after)
    names = sorted({*report.before.operators, *report.after.operators}, key=lambda op: (not op.startswith("Mhc"), op))
    counts = [(name, *(side.operators.get(name, 0) for side in sides)) for name in names]
    rows = [
        *(row for row in counts if row[1] != row[2]),
        ("all nodes", *(side.nodes for side in sides)),
        ("weights", *(decimal(side.weight_bytes) for side in sides)),
        ("opset", *(side.opset for side in sides)),
    ]
    print_table(["", "before", "after"], rows)
    print_exceptions(report.findings)
    print_line(f"Wrote {args.target} in {report.seconds:.1f} s.")
