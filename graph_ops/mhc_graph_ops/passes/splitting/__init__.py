"""Cutting a model into stages at its streams, and joining stages into one model again. No weight is read."""

from mhc_graph_ops.passes.splitting.cutting import Stage, split_model
from mhc_graph_ops.passes.splitting.joining import join_stages, load_whole

__all__ = ["Stage", "join_stages", "load_whole", "split_model"]
