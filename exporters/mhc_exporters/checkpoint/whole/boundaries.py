"""The values between a model's layers. The graph has them under these names, and the check compares them."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

__all__ = ["EMBEDDING", "HEAD", "HEAD_INPUT", "at_boundaries", "part_ending_at"]

EMBEDDING = "embedding.output"
HEAD_INPUT = "head.input"
HEAD = "head"

_LAYER_OUTPUT = re.compile(r"layer\.(\d+)\.output")


def part_ending_at(name: str | None) -> str | None:
    """The report's name for the part of the model that computes the value, or None if that is no boundary."""
    if layer := _LAYER_OUTPUT.fullmatch(name or ""):
        return f"layer {layer[1]}"
    return {EMBEDDING: "embedding", HEAD_INPUT: HEAD}.get(name or "")


@contextlib.contextmanager
def at_boundaries(model: Any, visit: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """For one call of `model`, `visit` gets each boundary's name and value, and returns the value to go on with."""
    started = itertools.count()
    finished = itertools.count()  # of calls, since a model may run a layer twice

    def before_layer(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        return _visit_first(EMBEDDING, args, visit) if next(started) == 0 else None

    def after_layer(layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return _visit_first(f"layer.{next(finished)}.output", output, visit)

    with contextlib.ExitStack() as hooks:
        for layer in dict.fromkeys(_decoder_layers(model)):
            hooks.enter_context(layer.register_forward_pre_hook(before_layer))
            hooks.enter_context(layer.register_forward_hook(after_layer))
        if (head := model.get_output_embeddings()) is not None:
            hooks.enter_context(head.register_forward_pre_hook(lambda _, args: _visit_first(HEAD_INPUT, args, visit)))
        yield


def _visit_first(name: str, values: Any, visit: Callable[[str, Tensor], Tensor]) -> Any:
    if isinstance(values, Tensor):
        return visit(name, values)
    if type(values) in (tuple, list) and values and isinstance(values[0], Tensor):
        return type(values)([visit(name, values[0]), *values[1:]])
    return values


def _decoder_layers(model: Any) -> nn.ModuleList:
    """Models call this list `layers`, `h` or `blocks`. It is the largest with an entry for each layer."""
    count = model.config.get_text_config().num_hidden_layers
    lists = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    candidates = [layers for layers in lists if len(layers) == count]
    return max(candidates, key=lambda layers: sum(map(Tensor.numel, layers.parameters())), default=nn.ModuleList())
