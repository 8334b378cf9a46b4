"""Manifold-constrained hyper-connections (mHC) as fused ONNX nodes. Importing this imports no torch."""

from mhc_graph_ops.commands.convert import fuse, lower
from mhc_graph_ops.commands.generate import GenerateReport, generate
from mhc_graph_ops.commands.split import SplitReport, split
from mhc_graph_ops.compare import compare
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.runtime.decoder import Decoder
from mhc_graph_ops.runtime.library import available_instruction_sets, get_library_path, instruction_set
from mhc_graph_ops.runtime.session import Session

__all__ = [
    "Decoder",
    "GenerateReport",
    "MhcError",
    "Session",
    "SplitReport",
    "available_instruction_sets",
    "compare",
    "fuse",
    "generate",
    "get_library_path",
    "instruction_set",
    "lower",
    "split",
]
