"""mhc-onnx ascend check, prepare, plugin and compile"""

from __future__ import annotations

import argparse
import shlex
from typing import TYPE_CHECKING

from mhc_onnx.cli.options import Commands, add_command, help_layout
from mhc_onnx.cli.output import print_json, print_line, print_table, print_unfolded

if TYPE_CHECKING:
    from mhc_ascend.compile import Compilation
    from mhc_ascend.prepare import Options, Report


def register(commands: Commands) -> None:
    summary = "check, prepare and compile a model for Ascend NPUs"
    example = "ascend check model.onnx --soc Ascend910B3"
    parser = commands.add_parser("ascend", help=summary, **help_layout(f"C{summary[1:]}", example))
    steps = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    _add_model(
        add_command(steps, "check", run_check, "say whether a chip has a kernel for each mHC node", example=example)
    )

    example = "ascend prepare model.onnx atc.onnx --soc Ascend910B3"
    parser = add_command(steps, "prepare", run_prepare, "write the copy of a model that ATC takes", example=example)
    _add_model(parser)
    parser.add_argument("output", metavar="OUT.onnx")
    _add_options(parser)

    summary = "build the ATC plugin against the installed CANN toolkit"
    parser = add_command(steps, "plugin", run_plugin, summary, example="ascend plugin mhc_plugin")
    parser.add_argument("folder", metavar="DIR")

    example = "ascend compile model.onnx model.om --soc Ascend910B3"
    parser = add_command(steps, "compile", run_compile, "check, prepare, build the plugin and run ATC", example=example)
    _add_model(parser)
    parser.add_argument("output", metavar="OUT", help="the .om file to write")
    _add_options(parser)
    parser.add_argument(
        "--input-shapes",
        nargs="+",
        action="extend",
        default=[],
        type=_named_range_shape,
        metavar="NAME:[SHAPE]",
        help="such as input_ids:[1,128] or input_ids:[1,1~4096]; other dynamic axes take any size",
    )
    parser.add_argument("--test-data", metavar="DIR", help="also write inputs and CPU outputs, for ais_bench")
    parser.add_argument("--dry-run", action="store_true", help="print the commands instead of running them")
    parser.add_argument("--atc-args", nargs=argparse.REMAINDER, default=[], help="pass all that follows to ATC")


def _named_range_shape(text: str) -> tuple[str, list[str]]:
    from mhc_ascend.toolchain.input_shapes import named_range_shape

    return named_range_shape(text)


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--soc", required=True, metavar="CHIP", help="such as Ascend910B3; see `npu-smi info`")


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cast", choices=("bf16", "fp16"), help="round the streams to 16 bits around float32 nodes")
    parser.add_argument(
        "--lower-unsupported", action="store_true", help="compute nodes that have no kernel with standard operators"
    )
    parser.add_argument(
        "--no-hf32", action="store_true", help="multiply by phi in full float32 (A2 and A3, newest operator package)"
    )
    parser.add_argument(
        "--need-backward", action="store_true", help="fill the training outputs, if ATC refuses them empty"
    )


def _options(args: argparse.Namespace) -> Options:
    from mhc_ascend.prepare import Options

    return Options(args.cast, args.lower_unsupported, args.no_hf32, args.need_backward)


def _print_report(report: Report) -> None:
    from mhc_ascend.prepare import NO_KERNEL

    rows = [
        (
            node.name or "(unnamed)",
            node.op_type,
            node.outcome,
            [f"{problem.what} is {problem.value}; allowed: {problem.allowed}" for problem in node.problems],
        )
        for node in report.nodes
    ]
    if rows:
        print_table(["node", "operator", report.chip.name, "why"], rows)
    refused = [node for node in report.nodes if node.outcome == NO_KERNEL]
    for problem in dict.fromkeys(problem for node in refused for problem in node.problems):
        print_line(f"Remedy for {problem.what} {problem.value}: {problem.remedy} (Limit from {problem.source}.)")
    for obstacle in report.obstacles:
        print_line(obstacle)
    if report.without_plugin:
        counts = ", ".join(f"{name} ({count})" for name, count in report.without_plugin.items())
        print_line(f"Warning: no ATC plugin is known for {counts}. Your release may still have one.")
    for old, new in report.renamed_inputs.items():
        print_line(f"Warning: ATC's options cannot carry the name '{old}'; in the ATC copy that input is '{new}'.")
    for warning in report.warnings:
        print_line(f"Warning: {warning}")
    verdict = "Passed" if report.passed else "Failed"
    chip = f"{report.chip.name} ({report.chip.family})"
    accepted = len(report.nodes) - len(refused)
    print_line(f"{verdict}: {accepted} of {len(report.nodes)} mHC nodes pass the check for {chip}.")


def run_check(args: argparse.Namespace) -> int:
    from mhc_ascend.prepare import check

    report = check(args.model, args.soc)
    (print_json if args.json else _print_report)(report)
    return 0 if report.passed else 1


def run_prepare(args: argparse.Namespace) -> int:
    from mhc_ascend.prepare import prepare

    report = prepare(args.model, args.output, args.soc, _options(args))
    if args.json:
        print_json(report)
    else:
        _print_report(report)
        print_line(f"Wrote '{args.output}' at opset {report.opset}." if report.passed else "Nothing was written.")
    return 0 if report.passed else 1


def run_plugin(args: argparse.Namespace) -> int:
    from mhc_ascend.toolchain.plugin import build_plugin

    plugin = build_plugin(args.folder)
    if args.json:
        print_json(plugin)
        return 0
    print_line(f"Built '{plugin.library}', and it loads. For ATC to find it:")
    for name, value in plugin.environment.items():
        print_unfolded(f"export {name}={shlex.quote(value)}")
    return 0


def _print_compilation(result: Compilation) -> None:
    _print_report(result.check)
    for step in result.steps:
        print_unfolded(step)
    if result.output is not None:
        print_unfolded(f"Ran {shlex.join(result.command)}")
        counts = ", ".join(f"{count} {name}" for name, count in result.fused_operators.items())
        host = f" It runs only on {result.host} hosts." if result.host else ""
        print_line(f"Wrote '{result.output}', which holds {counts or 'no fused operator'}.{host}")
        if not result.passed:
            print_line("Failed: ATC's listing does not show every fused operator. Its output is beside the model.")
    if result.test_data is not None:
        print_unfolded(f"Wrote test data. On the NPU, run {shlex.join(result.test_data.ais_bench)}")


def run_compile(args: argparse.Namespace) -> int:
    from mhc_ascend.compile import compile_model

    result = compile_model(
        args.model,
        args.output,
        args.soc,
        _options(args),
        input_shapes=dict(args.input_shapes),
        atc_arguments=args.atc_args,
        test_data=args.test_data,
        dry_run=args.dry_run,
    )
    (print_json if args.json else _print_compilation)(result)
    return 0 if result.passed else 1
