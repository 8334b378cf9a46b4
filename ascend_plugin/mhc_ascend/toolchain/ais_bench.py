"""The command that runs a compiled model under the vendor's ais_bench, which refuses much that pyACL takes."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from mhc_ascend.toolchain.atc import format_shapes
from mhc_graph_ops.io.tensor_files import BFLOAT16

__all__ = ["AisBenchRun"]

# The limits in its args_check.py, path_security_check.py and utils.cpp.
_PLAIN_TEXT = re.compile(r"[A-Za-z0-9_/.-]+")
_MAX_MODEL_BYTES = 10 * 2**30
_MAX_INPUTS = 1024
_MAX_SHAPES_TEXT = 4096
_MAX_RANK = 7
_MAX_SIZE = 99_999


@dataclasses.dataclass(frozen=True)
class AisBenchRun:
    model: Path
    model_bytes: int
    input_files: Sequence[Path]
    results: Path  # must not exist yet, as ais_bench refuses a folder that others can read
    inputs: Mapping[str, np.ndarray]
    outputs: Mapping[str, np.ndarray]
    shapes: Literal["fixed", "gears", "ranges"]  # what the model is compiled for
    stated: Sequence[str]  # the inputs that ATC's --input_shape named

    def command(self) -> list[str]:
        command = ["python3", "-m", "ais_bench", "--model", str(self.model)]
        command += ["--input", ",".join(map(str, self.input_files)), "--output", str(self.results), "--outfmt", "BIN"]
        if self.shapes == "gears":
            command += ["--dymDims", self._shapes_text()]
        if self.shapes == "ranges":
            sizes = ",".join(str(array.nbytes) for array in self.outputs.values())
            command += ["--dymShape", self._shapes_text(), "--outputSize", sizes]
        return command

    def obstacles(self) -> Iterator[str]:
        """Why ais_bench would refuse the command, each as the end of "ais_bench takes no ..."."""
        if self.model.suffix != ".om":
            yield "folder of stages"
        if self.model_bytes > _MAX_MODEL_BYTES:
            yield "model over 10 GiB"
        for name, array in self.outputs.items():
            if array.dtype == BFLOAT16:
                yield f"bfloat16 output, such as '{name}'"
        for name, array in {**self.inputs, **self.outputs}.items():
            if not array.size:
                yield f"empty tensor, such as '{name}'"
        if len(self.inputs) > _MAX_INPUTS:
            yield f"model with over {_MAX_INPUTS:,} inputs"
        for path in (self.model, *self.input_files, self.results):
            if not _PLAIN_TEXT.fullmatch(str(path)):
                yield f"path with other characters than letters, digits and _-./, such as '{path}'"
        if self.shapes != "fixed":
            yield from self._obstacles_in_shapes()

    def _shapes_text(self) -> str:
        return format_shapes({name: self.inputs[name].shape for name in self.stated})

    def _obstacles_in_shapes(self) -> Iterator[str]:
        if len(self._shapes_text()) > _MAX_SHAPES_TEXT:
            yield f"list of shapes over {_MAX_SHAPES_TEXT:,} characters"
        for name in self.stated:
            shape = self.inputs[name].shape
            if not _PLAIN_TEXT.fullmatch(name):
                yield f"input name with other characters than letters, digits and _-./, such as '{name}'"
            if not 1 <= len(shape) <= _MAX_RANK or max(shape) > _MAX_SIZE:
                yield f"scalar, rank over {_MAX_RANK} or size over {_MAX_SIZE:,} in a dynamic model, as '{name}' has"
