"""Running the written graph step by step with its cache, and keeping what it computes for each row's own tokens."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from mhc_exporters.checkpoint.whole.check.parts import LOGITS, Part
from mhc_exporters.checkpoint.whole.check.texts import Text
from mhc_exporters.checkpoint.whole.padding import Padding
from mhc_graph_ops.runtime.decoder import KEEP_INPUT, empty_cache
from mhc_graph_ops.runtime.session import Session

__all__ = ["GraphRun", "Row"]

# A longer step gives only this many logits, so that memory does not grow with the vocabulary times the text.
_MOST_LOGITS = 16


@dataclasses.dataclass(frozen=True)
class Row:
    """One row without its padding."""

    ids: Tensor  # [1,L]
    steps: list[str]  # for each token, the words for the step that took it in
    values: dict[str, Tensor]  # by name, [1,L,...]; the logits are those of the tokens `with_logits`
    with_logits: list[int]


class GraphRun:
    """Makes outputs of the values in `model` that the check needs."""

    def __init__(self, model: ir.Model, parts: dict[str, Part], padding: Padding) -> None:
        graph = model.graph
        self._padding = padding
        self._inner = [name for name in parts if name != LOGITS]
        self._inner += [str(value.name) for part in parts.values() for value in part.choices]
        # The weights of a site may be computed, by a Cast for one.
        weights = {value for part in parts.values() for node in part.pres for value in node.inputs[1:4] if value}
        self._weight_names = [str(value.name) for value in weights]
        self.weights: dict[str, Tensor] = {}
        values = ir.convenience.create_value_mapping(graph)
        graph.outputs.extend(values[name] for name in (*self._inner, *self._weight_names))
        self._session = Session(model, threads=torch.get_num_threads())

    def rows(self, text: Text) -> Iterator[Row]:
        steps = list(self._steps(text))
        for row, (ids, mask) in enumerate(zip(text.ids, text.mask, strict=True)):
            words: list[str] = []
            with_logits: list[int] = []
            pieces = collections.defaultdict(list)
            for (step, length), (start, results) in zip(text.steps, steps, strict=True):
                slots = np.flatnonzero(mask[start : start + length])
                inside = np.arange(len(slots)) if self._padding is Padding.REORDERED else slots
                for name in self._inner:
                    pieces[name].append(_by_token(results[name], len(text.ids), length)[row, inside])
                dropped = max(length - _MOST_LOGITS, 0)
                pieces[LOGITS].append(results[LOGITS][row, slots[slots >= dropped] - dropped])
                with_logits += (len(words) + np.flatnonzero(slots >= dropped)).tolist()
                words += [step] * len(slots)
            values = {name: _to_torch(np.concatenate(arrays))[None] for name, arrays in pieces.items()}
            yield Row(torch.from_numpy(ids[mask > 0])[None], words, values, with_logits)

    def _steps(self, text: Text) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
        """Each step's first slot, and its results."""
        cache = empty_cache(self._session, len(text.ids))
        present = {name: name.replace("past_key_values", "present") for name in cache}
        names = [LOGITS, *self._inner, *self._weight_names, *present.values()]
        positions = np.maximum(text.mask.cumsum(1) - 1, 0)
        start = 0
        for _, length in text.steps:
            stop = start + length
            feeds = {
                "input_ids": text.ids[:, start:stop],
                "attention_mask": text.mask[:, :stop],
                "position_ids": positions[:, start:stop],
            }
            if length > _MOST_LOGITS:
                feeds[KEEP_INPUT] = np.array([_MOST_LOGITS], np.int64)
            results = dict(zip(names, self._session.run(names, feeds | cache), strict=True))
            cache = {name: results.pop(present[name]) for name in cache}
            self.weights = {name: _to_torch(results.pop(name)) for name in self._weight_names}
            yield start, results
            start = stop


def _by_token(array: np.ndarray, batch: int, length: int) -> np.ndarray:
    """Boundaries are [B,S,...] already, and a router's choices may be [B*S,...]."""
    return array.reshape(batch, length, -1)


def _to_torch(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.int64 if array.dtype.kind == "i" else np.float32))
