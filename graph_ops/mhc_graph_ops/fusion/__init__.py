"""Finds mHC in any graph by what it computes, and replaces it with our nodes. docs/fusion-internals.md explains how."""

from mhc_graph_ops.fusion.driver import fuse_model
from mhc_graph_ops.fusion.findings import Finding
from mhc_graph_ops.fusion.fuse_pass import FusePass
from mhc_graph_ops.fusion.rewrite.weights import fold_weights

__all__ = ["Finding", "FusePass", "fold_weights", "fuse_model"]
