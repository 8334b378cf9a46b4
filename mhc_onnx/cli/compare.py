"""mhc-onnx compare"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

import mhc_onnx
from mhc_onnx.cli.input_options import add_input_options, print_axes
from mhc_onnx.cli.options import Commands, add_command, add_threads
from mhc_onnx.cli.output import print_json, print_line, print_table

if TYPE_CHECKING:
    from mhc_onnx import Comparison, Difference, SiteErrors


def register(commands: Commands) -> None:
    summary = "compare two models, or one with outputs saved from an NPU"
    parser = add_command(commands, "compare", run, summary, example="compare model.onnx fused.onnx")
    parser.add_argument("a", metavar="A.onnx", help="the reference; either model may be a folder of stages")
    parser.add_argument("b", metavar="B.onnx", nargs="?")
    parser.add_argument("--against", metavar="DIR", help="saved outputs (.npy, raw .bin or one .npz) in place of B")
    add_input_options(parser)
    parser.add_argument("--atol", type=float, help="absolute tolerance (default: follows the type)")
    parser.add_argument("--rtol", type=float, help="relative tolerance; a value fails when it exceeds both")
    parser.add_argument("--plot", metavar="FILE", help="draw the error along the depth, as .png, .svg or .pdf")
    add_threads(parser)


def _numbers(*values: float | None) -> list[str]:
    return ["-" if value is None else f"{value:.1e}" if value else "0" for value in values]


def _output_row(output: Difference) -> list[object]:
    numbers = _numbers(output.max_error, output.mean_error, output.relative_error, output.atol, output.rtol)
    return [output.name, *numbers, output.problem or ("agree" if output.compared else "empty")]


def _site_row(site: SiteErrors) -> list[object]:
    return [site.index, site.name, *_numbers(site.x, site.h_in, site.h_out, site.y, site.own)]


def _print_sites(report: Comparison) -> None:
    if not report.sites:
        print_line("No mHC sites correspond. That takes two fused models, or one and the file it was fused from.")
        return
    print_line("Largest error at each site, as a share of the tensor's largest value:")
    print_table(["site", "node", "x", "h_in", "h_out", "y", "site alone"], map(_site_row, report.sites))
    first = report.divergence
    if first is None:
        print_line(f"The runs agree at all {len(report.sites)} sites.")
    else:
        print_line(f"The runs part at site {first.index} ({first.name}). {first.explanation}")


def _verdict(report: Comparison) -> str:
    failed = sum(output.problem is not None for output in report.outputs)
    if report.passed:
        return "PASSED: the outputs agree within tolerance."
    if failed:
        return f"FAILED: {failed} of {len(report.outputs)} outputs differ."
    compared = any(output.compared for output in report.outputs)
    if not compared:
        return "FAILED: nothing was compared."
    return f"FAILED: the other side has no output {', '.join(report.missing)}. Give both sides the same names."


def _print_report(report: Comparison, args: argparse.Namespace) -> None:
    if args.b is not None:
        _print_sites(report)
    if report.outputs:
        headers = ["output", "max error", "mean error", "max / largest", "atol", "rtol", "result"]
        print_table(headers, map(_output_row, report.outputs))
    for name, file in report.files.items():
        print_line(f"Read {name} from {file}.")
    if report.skipped:
        print_line(f"Not compared, being on one side only or not numeric: {', '.join(report.skipped)}.")
    if report.generated:
        reminder = " The saved outputs must come from the same ones; see --inputs." if args.against else ""
        print_line(f"Generated inputs: {', '.join(report.generated)}.{reminder}")
    print_axes(report.axes)
    print_line(_verdict(report))


def run(args: argparse.Namespace) -> int:
    from mhc_graph_ops.compare import plot

    if args.plot:
        plot.check_can_plot(args.plot, filter(None, [args.a, args.b, args.against]))
    report = mhc_onnx.compare(
        args.a,
        args.b,
        against=args.against,
        inputs=args.inputs,
        input_shapes=dict(args.input_shapes),
        atol=args.atol,
        rtol=args.rtol,
        seed=args.seed,
        threads=args.threads,
    )
    if args.json:
        print_json(report)
    else:
        _print_report(report, args)
    if args.plot:
        plot.save_plot(report, args.plot)
    return 0 if report.passed else 1
