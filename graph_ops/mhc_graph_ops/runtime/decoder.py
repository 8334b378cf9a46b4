"""Feeding an exported language model its own cache. Imports no torch."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Protocol, runtime_checkable

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops.schema import format_shape
from mhc_graph_ops.runtime.fixed_length import FixedLength
from mhc_graph_ops.runtime.runner import ArgumentInfo, Runner, rank_of

__all__ = ["DEFAULT_CHUNK_SIZE", "KEEP_INPUT", "PADDING_ANYWHERE", "Decoder", "empty_cache"]

DEFAULT_CHUNK_SIZE = 256
KEEP_INPUT = "logits_to_keep"
PADDING_ANYWHERE = ("mhc.padding", "anywhere")  # the metadata entry of a model that skips padding wherever it lies

_PAST = "past_key_values."
_PRESENT = "present."
_TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
# Plain keys and values are [B,heads,past,head_dim].
_PAST_AXIS = 2


@runtime_checkable
class _KeepsOutputsOnDevice(Protocol):
    """What an NPU's session adds: outputs that can be fed back without a trip through the host's memory."""

    def run_on_device(self, output_names: Sequence[str] | None, feeds: Mapping[str, ArrayLike]) -> list[ArrayLike]: ...


@dataclasses.dataclass(frozen=True)
class _Past:
    """What the model has taken in. It is never changed, so a step that fails halfway loses nothing."""

    mask: np.ndarray
    cache: Mapping[str, ArrayLike]


class Decoder:
    """Runs a model from `mhc-onnx export` over a batch of texts, any number of tokens at a time.

    The model sees at most `chunk_size` new tokens a row at once. A call that fails changes nothing.
    A model whose caches have a fixed size has a chunk size of its own, and holds at most `max_length` tokens.
    """

    def __init__(self, session: Runner, batch_size: int = 1, *, chunk_size: int = DEFAULT_CHUNK_SIZE) -> None:
        for name, size in (("batch_size", batch_size), ("chunk_size", chunk_size)):
            if not isinstance(size, int | np.integer) or size < 1:
                raise MhcError(f"{name} is {size!r}; it must be a whole number from 1 up.")
        states = [value for value in session.get_inputs() if value.name.startswith(_PAST)]
        _require_language_model(session, states)
        metadata = session.get_modelmeta().custom_metadata_map
        self._fixed = FixedLength.read(metadata)
        if self._fixed is not None:
            _require_batch_size(session, batch_size)
        self._run_session = session.run_on_device if isinstance(session, _KeepsOutputsOnDevice) else session.run
        self._chunk_size = chunk_size
        self._takes_keep = any(value.name == KEEP_INPUT for value in session.get_overridable_initializers())
        self._takes_gaps = PADDING_ANYWHERE in metadata.items()
        self._has_plain_cache = _are_keys_and_values(states)
        self._past = _Past(np.zeros((batch_size, 0), np.int64), empty_cache(session, batch_size))
        # By row: the logits after its last real token, for when its next tokens are all padding.
        self._latest: dict[int, np.ndarray] = {}

    @property
    def length(self) -> int:
        """How many tokens each row has taken in, padding included."""
        return self._past.mask.shape[1]

    @property
    def max_length(self) -> int | None:
        """The `length` at which the model is full, or None if its caches grow."""
        return None if self._fixed is None else self._fixed.max_length

    def step(self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None) -> np.ndarray:
        """The logits [B,S,vocabulary] for the new tokens [B,S]. `attention_mask`, like them, is 0 for padding."""
        ids, mask = self._checked(input_ids, attention_mask)
        past = self._past
        logits = None
        for chunk in self._chunks(ids):
            part, past = self._advance(past, ids[:, chunk], mask[:, chunk], keep=0)
            if logits is None:
                logits = np.empty((*ids.shape, part.shape[2]), part.dtype)
            logits[:, chunk] = part
        assert logits is not None
        self._latest |= {row: logits[row, column].copy() for row, column in _last_tokens(mask).items()}
        self._past = past
        return logits

    def next_logits(self, input_ids: ArrayLike, attention_mask: ArrayLike | None = None) -> np.ndarray:
        """Takes in new tokens as `step` does, and returns the logits [B,vocabulary] after each row's last real one."""
        ids, mask = self._checked(input_ids, attention_mask)
        last_tokens = _last_tokens(mask)
        for row in range(len(ids)):
            if row not in last_tokens and row not in self._latest:
                raise MhcError(f"Row {row} has only padding so far, so nothing follows from it. Give it a real token.")
        past = self._past
        latest = dict(self._latest)
        for chunk in self._chunks(ids):
            # For each row that ends in this chunk, how far back: 1 is the chunk's last column.
            ends = {row: chunk.stop - at for row, at in last_tokens.items() if chunk.start <= at < chunk.stop}
            part, past = self._advance(past, ids[:, chunk], mask[:, chunk], keep=max(ends.values(), default=1))
            latest |= {row: part[row, -distance].copy() for row, distance in ends.items()}
        self._latest = latest
        self._past = past
        return np.stack([latest[row] for row in range(len(ids))])

    def _chunks(self, ids: np.ndarray) -> list[slice]:
        """A model of fixed length takes whole chunks or single tokens. With chunks of 4, it runs 10 tokens:

        1. at the start of a text as 2, 4, 4, since the first two can be padded on the left at no cost;
        2. later as 4, 4, 1, 1, since padding would use up columns of the mask.
        """
        length = ids.shape[1]
        size = self._chunk_size if self._fixed is None else self._fixed.chunk_size
        rest = length % size
        if self._fixed is None:
            starts = list(range(0, length, size))
        elif self.length == 0:
            starts = sorted({0, *range(rest, length, size)})
        else:
            starts = [*range(0, length - rest, size), *range(length - rest, length)]
        return [slice(start, stop) for start, stop in itertools.pairwise([*starts, length])]

    def _checked(self, input_ids: ArrayLike, attention_mask: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
        try:
            ids = np.asarray(input_ids)
            mask = np.ones(ids.shape, np.int64) if attention_mask is None else np.asarray(attention_mask)
        except ValueError as error:
            raise MhcError("The rows differ in length. Pad them, and mark the padding in attention_mask.") from error
        if not ids.size or ids.dtype.kind not in "iu" or ids.astype(np.int64).min() < 0:
            raise MhcError("input_ids is empty or holds something other than token ids. Give integers from 0 up.")
        batch_size = len(self._past.mask)
        if ids.ndim != 2 or len(ids) != batch_size or mask.shape != ids.shape:
            raise MhcError(
                f"input_ids has shape {format_shape(ids.shape)} and attention_mask "
                f"{format_shape(mask.shape)}; both must be [{batch_size},S], for the new tokens only."
            )
        if not np.isin(mask, (0, 1)).all():
            raise MhcError("attention_mask holds something other than 0 and 1. Give 1 for a token and 0 for padding.")
        mask = mask.astype(np.int64)
        if self.max_length is not None and self.length + ids.shape[1] > self.max_length:
            raise MhcError(
                f"The cache is full: it holds {self.max_length} tokens, padding included, and the text would have "
                f"{self.length + ids.shape[1]}. Shorten the text, or compile the model for a larger maximum length."
            )
        if not self._takes_gaps and not self._has_plain_cache and _has_gap(self._past.mask, mask):
            raise MhcError(
                "Padding lies between a row's tokens, and this model's sliding window or recurrent state would take "
                "it for text. Export the checkpoint again with this version, or pad only before a row's first token."
            )
        return ids.astype(np.int64), mask

    def _advance(self, past: _Past, ids: np.ndarray, mask: np.ndarray, keep: int) -> tuple[np.ndarray, _Past]:
        """Returns the logits of at least the last `keep` columns, or with 0, of all."""
        if self._takes_gaps or not _has_gap(past.mask, mask):
            return self._run(past, ids, mask, keep)
        # Plain keys and values do not show whether the graph applies a sliding window, which would count the padding.
        # So the gaps are closed. With . for padding, the past `ab..` and the new `.c.d` run as `..ab` and `cd..`.
        order = np.argsort(1 - mask, axis=1, kind="stable")
        rows = np.arange(len(ids))[:, None]
        logits, present = self._run(_padding_first(past), ids[rows, order], mask[rows, order], keep=0)
        return logits[rows, np.argsort(order, axis=1)], present

    def _run(self, past: _Past, ids: np.ndarray, new_mask: np.ndarray, keep: int) -> tuple[np.ndarray, _Past]:
        mask = np.concatenate([past.mask, new_mask], 1)
        count = ids.shape[1]
        fed_mask = mask
        if self._fixed is not None:
            fed_mask = self._fixed.padded_mask(mask)
            width = 1 if count == 1 else self._fixed.chunk_size
            ids = np.pad(ids, [(0, 0), (width - count, 0)])
        positions = np.maximum(fed_mask.cumsum(1) - 1, 0)[:, -ids.shape[1] :]
        feeds = {"input_ids": ids, "attention_mask": fed_mask, "position_ids": positions, **past.cache}
        if keep and self._takes_keep:
            feeds[KEEP_INPUT] = np.array([keep], np.int64)
        logits, *states = self._run_session(["logits", *map(_present_name, past.cache)], feeds)
        return np.asarray(logits)[:, -count:], _Past(mask, dict(zip(past.cache, states, strict=True)))


def _require_language_model(session: Runner, states: list[ArgumentInfo]) -> None:
    inputs = {value.name for value in session.get_inputs()}
    outputs = {value.name for value in session.get_outputs()}
    if "input_streams" in inputs or "output_streams" in outputs:
        raise MhcError(
            "The model holds only some of a checkpoint's layers, so it cannot turn tokens into logits. "
            "Export all of the layers."
        )
    needed_outputs = ["logits", *(_present_name(state.name) for state in states)]
    problems = [f"no input {name}" for name in _TOKEN_INPUTS if name not in inputs]
    problems += [f"no output {name}" for name in needed_outputs if name not in outputs]
    # A later rank may hold a stage without attention, and so no cache.
    if not states and rank_of(session) == 0:
        problems.append("no cache")
    if problems:
        raise MhcError(
            f"The model is not a language model with a cache: it has {problems[0]}. "
            "Make one from a checkpoint with `mhc-onnx export`."
        )


def _require_batch_size(session: Runner, batch_size: int) -> None:
    rows = next(value.shape[0] for value in session.get_inputs() if value.name == "input_ids")
    if rows != batch_size:
        raise MhcError(f"batch_size is {batch_size}, and the model was fixed for a batch of {rows}. Make them equal.")


def _present_name(past_name: str) -> str:
    return _PRESENT + past_name.removeprefix(_PAST)


def empty_cache(session: Runner, batch_size: int) -> dict[str, np.ndarray]:
    """Zeros for each of the model's states, with no entries along any axis that grows."""
    cache = {}
    for state in session.get_inputs():
        if state.name.startswith(_PAST):
            element_type = state.type.removeprefix("tensor(").removesuffix(")")
            shape = [batch_size, *(size if isinstance(size, int) else 0 for size in state.shape[1:])]
            cache[state.name] = np.zeros(shape, ir.DataType[element_type.upper()].numpy())
    return cache


def _are_keys_and_values(states: list[ArgumentInfo]) -> bool:
    """Whether the cache is a key and a value for every past token, and nothing else."""
    kinds = {state.name.rpartition(".")[2] for state in states}
    all_grow = all(len(state.shape) == 4 and not isinstance(state.shape[_PAST_AXIS], int) for state in states)
    return all_grow and kinds in ({"key", "value"}, set())


def _last_tokens(mask: np.ndarray) -> dict[int, int]:
    """For each row that has a real token, the column of its last one."""
    return {row: int(np.flatnonzero(flags)[-1]) for row, flags in enumerate(mask) if flags.any()}


def _has_gap(past_mask: np.ndarray, new_mask: np.ndarray) -> bool:
    """Whether any row has padding between two real tokens."""
    mask = np.concatenate([past_mask, new_mask], 1)
    starts_of_runs = np.diff(mask, axis=1, prepend=0) > 0
    return bool((starts_of_runs.sum(1) > 1).any())


def _padding_first(past: _Past) -> _Past:
    """A key carries its position with it, so it may change slots."""
    order = np.argsort(past.mask, axis=1, kind="stable")
    slots = order[:, None, :, None]
    cache = {name: np.take_along_axis(np.asarray(state), slots, _PAST_AXIS) for name, state in past.cache.items()}
    return _Past(np.take_along_axis(past.mask, order, 1), cache)
