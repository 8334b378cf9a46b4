"""The folder that holds a model's tokenizer, chat template and generation config."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.io.loading import ModelSource, PathLike
from mhc_graph_ops.io.saving import writing
from mhc_graph_ops.io.scratch import scratch_folder

__all__ = [
    "carry_text_folder",
    "copy_text_files",
    "is_copy_of",
    "read_settings",
    "read_text",
    "remove_text_folder",
    "replacing_text_folder",
    "text_folder",
]

# Tells a folder that is as we wrote it from one that its user has made, edited or added to.
_CHECKSUMS = ".checksums.json"
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".onnx", ".data")

_logger = logging.getLogger(__name__)


def text_folder(model: PathLike) -> Path:
    """`OUT.onnx.tokenizer` beside a file, and `DIR/tokenizer` for a folder of stages. It need not exist."""
    path = Path(model)
    return path / "tokenizer" if path.is_dir() else path.with_name(f"{path.name}.tokenizer")


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise MhcError(f"Cannot read '{path}': {first_line(error)}. It must be a readable file in UTF-8.") from error


def read_settings(path: Path) -> dict[str, Any]:
    """The entries of a JSON object, but for those that are null. A file that does not exist has none."""
    if not _is_taken(path):
        return {}
    text = read_text(path)
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MhcError(f"'{path}' is not valid JSON: {first_line(error)}. Correct it.") from error
    if not isinstance(settings, dict):
        raise MhcError(f"'{path}' does not hold a JSON object. Correct it.")
    return {name: value for name, value in settings.items() if value is not None}


def _read_text_files(folder: Path) -> dict[Path, bytes]:
    """By relative path. The folder may be a link to a whole checkpoint, whose weights and .git are left out."""
    names = (name for name in _files_in(folder) if name.suffix not in _WEIGHT_SUFFIXES)
    return {name: (folder / name).read_bytes() for name in names if not name.parts[0].startswith(".")}


def _files_in(folder: Path) -> set[Path]:
    return {file.relative_to(folder) for file in folder.rglob("*") if file.is_file()} - {Path(_CHECKSUMS)}


def is_copy_of(folder: Path, original: Path) -> bool:
    """Whether `folder` holds what `copy_text_files` would write, and nothing else."""
    contents = _read_text_files(original)
    return _files_in(folder) == set(contents) and _read_text_files(folder) == contents


def copy_text_files(source: Path, target: Path) -> None:
    """Permissions are left behind: a copy from a read-only cache must not be read-only."""
    for name, content in _read_text_files(source).items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(content)


def carry_text_folder(source: ModelSource, target: PathLike) -> None:
    """Gives `target`, which was made from `source`, the same tokenizer, or none if that has none.

    Bytes or a proto do not say where they came from, which may be `target` itself, so its folder stays.
    """
    if not isinstance(source, str | os.PathLike):
        return
    folders = [text_folder(path) for path in (source, os.path.realpath(source))]
    original = next(filter(Path.is_dir, folders), None)
    if original is None:
        remove_text_folder(target)
    elif _read_text_files(original) != _read_text_files(text_folder(target)):
        with replacing_text_folder(target) as folder:
            copy_text_files(original, folder)


@contextlib.contextmanager
def replacing_text_folder(model: PathLike) -> Iterator[Path]:
    """Yields an empty folder, which becomes the model's if the block succeeds and leaves files in it.

    The earlier folder goes first. Whatever fails afterwards, the model has its own tokenizer or none.
    """
    target = text_folder(model)
    remove_text_folder(model)
    with writing(target), scratch_folder(target.parent) as scratch:
        staged = scratch / target.name
        staged.mkdir()
        yield staged
        if checksums := _checksums(staged):
            (staged / _CHECKSUMS).write_text(json.dumps(checksums, indent=2))
            staged.rename(target)


def remove_text_folder(model: PathLike) -> None:
    """Deletes the folder if it is as we wrote it. Anything else of that name is the user's, and is only renamed."""
    target = text_folder(model)
    with writing(target):
        if not _is_taken(target):
            return
        if _is_as_written(target):
            with scratch_folder(target.parent) as scratch:
                target.rename(scratch / target.name)
            return
        names = (target.with_name(f"{target.name}.old{number}") for number in itertools.count(1))
        aside = target.rename(next(name for name in names if not _is_taken(name)))
    _logger.warning("%r had files of your own, so it is now %r.", str(target), aside.name)


def _is_taken(path: Path) -> bool:
    return path.exists() or path.is_symlink()


def _is_as_written(folder: Path) -> bool:
    try:
        return not folder.is_symlink() and json.loads((folder / _CHECKSUMS).read_bytes()) == _checksums(folder)
    except (OSError, ValueError):
        return False


def _checksums(folder: Path) -> dict[str, str]:
    """By relative path. A link or a subfolder is listed too, with no checksum."""
    entries = sorted(path for path in folder.rglob("*") if path != folder / _CHECKSUMS)
    return {str(path.relative_to(folder)): _checksum(path) for path in entries}


def _checksum(path: Path) -> str:
    if path.is_symlink() or not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
