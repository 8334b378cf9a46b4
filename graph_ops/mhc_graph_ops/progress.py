"""Progress of long work. The library logs it; the command line asks for it to be shown on stderr instead."""

import contextlib
import contextvars
import logging
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress

__all__ = ["progress", "showing_progress"]

SECONDS_BETWEEN_LINES = 10.0

_logger = logging.getLogger("mhc_onnx")
_is_shown = contextvars.ContextVar("is_progress_shown", default=False)


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Inside this, progress is a bar if stderr is a terminal, and otherwise a line now and then."""
    token = _is_shown.set(True)
    try:
        yield
    finally:
        _is_shown.reset(token)


@contextlib.contextmanager
def progress(
    description: str, total: float | None = None, *, announce: bool = False
) -> Iterator[Callable[[float], None]]:
    """Yields a function that advances the work. On a piped stderr, quick work leaves no line without `announce`."""
    if not _is_shown.get():
        yield _Lines(description, total, _logger.info, announce=True).advance
        return
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _Lines(description, total, _print_on_stderr, announce=announce).advance
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


def _print_on_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class _Lines:
    def __init__(self, description: str, total: float | None, write: Callable[[str], None], announce: bool) -> None:
        self._description = description
        self._total = total
        self._write = write
        self._done = 0.0
        self._last_line = time.monotonic()
        if announce:
            write(f"{description} ...")

    def advance(self, amount: float) -> None:
        self._done += amount
        if self._total and time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES:
            self._write(f"{self._description}: {self._done / self._total:.0%}")
            self._last_line = time.monotonic()
