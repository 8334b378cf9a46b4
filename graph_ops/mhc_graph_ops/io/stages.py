"""A folder of stages: ONNX files that run one after another, and a manifest that lists them.

Values are joined by name. Each input of a stage is an input of the whole model, or an output of an earlier stage.
"""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeGuard

import onnx_ir as ir

from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.io.loading import MANIFEST, PathLike, load

__all__ = ["MANIFEST", "VERSION", "Stages", "check_wiring", "is_staged", "past_of", "read_stages", "write_manifest"]

VERSION = 1

_FORMAT = "mhc-onnx stages"
_MAX_MANIFEST_BYTES = 2**24
_SPLIT_AGAIN = "Split the model again."


@dataclasses.dataclass(frozen=True)
class Stages:
    """`inputs` and `outputs` are those of the whole model, in its order. Inputs with a default are among them."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    models: Sequence[Path | ir.Model]

    def load(self) -> list[ir.Model]:
        """Each stage as a model that the caller may edit. External weights stay on disk."""
        return [load(model) if isinstance(model, Path) else model.clone() for model in self.models]


def past_of(output: str) -> str | None:
    """The input that takes a cache back in the next run: past_key_values.3.keys for present.3.keys."""
    return output.replace("present", "past_key_values", 1) if output.startswith("present.") else None


def is_staged(source: object) -> TypeGuard[PathLike]:
    return isinstance(source, str | os.PathLike) and os.path.lexists(Path(source, MANIFEST))


def write_manifest(folder: Path, inputs: Sequence[str], outputs: Sequence[str], files: Sequence[str]) -> None:
    content = {"format": _FORMAT, "version": VERSION, "stages": files, "inputs": inputs, "outputs": outputs}
    with (folder / MANIFEST).open("w", encoding="utf-8") as file:
        file.write(json.dumps(content, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())


def read_stages(folder: PathLike) -> Stages:
    """Reads the manifest alone, so the stages' files need not be there."""
    path = Path(folder, MANIFEST)
    content = _read_json(path)
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise MhcError(f"'{path}' is not a manifest of stages. Name a folder that `mhc-onnx split` wrote.")
    version = content.get("version")
    if type(version) is not int or version < 1:
        raise MhcError(f"'{path}' is damaged: it has no version. {_SPLIT_AGAIN}")
    if version > VERSION:
        raise MhcError(f"'{path}' has format version {version}; this release reads {VERSION}. Upgrade mhc-onnx.")
    for key in ("stages", "inputs", "outputs"):
        if not _is_list_of_names(content.get(key)) or (key != "inputs" and not content[key]):
            raise MhcError(f"'{path}' is damaged: \"{key}\" is not a list of distinct names. {_SPLIT_AGAIN}")
    for name in content["stages"]:
        if Path(name).name != name or not name.isprintable():
            raise MhcError(f"'{path}' names the stage '{name}', which is not a file in its folder. {_SPLIT_AGAIN}")
    return Stages(content["inputs"], content["outputs"], [path.with_name(name) for name in content["stages"]])


def check_wiring(stages: Stages, inputs: Sequence[Sequence[str]], outputs: Sequence[Sequence[str]]) -> None:
    """Refuses files that do not belong together. `inputs` and `outputs` hold the names of each stage."""
    remedy = f"The files are not those of one split. {_SPLIT_AGAIN}"
    written: set[str] = set()
    for index, (taken, given) in enumerate(zip(inputs, outputs, strict=True)):
        for name in sorted(set(taken) - written - set(stages.inputs)):
            raise MhcError(f"Stage {index} reads '{name}', which no earlier stage writes. {remedy}")
        for name in sorted(written.intersection(given)):
            raise MhcError(f"Stage {index} writes '{name}', as an earlier stage does. {remedy}")
        written.update(given)
    for name in sorted(set(stages.outputs) - written):
        raise MhcError(f"No stage writes the output '{name}'. {remedy}")
    for name in sorted(set(stages.inputs).difference(*inputs)):
        raise MhcError(f"No stage takes the input '{name}'. {remedy}")


def _read_json(path: Path) -> object:
    try:
        if path.stat().st_size > _MAX_MANIFEST_BYTES or not path.is_file():
            return None
        return json.loads(path.read_bytes())
    except OSError as error:
        raise MhcError(f"Cannot read '{path}': {error.strerror}. Check the path and its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise MhcError(f"'{path}' is damaged: {first_line(error)}. {_SPLIT_AGAIN}") from error


def _is_list_of_names(names: object) -> bool:
    if not isinstance(names, list) or not all(isinstance(name, str) and name for name in names):
        return False
    return len(set(names)) == len(names)
