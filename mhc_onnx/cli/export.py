"""mhc-onnx export"""

from __future__ import annotations

import argparse
import contextlib
import math
import re
import sys
from typing import TYPE_CHECKING

from mhc_exporters.extras import require
from mhc_graph_ops.errors import MhcError
from mhc_onnx.cli.findings import count_operators, print_findings
from mhc_onnx.cli.grouping import Row, print_rows
from mhc_onnx.cli.options import Commands, add_command, add_threads, add_type_option, with_flags
from mhc_onnx.cli.output import print_error, print_json, print_line

if TYPE_CHECKING:
    from mhc_exporters.checkpoint.report import Check, ExportReport


def register(commands: Commands) -> None:
    summary = "export a transformers checkpoint, fused and with a KV cache"
    parser = add_command(commands, "export", _export, summary, example="export checkpoint/ model.onnx --dtype bfloat16")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder or a hub id")
    parser.add_argument("output", metavar="OUT.onnx")
    add_type_option(parser, "--dtype", ("float32", "float16", "bfloat16"), "default: the checkpoint's own")
    parser.add_argument("--layers", type=_layers, metavar="A:B", help="export only layers A to B-1, such as 0:5")
    parser.add_argument("--trust-remote-code", action="store_true", help="run Python that comes with the checkpoint")
    parser.add_argument("--no-check", dest="check", action="store_false", help="do not compare the result with PyTorch")
    parser.add_argument(
        "--no-memory-check", dest="check_memory", action="store_false", help="load even if the model seems too large"
    )
    add_threads(parser)


def _layers(text: str) -> tuple[int | None, int | None]:
    match = re.fullmatch(r"([0-9]*):([0-9]*)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form A:B, such as 0:5")
    return int(match[1]) if match[1] else None, int(match[2]) if match[2] else None


def _export(args: argparse.Namespace) -> int:
    try:
        require("transformers")
    except ModuleNotFoundError as error:
        raise MhcError(str(error)) from error
    # Imported here because torch takes seconds, which no other command should pay.
    from mhc_exporters.checkpoint.exporting import export_checkpoint
    from mhc_exporters.checkpoint.report import CheckFailedError

    try:
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for the report alone
            report = export_checkpoint(
                args.checkpoint,
                args.output,
                dtype=args.dtype,
                layers=args.layers,
                trust_remote_code=args.trust_remote_code,
                check=args.check,
                check_memory=args.check_memory,
                threads=args.threads,
            )
    except CheckFailedError as error:
        _print_report(error.report, args)
        print_error(with_flags(str(error), args))
        return 1
    _print_report(report, args)
    if not args.json:
        print_line(f"Wrote '{args.output}'" + ("." if report.checks else ", unchecked."))
    return 0


def _print_report(report: ExportReport, args: argparse.Namespace) -> None:
    if args.json:
        print_json(report)
        return
    print_findings(report.sites, args, max_lines=4)
    # Those that are cut from the table are then the ones with most room to spare.
    checks = report.checks if args.verbose else sorted(report.checks, key=_share_of_tolerance, reverse=True)
    headers = ["against PyTorch", "worst value", "error", "tolerance", "near ties", "result"]
    print_rows(headers, map(_row, checks), verbose=args.verbose, max_lines=10)
    origin = ", from quantised weights" if report.dequantised else ""
    print_line(f"{report.model_type}: {report.parameters:,} parameters in {report.dtype}{origin}.")
    counts = count_operators([site.op_type for site in report.sites if site.verdict != "left"]) or "no mHC nodes"
    print_line(f"{report.nodes:,} nodes, with {counts}.")
    if report.unused:
        print_line(f"Tensors not used: {', '.join(f'{count:,} ({why})' for why, count in report.unused.items())}.")


def _share_of_tolerance(check: Check) -> float:
    return check.error / check.tolerance if check.tolerance else math.inf


def _row(check: Check) -> Row:
    result = "ok" if check.passed else "FAILED"
    cells = [check.value, f"{check.error:.1e}", f"{check.tolerance:.1e}", check.near_ties, result]
    return Row(check.name, cells, is_problem=not check.passed)
