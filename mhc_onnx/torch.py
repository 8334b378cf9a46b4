"""mHC in PyTorch: the functions, a module, and export to ONNX. Importing this registers `torch.ops.mhc`."""

# ruff: noqa: E402
from mhc_exporters.extras import require

require("torch")

from mhc_exporters.export.exporting import export
from mhc_exporters.ops.functional import mhc_post, mhc_pre, mhc_pre_sinkhorn, mhc_pre_sinkhorn_premix
from mhc_exporters.ops.hyper_connection import HyperConnection

__all__ = ["HyperConnection", "export", "mhc_post", "mhc_pre", "mhc_pre_sinkhorn", "mhc_pre_sinkhorn_premix"]
