"""Running transformers' float32 model on one row, with each layer given the graph's input to it.

So no layer inherits the error of those before it. A router is given the graph's choice, which is judged on its own.
"""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mhc_exporters.checkpoint.rounding import Rounding, roundings
from mhc_exporters.checkpoint.whole.boundaries import HEAD_INPUT, at_boundaries
from mhc_exporters.checkpoint.whole.check.graph_run import Row
from mhc_exporters.checkpoint.whole.check.parts import LOGITS, Part
from mhc_exporters.checkpoint.whole.check.sites import SiteCalls
from mhc_graph_ops.errors import MhcError, first_line

__all__ = ["Routing", "Trace", "run_exactly", "run_with_rounding"]

_TOP_K = (torch.topk, Tensor.topk)


@dataclasses.dataclass(frozen=True)
class Routing:
    scores: Tensor  # [1,L,groups,experts]
    chosen: Tensor  # [1,L,groups,k], by the graph


@dataclasses.dataclass
class Trace:
    """What the reference computed, by the name of the value at which each part ends."""

    values: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    routings: dict[str, list[Routing]] = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    sites: dict[str, SiteCalls] = dataclasses.field(default_factory=lambda: collections.defaultdict(SiteCalls))


def run_exactly(model: Any, parts: dict[str, Part], row: Row) -> Trace:
    return _trace(model, _Run(parts, row, None), row)


def run_with_rounding(model: Any, parts: dict[str, Part], row: Row, dtype: torch.dtype) -> list[Trace]:
    """A few runs that round each result to the precision of `dtype`, each in its own way."""
    traces = []
    for rounding in roundings(dtype):
        with rounding.sparing_angles(model):
            traces.append(_trace(model, _Run(parts, row, rounding), row))
    return traces


@torch.no_grad()
def _trace(model: Any, run: _Run, row: Row) -> Trace:
    try:
        with at_boundaries(model, run.visit), run:
            logits = model(input_ids=row.ids, use_cache=False).logits
    except Exception as error:  # the model's own code may raise anything
        raise MhcError(
            f"{type(model).__name__} does not run in float32 without a cache, as the check needs: "
            f"{first_line(error)}. Correct its code, or turn the check off."
        ) from error
    run.trace.values[LOGITS] = logits if HEAD_INPUT in run.trace.values else logits[:, row.with_logits]
    return run.trace


class _Run(TorchFunctionMode):
    def __init__(self, parts: dict[str, Part], row: Row, rounding: Rounding | None) -> None:
        super().__init__()
        self.trace = Trace()
        self._parts = parts
        self._row = row
        self._rounding = rounding

    def visit(self, name: str, value: Tensor) -> Tensor:
        if name not in self._parts or name in self.trace.values:
            return value
        self.trace.values[name] = value
        given = self._row.values[name].reshape(value.shape)
        return given[:, self._row.with_logits] if name == HEAD_INPUT else given.clone()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in _TOP_K:
            return self._choose_as_the_graph(args[0], result)
        if self._rounding is None:
            end = self._next_boundary()
            self.trace.sites[end].watch(self._parts[end], self._row.ids.shape[1], func, args, kwargs)
            return result
        return self._rounding.apply(result, args)

    def _next_boundary(self) -> str:
        return next(name for name in self._parts if name not in self.trace.values)

    def _choose_as_the_graph(self, scores: Tensor, own: Any) -> Any:
        end = self._next_boundary()
        routings = self.trace.routings[end]
        choices = self._parts[end].choices[len(routings) :]
        if not choices or scores.shape[:-1] != own.indices.shape[:-1]:
            return own
        chosen = self._row.values[str(choices[0].name)]
        if chosen.numel() != own.indices.numel():
            return own
        chosen = chosen.reshape(own.indices.shape)
        routings.append(Routing(self._by_token(scores), self._by_token(chosen)))
        return type(own)((scores.gather(-1, chosen), chosen))

    def _by_token(self, values: Tensor) -> Tensor:
        return values.reshape(*self._row.ids.shape, -1, values.shape[-1]).clone()
