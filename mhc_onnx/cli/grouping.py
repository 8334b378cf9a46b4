"""How to print whatever grows with the model: a row or a sentence for each site, node or tensor.

Equal ones are printed once, under the first one's name. Problems come first. What does not fit in `max_lines` is
counted in a last line. With `verbose`, every one is printed, in the order given. For example:

    print_rows(["node", "type"], [Row(node.name, [node.type], is_problem=node.failed) ...], verbose=args.verbose)
    print_notes([Note("Left alone at", finding.node, finding.reason) ...], verbose=args.verbose)

A screen has 24 lines. A command that prints several lists shares those out through `max_lines`.
"""

import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from mhc_onnx.cli.output import print_line, print_unfolded, table_lines, text_lines

__all__ = ["Note", "Row", "grouped", "join_names", "print_notes", "print_rows"]

T = TypeVar("T")

_QUOTED_NAME = re.compile(r"(?<!\w)'[^']*'(?!\w)")


@dataclasses.dataclass(frozen=True)
class Row:
    """A row of a table: `name` is its first cell. Rows are equal if their other cells are."""

    name: str
    cells: Sequence[object]
    is_problem: bool = False
    count: int = 1  # how many it stands for, if the caller has merged some itself


@dataclasses.dataclass(frozen=True)
class Note:
    """Printed as "`heading` '`name`': `text`". Notes are equal if they differ only in names, which are in quotes."""

    heading: str
    name: str
    text: str
    is_problem: bool = True


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items with equal keys, in the order in which each key first comes."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def join_names(names: Sequence[str], *, verbose: bool, most: int = 3) -> str:
    """For a list inside a sentence: "a, b, c and 83 more"."""
    if verbose or len(names) <= most + 1:
        return ", ".join(names)
    return f"{', '.join(names[:most])} and {len(names) - most:,} more"


def print_rows(headers: Sequence[str], rows: Iterable[Row], *, verbose: bool, max_lines: int = 12) -> None:
    """Prints a table and an empty line, or nothing if there are no rows. `max_lines` is for the rows alone."""
    groups = _arrange(rows, lambda row: repr(row.cells), verbose)
    if not groups:
        return
    counts = [sum(row.count for row in group) for group in groups]
    cells = [[group[0].name + _others(count), *group[0].cells] for group, count in zip(groups, counts, strict=True)]
    heading, *body = table_lines(headers, cells)
    shown = len(body) if verbose else _how_many_fit(body, max_lines)
    for lines in (heading, *body[:shown]):
        for line in lines:
            print_unfolded(line)
    hidden = [row for group in groups[shown:] for row in group]
    _print_rest(sum(row.count for row in hidden), sum(row.count for row in hidden if row.is_problem))
    print_line()


def print_notes(notes: Iterable[Note], *, verbose: bool, max_lines: int = 8) -> None:
    groups = _arrange(notes, lambda note: (note.heading, _QUOTED_NAME.sub("", note.text)), verbose)
    body = [
        text_lines(f"{first.heading} '{first.name}'{_others(1 + len(rest))}: {first.text}") for first, *rest in groups
    ]
    shown = len(body) if verbose else _how_many_fit(body, max_lines)
    for lines in body[:shown]:
        for line in lines:
            print_unfolded(line)
    hidden = [note for group in groups[shown:] for note in group]
    _print_rest(len(hidden), sum(note.is_problem for note in hidden))


_Entry = TypeVar("_Entry", Row, Note)


def _arrange(entries: Iterable[_Entry], key: Callable[[_Entry], Hashable], verbose: bool) -> list[list[_Entry]]:
    if verbose:
        return [[entry] for entry in entries]
    groups = grouped(entries, lambda entry: (entry.is_problem, key(entry)))
    return sorted(groups, key=lambda group: not group[0].is_problem)


def _others(count: int) -> str:
    return f" and {count - 1:,} more" if count > 1 else ""


def _how_many_fit(body: list[list[str]], max_lines: int) -> int:
    """At least one. If some do not fit, a line is kept for counting them."""
    if sum(map(len, body)) <= max_lines:
        return len(body)
    count = 1
    while count < len(body) and sum(map(len, body[: count + 1])) < max_lines:
        count += 1
    return count


def _print_rest(count: int, problems: int) -> None:
    if count:
        among_them = f", {problems:,} with a problem" if problems else ""
        print_line(f"... and {count:,} more{among_them}. --verbose shows them all.")
