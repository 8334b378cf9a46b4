"""Hiding messages that every export brings and that no user can act on."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

from mhc_exporters import compat

__all__ = ["quiet"]

_LOGGERS = (compat.REGISTRATION_LOGGER, "onnxscript.optimizer._constant_folding")
_NOISE = ("torchvision is not installed", "Failed to infer the signature", "Skipping constant folding")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(_NOISE)

    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.filterwarnings("ignore", r"`isinstance\(treespec, LeafSpec\)`", FutureWarning)
        for logger in map(logging.getLogger, _LOGGERS):
            logger.addFilter(is_news)
            undo.callback(logger.removeFilter, is_news)
        yield
