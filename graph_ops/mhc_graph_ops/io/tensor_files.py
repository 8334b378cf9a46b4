"""Arrays in .npy, .npz and raw .bin files. Nothing is ever unpickled.

NumPy's format has no name for bfloat16: it holds such an array as two-byte records, which are read back as bfloat16.
"""

from __future__ import annotations

import collections
import contextlib
import math
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.io import PathLike, atomic_output, refuse_overwriting
from mhc_graph_ops.ops.schema import format_shape

__all__ = ["BFLOAT16", "convert", "file_stems", "is_float", "read_named", "read_npy", "read_raw", "save_arrays"]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


_MAX_STEM_BYTES = 200


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def file_stems(names: Iterable[str]) -> dict[str, str]:
    """A distinct file name, without suffix, for each tensor name: the name itself wherever that is safe."""
    stems: dict[str, str] = {}
    taken: collections.Counter[str] = collections.Counter()
    # Names that need no change choose first.
    for name in sorted(names, key=lambda name: (_safe(name) != name, name)):
        stem = base = _safe(name)
        while taken[stem.casefold()]:
            taken[base.casefold()] += 1
            stem = f"{base}_{taken[base.casefold()]}"
        taken[stem.casefold()] += 1
        stems[name] = stem
    return stems


def _safe(name: str) -> str:
    stem = re.sub(r"[^\w.-]|^[.-]", "_", name)
    return stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore") or "_"


def save_arrays(
    arrays: Mapping[str, np.ndarray], path: PathLike, *, raw: bool = False, keep: Iterable[PathLike] = ()
) -> dict[str, Path]:
    """Writes one .npz if `path` ends so, or else a folder of .npy (with `raw`, .bin) files. Returns each one's file.

    Nothing is replaced until everything is written, and no file in `keep` is replaced at all.
    """
    target, stems = Path(path), file_stems(arrays)
    if target.suffix == ".npy":
        raise MhcError(f"'{target}' could hold only one array. Name an .npz, or a folder for .npy files.")
    is_archive = target.suffix == ".npz"
    files = {name: target if is_archive else target / f"{stems[name]}.{'bin' if raw else 'npy'}" for name in arrays}
    refuse_overwriting(set(files.values()), keep)
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            raise MhcError(f"'{name}' is not a numeric tensor, so it cannot be saved. Read it through Session.run.")
    if is_archive:
        with atomic_output(target) as staged, zipfile.ZipFile(staged, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{stems[name]}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        return files
    try:
        target.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MhcError(f"Cannot make the folder '{target}': {error.strerror}. Name another, or an .npz.") from error
    with contextlib.ExitStack() as stack:
        for name, array in arrays.items():
            staged = stack.enter_context(atomic_output(files[name]))
            if raw:
                array.tofile(staged)
            else:
                np.save(staged, array, allow_pickle=False)
    return files


def _unreadable(path: Path, error: Exception) -> MhcError:
    cause = getattr(error, "strerror", None) or first_line(error)
    return MhcError(f"Cannot read '{path}': {cause}. Give a numeric array saved by numpy.save or numpy.savez.")


def _typed(array: np.ndarray) -> np.ndarray:
    return array.view(BFLOAT16) if array.dtype == np.dtype("V2") else array


def read_npy(path: PathLike) -> np.ndarray:
    try:
        with Path(path).open("rb") as stream:
            return _typed(np.lib.format.read_array(stream, allow_pickle=False))
    except Exception as error:  # a damaged file can raise nearly anything
        raise _unreadable(Path(path), error) from error


def read_raw(path: PathLike, dtype: np.dtype, shape: Sequence[int]) -> np.ndarray:
    """A headerless file of little-endian values."""
    needed = math.prod(shape) * dtype.itemsize
    try:
        size = Path(path).stat().st_size
        if size == needed:
            return np.fromfile(path, dtype).reshape(shape)
    except OSError as error:
        raise _unreadable(Path(path), error) from error
    raise MhcError(
        f"'{path}' holds {size} bytes, but {dtype.name}{format_shape(shape)} takes {needed}. "
        "Use the inputs, shapes and types that the file was made with."
    )


def read_named(path: PathLike, names: Iterable[str]) -> dict[str, np.ndarray]:
    """The arrays of an .npz or of a folder of .npy files, under those of `names` that they were saved for.

    An array saved for none of them keeps its own name.
    """
    source = Path(path)
    name_of = {stem: name for name, stem in file_stems(names).items()}
    if source.is_dir():
        return {name_of.get(file.stem, file.stem): read_npy(file) for file in sorted(source.glob("*.npy"))}
    arrays = {}
    try:
        with zipfile.ZipFile(source) as archive:
            for member in archive.namelist():
                with archive.open(member) as stream:
                    stem = member.removesuffix(".npy")
                    arrays[name_of.get(stem, stem)] = _typed(np.lib.format.read_array(stream, allow_pickle=False))
    except Exception as error:  # a damaged file can raise nearly anything
        raise _unreadable(source, error) from error
    return arrays


def convert(array: np.ndarray, dtype: np.dtype, what: str) -> np.ndarray:
    """`array` as `dtype`: floats are rounded, and nothing else may change. uint16 is taken for bfloat16's bits."""
    if array.dtype == dtype:
        return array
    if dtype == BFLOAT16 and array.dtype == np.uint16:
        return array.view(dtype)
    if is_float(array.dtype) or array.dtype.kind in "biu":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
            if is_float(dtype):
                survived = np.array_equal(np.isfinite(converted), np.isfinite(array))
            else:
                survived = np.array_equal(converted, array)
        if survived:
            return converted
    raise MhcError(f"{what} holds {array.dtype.name} values that do not fit {dtype.name}. Save it as {dtype.name}.")
