"""Sizes of axes: plain ints, or sympy expressions for those only known at run time.

An expression is made of three kinds of symbol:
- `named3` stands for a name in the file, such as "batch".
- `_d3` stands for a size of which nothing is known, such as the length of NonZero's result.
- `_b3` stands for the result of broadcasting sizes that may differ. See `broadcasts.py`.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import TypeAlias

import onnx_ir as ir
import sympy

__all__ = ["Dim", "Size", "Symbols", "invented_symbols", "is_plain", "quotient", "substitute", "to_dim", "to_size"]

Size: TypeAlias = int | sympy.Expr  # what we compute with
Dim: TypeAlias = int | ir.SymbolicDim  # the same, as an ir.Shape holds it

_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SUM_OF_PRODUCTS = re.compile(r"([A-Za-z_]\w*|[1-9]\d{0,8})( ?[*+] ?([A-Za-z_]\w*|[1-9]\d{0,8})){0,15}", re.ASCII)
_OUR_SYMBOL = re.compile(r"\b(?:named|_d|_b)\d+\b")
_INVENTED_SYMBOL = re.compile(r"\b_[db]\d+\b")
_PLAIN_TEXT = re.compile(r"(?!.*\*\*(?!2\b))[\w*+/() -]{1,80}")


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, or None if that is certainly not whole or needs a symbol that `size` lacks."""
    if divisor == 0:
        return None
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    result: sympy.Expr = size / divisor
    if result.is_number:
        return int(result) if result.is_integer else None
    return None if sympy.denom(result).free_symbols else result


def substitute(size: Size, replacements: Mapping[Size, Size]) -> Size:
    """Replaces symbols, or products of them, all at once: 4*p*q with p*q as r is 4*r."""
    if isinstance(size, int) or size in replacements:
        return replacements.get(size, size)
    changes = {old: new for old, new in replacements.items() if old != new}
    result = size.subs(changes, simultaneous=True) if changes else size
    return int(result) if result.is_Integer else result


def is_plain(dim: ir.SymbolicDim) -> bool:
    """Whether an expression is worth keeping. Min, Max, high powers and long texts cost ever more to simplify."""
    return _PLAIN_TEXT.fullmatch(dim.value or "") is not None


def invented_symbols(size: Size | Dim) -> list[str]:
    """The symbols in `size` that the file has no name for."""
    return [] if isinstance(size, int) else _INVENTED_SYMBOL.findall(str(size))


def to_size(dim: Dim) -> Size:
    """Takes a dimension that is written in our symbols, never one straight from a file."""
    return dim if isinstance(dim, int) else _parse(str(dim.value))


def to_dim(size: Size) -> Dim:
    return size if isinstance(size, int) else ir.SymbolicDim(str(size))


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> Size:
    symbols = {name: sympy.Symbol(name, integer=True, positive=True) for name in _OUR_SYMBOL.findall(text)}
    size = symbols[text] if text in symbols else sympy.parse_expr(text, symbols)
    return int(size) if size.is_Integer else size


class Symbols:
    """Translates a file's dimension names to symbols of ours, so that no text from a model is ever parsed."""

    def __init__(self) -> None:
        self._ours: dict[str, str] = {}
        self._theirs: dict[str, str] = {}

    def adopt(self, dim: Dim) -> int | str | None:
        """Turns "past + new" into "named0 + named1", any other text into one symbol, and no name into None."""
        if isinstance(dim, int):
            return dim if dim >= 0 else None
        if not dim.value or dim.value == "?":
            return None
        if not dim.value.isdigit() and _SUM_OF_PRODUCTS.fullmatch(dim.value):
            return _IDENTIFIER.sub(lambda match: self._rename(match.group()), dim.value)
        return self._rename(dim.value)

    def _rename(self, name: str) -> str:
        ours = self._ours.setdefault(name, f"named{len(self._ours)}")
        self._theirs[ours] = name
        return ours

    def spell(self, size: Size) -> int | str | None:
        """A size in the file's own names; None if it has a part that the file does not name."""
        if isinstance(size, int):
            return size
        text = str(size)
        if any(name not in self._theirs for name in _OUR_SYMBOL.findall(text)):
            return None
        return _OUR_SYMBOL.sub(lambda match: self._theirs[match.group()], text)
