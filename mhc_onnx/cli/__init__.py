"""The command line. Exit status: 0 done; 1 a check or comparison failed; 2 bad usage or input."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence

from mhc_graph_ops.errors import MhcError
from mhc_onnx.cli import ascend, compare, convert, export, generate, inspect, run, split
from mhc_onnx.cli.output import print_error

__all__ = ["main"]

_COMMANDS = (export, convert, split, inspect, run, generate, compare, ascend)

# Its warnings quote a model's names, control codes and all, about faults that our own errors then name.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="mhc-onnx", description="mHC as fused ONNX nodes, for Ascend NPUs and CPUs.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except MhcError as error:
        print_error(error)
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
