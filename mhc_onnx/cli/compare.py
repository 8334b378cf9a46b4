"""mhc-onnx compare"""

from __future__ import annotations

import argparse
import dataclasses
from typing import TYPE_CHECKING

import mhc_onnx
from mhc_onnx.cli.grouping import Row, join_names, print_rows
from mhc_onnx.cli.input_options import add_input_options, print_axes
from mhc_onnx.cli.options import Commands, add_command, add_threads
from mhc_onnx.cli.output import counted, print_json, print_line, print_table

if TYPE_CHECKING:
    from mhc_onnx import Comparison, Difference, SiteErrors

_SITES_SHOWN = 4


def register(commands: Commands) -> None:
    summary = "compare two models, or one with outputs saved from an NPU"
    parser = add_command(commands, "compare", run, summary, example="compare model.onnx fused.onnx")
    parser.add_argument("a", metavar="A.onnx", help="the reference; either model may be a folder of stages")
    parser.add_argument("b", metavar="B.onnx", nargs="?", help="an .om file here is run on the NPU")
    parser.add_argument("--against", metavar="DIR", help="saved outputs (.npy, raw .bin or one .npz) in place of B")
    add_input_options(parser)
    parser.add_argument("--atol", type=float, help="judge the outputs alone, by this absolute tolerance")
    parser.add_argument("--rtol", type=float, help="or this relative one; a value fails when it exceeds both")
    parser.add_argument("--plot", metavar="FILE", help="draw the error along the depth, as .png, .svg or .pdf")
    add_threads(parser)


def _numbers(*values: float | None) -> list[str]:
    return ["-" if value is None else f"{value:.1e}" if value else "0" for value in values]


def _output_row(output: Difference) -> Row:
    numbers = _numbers(output.max_error, output.token_error, output.rtol)
    result = output.problem or ("agree" if output.compared else "empty")
    return Row(output.name, [*numbers, result], is_problem=output.problem is not None)


def _print_outputs(report: Comparison, verbose: bool) -> None:
    """The outputs that agree share one row, with the worst of their figures."""
    failed = [_output_row(output) for output in report.outputs if output.problem or verbose]
    others = [output for output in report.outputs if not (output.problem or verbose)]
    rest = []
    if others:
        nearest = max(others, key=lambda output: (output.compared > 0, (output.token_error or 0) / (output.rtol or 1)))
        worst = dataclasses.replace(nearest, name=others[0].name, max_error=max(output.max_error for output in others))
        rest = [dataclasses.replace(_output_row(worst), count=len(others))]
    headers = ["output", "max error", "worst row", "tolerance", "result"]
    print_rows(headers, failed + rest, verbose=verbose, max_lines=5)


def _site_row(site: SiteErrors, verbose: bool) -> list[object]:
    return [
        f"{site.index} {site.name}" if verbose else site.index,
        *_numbers(site.x, site.h_in, site.h_out, site.y, site.own),
    ]


def _print_sites(report: Comparison, verbose: bool) -> None:
    if not report.sites:
        print_line("No mHC sites correspond, so only the outputs were judged.")
        return
    first = report.divergence
    shown = report.sites
    if not verbose and len(shown) > _SITES_SHOWN:  # those around the divergence, or else the last
        start = len(shown) if first is None else first.index - 1
        start = max(min(start, len(shown) - _SITES_SHOWN), 0)
        shown = shown[start : start + _SITES_SHOWN]
    which = "each site" if len(shown) == len(report.sites) else f"{len(shown)} of {len(report.sites)} sites"
    print_line(f"Largest error at {which}, as a share of the largest value:")
    print_table(["site", "x", "h_in", "h_out", "y", "site alone"], (_site_row(site, verbose) for site in shown))
    if first is None:
        print_line(f"The runs agree at all {len(report.sites)} sites.")
    else:
        print_line(f"The runs part at site {first.index} ({first.name}). {first.explanation}")


def _print_files(report: Comparison, verbose: bool) -> None:
    rows = [Row(name, [file]) for name, file in report.files.items()]
    print_rows(["output", "read from"], rows, verbose=verbose, max_lines=4)


def _print_inputs(report: Comparison, args: argparse.Namespace) -> None:
    if report.generated:
        reminder = " The saved outputs must come from the same ones; see --inputs." if args.against else ""
        print_line(f"Generated inputs: {join_names(report.generated, verbose=args.verbose)}.{reminder}")
    print_axes(report.axes)
    if report.untried:
        print_line(f"Not tried, being empty or all zeros: {join_names(report.untried, verbose=args.verbose)}.")
    if len(report.steps) > 1:
        print_line(f"Steps: {'; '.join(report.steps)}. The figures are for {report.step}.")


def _verdict(report: Comparison, verbose: bool) -> str:
    failed = sum(output.problem is not None for output in report.outputs)
    if report.passed:
        return "PASSED: the outputs agree within tolerance."
    if failed:
        return f"FAILED: {failed} of {len(report.outputs)} outputs differ."
    if not any(output.compared for output in report.outputs):
        return "FAILED: nothing was compared."
    if report.missing:
        names = join_names(report.missing, verbose=verbose)
        return f"FAILED: the other side has no output {names}. Give both sides the same names."
    if report.divergence:
        return f"FAILED: the models differ at site {report.divergence.index}."
    return f"FAILED: '{report.wrong_choices[0].name}' chooses otherwise, and not on a near tie."


def _print_report(report: Comparison, args: argparse.Namespace) -> None:
    from mhc_ascend.session import is_compiled

    if args.b is not None and not is_compiled(args.b):  # an .om shows only its outputs
        _print_sites(report, args.verbose)
    _print_outputs(report, args.verbose)
    _print_files(report, args.verbose)
    if report.skipped:
        names = join_names(report.skipped, verbose=args.verbose)
        print_line(f"Not compared, being on one side only: {names}.")
    if report.near_ties:
        print_line(f"Near ties changed {counted(report.near_ties, 'top-k choice')}, such as a token's experts.")
    _print_inputs(report, args)
    print_line(_verdict(report, args.verbose))


def run(args: argparse.Namespace) -> int:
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
        plot=args.plot,
    )
    if args.json:
        print_json(report)
    else:
        _print_report(report, args)
    return 0 if report.passed else 1
