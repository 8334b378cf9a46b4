"""Paths that ATC takes, for outputs whose own paths it may not."""

from __future__ import annotations

import re
import tempfile
import zlib
from pathlib import Path

from mhc_graph_ops.errors import MhcError

__all__ = ["output_stem", "work_parent"]

# ATC takes no other character in a path, and puts its _linux_aarch64 suffix before the first ".om" that it finds.
_REFUSED = re.compile(r"[^A-Za-z0-9_./\u4e00-\u9fa5-]|\.om")


def output_stem(target: Path) -> str:
    """The output's name as ATC takes it. External weights are named after it, so two outputs never share one."""
    stem = _REFUSED.sub("_", target.stem)
    return stem if stem == target.stem else f"{stem}-{zlib.crc32(bytes(target)):08x}"


def work_parent(target: Path) -> Path:
    """Beside the output if ATC takes that path, as there must be room for the weights."""
    for folder in (target.parent.resolve(), Path(tempfile.gettempdir()).resolve()):
        if not _REFUSED.search(str(folder)):
            return folder
    raise MhcError(
        f"ATC takes neither '{target.parent}' nor '{folder}' as a folder. Set TMPDIR to a path of only letters, "
        "digits, Chinese and _-./, without '.om'."
    )
