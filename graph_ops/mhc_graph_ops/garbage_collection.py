"""A graph is millions of long-lived objects. At its default pace, Python spends a third of its time scanning them."""

import contextlib
import gc
import threading
from collections.abc import Iterator

__all__ = ["collecting_rarely"]

_OBJECTS_BETWEEN_COLLECTIONS = 200_000

_lock = threading.Lock()
# The thresholds from before the first of the calls that are now running, once for each of those calls.
_saved: list[tuple[int, int, int]] = []


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Calls in several threads may overlap. The last one to end puts the thresholds back."""
    with _lock:
        _saved.append(_saved[0] if _saved else gc.get_threshold())
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        with _lock:
            thresholds = _saved.pop()
            if not _saved:
                gc.set_threshold(*thresholds)
