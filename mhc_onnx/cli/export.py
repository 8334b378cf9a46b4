"""mhc-onnx export"""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from typing import TYPE_CHECKING

from mhc_exporters.extras import require
from mhc_graph_ops.errors import MhcError
from mhc_onnx.cli.findings import count_operators, print_findings
from mhc_onnx.cli.grouping import Row, print_rows
from mhc_onnx.cli.options import Commands, add_command, add_type_option, with_flags
from mhc_onnx.cli.output import print_error, print_json, print_line

if TYPE_CHECKING:
    from mhc_exporters.checkpoint.report import ExportReport


def register(commands: Commands) -> None:
    summary = "export a transformers checkpoint, fused and with a KV cache"
    parser = add_command(commands, "export", run, summary, example="export DeepSeek-V4-Flash/ model.onnx --layers 0:5")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder or a hub id")
    parser.add_argument("output", metavar="OUT.onnx")
    add_type_option(parser, "--dtype", ("float32", "float16", "bfloat16"), "default: the checkpoint's own")
    parser.add_argument("--layers", type=_layers, metavar="A:B", help="export only layers A to B-1, such as 0:5")
    parser.add_argument("--trust-remote-code", action="store_true", help="run Python that comes with the checkpoint")
    parser.add_argument("--no-check", dest="check", action="store_false", help="do not compare the result with PyTorch")
    parser.add_argument(
        "--no-memory-check", dest="check_memory", action="store_false", help="load even if the model seems too large"
    )


def _layers(text: str) -> tuple[int | None, int | None]:
    match = re.fullmatch(r"([0-9]*):([0-9]*)", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form A:B, such as 0:5")
    return int(match[1]) if match[1] else None, int(match[2]) if match[2] else None


def run(args: argparse.Namespace) -> int:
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
            )
    except CheckFailedError as error:
        _print(error.report, args)
        print_error(with_flags(str(error), args))
        return 1
    _print(report, args)
    if not args.json:
        print_line(f"Wrote {args.output}" + ("." if report.checks else ", unchecked."))
    return 0


def _print(report: ExportReport, args: argparse.Namespace) -> None:
    if args.json:
        print_json(report)
        return
    origin = ", from quantised weights" if report.dequantised else ""
    print_line(f"{report.model_type}: {report.parameters:,} parameters in {report.dtype}{origin}.")
    counts = count_operators([site.op_type for site in report.sites if site.verdict != "left"]) or "no mHC nodes"
    print_line(f"{report.nodes:,} nodes, with {counts}.")
    print_findings(report.sites, args)
    if report.unused:
        print_line(f"Tensors not used: {', '.join(f'{count:,} ({why})' for why, count in report.unused.items())}.")
    rows = [
        Row(
            c.name,
            [c.value, f"{c.error:.1e}", f"{c.tolerance:.1e}", c.near_ties, "ok" if c.passed else "FAILED"],
            not c.passed,
        )
        for c in report.checks
    ]
    print_rows(
        ["against PyTorch", "worst value", "error", "tolerance", "near ties", "result"], rows, verbose=args.verbose
    )
