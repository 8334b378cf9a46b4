"""A transformers model in memory, as a checkpoint. The exports read weights from files, so it is saved first."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import transformers

from mhc_exporters import compat
from mhc_exporters.checkpoint.source import Checkpoint, open_checkpoint
from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.io import scratch_beside

__all__ = ["saved_checkpoint"]


@contextlib.contextmanager
def saved_checkpoint(model: object, beside: Path, dtype: str | None) -> Iterator[Checkpoint]:
    """Saves `model` on the disk that the export will be on, for as long as the block lasts."""
    if not isinstance(model, transformers.PreTrainedModel):
        raise MhcError(
            f"The source is a {type(model).__name__}. Give a folder, a hub id or a transformers model. "
            "For any other module, use mhc_onnx.torch.export."
        )
    with scratch_beside(beside) as folder:
        try:
            model.save_pretrained(folder)
        except Exception as error:  # transformers and safetensors share no narrower base
            raise MhcError(f"Cannot save the model: {first_line(error)}. Export a checkpoint's folder.") from error
        checkpoint = open_checkpoint(str(folder), dtype, trust_remote_code=False)
        _require_same_code(model, checkpoint.outline())
        yield checkpoint


def _require_same_code(model: transformers.PreTrainedModel, rebuilt: transformers.PreTrainedModel) -> None:
    """Only the config and the weights are saved. The check would not miss the rest, as it reads the same files."""
    types = {name: type(module) for name, module in rebuilt.named_modules(remove_duplicate=False)}
    for name, module in model.named_modules(remove_duplicate=False):
        hooks = compat.forward_hooks(module)
        # transformers hooks its own layers, to collect hidden states. accelerate's forward only moves tensors.
        has_hook = any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)
        has_own_forward = "forward" in vars(module) and not hasattr(module, "_hf_hook")
        if type(module) is not types.get(name) or has_hook or has_own_forward:
            raise MhcError(
                f"'{name or type(module).__name__}' is not the module that transformers builds from the config, "
                "or has a hook, so a checkpoint would lose it. Export the model with mhc_onnx.torch.export, or from a "
                "folder that has its code."
            )
