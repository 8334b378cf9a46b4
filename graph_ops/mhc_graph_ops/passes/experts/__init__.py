"""Mixtures of experts, in the most compact forms that onnxruntime runs exactly."""

from mhc_graph_ops.passes.experts.weights import ExpertWeights
from mhc_graph_ops.passes.experts.writing import write_experts

__all__ = ["ExpertWeights", "write_experts"]
