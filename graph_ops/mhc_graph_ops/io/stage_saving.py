"""Writes a folder of stages. It appears whole or not at all, and takes the place of nothing but an earlier one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.traversal import all_tensors
from mhc_graph_ops.io.loading import PathLike
from mhc_graph_ops.io.neighbours import data_files_named_by
from mhc_graph_ops.io.overwriting import refuse_overwriting
from mhc_graph_ops.io.placing import move_folder
from mhc_graph_ops.io.saving import require_free_disk, save, writing
from mhc_graph_ops.io.scratch import scratch_folder
from mhc_graph_ops.io.stages import MANIFEST, is_staged, read_stages, write_manifest
from mhc_graph_ops.io.streaming import disk_bytes
from mhc_graph_ops.io.text_files import copy_text_files, is_copy_of, text_folder

__all__ = ["check_target", "save_stages"]


def check_target(folder: PathLike, sources: Iterable[PathLike], text: Path | None) -> None:
    """Refuses a folder whose replacement would lose anything. `text` is the tokenizer folder that it is to get."""
    target = Path(os.path.realpath(folder))
    with writing(Path(folder)):
        target.parent.stat()
        if not os.path.lexists(target):
            return
        if not target.is_dir():
            raise MhcError(f"Cannot write '{folder}': it is a file. Name a new folder.")
        refuse_overwriting([folder], sources)
        if target.is_mount() or target == Path.cwd():
            raise MhcError(
                f"'{folder}' cannot be replaced, being a mount point or the current folder. Name a new one inside it."
            )
        if not os.access(target, os.W_OK):
            raise MhcError(f"Cannot write '{folder}': it is read-only. Name a new folder, or change its permissions.")
        for name in sorted({entry.name for entry in target.iterdir()} - _replaceable(target, text)):
            raise MhcError(f"'{folder}' holds '{name}', which would be lost. Move that away, or name a new folder.")


def _replaceable(folder: Path, text: Path | None) -> set[str]:
    """The entries that belong to an earlier split."""
    if not is_staged(folder):
        return set()
    stages = [model for model in read_stages(folder).models if isinstance(model, Path)]
    files = [folder / MANIFEST, *stages, *(stage.with_name(f"{stage.name}.data") for stage in stages)]
    files += [file for stage in stages for file in data_files_named_by(stage) if file.parent == folder]
    names = {file.name for file in files if file.is_file()}
    # Its user may have edited the tokenizer, so that goes only for one that is the same.
    if text is not None and is_copy_of(text_folder(folder), text):
        names.add(text_folder(folder).name)
    return names


def save_stages(
    models: Sequence[ir.Model],
    folder: PathLike,
    *,
    inputs: Sequence[str],
    outputs: Sequence[str],
    text: Path | None,
    check: bool,
) -> list[str]:
    """Returns the names of the stages' files. `inputs` and `outputs` are those of the whole model."""
    target = Path(os.path.realpath(folder))
    digits = len(str(len(models) - 1))
    files = [f"stage-{index:0{digits}}.onnx" for index in range(len(models))]
    with writing(Path(folder)), scratch_folder(target.parent) as scratch:
        staged = scratch / "stages"
        staged.mkdir()
        require_free_disk(target, sum(disk_bytes(tensor) for model in models for tensor in all_tensors(model)))
        if text is not None:
            copy_text_files(text, text_folder(staged))
        for model, file in zip(models, files, strict=True):
            try:
                save(model, staged / file, check=check)
            except MhcError as error:
                # The user knows nothing of the private folder.
                raise type(error)(str(error).replace(str(staged), str(Path(folder)))) from error
        write_manifest(staged, inputs, outputs, files)
        check_target(folder, (), text)  # again, as writing can take an hour
        move_folder(staged, target)
    return files
