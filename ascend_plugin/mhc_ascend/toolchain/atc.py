"""ATC's command line, and running it. No shell is involved."""

from __future__ import annotations

import collections
import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from mhc_ascend.chips.names import Chip
from mhc_graph_ops.errors import MhcError

__all__ = [
    "count_operators",
    "format_shapes",
    "make_command",
    "option_value",
    "require_arguments",
    "run_atc",
    "sets_precision",
]

_SET_BY_US = ("framework", "mode", "model", "output", "soc_version")
_WORK_PATH = "ASCEND_WORK_PATH"
_LOG_PATH = "ASCEND_PROCESS_LOG_PATH"


def option_value(arguments: Sequence[str], *names: str) -> str | None:
    """The value given to one of these options, as --name=value or --name value."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = argument.partition("=")
        if name.startswith("-") and name.lstrip("-") in names:
            return value if equals else following
    return None


def require_arguments(arguments: Sequence[str]) -> None:
    if not isinstance(arguments, list | tuple) or not all(isinstance(argument, str) for argument in arguments):
        raise MhcError(f"`atc_arguments` is {arguments!r}. Give a list of strings, such as ['--log=info'].")


def sets_precision(arguments: Sequence[str]) -> bool:
    return option_value(arguments, "precision_mode", "precision_mode_v2") is not None


def format_shapes(shapes: Mapping[str, Sequence[object]]) -> str:
    """As ATC and ais_bench take them."""
    return ";".join(f"{name}:{','.join(map(str, sizes))}" for name, sizes in shapes.items())


def make_command(
    atc: str, model: Path, stem: Path, chip: Chip, shapes: Mapping[str, Sequence[object]], extra: Sequence[str]
) -> list[str]:
    """`shapes` is empty if the model's own are fixed. An option in `extra` replaces ours."""
    for name in _SET_BY_US:
        if option_value(extra, name) is not None:
            raise MhcError(f"ATC's --{name} is set for you. Remove it from `atc_arguments`.")
    if option_value(extra, "input_shape", "input_shape_range") is not None:
        raise MhcError("ATC's --input_shape is set for you. Give the shapes with `input_shapes` instead.")
    command = [atc, "--framework=5", f"--model={model}", f"--output={stem}", f"--soc_version={chip.name}"]
    # ATC's default turns bfloat16 and float32 into float16. It refuses the two precision options together.
    if not sets_precision(extra):
        command.append("--precision_mode_v2=origin")
    if shapes:
        command.append(f"--input_shape={format_shapes(shapes)}")
    if option_value(extra, "dynamic_dims") is not None and option_value(extra, "input_format") is None:
        command.append("--input_format=ND")
    return [*command, *extra]


def run_atc(command: Sequence[str], environment: Mapping[str, str], log: Path) -> bool:
    """Appends ATC's output to `log`, and returns whether it succeeded. Its temporary files go beside `log`.

    They would otherwise litter the current folder. With --external_weight, ATC would also fail at the very end if that
    folder is on another disk than the output.
    """
    # The work path moves CANN's own log too, which must outlive our folder.
    usual_log = Path(os.environ.get(_WORK_PATH) or Path.home() / "ascend", "log")
    variables = {_LOG_PATH: str(usual_log), **os.environ, **environment, _WORK_PATH: str(log.parent)}
    with log.open("ab") as stream:
        try:
            result = subprocess.run(command, env=variables, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream)
        except OSError as error:
            raise MhcError(f"Cannot run '{command[0]}': {error.strerror}. Check the CANN installation.") from error
        stream.write(f"\n(exit status {result.returncode})\n".encode())
    return result.returncode == 0


def count_operators(atc: str, model: Path, environment: Mapping[str, str], log: Path) -> collections.Counter[str]:
    """The operators in a compiled model, by type. Empty if ATC cannot list them."""
    listing = model.with_suffix(".json")  # its own, as stages share a folder
    if not run_atc([atc, "--mode=1", f"--om={model}", f"--json={listing}"], environment, log):
        return collections.Counter()
    try:
        graphs = json.loads(listing.read_text(errors="replace"))["graph"]
        return collections.Counter(operator.get("type") for graph in graphs for operator in graph.get("op", ()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return collections.Counter()
