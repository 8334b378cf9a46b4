"""Feeding an exported language model its own cache. Imports no torch."""

import ml_dtypes
import numpy as np

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops.schema import format_shape
from mhc_graph_ops.runtime.session import Session

__all__ = ["Decoder"]

_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(bfloat16)": ml_dtypes.bfloat16}


class Decoder:
    """Runs a model from `mhc-onnx export` over a batch of texts, any number of tokens at a time."""

    def __init__(self, session: Session, batch_size: int = 1) -> None:
        self._session = session
        self._mask = np.zeros((batch_size, 0), np.int64)
        # An empty cache is zeros, with no entries along any axis that grows.
        self._cache = {
            value.name: np.zeros(
                [batch_size, *(size if isinstance(size, int) else 0 for size in value.shape[1:])], _TYPES[value.type]
            )
            for value in session.get_inputs()
            if value.name.startswith("past_key_values.")
        }

    @property
    def length(self) -> int:
        """How many tokens each row has taken in, padding included."""
        return self._mask.shape[1]

    def step(self, input_ids: np.ndarray, attention_mask: np.ndarray | None = None) -> np.ndarray:
        """The logits [B,S,vocabulary] for the new tokens [B,S]. `attention_mask`, like them, is 0 for padding."""
        input_ids = np.asarray(input_ids)
        if not input_ids.size or input_ids.dtype.kind not in "iu" or input_ids.min() < 0:
            raise MhcError("input_ids is empty or holds something other than token ids. Give integers from 0 up.")
        input_ids = input_ids.astype(np.int64)
        new_mask = np.ones_like(input_ids) if attention_mask is None else np.asarray(attention_mask, np.int64)
        if input_ids.ndim != 2 or len(input_ids) != len(self._mask) or new_mask.shape != input_ids.shape:
            raise MhcError(
                f"input_ids has shape {format_shape(input_ids.shape)} and attention_mask "
                f"{format_shape(new_mask.shape)}; both must be [{len(self._mask)},S], for the new tokens only."
            )
        mask = np.concatenate([self._mask, new_mask], 1)
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, self.length :]
        names = ["logits", *(name.replace("past_key_values", "present") for name in self._cache)]
        feeds = {"input_ids": input_ids, "attention_mask": mask, "position_ids": positions, **self._cache}
        logits, *states = self._session.run(names, feeds)
        self._mask, self._cache = mask, dict(zip(self._cache, states, strict=True))
        return logits
