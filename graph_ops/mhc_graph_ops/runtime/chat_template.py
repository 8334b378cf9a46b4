"""Rendering a chat template as transformers does. It comes with the checkpoint, so it runs in Jinja's sandbox."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping
from typing import NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from mhc_graph_ops.errors import MhcError, first_line

__all__ = ["render_chat"]

_REMEDY = "Correct it, or turn it off and write the prompt in full."


def render_chat(template: str, prompt: str, special_tokens: Mapping[str, str]) -> str:
    """The text of a chat in which the user has said `prompt`, and the model speaks next."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = datetime.datetime.now().strftime
    messages = [{"role": "user", "content": prompt}]
    try:
        text = environment.from_string(template).render(
            special_tokens, messages=messages, tools=None, documents=None, add_generation_prompt=True
        )
    except Exception as error:  # a template is a program, and can fail in any way
        raise MhcError(f"The chat template failed: {first_line(error)}. {_REMEDY}") from error
    if not text:
        raise MhcError(f"The chat template failed: it gave no text. {_REMEDY}")
    return text


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the model's own words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
