"""For the commands that take a model or a session that is already open."""

from __future__ import annotations

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import ModelSource
from mhc_graph_ops.io.stages import Stages
from mhc_graph_ops.progress import progress
from mhc_graph_ops.runtime.runner import Runner
from mhc_graph_ops.runtime.session import Session

__all__ = ["open_session"]


def open_session(model: ModelSource | Stages | Runner, threads: int | None) -> Runner:
    if not isinstance(model, Runner):
        with progress("Loading the model"):
            return Session(model, threads=threads)
    if threads is not None:
        raise MhcError("The session is open already, so its threads are settled. Leave out `threads`.")
    return model
