"""Writing a graph edit as an onnx-ir pass, and running a command's list of passes."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterable

import onnx_ir as ir

__all__ = ["GraphPass", "run_passes"]

logger = logging.getLogger(__name__)


class GraphPass(ir.passes.InPlacePass):
    """A decorator for a pass that has no options: a function that edits a model, and returns whether it did."""

    def __init__(self, edit: Callable[[ir.Model], bool]) -> None:
        functools.update_wrapper(self, edit)
        self._edit = edit

    def __repr__(self) -> str:
        return self._edit.__name__

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        return ir.passes.PassResult(model, modified=self._edit(model))


def run_passes(model: ir.Model, passes: Iterable[ir.passes.PassBase]) -> list[ir.passes.PassBase]:
    """Runs passes that work in place, in order, and returns those that changed the model.

    `ir.passes.Sequential` does not serve, as it would turn an MhcError for the user into a PassError.
    """
    effective = []
    for graph_pass in passes:
        assert graph_pass.in_place
        logger.debug("Running the pass %r.", graph_pass)
        if graph_pass(model).modified:
            effective.append(graph_pass)
    return effective
