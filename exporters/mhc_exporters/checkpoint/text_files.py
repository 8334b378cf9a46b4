"""Keeping a checkpoint's tokenizer, chat template and generation config beside its export."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path

import transformers
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from mhc_exporters.checkpoint.source import Checkpoint
from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.io.text_files import replacing_text_folder, text_folder

__all__ = ["keep_text_files"]

_SIGNS_OF_A_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "tekken.json")

_logger = logging.getLogger(__name__)


def keep_text_files(checkpoint: Checkpoint, path: Path) -> list[str]:
    """Replaces the text folder of the model at `path`, and returns the names written there.

    A model is of use without its tokenizer, so one that cannot be kept is a warning, and leaves no folder.
    """
    with replacing_text_folder(path) as folder:
        try:
            if not _has_any(checkpoint.source, _SIGNS_OF_A_TOKENIZER):
                return []
            tokenizer = _load_tokenizer(checkpoint)
            generation_config = _read_generation_config(checkpoint.source)
        except Exception as error:  # transformers, the hub and tokenizers share no narrower base
            _logger.warning(
                "The tokenizer was not kept: %r. To generate text, put a tokenizer.json in %r.",
                first_line(error),
                str(text_folder(path)),
            )
            return []
        # Not a copy: transformers corrects many tokenizers as it loads them, and this writes the corrected one.
        tokenizer.save_pretrained(folder)
        (folder / GENERATION_CONFIG_NAME).write_bytes(generation_config)
        return sorted(file.name for file in folder.iterdir())


def _find(source: str, name: str) -> str | None:
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False)


def _has_any(source: str, names: Iterable[str]) -> bool:
    return any(_find(source, name) for name in names)


def _load_tokenizer(checkpoint: Checkpoint) -> transformers.TokenizersBackend:
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        checkpoint.source, config=checkpoint.config, trust_remote_code=checkpoint.trust_remote_code
    )
    if not isinstance(tokenizer, transformers.TokenizersBackend):
        raise MhcError(f"transformers cannot write a {type(tokenizer).__name__} as a tokenizer.json")
    # Given no vocabulary, transformers builds a tokenizer that knows only its special tokens.
    if not _has_any(checkpoint.source, ["tokenizer.json", "tekken.json", *tokenizer.vocab_files_names.values()]):
        raise MhcError("the checkpoint has a tokenizer's settings, but not its vocabulary")
    return tokenizer


def _read_generation_config(source: str) -> bytes:
    """Where there is none, the end tokens and any other settings come from config.json, as in transformers."""
    if file := _find(source, GENERATION_CONFIG_NAME):
        return Path(file).read_bytes()
    settings = transformers.PreTrainedConfig.get_config_dict(source)[0]
    return transformers.GenerationConfig.from_model_config(settings).to_json_string().encode()
