"""What `ascend selftest` does: each node through the installed CANN and, if there is one, the NPU."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import math
import platform
from pathlib import Path

import numpy as np
import onnx_ir as ir

from mhc_ascend.chips.names import Chip, find_chip
from mhc_ascend.compile import compile_model
from mhc_ascend.session import Session
from mhc_ascend.toolchain.device import count_devices
from mhc_ascend.toolchain.plugin import Plugin, build_plugin
from mhc_ascend.toolchain.toolkit import find_toolkit
from mhc_graph_ops.compare import compare
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io.scratch import scratch_folder
from mhc_graph_ops.io.tensor_files import BFLOAT16
from mhc_graph_ops.ops import schema
from mhc_graph_ops.progress import progress

__all__ = ["NodeTrial", "SelftestReport", "selftest"]

_STREAMS = (1, 8, 4, 4096)  # a hidden size that every revision of every kernel takes
_TYPES = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)
_GATE_TOLERANCE = 1e-4
_WEIGHTS = ("phi", "alpha", "bias")


@dataclasses.dataclass
class NodeTrial:
    operator: str
    type: str
    compiled: bool = False
    agrees: bool | None = None  # with the CPU; None if it was not run
    errors: dict[str, float] = dataclasses.field(default_factory=dict)  # the largest in each output
    problem: str | None = None


@dataclasses.dataclass
class SelftestReport:
    passed: bool  # nothing that was tried failed
    chip: Chip
    versions: dict[str, str]
    plugin_problem: str | None
    why_not_run: str | None  # None if there is an NPU
    trials: list[NodeTrial]


def selftest(soc: str, *, like: str | None = None) -> SelftestReport:
    """Builds the plugin, compiles each node in both types, and if there is an NPU, compares it with the CPU.

    It needs the CANN toolkit. Any other failure goes in the report, which is meant for a bug tracker.
    """
    chip = find_chip(soc, like)
    versions = {
        "mhc-onnx": importlib.metadata.version("mhc-onnx"),
        "CANN": find_toolkit().version or "unknown",
        "Python": platform.python_version(),
        "host": platform.machine(),
    }
    report = SelftestReport(False, chip, versions, None, _why_not_run(), [])
    with scratch_folder() as folder:
        try:
            plugin = build_plugin(folder / "plugin")
        except MhcError as error:
            report.plugin_problem = str(error)
            return report
        for operator in schema.OPERATORS.values():
            for dtype in _TYPES:
                with progress(f"Trying {operator.name} in {dtype.numpy().name}"):
                    report.trials.append(_try(operator, dtype, chip, plugin, folder, report.why_not_run is None))
    report.passed = all(trial.problem is None for trial in report.trials)
    return report


def _why_not_run() -> str | None:
    try:
        return None if count_devices() else "pyACL sees no NPU."
    except MhcError as error:
        return str(error)


def _try(
    operator: schema.Operator, dtype: ir.DataType, chip: Chip, plugin: Plugin, folder: Path, run: bool
) -> NodeTrial:
    trial = NodeTrial(operator.name, dtype.numpy().name)
    model = _one_node_model(operator, dtype)
    try:
        result = compile_model(model, folder / "node.om", chip.name, like=chip.like, plugin=plugin)
        if not result.check.passed:
            trial.problem = "The chip has no kernel for it."
        elif not result.passed or result.output is None:
            trial.problem = "ATC's listing of the output does not show the fused operator."
        else:
            trial.compiled = True
            if run:
                _compare_with_cpu(model, result.output, trial)
    except MhcError as error:
        # The log that the error names goes with the folder. ATC's own words are in the message.
        trial.problem = str(error).partition(" Its output is in ")[0]
    return trial


def _compare_with_cpu(model: ir.Model, compiled: Path, trial: NodeTrial) -> None:
    with Session(compiled) as session:
        comparison = compare(model, session)
    trial.errors = {output.name: output.max_error for output in comparison.outputs}
    problems = [f"{output.name}: {output.problem}" for output in comparison.outputs if output.problem]
    problems += [f"{name}: missing" for name in comparison.missing]
    # `compare` allows all outputs of a 16-bit model its rounding, but a lone node's gates are never rounded.
    for gate in (value.name or "" for value in model.graph.outputs if value.dtype == ir.DataType.FLOAT):
        if trial.errors.get(gate, 0) > _GATE_TOLERANCE:
            problems.append(f"{gate}: off by {trial.errors[gate]:.1e}")
    trial.agrees = comparison.passed and not problems
    if not trial.agrees:
        trial.problem = f"It differs from the CPU. {'; '.join(problems)}."


def _one_node_model(operator: schema.Operator, dtype: ir.DataType) -> ir.Model:
    def value(port: schema.Port) -> ir.Value:
        return ir.val(port.name, dtype if port.has_stream_type else ir.DataType.FLOAT, port.shape(_STREAMS))

    inputs = list(map(value, operator.inputs))
    outputs = list(map(value, operator.outputs))
    weights = [value for value in inputs if value.name in _WEIGHTS]
    random = np.random.default_rng(0)
    for weight in weights:
        assert weight.shape is not None
        limit = 1 / math.sqrt(weight.shape.numpy()[-1]) if weight.name == "phi" else 1
        # The kernels multiply in HF32. That loses nothing of a bfloat16, so the tolerance can be tight.
        values = random.uniform(-limit, limit, weight.shape.numpy()).astype(BFLOAT16).astype(np.float32)
        weight.const_value = ir.tensor(values, name=weight.name)
    node = ir.node(operator.name, inputs, dict(operator.defaults), domain=schema.DOMAIN, outputs=outputs, name="node")
    graph = ir.Graph(
        [value for value in inputs if value not in weights],
        outputs,
        nodes=[node],
        initializers=weights,
        opset_imports={"": 18, schema.DOMAIN: schema.VERSION},
        name="selftest",
    )
    return ir.Model(graph, ir_version=10)
