"""A graph is millions of long-lived objects. At its default pace, Python spends a third of its time scanning them."""

import contextlib
import gc
from collections.abc import Iterator

__all__ = ["collecting_rarely"]

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
