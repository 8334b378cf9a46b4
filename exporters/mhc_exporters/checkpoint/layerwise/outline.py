"""transformers' model without its weights, and the part of it that is being exported."""

from __future__ import annotations

import copy
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mhc_exporters.families.family import Family

__all__ = ["Outline", "filled"]


@dataclasses.dataclass(frozen=True)
class Outline:
    """`model` is on the meta device. The embedding goes with the first layer, and the head with the last."""

    model: Any
    family: Family
    dtype: torch.dtype
    layers: range

    @property
    def decoder(self) -> Any:
        return self.model.get_decoder()

    @property
    def config(self) -> Any:
        return self.decoder.config

    @property
    def has_embedding(self) -> bool:
        return self.layers.start == 0

    @property
    def has_head(self) -> bool:
        return self.layers.stop == self.config.num_hidden_layers

    @property
    def head_modules(self) -> dict[str, nn.Module]:
        return {"hc_head": self.decoder.hc_head, "norm": self.decoder.norm, "lm_head": self.model.lm_head}

    @property
    def modules(self) -> list[nn.Module]:
        """Those that the part is made of, in order."""
        embedding = [self.decoder.embed_tokens] if self.has_embedding else []
        head = self.head_modules.values() if self.has_head else []
        return [*embedding, *(self.decoder.layers[index] for index in self.layers), *head]

    def name_of(self, module: nn.Module) -> str:
        """Such as "model.layers.3"."""
        return self._names[module]

    def weights_of(self, module: nn.Module) -> dict[str, Tensor]:
        """By their names in the whole model, and in the types that transformers would load them in."""
        kept_wide = [re.compile(pattern) for pattern in self.model._keep_in_fp32_modules_strict or ()]
        return {
            name: weight.float() if any(pattern.search(name) for pattern in kept_wide) else weight
            for name, weight in module.state_dict(prefix=f"{self.name_of(module)}.").items()
        }

    def fill(self, module: nn.Module, make: Callable[[str, Tensor], Tensor]) -> Any:
        """A copy of `module` whose weights are what `make` gives for each of `weights_of`."""
        prefix = f"{self.name_of(module)}."
        weights = {name.removeprefix(prefix): make(name, weight) for name, weight in self.weights_of(module).items()}
        return filled(module, weights)

    @functools.cached_property
    def _names(self) -> dict[nn.Module, str]:
        return {module: name for name, module in self.model.named_modules()}


def filled(module: nn.Module, weights: dict[str, Tensor]) -> Any:
    """A copy of a weightless module, with these weights. Rotary tables are in no checkpoint, and are rebuilt."""
    holder = nn.ModuleList([copy.deepcopy(module)]).requires_grad_(False)
    holder[0].load_state_dict(weights, assign=True)
    for name, child in list(holder.named_modules()):
        if type(child).__name__.endswith("RotaryEmbedding"):
            holder.set_submodule(name, type(child)(child.config))
    return holder[0].eval()
