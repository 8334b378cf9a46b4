"""Giving a module's weights their first values, also when it was built on the meta device."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mhc_exporters.compat import edit_count
from mhc_exporters.ops import sharding

__all__ = ["ModuleWithFirstValues"]


class ModuleWithFirstValues(nn.Module):
    """A module whose weights get their first values even if a transformers checkpoint lacks them.

    `from_pretrained` builds a model on the meta device, and sets `_is_hf_initialized` on each weight that it loads. The
    other weights become raw memory. It fills those of the classes that it knows, and then sets the same attribute on
    every module. That is the only call which we get.
    """

    _unfilled: frozenset[str] = frozenset()  # the names of the weights whose values are still to come
    _was_visited = False

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_pre_hook(ModuleWithFirstValues._note_loading)

    def _first_values(self) -> Mapping[str, Tensor]:
        raise NotImplementedError

    def reset_parameters(self) -> None:
        """Gives the module's own weights their first values."""
        # A model's `_init_weights` may call this in the midst of `from_pretrained`.
        self._fill(lambda name, weight: not (name in self._unfilled and _is_loaded(weight)))

    @property
    def _is_hf_initialized(self) -> bool:
        return self._was_visited

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, is_visited: bool) -> None:
        self._was_visited = is_visited
        if is_visited and self._unfilled:
            self._fill(lambda name, weight: name in self._unfilled and _is_raw(weight))

    @torch.no_grad()
    def _fill(self, is_wanted: Callable[[str, Tensor], bool]) -> None:
        weights = dict(self.named_parameters(recurse=False))
        wanted = {name for name, weight in weights.items() if is_wanted(name, weight) and not weight.is_meta}
        values = self._first_values() if wanted else {}  # which may draw random numbers
        for name, value in values.items():
            if name in wanted:
                weights[name].copy_(sharding.placed_like(value, weights[name]))
        # `from_pretrained` also discards a weight that was given a real device.
        is_provisional = torch.get_default_device().type == "meta"
        self._unfilled = frozenset(name for name, weight in weights.items() if is_provisional or weight.is_meta)

    def _note_loading(self, state_dict: Mapping[str, Any], prefix: str, *_: Any) -> None:
        self._unfilled = frozenset(name for name in self._unfilled if prefix + name not in state_dict)


def _is_loaded(weight: Tensor) -> bool:
    return getattr(weight, "_is_hf_initialized", False)


def _is_raw(weight: Tensor) -> bool:
    """Neither loaded, nor written by the model's own `_init_weights`. Inference mode keeps no count of writes."""
    return not _is_loaded(weight) and (weight.is_inference() or edit_count(weight) == 0)
