"""What can be known of a graph without running it. Nothing here changes the model."""

from mhc_graph_ops.analysis.constants import Constants
from mhc_graph_ops.analysis.shapes import Shapes
from mhc_graph_ops.analysis.single_node import infer_node

__all__ = ["Constants", "Shapes", "infer_node"]
