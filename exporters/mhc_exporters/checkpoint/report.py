"""What an export reports, whether it passed its check or not."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.fusion import Finding

__all__ = ["Check", "CheckFailedError", "ExportReport", "failed_path"]


@dataclasses.dataclass(frozen=True)
class Check:
    """One layer on one text. `error` and `tolerance` are those of `value`, the one nearest to failing."""

    name: str  # such as "layer 3", "embedding" or "head"
    value: str  # such as "h_res of the attention site, when decoding"
    tokens: int
    error: float
    tolerance: float
    passed: bool
    near_ties: int = 0  # choices of experts or entries that differ from PyTorch's, where rounding can explain that


@dataclasses.dataclass(frozen=True)
class ExportReport:
    model_type: str
    dtype: str
    parameters: int
    dequantised: bool
    nodes: int
    sites: list[Finding]
    checks: list[Check]
    unused: dict[str, int]  # how many of the checkpoint's tensors were left out, by reason
    seconds: dict[str, float]  # spent on "tracing", "writing" and "checking"


class CheckFailedError(MhcError):
    """The exported model disagrees with PyTorch, so it was put at `path` and not where it was asked for."""

    def __init__(self, report: ExportReport, path: Path) -> None:
        first = next(check for check in report.checks if not check.passed)
        super().__init__(
            f"The {report.model_type} export differs from PyTorch in {first.name}: {first.value}. "
            f"It was kept aside as '{path}', for `mhc-onnx compare`."
        )
        self.report = report
        self.path = path


def failed_path(path: Path) -> Path:
    """Where an export that fails its check goes: model.failed.onnx for model.onnx."""
    return path.with_name(f"{path.stem}.failed{path.suffix}")
