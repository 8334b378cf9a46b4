"""How a language model says that its caches have a fixed size."""

from __future__ import annotations

import contextlib
import dataclasses
import mmap
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from mhc_graph_ops.errors import MhcError

__all__ = ["FixedLength", "may_have_fixed_length"]

_MAX_LENGTH = "mhc.max_length"
_CHUNK_SIZE = "mhc.chunk_size"


def may_have_fixed_length(source: object) -> bool:
    """Looks for the metadata's key without parsing the model, which its reader is about to do."""
    if isinstance(source, ir.Model):
        return _MAX_LENGTH in source.metadata_props
    if isinstance(source, onnx.ModelProto):
        return any(entry.key == _MAX_LENGTH for entry in source.metadata_props)
    if isinstance(source, str | os.PathLike):
        with contextlib.suppress(OSError, ValueError):  # loading says what is wrong with the file
            if Path(source).is_file():
                with Path(source).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    return content.rfind(_MAX_LENGTH.encode()) >= 0
    return isinstance(source, bytes) and _MAX_LENGTH.encode() in source


@dataclasses.dataclass(frozen=True)
class FixedLength:
    """The model takes `chunk_size` tokens or one. Its mask has `max_length` columns, and is padded on the left.

    With a `max_length` of 6, two past tokens and one new one have the mask [0,0,0,1,1,1].
    """

    max_length: int
    chunk_size: int

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> FixedLength | None:
        """None for a model whose caches grow."""
        if _MAX_LENGTH not in metadata:
            return None
        texts = [metadata.get(key, "") for key in (_MAX_LENGTH, _CHUNK_SIZE)]
        if not all(text.isdecimal() and int(text) > 0 for text in texts):
            raise MhcError(f"The model's metadata {_MAX_LENGTH} or {_CHUNK_SIZE} is damaged. Prepare the model again.")
        return cls(*map(int, texts))

    def as_metadata(self) -> dict[str, str]:
        return {_MAX_LENGTH: str(self.max_length), _CHUNK_SIZE: str(self.chunk_size)}

    @property
    def step_sizes(self) -> list[int]:
        """The numbers of tokens that one run may have, the largest first."""
        return sorted({self.chunk_size, 1}, reverse=True)

    def padded_mask(self, mask: np.ndarray) -> np.ndarray:
        return np.pad(mask, [(0, 0), (self.max_length - mask.shape[1], 0)])
