"""One run of ATC on one adapted model: its command, and what a good output holds."""

from __future__ import annotations

import collections
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from mhc_ascend.chips.limits import GE_TYPES
from mhc_ascend.delivery import deliver_file
from mhc_ascend.prepare import Options, Report, write
from mhc_ascend.shapes.planning import ShapePlan
from mhc_ascend.toolchain import atc
from mhc_ascend.toolchain.atc_errors import explain
from mhc_ascend.toolchain.paths import output_stem
from mhc_ascend.toolchain.plugin import SEARCH_PATH
from mhc_ascend.toolchain.toolkit import prepend
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops.nodes import mhc_nodes
from mhc_graph_ops.progress import progress

__all__ = ["LOG", "PLUGIN", "AtcJob"]

# In the work folder, which the jobs of several stages share.
LOG = "atc.log"
PLUGIN = "plugin"
_COPY = "model.onnx"


class AtcJob:
    """`target` is where the .om will end up, and gives it its name. `arguments` are the user's own for ATC."""

    def __init__(
        self, model: ir.Model, options: Options, report: Report, plan: ShapePlan, target: Path, arguments: Sequence[str]
    ) -> None:
        self._model = model
        self._options = options
        self._chip = report.chip
        self._shapes = plan.stated_shapes(report.renamed_inputs)
        self._name = target.name
        self._stem = output_stem(target)
        self._arguments = list(arguments)
        if plan.gears and atc.option_value(arguments, "dynamic_dims") is None:
            gears = ";".join(",".join(map(str, gear)) for gear in plan.gears)
            self._arguments.insert(0, f"--dynamic_dims={gears}")
        types = [GE_TYPES[node.op_type] for node in mhc_nodes(model)]
        self.expected = collections.Counter(types * max(len(plan.gears), 1))  # GE copies the graph for each gear

    def command(self, program: str, folder: Path) -> list[str]:
        return atc.make_command(program, folder / _COPY, folder / self._stem, self._chip, self._shapes, self._arguments)

    def shell_steps(self, source: str, flags: Sequence[str], folder: Path) -> list[str]:
        """The same job for a shell, once the plugin is built. `flags` are those of `ascend prepare`."""
        search_path = prepend(SEARCH_PATH, folder / PLUGIN)[SEARCH_PATH]
        arguments = [source, str(folder / _COPY), "--soc", self._chip.name, *flags]
        return [
            shlex.join(["mhc-onnx", "ascend", "prepare", *arguments]),
            f"{SEARCH_PATH}={shlex.quote(search_path)} {shlex.join(self.command('atc', folder))}",
        ]

    def run(self, program: str, environment: Mapping[str, str], folder: Path, kept_log: Path) -> Path:
        """Returns the .om file in `folder`. If ATC fails, its output is moved to `kept_log`."""
        write(self._model, folder / _COPY, self._options)
        del self._model  # ATC needs the memory
        log = folder / LOG
        log.touch()
        start = log.stat().st_size
        with progress(f"Running ATC for {self._name}"):
            succeeded = atc.run_atc(self.command(program, folder), environment, log)
        compiled = min(folder.glob(f"{self._stem}*.om"), default=None)
        if not succeeded or compiled is None:
            cause = "It wrote no .om file." if succeeded else explain(log.read_bytes()[start:].decode(errors="replace"))
            raise MhcError(f"ATC failed. {cause} Its output is in '{deliver_file(log, kept_log)}'.")
        return compiled

    def host(self, compiled: Path) -> str | None:
        """ATC calls a dynamic model such as model_linux_aarch64.om, after the only hosts that it runs on."""
        return compiled.stem.removeprefix(self._stem).lstrip("_") or None
