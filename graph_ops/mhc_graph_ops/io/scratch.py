"""Private folders for unfinished work, which go away however the work ends, short of SIGKILL."""

from __future__ import annotations

import contextlib
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

__all__ = ["scratch_folder"]


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """An empty folder in `parent`, from which a rename stays on one disk, or else among the temporary files."""
    with _unwinding_on_sigterm():
        folder = tempfile.TemporaryDirectory(prefix=".mhc-onnx-partial-", dir=parent)
        try:
            with folder as name:
                yield Path(name)
        finally:
            folder.cleanup()  # again, in case a signal cut the first one short


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """By default SIGTERM ends Python at once, which would leave a hidden copy of the weights behind."""
    is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if not is_default or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
