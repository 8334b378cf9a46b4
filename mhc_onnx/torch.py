"""mHC in PyTorch: the functions, a module, and export to ONNX. Importing this registers `torch.ops.mhc`."""

# ruff: noqa: E402
from typing import TYPE_CHECKING

from mhc_exporters.extras import require

require("torch")

from mhc_exporters.checkpoint.report import Check, CheckFailedError, ExportReport
from mhc_exporters.export.exporting import export
from mhc_exporters.ops.functional import mhc_post, mhc_pre, mhc_pre_sinkhorn, mhc_pre_sinkhorn_premix
from mhc_exporters.ops.hyper_connection import HyperConnection, MhcSite
from mhc_exporters.ops.streams import GatedCollapse, collapse_streams, expand_streams

if TYPE_CHECKING:
    from mhc_exporters.checkpoint.exporting import export_checkpoint as export_checkpoint

# Without export_checkpoint, so that `import *` does not need transformers.
__all__ = [
    "Check",
    "CheckFailedError",
    "ExportReport",
    "GatedCollapse",
    "HyperConnection",
    "MhcSite",
    "collapse_streams",
    "expand_streams",
    "export",
    "mhc_post",
    "mhc_pre",
    "mhc_pre_sinkhorn",
    "mhc_pre_sinkhorn_premix",
]


def __getattr__(name: str) -> object:
    """`export_checkpoint` needs transformers, which the rest does not, so it is imported on first use."""
    if name != "export_checkpoint":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("transformers")
    from mhc_exporters.checkpoint.exporting import export_checkpoint

    return export_checkpoint
