"""What the layer-by-layer export needs to know of a model family."""

from __future__ import annotations

import abc
import dataclasses
from contextlib import AbstractContextManager
from typing import Any, ClassVar

from torch import Tensor

from mhc_exporters.families.tensor_cache import TensorCache

__all__ = ["Family", "LayerInputs"]


@dataclasses.dataclass(frozen=True)
class LayerInputs:
    streams: Tensor  # [B,S,N,D]
    input_ids: Tensor  # [B,S]
    attention_mask: Tensor  # [B,past+S]
    position_ids: Tensor  # [B,S]
    selected: Tensor | None  # the tokens that the layer before chose to attend to, for a layer that shares its choice


class Family(abc.ABC):
    """`config` is the text model's, and `layer` is one of transformers' decoder layers."""

    # Settings that make a config of this family small enough to run in a moment.
    tiny_sizes: ClassVar[dict[str, Any]]
    # Whether a layer returns its selection beside the streams.
    layers_return_pairs: ClassVar[bool] = False

    @abc.abstractmethod
    def kind(self, config: Any, index: int) -> str:
        """Layers of one kind differ only in their weights, so one trace serves them all."""

    @abc.abstractmethod
    def window(self, config: Any) -> int:
        """The most tokens that a cache of fixed size holds."""

    @abc.abstractmethod
    def indexer_budget(self, config: Any) -> int:
        """The length of text past which an indexer has to leave something out."""

    def selection_width(self, config: Any, index: int) -> int | None:
        """The width of `LayerInputs.selected`, if this layer takes it."""
        return None

    def rotary_embedding(self, decoder: Any) -> Any:
        """The module that all layers share, if there is one."""
        return None

    @abc.abstractmethod
    def run_layer(
        self, layer: Any, rotary: Any, inputs: LayerInputs, cache: TensorCache
    ) -> tuple[Tensor, Tensor | None]:
        """The new streams, and `selected` for the next layer. Call it within `exportable`."""

    @abc.abstractmethod
    def in_slices(self, layer: Any) -> AbstractContextManager[Any]:
        """Makes transformers' own layer take a long text in little memory, by calling its own code on slices."""
