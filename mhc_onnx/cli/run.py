"""mhc-onnx run"""

from __future__ import annotations

import argparse

import mhc_onnx
from mhc_onnx.cli.input_options import add_input_options, print_axes
from mhc_onnx.cli.options import Commands, add_command, add_threads
from mhc_onnx.cli.output import print_json, print_line, print_table


def register(commands: Commands) -> None:
    example = "run model.onnx --input-shapes 'input_ids:[1,128]' -o outputs.npz"
    parser = add_command(commands, "run", _run, "run a model on CPU", example=example)
    parser.add_argument("model", metavar="MODEL", help="an .onnx file, or a folder of stages")
    add_input_options(parser)
    parser.add_argument("-o", "--output", metavar="PATH", help="save the outputs in this .npz or folder")
    parser.add_argument("--save-inputs", metavar="PATH", help="save the inputs in this .npz or folder")
    add_threads(parser)


def _row(array: mhc_onnx.ArraySummary, role: str) -> list[object]:
    from mhc_graph_ops.ops.schema import format_shape

    extremes = ["" if value is None else f"{value:.4g}" for value in (array.minimum, array.maximum)]
    return [array.name, role, array.type + format_shape(array.shape), *extremes, array.non_finite]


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
        return 0
    rows = [_row(array, "generated input" if array.name in report.generated else "input") for array in report.inputs]
    rows += [_row(array, "output") for array in report.outputs]
    print_table(["name", "role", "type", "min", "max", "NaN or inf"], rows)
    print_axes(report.axes)
    print_line(f"One run took {report.seconds * 1000:.1f} ms, with the {report.instruction_set} kernels.")
    print_line(f"Saved the outputs in {args.output}." if args.output else "To save the outputs, add --output PATH.")
    return 0
