"""Moving what ATC wrote to the output that the user named: an .om file, or a folder of compiled stages."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from mhc_ascend.session import is_compiled
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import ModelSource, PathLike, atomic_output, refuse_overwriting
from mhc_graph_ops.io.placing import move_folder
from mhc_graph_ops.io.saving import require_writable, writing
from mhc_graph_ops.io.scratch import scratch_folder
from mhc_graph_ops.io.stage_saving import check_target
from mhc_graph_ops.io.stages import Stages, is_staged, write_manifest
from mhc_graph_ops.io.text_files import carry_text_folder, copy_text_files, text_folder

__all__ = ["FileDelivery", "FolderDelivery", "deliver_file"]

_WEIGHTS = "weight"  # the folder that --external_weight fills, and that pyACL looks for beside the model


def deliver_file(source: Path, target: Path) -> Path:
    with contextlib.suppress(OSError):  # atomic_output then says what is wrong
        target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_output(target) as staged:
        shutil.move(source, staged)
    return target


class FileDelivery:
    """Making one refuses at once what could not be written after hours of compiling."""

    def __init__(self, source: ModelSource, output: PathLike, keep: Sequence[Path]) -> None:
        self._source = source
        self.target = Path(output if Path(output).suffix == ".om" else f"{Path(output)}.om").absolute()
        self.files = [self.target]
        self.log = self.target.with_suffix(".atc.log")
        if Path(output).is_dir() or self.target.is_dir() or not os.access(self.target.parent, os.W_OK):
            raise MhcError(
                f"Cannot write '{output}'. Name a file, such as model.om, in a folder that you can write to."
            )
        refuse_overwriting([self.target, self.log], keep)
        require_writable(self.target)

    def deliver(self, compiled: Sequence[Path], target: Path) -> None:
        (file,) = compiled
        for weight in file.with_name(_WEIGHTS).glob("*"):
            deliver_file(weight, target.with_name(_WEIGHTS) / weight.name)
        deliver_file(file, target)
        carry_text_folder(self._source, target)


class FolderDelivery:
    """The folder appears whole or not at all, and takes the place of nothing but an earlier one of its kind."""

    def __init__(self, source: PathLike, output: PathLike, keep: Sequence[Path], manifest: Stages) -> None:
        self._manifest = manifest
        self._text = text_folder(source) if text_folder(source).is_dir() else None
        self.target = Path(os.path.realpath(output))
        self.files = [self.target / f"{Path(str(stage)).stem}.om" for stage in manifest.models]
        self.log = self.target.with_name(f"{self.target.name}.atc.log")
        refuse_overwriting([self.log], keep)
        check_target(output, keep, self._text)
        if is_staged(output) and not is_compiled(output):
            raise MhcError(f"'{output}' holds stages in ONNX, which would be lost. Name a new folder.")

    def deliver(self, compiled: Sequence[Path], target: Path) -> None:
        with writing(target):
            target.parent.mkdir(exist_ok=True)
            with scratch_folder(target.parent) as scratch:
                staged = scratch / "stages"
                staged.mkdir()
                for file, final in zip(compiled, self.files, strict=True):
                    shutil.move(file, staged / final.name)
                if (weights := compiled[0].with_name(_WEIGHTS)).is_dir():
                    shutil.move(weights, staged / _WEIGHTS)
                if self._text is not None:
                    copy_text_files(self._text, text_folder(staged))
                write_manifest(staged, self._manifest.inputs, self._manifest.outputs, [f.name for f in self.files])
                check_target(target, (), self._text)  # again, as compiling can take hours
                move_folder(staged, target)
