"""Text in, text out. Imports no torch, unless the model's stages run under torchrun."""

from __future__ import annotations

import dataclasses
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np

from mhc_graph_ops.commands.opening import open_session
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import ModelSource, PathLike
from mhc_graph_ops.io.text_files import text_folder
from mhc_graph_ops.runtime.decoder import Decoder
from mhc_graph_ops.runtime.generation_config import GenerationConfig
from mhc_graph_ops.runtime.runner import Runner, broadcast, rank_of
from mhc_graph_ops.runtime.sampling import Sampling, require_count
from mhc_graph_ops.runtime.tokenizer import TextStream, Tokenizer

__all__ = ["GenerateReport", "generate"]


@dataclasses.dataclass(frozen=True)
class GenerateReport:
    """`tokens` are the new ones, with the end token if one came. `text` has no special tokens.

    The first new token comes from the prefill, so with only one there is no decode rate.
    """

    text: str
    tokens: list[int]
    prompt_tokens: list[int]
    stopped_by: Literal["end_token", "length", "full_cache"]
    used_chat_template: bool
    sampling: Sampling
    seed: int | None
    not_applied: list[str]
    prefill_tokens_per_second: float
    decode_tokens_per_second: float | None
    rank: int


def generate(
    model: ModelSource | Runner,
    prompt: str,
    *,
    max_new_tokens: int | None = None,
    sample: bool | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    chat_template: bool = True,
    tokenizer: PathLike | None = None,
    threads: int | None = None,
    on_text: Callable[[str], object] | None = None,
) -> GenerateReport:
    """Continues `prompt`, or answers it if the model has a chat template. `model` may be an open session.

    A setting left at None follows the generation config, which is in the folder `tokenizer`, by default the one that
    export wrote beside the model's path. `on_text` gets each piece of text as it comes; under torchrun, on rank 0 only.
    """
    if not isinstance(prompt, str):
        raise MhcError(f"The prompt is of type {type(prompt).__name__}. Give one string.")
    if isinstance(model, str | os.PathLike) and not Path(model).exists():
        raise MhcError(f"There is no model '{model}'. Name an .onnx file, or a folder of stages.")
    if max_new_tokens is not None:
        require_count("max_new_tokens", max_new_tokens, least=1)
    if seed is not None:
        require_count("seed", seed, least=0)

    # All that is quick to get wrong comes before the model, which can take minutes to load.
    folder = _own_tokenizer(model) if tokenizer is None else Path(tokenizer)
    vocabulary = Tokenizer(folder)
    config = GenerationConfig(folder)
    sampling = config.sampling(sample, temperature, top_k, top_p, repetition_penalty)
    template = vocabulary.chat_template() if chat_template else None
    prompt_tokens = vocabulary.encode(prompt, template)
    if not prompt_tokens:
        raise MhcError("The prompt has no tokens. Give some text to continue.")
    limit = max_new_tokens or config.max_new_tokens(len(prompt_tokens))
    end_tokens = config.end_tokens or vocabulary.end_tokens

    session = open_session(model, threads)
    rank = rank_of(session)
    chooser = _TokenChooser(session, prompt_tokens, sampling, seed)
    stream = TextStream(vocabulary, prompt_tokens)
    pieces: list[str] = []

    def emit(piece: str) -> None:
        pieces.append(piece)
        if piece and on_text is not None and rank == 0:
            on_text(piece)

    for _ in range(limit):
        token = chooser.next_token()
        if token in end_tokens:
            break
        emit(stream.add(token))
        if chooser.is_full:
            break
    emit(stream.rest())

    prefill_seconds, *decode_seconds = chooser.seconds
    return GenerateReport(
        text="".join(pieces),
        tokens=chooser.tokens[len(prompt_tokens) :],
        prompt_tokens=prompt_tokens,
        stopped_by="end_token" if token in end_tokens else "full_cache" if chooser.is_full else "length",
        used_chat_template=template is not None,
        sampling=sampling,
        seed=None if sampling.is_greedy else chooser.seed,
        not_applied=config.not_applied(sampling),
        prefill_tokens_per_second=len(prompt_tokens) / prefill_seconds,
        decode_tokens_per_second=len(decode_seconds) / sum(decode_seconds) if decode_seconds else None,
        rank=rank,
    )


def _own_tokenizer(model: ModelSource | Runner) -> Path:
    if not isinstance(model, str | os.PathLike):
        raise MhcError("The model has no path, so its tokenizer cannot be found. Name that folder with `tokenizer`.")
    return text_folder(model)


class _TokenChooser:
    """Extends `tokens` by one at a time, and notes the `seconds` that each took."""

    def __init__(self, session: Runner, prompt: list[int], sampling: Sampling, seed: int | None) -> None:
        self._session = session
        self._decoder = Decoder(session)
        _require_known_tokens(session, prompt)
        self._sampling = sampling
        self.seed = broadcast(session, secrets.randbits(32) if seed is None else seed)
        self._random = np.random.default_rng(self.seed)
        self.tokens = list(prompt)
        self.seconds: list[float] = []

    @property
    def is_full(self) -> bool:
        """Whether a cache of fixed size has no room for the last token."""
        return self._decoder.length == self._decoder.max_length

    def next_token(self) -> int:
        start = time.perf_counter()
        logits = self._decoder.next_logits([self.tokens[self._decoder.length :]])[0]
        if not np.isfinite(logits).all():
            raise MhcError(
                f"The logits after {len(self.tokens)} tokens hold NaN or infinity. If the model is in float16, it has "
                "overflowed: export it in bfloat16 or float32. Otherwise, check its weights."
            )
        # One seed is not enough: on another processor, a probability may round the other way.
        token = broadcast(self._session, self._sampling.choose(logits, self.tokens, self._random))
        self.tokens.append(token)
        self.seconds.append(time.perf_counter() - start)
        return token


def _require_known_tokens(session: Runner, prompt: list[int]) -> None:
    (logits,) = (output for output in session.get_outputs() if output.name == "logits")
    size = logits.shape[-1] if logits.shape else None
    if isinstance(size, int) and max(prompt) >= size:
        raise MhcError(
            f"The prompt has token {max(prompt)}, and the model knows only {size} tokens. "
            "Use the tokenizer of the model's own checkpoint."
        )
