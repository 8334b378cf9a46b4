"""Comparing two runs: their outputs, their mHC sites and their top-k choices. `rule` says what agrees."""

from mhc_graph_ops.compare.comparison import compare
from mhc_graph_ops.compare.differences import Difference
from mhc_graph_ops.compare.report import Comparison, Divergence, SiteErrors

__all__ = ["Comparison", "Difference", "Divergence", "SiteErrors", "compare"]
