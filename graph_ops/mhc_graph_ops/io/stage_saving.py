"""Writes a folder of stages. It appears whole or not at all, and takes the place of nothing but an earlier one."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.traversal import all_tensors
from mhc_graph_ops.io.loading import PathLike
from mhc_graph_ops.io.overwriting import refuse_overwriting
from mhc_graph_ops.io.saving import require_free_disk, save, writing
from mhc_graph_ops.io.scratch import scratch_folder
from mhc_graph_ops.io.stages import MANIFEST, is_staged, read_stages, write_manifest
from mhc_graph_ops.io.streaming import disk_bytes
from mhc_graph_ops.io.text_files import text_folder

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
    stages = [model.name for model in read_stages(folder).models if isinstance(model, Path)]
    names = {name for name in (MANIFEST, *stages, *(f"{stage}.data" for stage in stages)) if (folder / name).is_file()}
    # Its user may have edited the tokenizer, so that goes only for one that is the same.
    if text is not None and _contents(text_folder(folder)) == _contents(text):
        names.add(text_folder(folder).name)
    return names


def _contents(folder: Path) -> dict[Path, bytes]:
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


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
    with writing(Path(folder)), _replacing(target) as staged:
        require_free_disk(target, sum(disk_bytes(tensor) for model in models for tensor in all_tensors(model)))
        if text is not None:
            _copy_text(text, text_folder(staged))
        for model, file in zip(models, files, strict=True):
            try:
                save(model, staged / file, check=check)
            except MhcError as error:
                # The user knows nothing of the private folder.
                raise type(error)(str(error).replace(str(staged), str(Path(folder)))) from error
        write_manifest(staged, inputs, outputs, files)
        check_target(folder, (), text)  # again, as writing can take an hour
    return files


def _copy_text(source: Path, target: Path) -> None:
    """Links are followed, and permissions are left behind: a copy from a read-only cache must not be read-only."""
    for name, content in _contents(source).items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(content)


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """Yields an empty folder. If the block succeeds, it takes `target`'s place."""
    with scratch_folder(target.parent) as scratch:
        staged = scratch / "new"
        earlier = scratch / "earlier"
        staged.mkdir()
        yield staged
        try:
            if target.exists():
                shutil.copymode(target, staged)
                target.rename(earlier)
            staged.rename(target)
        finally:
            if earlier.exists() and staged.exists():
                earlier.rename(target)
