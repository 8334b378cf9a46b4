"""Text to tokens and back, from a folder of transformers' tokenizer files. Imports no transformers."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.io.text_files import read_settings, read_text
from mhc_graph_ops.runtime.chat_template import render_chat

__all__ = ["TextStream", "Tokenizer"]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """As in transformers, tokenizer.json alone decides whether a text starts with BOS; `add_bos_token` does not."""

    def __init__(self, folder: Path) -> None:
        self._config_path = folder / "tokenizer_config.json"
        self._template_path = folder / "chat_template.jinja"
        self._backend = _load(folder / "tokenizer.json")
        self._settings = read_settings(self._config_path)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = self._settings.get("split_special_tokens") is True

    @property
    def end_tokens(self) -> list[int]:
        text = self._special_tokens().get("eos_token")
        token = None if text is None else self._backend.token_to_id(text)
        return [] if token is None else [token]

    def chat_template(self) -> str | None:
        if self._template_path.exists():
            return read_text(self._template_path)
        template = self._settings.get("chat_template")
        if isinstance(template, list):  # of {"name": ..., "template": ...}
            defaults = (entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default")
            template = next(defaults, {}).get("template", template)
        if template and not isinstance(template, str):
            raise MhcError(
                f"'{self._config_path}' has no default chat template. "
                f"Put the one to use in '{self._template_path}', or turn the template off."
            )
        return template or None

    def encode(self, prompt: str, chat_template: str | None) -> list[int]:
        text = prompt if chat_template is None else render_chat(chat_template, prompt, self._special_tokens())
        try:
            # A template writes BOS itself, if the model wants one.
            return self._backend.encode(text, add_special_tokens=chat_template is None).ids
        except Exception as error:  # tokenizers raises nothing narrower
            raise MhcError(f"Cannot tokenize the prompt: {first_line(error)}. Give it as valid UTF-8 text.") from error

    def decode(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(list(tokens), skip_special_tokens=True)

    def _special_tokens(self) -> dict[str, str]:
        """Such as bos_token. Each is stored as its text, or as an object with that as its "content"."""
        stored = {name: value for name, value in self._settings.items() if name.endswith("_token")}
        texts = {name: value.get("content") if isinstance(value, dict) else value for name, value in stored.items()}
        return {name: text for name, text in texts.items() if isinstance(text, str)}


class TextStream:
    """Turns the tokens that follow a prompt into text, as they come.

    A token cannot be decoded alone: it may hold part of a character, and a text's first token loses its leading space.
    So new tokens are decoded after those of the previous piece, whose text is then cut off.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._previous = list(prompt)
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        """The text that `token` completes, which may be none."""
        self._waiting.append(token)
        piece = self.rest()
        if not piece or piece.endswith(_INCOMPLETE):
            return ""
        self._previous = self._waiting
        self._waiting = []
        return piece

    def rest(self) -> str:
        """The text that `add` has held back."""
        known = self._tokenizer.decode(self._previous)
        text = self._tokenizer.decode(self._previous + self._waiting)
        # With byte tokens, one bad byte spoils the good ones before it, which are already out.
        return text.removeprefix(known) if text.startswith(known) else self._tokenizer.decode(self._waiting)


def _load(path: Path) -> tokenizers.Tokenizer:
    if not path.exists():
        raise MhcError(
            f"There is no '{path}'. Export the checkpoint again, which keeps its tokenizer there, "
            "or name a folder that has its tokenizer.json."
        )
    content = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(content)
    except Exception as error:  # tokenizers raises nothing narrower
        raise MhcError(f"Cannot load '{path}': {first_line(error)}. Export the checkpoint again.") from error
