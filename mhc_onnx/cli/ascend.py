"""mhc-onnx ascend check, prepare, plugin, compile and selftest"""

from __future__ import annotations

import argparse
import re
import shlex
from typing import Any

from mhc_onnx.cli.ascend_reports import print_check, print_compilation, print_selftest
from mhc_onnx.cli.options import Commands, add_command, add_strict, add_type_option, help_layout
from mhc_onnx.cli.output import print_json, print_line, print_unfolded

# The arguments that check, prepare and compile pass on under their own names.
_SHARED = ("like", "cast", "lower_unsupported", "strict", "max_length", "chunk_size", "batch_size")
_KERNEL_OPTIONS = ("no_hf32", "need_backward")


def register(commands: Commands) -> None:
    summary = "check, prepare and compile a model for Ascend NPUs"
    example = "ascend check model.onnx --soc Ascend910B3"
    parser = commands.add_parser("ascend", help=summary, **help_layout(f"C{summary[1:]}", example))
    steps = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    summary = "say whether a chip has a kernel for each mHC node"
    _add_model(add_command(steps, "check", _run_check, summary, example=example))

    example = "ascend prepare model.onnx atc.onnx --soc Ascend910B3"
    parser = add_command(steps, "prepare", _run_prepare, "write the copy of a model that ATC takes", example=example)
    _add_model(parser)
    _add_kernel_options(parser)
    parser.add_argument("output", metavar="OUT.onnx")

    summary = "build the ATC plugin against the installed CANN toolkit"
    parser = add_command(steps, "plugin", _run_plugin, summary, example="ascend plugin mhc_plugin")
    parser.add_argument("folder", metavar="DIR")

    summary = "check, prepare, build the plugin and run ATC"
    example = "ascend compile llm.onnx llm.om --soc Ascend910B3 --max-length 4096"
    parser = add_command(steps, "compile", _run_compile, summary, example=example)
    _add_model(parser)
    _add_kernel_options(parser)
    parser.add_argument("output", metavar="OUT", help="the .om file to write; for stages, a folder")
    parser.add_argument("--test-data", metavar="DIR", help="also write inputs and CPU outputs, for ais_bench")
    parser.add_argument("--dry-run", action="store_true", help="print the commands instead of running them")
    parser.add_argument(
        "--atc-args", dest="atc_arguments", nargs=argparse.REMAINDER, default=[], help="pass all that follows to ATC"
    )

    summary = "try each node on this machine's CANN and NPU, for a bug report"
    _add_chip(add_command(steps, "selftest", _run_selftest, summary, example="ascend selftest --soc Ascend910B3"))


def _add_chip(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--soc",
        required=True,
        metavar="CHIP",
        help="such as Ascend910B3, from `npu-smi info`; for an A3 or a 950, such as Ascend910_9382, the Chip Name and "
        "NPU Name from `npu-smi info -t board -i ID`, with -c CHIP_ID on an A3",
    )
    parser.add_argument("--like", metavar="CHIP", help="let an unknown chip through, with the limits of this one")


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx file, or a folder of stages")
    _add_chip(parser)
    add_strict(parser)
    add_type_option(parser, "--cast", ("bfloat16", "float16"), "round the streams to 16 bits around float32 nodes")
    parser.add_argument(
        "--lower-unsupported", action="store_true", help="compute nodes without a kernel with standard operators"
    )
    shapes = parser.add_argument_group("the shapes")
    shapes.add_argument("--max-length", type=int, metavar="L", help="fix a language model's caches at L tokens")
    shapes.add_argument("--chunk-size", type=int, metavar="N", help="with it, the tokens in a prefill (default: 128)")
    shapes.add_argument("--batch-size", type=int, metavar="N", help="with it, the texts in a batch (default: 1)")
    shapes.add_argument(
        "--input-shapes",
        nargs="+",
        action="extend",
        default=[],
        type=_named_shape,
        metavar="NAME:[SHAPE]",
        help="such as x:[1,128] or x:[1,1~4096]; axes that these do not settle take any size",
    )


def _add_kernel_options(parser: argparse.ArgumentParser) -> None:
    kernels = parser.add_argument_group("the kernels")
    kernels.add_argument("--no-hf32", action="store_true", help="multiply by phi in full float32 (A2 and A3)")
    kernels.add_argument("--need-backward", action="store_true", help="fill the training outputs, if ATC needs that")


def _named_shape(text: str) -> tuple[str, list[str]]:
    match = re.fullmatch(r"(.+):\[([^\[\]]*)\]", text, re.DOTALL)
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME:[1,1~128]")
    return match[1], match[2].split(",") if match[2].strip() else []


def _options(args: argparse.Namespace, *more: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in (*_SHARED, *more)} | {"input_shapes": dict(args.input_shapes)}


def _run_check(args: argparse.Namespace) -> int:
    from mhc_onnx import ascend

    report = ascend.check(args.model, args.soc, **_options(args))
    if args.json:
        print_json(report)
    else:
        print_check(report, args)
    return 0 if report.passed else 1


def _run_prepare(args: argparse.Namespace) -> int:
    from mhc_onnx import ascend

    report = ascend.prepare(args.model, args.output, args.soc, **_options(args, *_KERNEL_OPTIONS))
    if args.json:
        print_json(report)
    else:
        print_check(report, args)
        print_line(f"Wrote '{args.output}' at opset {report.opset}." if report.passed else "Nothing was written.")
    return 0 if report.passed else 1


def _run_plugin(args: argparse.Namespace) -> int:
    from mhc_onnx import ascend

    plugin = ascend.build_plugin(args.folder)
    if args.json:
        print_json(plugin)
        return 0
    print_line(f"Built '{plugin.library}', and it loads. For ATC to find it:")
    for name, value in plugin.environment.items():
        print_unfolded(f"export {name}={shlex.quote(value)}")
    return 0


def _run_compile(args: argparse.Namespace) -> int:
    from mhc_onnx import ascend

    options = _options(args, *_KERNEL_OPTIONS, "atc_arguments", "test_data", "dry_run")
    result = ascend.compile(args.model, args.output, args.soc, **options)
    if args.json:
        print_json(result)
    else:
        print_compilation(result, args)
    return 0 if result.passed else 1


def _run_selftest(args: argparse.Namespace) -> int:
    from mhc_onnx import ascend

    report = ascend.selftest(args.soc, like=args.like)
    if args.json:
        print_json(report)
    else:
        print_selftest(report, args)
    return 0 if report.passed else 1
