"""Mixtures of experts, in the most compact forms that onnxruntime runs exactly, and their expansion."""

from mhc_graph_ops.passes.experts.calls import is_experts_function
from mhc_graph_ops.passes.experts.expansion import expand_experts, require_disk_for_experts
from mhc_graph_ops.passes.experts.releases import require_runtime
from mhc_graph_ops.passes.experts.weights import ExpertWeights
from mhc_graph_ops.passes.experts.writing import write_experts

__all__ = [
    "ExpertWeights",
    "expand_experts",
    "is_experts_function",
    "require_disk_for_experts",
    "require_runtime",
    "write_experts",
]
