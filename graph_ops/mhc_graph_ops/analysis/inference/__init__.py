"""Shape inference: onnx-shape-inference, driven node by node, with its guesses taken out. `Shapes` is its one user."""

from mhc_graph_ops.analysis.inference.driver import Inference
from mhc_graph_ops.analysis.inference.self_test import require_working_library

__all__ = ["Inference", "require_working_library"]
