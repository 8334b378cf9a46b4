"""Reading models that may be broken, and writing them without risk to any earlier file."""

from mhc_graph_ops.io.loading import ModelSource, PathLike, load
from mhc_graph_ops.io.overwriting import model_files, refuse_overwriting
from mhc_graph_ops.io.saving import CheckerError, atomic_output, save, scratch_beside

__all__ = [
    "CheckerError",
    "ModelSource",
    "PathLike",
    "atomic_output",
    "load",
    "model_files",
    "refuse_overwriting",
    "save",
    "scratch_beside",
]
