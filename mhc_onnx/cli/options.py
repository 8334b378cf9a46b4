"""Adding a command, and the arguments that several commands share."""

import argparse
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypedDict

__all__ = ["Commands", "add_command", "add_strict", "add_threads", "add_type_option", "help_layout", "with_flags"]

if TYPE_CHECKING:
    Commands = argparse._SubParsersAction[argparse.ArgumentParser]
else:
    Commands = argparse._SubParsersAction

_SHORT_TYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class _HelpLayout(TypedDict):
    description: str
    epilog: str
    formatter_class: type[argparse.HelpFormatter]


def help_layout(summary: str, example: str) -> _HelpLayout:
    """The arguments for a parser whose help ends with `example`, which is what follows "mhc-onnx"."""
    return {
        "description": textwrap.fill(f"{summary}.", 78),
        "epilog": f"example:\n  mhc-onnx {example}",
        "formatter_class": argparse.RawDescriptionHelpFormatter,
    }


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], int], summary: str, *, example: str
) -> argparse.ArgumentParser:
    """Adds a command that takes `--json` and `--verbose`. `run` returns the exit status: 0 done, 1 a check failed."""
    parser = commands.add_parser(name, help=summary, **help_layout(summary[0].upper() + summary[1:], example))
    report = parser.add_argument_group("the report")
    report.add_argument("--json", action="store_true", help="print it as JSON")
    report.add_argument("-v", "--verbose", action="store_true", help="print it in full, with nothing grouped or cut")
    parser.set_defaults(run=run, parser=parser)
    return parser


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="CPU threads (default: one per core)")


def add_strict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="exit with 1 if a site is left alone, or there is none")


def add_type_option(parser: argparse.ArgumentParser, flag: str, types: Sequence[str], summary: str) -> None:
    """`types` are NumPy's names, such as "bfloat16". A user's "bf16", "fp16" or "fp32" arrives as one of those."""
    parser.add_argument(flag, type=lambda name: _SHORT_TYPE_NAMES.get(name, name), choices=types, help=summary)


def with_flags(message: str, args: argparse.Namespace) -> str:
    """`message`, with the Python parameters that it advises spelled as this command's flags.

    The library writes a parameter in backticks, and a flag is found by its `dest`. So `check=False` becomes
    --no-check, `dtype="float32"` becomes --dtype float32, and `input_shapes` becomes --input-shapes.
    """
    actions = [action for action in args.parser._actions if action.option_strings]

    def as_flag(match: re.Match[str]) -> str:
        value = (match["value"] or "").strip("'\"")
        for action in actions:
            if action.dest != match["name"]:
                continue
            flag = action.option_strings[-1]
            if action.nargs != 0:
                return f"{flag} {value}".rstrip()
            if value in ("", str(action.const)):
                return flag
        return match[0]

    return re.sub(r"`(?P<name>\w+)(?:=(?P<value>[^`]+))?`", as_flag, message)
