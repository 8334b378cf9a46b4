"""mhc-onnx run"""

from __future__ import annotations

import argparse
import re

import mhc_onnx
from mhc_onnx.cli.grouping import Row, grouped, print_rows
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
    sides = {
        "output": report.outputs,
        "input": [array for array in report.inputs if array.name not in report.generated],
        "generated": [array for array in report.inputs if array.name in report.generated],
    }
    rows = [_row(group, role) for role, arrays in sides.items() for group in _groups(arrays, args.verbose)]
    print_rows(["name", "role", "type", "min", "max", "NaN or inf"], rows, verbose=args.verbose, max_lines=15)
    print_axes(report.axes)
    kernels = f", with the {report.instruction_set} kernels" if report.instruction_set else ""
    print_line(f"One run took {report.seconds * 1000:.1f} ms{kernels}.")
    print_line(f"Saved the outputs in '{args.output}'." if args.output else "To save the outputs, add --output PATH.")


def _groups(arrays: list[mhc_onnx.ArraySummary], verbose: bool) -> list[list[mhc_onnx.ArraySummary]]:
    """One state of every layer is a group: present.0.key with present.1.key, if their types and shapes agree."""
    if verbose:
        return [[array] for array in arrays]

    def kind(array: mhc_onnx.ArraySummary) -> tuple[str, str, bool]:
        return re.sub(r"\d+", "", array.name), format_array(array.type, array.shape), array.non_finite > 0

    return grouped(arrays, kind)


def _row(group: list[mhc_onnx.ArraySummary], role: str) -> Row:
    first = group[0]
    low = min((array.minimum for array in group if array.minimum is not None), default=None)
    high = max((array.maximum for array in group if array.maximum is not None), default=None)
    extremes = ["" if value is None else f"{value:.4g}" for value in (low, high)]
    non_finite = sum(array.non_finite for array in group)
    cells = [role, format_array(first.type, first.shape), *extremes, non_finite]
    return Row(first.name, cells, is_problem=non_finite > 0, count=len(group))
