"""The public names of `mhc_onnx`. Each must be described in docs/api.md."""

from mhc_ascend.running import compare, generate, run
from mhc_graph_ops.commands.convert import Census, ConversionReport, fuse, lower
from mhc_graph_ops.commands.generate import GenerateReport
from mhc_graph_ops.commands.inspect import Inspection, NodeSummary, PortSummary, inspect
from mhc_graph_ops.commands.run import ArraySummary, RunReport
from mhc_graph_ops.commands.split import SplitReport, StageSummary, split
from mhc_graph_ops.compare import Comparison, Difference, Divergence, SiteErrors
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.fusion import Finding
from mhc_graph_ops.runtime.decoder import Decoder
from mhc_graph_ops.runtime.library import available_instruction_sets, get_library_path, instruction_set
from mhc_graph_ops.runtime.runner import Runner
from mhc_graph_ops.runtime.sampling import Sampling
from mhc_graph_ops.runtime.session import Session

__all__ = [
    "ArraySummary",
    "Census",
    "Comparison",
    "ConversionReport",
    "Decoder",
    "Difference",
    "Divergence",
    "Finding",
    "GenerateReport",
    "Inspection",
    "MhcError",
    "NodeSummary",
    "PortSummary",
    "RunReport",
    "Runner",
    "Sampling",
    "Session",
    "SiteErrors",
    "SplitReport",
    "StageSummary",
    "available_instruction_sets",
    "compare",
    "fuse",
    "generate",
    "get_library_path",
    "inspect",
    "instruction_set",
    "lower",
    "run",
    "split",
]
