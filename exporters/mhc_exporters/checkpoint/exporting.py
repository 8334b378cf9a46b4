"""From a checkpoint to a fused, checked causal language model with a KV cache."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from mhc_exporters.checkpoint.in_memory import saved_checkpoint
from mhc_exporters.checkpoint.layerwise.exporting import Layers, export_layerwise, outline_of
from mhc_exporters.checkpoint.report import ExportReport
from mhc_exporters.checkpoint.source import open_checkpoint
from mhc_exporters.checkpoint.text_files import keep_text_files
from mhc_exporters.checkpoint.whole.exporting import export_whole
from mhc_exporters.export.log_filters import quiet
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import refuse_overwriting
from mhc_graph_ops.io.saving import require_writable
from mhc_graph_ops.runtime.session import MAX_THREADS

__all__ = ["export_checkpoint"]


def export_checkpoint(
    source: str | os.PathLike[str] | transformers.PreTrainedModel,
    path: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    layers: Layers | None = None,
    trust_remote_code: bool = False,
    check: bool = True,
    check_memory: bool = True,
    threads: int | None = None,
) -> ExportReport:
    """Writes the causal language model `source` to `path`. It is a folder, a hub id or a model in memory.

    Args:
        dtype: "float32", "float16" or "bfloat16". The default is the checkpoint's own.
        layers: (A, B) exports layers A to B - 1 of a deepseek_v4 or glm5_next model, and reads only their shards.
        trust_remote_code: runs Python that comes with the checkpoint.
        check: compares the written model with transformers, and raises CheckFailedError if they differ.
        check_memory: refuses a model that has to be loaded whole and seems too large for that.
        threads: how many CPU threads PyTorch and the check may use. The default is PyTorch's own setting.
    """
    require_writable(path)
    target = Path(path)
    with quiet(), _torch_threads(threads), contextlib.ExitStack() as stack:
        if isinstance(source, str | os.PathLike):
            checkpoint = open_checkpoint(os.fspath(source), dtype, trust_remote_code)
        else:
            checkpoint = stack.enter_context(saved_checkpoint(source, target, dtype))
        _check_target(checkpoint.source, target)
        outline = outline_of(checkpoint, layers)
        if outline is not None:
            report = export_layerwise(checkpoint, outline, target, check=check)
        elif layers is None:
            report = export_whole(checkpoint, target, check=check, check_memory=check_memory)
        else:
            raise MhcError(
                f"Only deepseek_v4 and glm5_next can be exported in parts, and this is {checkpoint.config.model_type}. "
                "Export it whole, or lower num_hidden_layers in its config.json."
            )
        keep_text_files(checkpoint, target)
    return report


@contextlib.contextmanager
def _torch_threads(threads: int | None) -> Iterator[None]:
    """The checks open their sessions with as many threads as PyTorch has."""
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise MhcError(f"`threads` is {threads}; it must be from 1 to {MAX_THREADS}.")
    earlier = torch.get_num_threads()
    torch.set_num_threads(threads or earlier)
    try:
        yield
    finally:
        torch.set_num_threads(earlier)


def _check_target(source: str, path: Path) -> None:
    if path.suffix == ".safetensors":
        raise MhcError(f"'{path}' would be taken for part of the checkpoint. Name an .onnx file.")
    # An .onnx file in the checkpoint's folder is an earlier export.
    refuse_overwriting([path], [file for file in Path(source).glob("*") if file.suffix != ".onnx"])
