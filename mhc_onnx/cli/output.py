"""How commands print. Names from a model are shown as text: never as markup, never as control codes.

Text is folded to the terminal's width, or to COLUMNS, but only between words, so that a name stays whole. Piped text
is not folded, since it is for grep and logs. For reports that grow with the model, see `grouping`.
"""

import contextlib
import dataclasses
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.cells import cell_len

__all__ = [
    "as_text",
    "counted",
    "format_array",
    "format_bytes",
    "print_error",
    "print_json",
    "print_line",
    "print_table",
    "print_unfolded",
    "showing_warnings",
    "table_lines",
    "text_lines",
]

_GAP = "  "
_INDENT = "  "
_WORD = re.compile(r"'[^']*'(?!\w)\S*|`[^`]*`\S*|\S+")  # a name in quotes is one word, even with spaces in it
_PACKAGES = ("mhc_ascend", "mhc_exporters", "mhc_graph_ops", "mhc_onnx")

# Its warnings quote a model's names, control codes and all, about faults that our own errors then name.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def as_text(value: object) -> str:
    """`value` on one line, with every unprintable character escaped."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value))


def counted(count: int, noun: str) -> str:
    """Such as "1 site" or "1,200 sites"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_array(element_type: str | None, shape: Sequence[int | str | None] | None) -> str:
    """Such as "float32[batch,4,128]"."""
    from mhc_graph_ops.ops.schema import format_shape

    return (element_type or "?") + format_shape(shape)


def format_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 10) // 10, 3)
    return f"{count / 1024**power:,.1f} {'KMG'[power - 1]}iB"


def print_unfolded(value: object) -> None:
    """Prints one line however long it is, such as a command for the user to copy."""
    encoding = sys.stdout.encoding or "utf-8"
    print(as_text(value).encode(encoding, "backslashreplace").decode(encoding))


def print_line(value: object = "") -> None:
    for line in text_lines(value):
        print_unfolded(line)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints every row. A cell that is a list takes one line per item."""
    heading, *body = table_lines(headers, rows)
    for lines in (heading, *body, [""]):
        for line in lines:
            print_unfolded(line)


def print_error(message: object) -> None:
    print(f"mhc-onnx: error: {as_text(message)}", file=sys.stderr)


def print_json(report: object) -> None:
    """Prints a dataclass, or containers of them. A field that is left out of its repr is left out here too."""

    def plain(value: object) -> object:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.repr}
        return str(value)

    print(json.dumps(report, indent=2, default=plain))


class _WarningPrinter(logging.Handler):
    def __init__(self, reword: Callable[[str], str]) -> None:
        super().__init__(logging.WARNING)
        self._reword = reword

    def emit(self, record: logging.LogRecord) -> None:
        print(f"mhc-onnx: {record.levelname.lower()}: {as_text(self._reword(record.getMessage()))}", file=sys.stderr)


@contextlib.contextmanager
def showing_warnings(reword: Callable[[str], str]) -> Iterator[None]:
    """Inside this, the warnings that the library logs go through `reword` to stderr."""
    printer = _WarningPrinter(reword)
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, _PACKAGES):
            logger.addHandler(printer)
            stack.callback(logger.removeHandler, printer)
        yield


def text_lines(value: object) -> list[str]:
    """A sentence or two, folded, with the later lines indented."""
    return _fold(as_text(value), _screen_width(), _INDENT)


def table_lines(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> list[list[str]]:
    """The lines of the heading, and then those of each row."""
    table = [[_items(cell) for cell in row] for row in (headers, *rows)]
    widths = _column_widths(table)
    heading, *body = (_row_lines(row, widths) for row in table)
    longest = max(cell_len(line) for lines in (heading, *body) for line in lines)
    return [[*heading, "-" * min(longest, _screen_width())], *body]


def _screen_width() -> int:
    if sys.stdout.isatty() or "COLUMNS" in os.environ:
        return shutil.get_terminal_size().columns
    return sys.maxsize


def _fold(text: str, width: int, indent: str = "") -> list[str]:
    """A word that is longer than `width` stays whole, on a line of its own."""
    if cell_len(text) <= width:
        return [text]
    lines: list[str] = []
    for word in _WORD.findall(text):
        if lines and cell_len(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(indent + word if lines else word)
    return lines


def _items(cell: object) -> list[str]:
    return [as_text(item) for item in (cell if isinstance(cell, list) else [cell])]


def _column_widths(table: list[list[list[str]]]) -> dict[int, int]:
    """The width of each column, by its index. A column whose words are too long to fit beside the rest has none."""
    widths = {}
    narrowest = {}
    for index, column in enumerate(zip(*table, strict=True)):
        items = [item for cell in column for item in cell]
        widths[index] = max(map(cell_len, items), default=0)
        narrowest[index] = max((cell_len(word) for item in items for word in _WORD.findall(item)), default=0)

    def fits(candidate: dict[int, int]) -> bool:
        indent = len(_INDENT) if len(candidate) < len(table[0]) else 0
        return indent + sum(candidate.values()) + len(_GAP) * (len(candidate) - 1) <= _screen_width()

    while narrowest and not fits(narrowest):
        # The first column names the row, so it reads best on a line of its own.
        apart = 0 if 0 in narrowest else max(narrowest, key=lambda index: narrowest[index])
        del narrowest[apart], widths[apart]
    while widths and not fits(widths):
        slackest = max(widths, key=lambda index: widths[index] - narrowest[index])
        widths[slackest] -= 1
    return widths


def _row_lines(row: list[list[str]], widths: dict[int, int]) -> list[str]:
    """The cells that have no column come first, on lines of their own, and the rest is indented under them."""
    apart = [item for index, cell in enumerate(row) if index not in widths for item in cell if item]
    lines = [line for item in apart for line in _fold(item, _screen_width(), _INDENT)]
    indent = _INDENT if len(widths) < len(row) else ""
    cells = {index: [line for item in row[index] for line in _fold(item, widths[index])] for index in widths}
    for depth in range(max(map(len, cells.values()), default=0)):
        parts = {index: cell[depth] if depth < len(cell) else "" for index, cell in cells.items()}
        padded = [part + " " * (widths[index] - cell_len(part)) for index, part in parts.items()]
        lines.append((indent + _GAP.join(padded)).rstrip())
    return lines
