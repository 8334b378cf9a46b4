"""The tensors of a checkpoint, from the headers of its .safetensors files. No weight is read here."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir
import safetensors
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.io.stored import StoredTensor
from mhc_graph_ops.io.streaming import FileRange
from mhc_graph_ops.ops.schema import format_shape

__all__ = ["Quantisation", "Shards"]

_TYPES = {
    "F64": ir.DataType.DOUBLE,
    "F32": ir.DataType.FLOAT,
    "F16": ir.DataType.FLOAT16,
    "BF16": ir.DataType.BFLOAT16,
    "F8_E4M3": ir.DataType.FLOAT8E4M3FN,
    "F8_E8M0": ir.DataType.FLOAT8E8M0,
    "F4": ir.DataType.FLOAT4E2M1,
    "I64": ir.DataType.INT64,
    "I32": ir.DataType.INT32,
    "I16": ir.DataType.INT16,
    "I8": ir.DataType.INT8,
    "U8": ir.DataType.UINT8,
    "BOOL": ir.DataType.BOOL,
}
_CODE_TYPES = (ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT4E2M1, ir.DataType.INT8)
_FP4_BLOCK = (1, 32)
_ROUTED_EXPERT = re.compile(r"\.experts\.")


@dataclasses.dataclass(frozen=True)
class Quantisation:
    """What config.json says of the weights. Without a `block`, one scale serves a whole FP8 matrix."""

    block: tuple[int, int] | None
    expert_dtype: str | None


class Shards:
    """A shard is opened, or downloaded, only when one of its tensors is asked for."""

    def __init__(self, source: str, weights_file: str | None, quantisation: Quantisation | None) -> None:
        self.source = source
        self.quantisation = quantisation
        self._paths: dict[str, Path] = {}
        self._headers: dict[str, dict[str, Any]] = {}
        self._file_of = self._read_index(weights_file)

    @functools.cached_property
    def names(self) -> list[str]:
        """Every tensor but the quantisation scales, which belong to their weights."""
        scales = set(map(self.scale_name, self._file_of))
        return [name for name in self._file_of if name not in scales]

    @property
    def opened(self) -> list[Path]:
        return list(self._paths.values())

    def path_of(self, name: str) -> Path:
        return self._path(self._file_of[name])

    def scale_name(self, name: str) -> str | None:
        """DeepSeek-V4 calls the scales of `w1.weight` `w1.scale`, and other checkpoints `w1.weight_scale_inv`."""
        candidates = [f"{name}_scale_inv"]
        # An unquantised module may have a parameter called `scale` beside its weight, as a hyper-connection does.
        if name.endswith(".weight") and (self.quantisation is not None or self._has_codes_and_scale(name)):
            candidates.append(name.removesuffix("weight") + "scale")
        return next((candidate for candidate in candidates if candidate in self._file_of), None)

    def tensor(self, name: str) -> StoredTensor:
        """The tensor with its scales, once both are found to be as the config says."""
        tensor = self._raw(name)
        scale_name = self.scale_name(name)
        if scale_name is None and tensor.dtype not in _CODE_TYPES:
            return tensor
        if scale_name is None:
            raise MhcError(
                f"'{self.source}' stores {name} as {tensor.dtype.name}, but not its scales. "
                "Download the checkpoint again."
            )
        if self.quantisation is None:
            raise MhcError(
                f"'{self.source}' has quantisation scales, such as {scale_name}, but no quantization_config. "
                "Restore that in its config.json."
            )
        if tensor.dtype not in _CODE_TYPES or len(tensor.shape) < 2:
            raise MhcError(
                f"'{self.source}' has scales for {name}, which is {tensor.dtype.name} and so not quantised. "
                "If it was dequantised already, remove the scales from the checkpoint."
            )
        return self._with_scales(name, tensor, self._raw(scale_name), self.quantisation)

    def _with_scales(self, name: str, codes: StoredTensor, scales: StoredTensor, config: Quantisation) -> StoredTensor:
        if scales.dtype == ir.DataType.UINT8:
            scales = dataclasses.replace(scales, dtype=ir.DataType.FLOAT8E8M0)
        if codes.dtype == ir.DataType.INT8:
            if not _ROUTED_EXPERT.search(name) or config.expert_dtype != "fp4":
                raise MhcError(
                    f"'{self.source}' stores {name} as INT8, which is read only as routed experts with "
                    'expert_dtype "fp4" in config.json. Use the original checkpoint.'
                )
            shape = (*codes.shape[:-1], 2 * codes.shape[-1])
            codes = dataclasses.replace(codes, dtype=ir.DataType.FLOAT4E2M1, shape=shape)
        *stack, rows, columns = codes.shape
        block = _FP4_BLOCK if codes.dtype == ir.DataType.FLOAT4E2M1 else config.block or (rows, columns)
        grid = (*stack, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
        is_one_scale = math.prod(grid) == math.prod(scales.shape) == 1
        if not scales.dtype.is_floating_point() or not (scales.shape == grid or is_one_scale):
            raise MhcError(
                f"'{self.source}' has {scales.dtype.name} scales of shape {format_shape(scales.shape)} for {name}, "
                f"and blocks of {block[0]} by {block[1]} need {format_shape(grid)} floats. "
                "Correct weight_block_size in config.json, or download the checkpoint again."
            )
        return dataclasses.replace(codes, scales=dataclasses.replace(scales, shape=grid), block=block)

    def _has_codes_and_scale(self, name: str) -> bool:
        return name.removesuffix("weight") + "scale" in self._file_of and self._raw(name).dtype in _CODE_TYPES

    def _raw(self, name: str) -> StoredTensor:
        file = self._file_of[name]
        if file not in self._headers:
            self._refuse_unlisted(file)
        entry = self._header(file).get(name)
        if entry is None:
            raise MhcError(f"The index of '{self.source}' puts {name} in {file}, which lacks it. Download both again.")
        if entry["dtype"] not in _TYPES:
            raise MhcError(
                f"'{self.source}' stores {name} as {entry['dtype']}, which cannot be read. "
                "Use the unquantised checkpoint."
            )
        start, end = entry["data_offsets"]
        data = FileRange(self._path(file), start, end - start)
        return StoredTensor(data, _TYPES[entry["dtype"]], tuple(entry["shape"]))

    def _refuse_unlisted(self, file: str) -> None:
        for name in sorted(self._header(file).keys() - self._file_of.keys()):
            raise MhcError(
                f"{file} of '{self.source}' holds {name}, which the index does not list. "
                "Restore the index that came with it."
            )

    def _header(self, file: str) -> dict[str, Any]:
        if file not in self._headers:
            self._headers[file] = _read_header(self._path(file))
        return self._headers[file]

    def _path(self, file: str) -> Path:
        if file not in self._paths:
            path = self._find(file)
            if path is None:
                raise MhcError(f"'{self.source}' lacks the file {file}. Download it, or the whole checkpoint again.")
            self._paths[file] = path
        return self._paths[file]

    def _find(self, file: str) -> Path | None:
        if Path(file).is_absolute() or ".." in Path(file).parts:
            raise MhcError(f"'{self.source}' keeps weights in {file}, outside its folder. Correct its index.")
        try:
            path = cached_file(self.source, file, _raise_exceptions_for_missing_entries=False)
        except OSError as error:
            raise MhcError(f"Cannot load {file} of '{self.source}': {first_line(error)}. Try again.") from error
        return None if path is None else Path(path).absolute()

    def _read_index(self, named: str | None) -> Mapping[str, str]:
        """The file that holds each tensor. As in transformers, a single file goes before an index."""
        for file in [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]:
            self._refuse_pickle(file.removesuffix(".index.json"))
            path = self._find(file)
            if path is None:
                continue
            if file.endswith(".safetensors"):
                return dict.fromkeys(self._header(file), file)
            try:
                index = {name: str(shard) for name, shard in json.loads(path.read_bytes())["weight_map"].items()}
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise MhcError(f"Cannot load '{path}', which has no weight_map. Download it again.") from error
            for shard in sorted(set(index.values())):
                self._refuse_pickle(shard)
            return index
        for pattern in ("*.bin", "*.pt", "*.pth"):
            for pickle in sorted(Path(self.source).glob(pattern)):
                self._refuse_pickle(pickle.name)
        raise MhcError(
            f"'{self.source}' has no {named or f'{SAFE_WEIGHTS_NAME} and no {SAFE_WEIGHTS_INDEX_NAME}'}. "
            "Name a checkpoint with .safetensors weights."
        )

    def _refuse_pickle(self, file: str) -> None:
        if not file.endswith(".safetensors"):
            raise MhcError(
                f"'{self.source}' keeps weights in {file}, and only .safetensors files are read, since loading a "
                "pickle can run code. Convert the checkpoint to safetensors."
            )


def _read_header(path: Path) -> dict[str, Any]:
    """Each tensor's entry, with offsets from the start of the file. The library checks them, but does not give them."""
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (safetensors.SafetensorError, OSError) as error:
        raise MhcError(
            f"Cannot load '{path}': {first_line(error)}. It is cut off or is a Git LFS pointer; download it again."
        ) from error
    header.pop("__metadata__", None)
    for entry in header.values():
        entry["data_offsets"] = [start + offset for offset in entry["data_offsets"]]
    return header
