"""Comparing an exported model, run step by step with its cache, with transformers run once over the whole text."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from mhc_graph_ops.progress import progress
from mhc_graph_ops.runtime.decoder import Decoder
from mhc_graph_ops.runtime.session import Session

__all__ = ["Check", "check_export"]

FLOAT32_TOLERANCE = 1e-4
# A 16-bit export may be this many times as far from the float32 model as PyTorch's own 16-bit run is.
NARROW_FACTOR = 4.0
_LONGEST_PROMPT = 300
_SHORTEST_PROMPT = 21
_CONTINUATION = 13
_DECODED_TOKENS = 9


@dataclasses.dataclass(frozen=True)
class Check:
    """Errors are those of a token's logits, relative to its largest: the worst token's, or in 16 bits the median."""

    name: str
    batch: int
    past: int
    tokens: int
    error: float
    tolerance: float
    passed: bool


@dataclasses.dataclass(frozen=True)
class _Text:
    ids: np.ndarray
    mask: np.ndarray
    phases: dict[str, list[int]]  # the lengths of the steps that take it in
    batch: int  # how many of its rows run together


def check_export(model: Any, path: Path) -> list[Check]:
    texts = _texts(model.config.get_text_config())
    is_narrow = model.get_input_embeddings().weight.dtype != torch.float32
    checks: list[Check] = []
    with progress("Checking against PyTorch", 2 * len(texts)) as advance:
        exact, own = [], []
        for text in texts:
            exact.append(_reference(model, text, widen=True))
            own.append(_token_errors(_reference(model, text, widen=False), exact[-1]) if is_narrow else None)
            advance(1)
        session = Session(path)
        for text, expected, own_errors in zip(texts, exact, own, strict=True):
            checks += _check_text(session, text, expected, own_errors)
            advance(1)
    return checks


def _texts(config: Any) -> list[_Text]:
    rng, prompt = np.random.default_rng(0), _prompt_length(config)
    long = {"prefill, padded": [prompt], "prefill after a cache": [_CONTINUATION], "decode": [1] * _DECODED_TOKENS}
    short = {"decode from an empty cache": [1] * _DECODED_TOKENS}
    texts = []
    for phases, padding, batch in ((long, [0, 1, 2, 3, 5, prompt // 2, prompt - 2], 7), (short, [0] * 7, 1)):
        length = sum(map(sum, phases.values()))
        mask = (np.arange(length) >= np.array(padding)[:, None]).astype(np.int64)
        texts.append(_Text(rng.integers(config.vocab_size, size=mask.shape), mask, phases, batch))
    return texts


def _prompt_length(config: Any) -> int:
    """Long enough to overflow the sliding window, complete groups and make the indexer choose, where that is cheap."""
    rates = getattr(config, "compress_rates", None) or {}
    indexed = getattr(config, "index_topk", 0) * rates.get("compressed_sparse_attention", 1)
    reach = max(getattr(config, "sliding_window", None) or 0, 2 * max(rates.values(), default=0), indexed)
    room = getattr(config, "max_position_embeddings", sys.maxsize) - _CONTINUATION - _DECODED_TOKENS
    return max(min(max(reach + 7, _SHORTEST_PROMPT), _LONGEST_PROMPT, room), 7)


@contextlib.contextmanager
def _ties_as_in_onnx(model: Any) -> Iterator[None]:
    """An indexer's scores tie at zero, and torch.topk, unlike ONNX, does not say who wins."""
    modeling = sys.modules[type(model).__module__]
    select = getattr(modeling, "select_topk_indices", None)
    if select is None or not modeling.__name__.startswith("transformers.models."):
        yield
        return
    with mock.patch.object(modeling, "select_topk_indices", functools.partial(select, deterministic=True)):
        yield


@torch.no_grad()
def _reference(model: Any, text: _Text, widen: bool) -> np.ndarray:
    mask = torch.from_numpy(text.mask)
    inputs = {"input_ids": torch.from_numpy(text.ids), "attention_mask": mask, "use_cache": False}
    inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    weights = {name: weight.float() for name, weight in model.named_parameters()} if widen else {}
    with _ties_as_in_onnx(model):
        return torch.func.functional_call(model, weights, (), inputs).logits.float().numpy()


def _token_errors(logits: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.abs(logits.astype(np.float32) - expected).max(-1) / np.maximum(np.abs(expected).max(-1), 1e-30)


def _run(session: Session, text: _Text, rows: slice) -> np.ndarray:
    decoder, logits = Decoder(session, text.batch), []
    for length in itertools.chain.from_iterable(text.phases.values()):
        new = np.s_[rows, decoder.length : decoder.length + length]
        logits.append(decoder.step(text.ids[new], text.mask[new]))
    return np.concatenate(logits, 1)


def _check_text(session: Session, text: _Text, expected: np.ndarray, own_errors: np.ndarray | None) -> Iterator[Check]:
    batches = [slice(row, row + text.batch) for row in range(0, len(text.ids), text.batch)]
    all_errors = _token_errors(np.concatenate([_run(session, text, rows) for rows in batches]), expected)
    is_token, positions, past = text.mask > 0, np.arange(text.mask.shape[1]), 0
    for name, lengths in text.phases.items():
        in_phase = is_token & (positions >= past) & (positions < past + sum(lengths))
        errors = all_errors[in_phase]
        if own_errors is None:
            error, tolerance = errors.max(), FLOAT32_TOLERANCE
        else:
            # Rounding sends a few tokens to other experts, in PyTorch too, so the worst token says nothing.
            typical = max(np.median(own_errors[is_token]), np.median(own_errors[in_phase]))
            error, tolerance = np.median(errors), NARROW_FACTOR * typical
        passed = bool(np.isfinite(errors).all() and error <= tolerance)
        yield Check(name, text.batch, past, sum(lengths), float(error), float(tolerance), passed)
        past += sum(lengths)
