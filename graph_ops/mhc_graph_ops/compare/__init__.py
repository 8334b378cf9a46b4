"""Comparing two runs: their outputs, and the mHC site at which they part."""

from mhc_graph_ops.compare.comparison import Comparison, compare
from mhc_graph_ops.compare.differences import Difference
from mhc_graph_ops.compare.divergence import Divergence, SiteErrors

__all__ = ["Comparison", "Difference", "Divergence", "SiteErrors", "compare"]
