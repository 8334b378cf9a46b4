"""The command line. Exit status: 0 done; 1 a check or comparison failed; 2 bad usage or input.

Each command is a module with a `register` function. `--help` imports them all, so none may import numpy, onnx or the
like at its top. They call `mhc_onnx.NAME`, which is imported on first use, or import inside a function.
They add arguments through `options`, and print through `output` and `grouping`.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import mhc_onnx
from mhc_graph_ops.errors import MhcError
from mhc_onnx.cli import ascend, compare, convert, export, generate, inspect, run, split
from mhc_onnx.cli.options import help_layout, with_flags
from mhc_onnx.cli.output import print_error, showing_warnings

__all__ = ["build_parser", "main"]

_COMMANDS = (export, convert, split, inspect, run, generate, compare, ascend)


class _PrintVersion(argparse.Action):
    """argparse's own action would have every command look the version up."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"mhc-onnx {mhc_onnx.__version__}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    layout = help_layout("mHC as fused ONNX nodes, for Ascend NPUs and CPUs", "fuse model.onnx fused.onnx")
    parser = argparse.ArgumentParser(prog="mhc-onnx", **layout)
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    from mhc_graph_ops.progress import showing_progress

    try:
        with showing_progress(), showing_warnings(lambda message: with_flags(message, args)):
            return int(args.run(args))
    except MhcError as error:
        print_error(with_flags(str(error), args))
    except MemoryError:
        print_error("There is not enough memory. Use a smaller model or smaller inputs, or a larger machine.")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `mhc-onnx inspect MODEL | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        print_error(f"Cannot use '{error.filename}': {error.strerror}. Check the path and its permissions.")
    return 2
