"""ATC's command line, and what its results mean. No shell is involved."""

from __future__ import annotations

import collections
import json
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from mhc_ascend.chips.names import Chip
from mhc_ascend.toolchain.input_shapes import format_shapes
from mhc_graph_ops.errors import MhcError

__all__ = ["count_operators", "explain", "make_command", "option_value", "run_atc"]

_SET_BY_US = ("framework", "mode", "model", "output", "soc_version")

_NO_PLUGIN = (
    "ATC has no plugin for an operator. For a standard one, see the list that `ascend check` prints. For an mHC one, "
    "the plugin did not load: set ASCEND_SLOG_PRINT_TO_STDOUT=1 and add `--atc-args --log=info` to see why."
)
_NO_OPERATOR = (
    "the installed operator package lacks an operator. Install the package for this chip from CANN 9.1.0 or later, "
    "or run `mhc-onnx lower` first."
)
_NO_KERNEL = (
    "an operator has no kernel for this chip, type or shape. Check that the chip's operator package is installed. If "
    "it is a standard operator that lacks only the type, add `--atc-args --precision_mode=allow_fp32_to_fp16`, and "
    "compare the outputs."
)
_EXPLANATIONS = {
    "E10001": "an option has a value that ATC does not take. Check --soc, --input-shapes and --atc-args.",
    "E10501": _NO_OPERATOR,
    "E11010": "a plugin refused a node, most often as the installed operator is an older revision. Upgrade CANN.",
    "E13009": "two nodes share a name after a plugin expanded one of them. Rename the node that ATC mentions.",
    "E13010": _NO_PLUGIN,
    "E16002": _NO_PLUGIN,
    "E16005": "this ATC refuses the model's opset imports. Compile only the copy that `ascend prepare` writes.",
    "E19010": _NO_PLUGIN,
    "EZ0501": _NO_OPERATOR,
    "EZ3002": _NO_KERNEL,
    "EZ3003": _NO_KERNEL,
}


def option_value(arguments: Sequence[str], *names: str) -> str | None:
    """The value given to one of these options, as --name=value or --name value."""
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = argument.partition("=")
        if name.startswith("-") and name.lstrip("-") in names:
            return value if equals else following
    return None


def make_command(
    atc: str, model: Path, stem: Path, chip: Chip, shapes: Mapping[str, Sequence[str]], extra: Sequence[str]
) -> list[str]:
    """`shapes` is empty if the model's own are fixed. An option in `extra` replaces ours."""
    for name in _SET_BY_US:
        if option_value(extra, name) is not None:
            raise MhcError(f"--{name} is set by `ascend compile`. Remove it from --atc-args.")
    if option_value(extra, "input_shape", "input_shape_range") is not None:
        raise MhcError("--input_shape is set by `ascend compile`. Give the shapes with --input-shapes instead.")
    command = [atc, "--framework=5", f"--model={model}", f"--output={stem}", f"--soc_version={chip.name}"]
    # ATC's default turns bfloat16 and float32 into float16. It refuses the two precision options together.
    if option_value(extra, "precision_mode", "precision_mode_v2") is None:
        command.append("--precision_mode_v2=origin")
    if shapes:
        command.append(f"--input_shape={format_shapes(shapes)}")
    if option_value(extra, "dynamic_dims") is not None and option_value(extra, "input_format") is None:
        command.append("--input_format=ND")
    return [*command, *extra]


def run_atc(command: Sequence[str], environment: Mapping[str, str], log: Path) -> bool:
    """Appends ATC's output to `log`, and returns whether it succeeded."""
    with log.open("ab") as stream:
        try:
            result = subprocess.run(
                command, env={**os.environ, **environment}, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream
            )
        except OSError as error:
            raise MhcError(f"Cannot run '{command[0]}': {error.strerror}. Check the CANN installation.") from error
        stream.write(f"\n(exit status {result.returncode})\n".encode())
    return result.returncode == 0


def explain(log: str) -> str:
    """The causes and remedies that ATC's output points to, each followed by ATC's own words."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    found: dict[str, str] = {}
    for line in lines:
        for code in re.findall(r"\bE[A-Z\d]\d{4}\b", line):
            found.setdefault(code, line[:400])
    sentences = [line for line in lines if line.startswith("mhc-onnx plugin:")][:1]
    sentences += [f"{code}: {_EXPLANATIONS[code]} [{line}]" for code, line in found.items() if code in _EXPLANATIONS]
    return " ".join(sentences or [f"[{line[:400]}]" for line in list(found.values())[:2] or lines[-3:]])


def count_operators(atc: str, model: Path, environment: Mapping[str, str], log: Path) -> collections.Counter[str]:
    """The operators in a compiled model, by type. Empty if ATC cannot list them."""
    listing = model.with_name("operators.json")
    if not run_atc([atc, "--mode=1", f"--om={model}", f"--json={listing}"], environment, log):
        return collections.Counter()
    try:
        graphs = json.loads(listing.read_text(errors="replace"))["graph"]
        return collections.Counter(operator.get("type") for graph in graphs for operator in graph.get("op", ()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return collections.Counter()
