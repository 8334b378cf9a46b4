"""mhc-onnx run"""

from __future__ import annotations

import argparse
import re

import mhc_onnx
from mhc_onnx.cli.grouping import Row, grouped, join_names, print_rows
from mhc_onnx.cli.input_options import add_input_options, print_axes
from mhc_onnx.cli.options import Commands, add_command, add_threads
from mhc_onnx.cli.output import format_array, print_json, print_line


def register(commands: Commands) -> None:
    example = "run model.onnx --input-shapes 'input_ids:[1,128]' -o outputs.npz"
    parser = add_command(commands, "run", _run, "run a model on CPU, or an .om on NPUs", example=example)
    parser.add_argument("model", metavar="MODEL", help="an .onnx or .om file, or a folder of stages")
    add_input_options(parser)
    parser.add_argument("-o", "--output", metavar="PATH", help="save the outputs in this .npz or folder")
    parser.add_argument("--save-inputs", metavar="PATH", help="save the inputs in this .npz or folder")
    add_threads(parser)


def _run(args: argparse.Namespace) -> int:
    report = mhc_onnx.run(
        args.model,
        inputs=args.inputs,
        input_shapes=dict(args.input_shapes),
        output=args.output,
        save_inputs=args.save_inputs,
        seed=args.seed,
        threads=args.threads,
    )
    if report.rank != 0:
        return 0
    if args.json:
        print_json(report)
    else:
        _print_report(report, args)
    return 0


def _print_report(report: mhc_onnx.RunReport, args: argparse.Namespace) -> None:
    is_all_generated = len(report.generated) == len(report.inputs)
    _print_arrays("output", report.outputs, args.verbose, max_lines=7)
    _print_arrays("generated input" if is_all_generated else "input", report.inputs, args.verbose, max_lines=4)
    if report.generated and not is_all_generated:
        print_line(f"Generated inputs: {join_names(report.generated, verbose=args.verbose, most=2)}.")
    print_axes(report.axes)
    kernels = f", with the {report.instruction_set} kernels" if report.instruction_set else ""
    print_line(f"One run took {report.seconds * 1000:.1f} ms{kernels}.")
    print_line(f"Saved the outputs in '{args.output}'." if args.output else "To save the outputs, add --output PATH.")


def _print_arrays(heading: str, arrays: list[mhc_onnx.ArraySummary], verbose: bool, max_lines: int) -> None:
    groups = [[array] for array in arrays] if verbose else grouped(arrays, _kind)
    counts_non_finite = any(array.non_finite for array in arrays)
    headers = [heading, "type", "min", "max", *(["NaN or inf"] if counts_non_finite else [])]
    print_rows(headers, [_row(group, counts_non_finite) for group in groups], verbose=verbose, max_lines=max_lines)


def _kind(array: mhc_onnx.ArraySummary) -> tuple[str, str, bool]:
    """One state of every layer is of one kind, such as present.0.key and present.1.key, if their shapes agree."""
    return re.sub(r"\d+", "", array.name), format_array(array.type, array.shape), array.non_finite > 0


def _row(group: list[mhc_onnx.ArraySummary], counts_non_finite: bool) -> Row:
    first = group[0]
    low = min((array.minimum for array in group if array.minimum is not None), default=None)
    high = max((array.maximum for array in group if array.maximum is not None), default=None)
    extremes = ["" if value is None else f"{value:.4g}" for value in (low, high)]
    non_finite = sum(array.non_finite for array in group)
    cells = [format_array(first.type, first.shape), *extremes, *([non_finite] if counts_non_finite else [])]
    return Row(first.name, cells, is_problem=non_finite > 0, count=len(group))
