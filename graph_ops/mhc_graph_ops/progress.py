"""Progress of long work, on stderr: a bar in a terminal, and otherwise a line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

__all__ = ["progress"]

SECONDS_BETWEEN_LINES = 10.0


@contextlib.contextmanager
def progress(
    description: str, total: float | None = None, *, announce: bool = False
) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances the work. In a log, quick work leaves no line unless `announce` is set."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _Lines(description, total, announce).advance
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


class _Lines:
    def __init__(self, description: str, total: float | None, announce: bool) -> None:
        self._description = description
        self._total = total
        self._done = 0.0
        self._last_line = time.monotonic()
        if announce:
            print(f"{description} ...", file=sys.stderr, flush=True)

    def advance(self, amount: float) -> None:
        self._done += amount
        if self._total and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            print(f"{self._description}: {self._done / self._total:.0%}", file=sys.stderr, flush=True)
            self._last_line = time.monotonic()
