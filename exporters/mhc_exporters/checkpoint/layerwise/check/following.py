"""Runs one of transformers' layers so that each of its steps starts from the export's own values.

Every value is noted and then replaced by the export's. An error therefore shows where it arises and does not add up,
and a token that took another expert on a near tie is followed there, and is held to the same tolerance as the rest.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mhc_exporters.checkpoint.layerwise.check.sections import Observed
from mhc_exporters.checkpoint.layerwise.check.texts import Text
from mhc_exporters.families.adapt import changed_internal

__all__ = ["Choice", "Expected", "follow"]


@dataclasses.dataclass(frozen=True)
class Choice:
    """A top-k. Each tensor is [B,S,groups,...], with one group but for a router that first ranks groups of experts."""

    scores: Tensor
    chosen: Tensor  # by the export


@dataclasses.dataclass
class Expected:
    values: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    choices: list[Choice] = dataclasses.field(default_factory=list)


def follow(layer: Any, options: dict[str, Any], text: Text, observed: Sequence[Observed]) -> tuple[list[Expected], Any]:
    """What PyTorch computes at the attention site and at the MLP site, and any second result of the layer."""
    first, second = (_SiteFollower(text, values) for values in observed)
    with contextlib.ExitStack() as undo:
        for site, gates, sublayer in ((first, layer.attn_hc, layer.self_attn), (second, layer.ffn_hc, layer.mlp)):
            undo.enter_context(gates.register_forward_hook(site.after_gates))
            undo.enter_context(_within(sublayer, site))
            undo.enter_context(sublayer.register_forward_hook(site.after_sublayer))

        def between_sites(_module: Any, args: tuple[Tensor]) -> None:
            first.expected.values["y"] = args[0].clone()
            args[0].copy_(second.ours("x"))  # in place, as the layer has already named it the residual

        undo.enter_context(layer.ffn_hc.register_forward_pre_hook(between_sites))
        result = layer(first.ours("x"), **options)
    second.expected.values["y"], extra = result if isinstance(result, tuple) else (result, None)
    return [first.expected, second.expected], extra


@contextlib.contextmanager
def _within(module: Any, mode: TorchFunctionMode) -> Iterator[None]:
    """Puts each call of the module's forward under `mode`."""
    forward: Callable[..., Any] = module.forward

    def under_mode(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return forward(*args, **kwargs)

    module.forward = under_mode
    try:
        yield
    finally:
        del module.forward


class _SiteFollower(TorchFunctionMode):
    def __init__(self, text: Text, observed: Observed) -> None:
        super().__init__()
        self.expected = Expected()
        self._text = text
        self._observed = observed

    def ours(self, role: str) -> Tensor:
        return self._text.unpadded(self._observed.values[role]).float()

    def after_gates(self, _module: Any, _args: Any, results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        roles = ("h_post", "h_res", "h_in")
        self.expected.values.update(zip(roles, results, strict=True))
        return tuple(map(self.ours, roles))

    def after_sublayer(self, _module: Any, _args: Any, result: Tensor | tuple[Any, ...]) -> Tensor | tuple[Any, ...]:
        if isinstance(result, Tensor):
            self.expected.values["h_out"] = result
            return self.ours("h_out")
        self.expected.values["h_out"] = result[0]
        return self.ours("h_out"), *result[1:]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self._follow_choice(args[0], result) if func in (torch.topk, Tensor.topk) else result

    def _follow_choice(self, scores: Tensor, own: torch.return_types.topk) -> torch.return_types.topk:
        number = len(self.expected.choices)
        if number >= len(self._observed.choices):
            raise changed_internal("a layer makes more top-k choices than its export")
        tokens = self._text.ids.shape
        table = scores.reshape(*tokens, -1, scores.shape[-1])
        own_indices = own.indices.reshape(*table.shape[:3], -1)
        # The export's indexer always picks its whole budget, and fills up with entries that do not exist.
        ours = self._text.unpadded(self._observed.choices[number]).reshape(*table.shape[:3], -1)
        ours = ours[..., : own_indices.shape[-1]].clamp(0, table.shape[-1] - 1)
        indices = torch.where(self._text.is_real[:, :, None, None], ours, own_indices)
        self.expected.choices.append(Choice(table, indices))
        picked = table.gather(3, indices)
        return torch.return_types.topk((picked.reshape_as(own.values), indices.reshape_as(own.indices)))
