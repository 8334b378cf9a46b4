"""Loading a checkpoint, after refusing whatever would be unsafe, too large or wrong."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, cached_file

from mhc_exporters.checkpoint.whole.steps import step_class
from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.ops import schema

__all__ = ["Checkpoint", "available_memory", "open_checkpoint"]

_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
# A config may name kernels on the hub for these, which would be remote code.
_PLAIN_CODE = {"attn_implementation": "eager", "experts_implementation": "eager"}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose config has been read and accepted, and whose weights have not."""

    source: str
    config: Any
    dtype: str
    parameters: int
    is_quantised: bool
    trust_remote_code: bool

    def load(self) -> Any:
        with _reading(self.source):
            _refuse_pickles(self.source, self.config)
            model, found = _auto_class(self.config).from_pretrained(
                self.source,
                config=self.config,
                dtype=getattr(torch, self.dtype),
                use_safetensors=True,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
                **_PLAIN_CODE,
            )
        missing = sorted(key for key in found["missing_keys"] if ".visual." not in key)
        if missing:
            raise MhcError(
                f"'{self.source}' lacks {len(missing)} of the model's weights, such as {missing[0]}, which would be "
                "left random. Use a whole checkpoint of the causal language model."
            )
        for key in sorted(key for key in found["unexpected_keys"] if key.endswith(("scale", "scale_inv", "scales"))):
            raise MhcError(
                f"'{self.source}' has quantisation scales that were not applied, such as {key}. Restore the "
                "quantization_config in its config.json, or dequantise it first."
            )
        # For float16, transformers keeps these in float32 but still feeds them float16.
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Linear) and ".compressor." in name:
                module.to(getattr(torch, self.dtype))
        return model.eval()


def open_checkpoint(source: str, dtype: str | None, trust_remote_code: bool) -> Checkpoint:
    """`source` is a folder or a hub id. Without a `dtype`, the checkpoint's own is used."""
    with _reading(source):
        config = _read_config(source, trust_remote_code)
        is_quantised = _dequantise_on_load(config, source)
        options = {"trust_remote_code": trust_remote_code, **_PLAIN_CODE}
        own_dtype = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
        with torch.device("meta"):
            outline = _auto_class(config).from_config(config, **options)
    _refuse_unsupported(outline)
    dtype = dtype or (own_dtype if own_dtype in schema.STREAM_TYPES else "float32")
    if dtype not in schema.STREAM_TYPES:
        raise MhcError(f"dtype is {dtype}; it must be one of {', '.join(schema.STREAM_TYPES)}.")
    return Checkpoint(source, config, dtype, outline.num_parameters(), is_quantised, trust_remote_code)


def available_memory() -> int:
    """In bytes, within the container's limit if there is one."""
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else "max"
    available = psutil.virtual_memory().available
    return available if limit == "max" else min(available, int(limit))


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except MhcError:
        raise
    except Exception as error:  # transformers, the hub and safetensors share no narrower base
        raise MhcError(
            f"Cannot load '{source}': {first_line(error)}. "
            "Name a folder or a hub id that has a transformers config.json and .safetensors weights."
        ) from error


def _read_config(source: str, trust_remote_code: bool) -> Any:
    if Path(source).is_file():
        raise MhcError(f"'{source}' is a file. Name the checkpoint's folder, which holds config.json.")
    if source.startswith(("/", ".")) and not Path(source).exists():
        raise MhcError(f"There is no folder '{source}'. Name a checkpoint's folder, or a hub id.")
    settings = transformers.PreTrainedConfig.get_config_dict(source)[0]
    if not settings:
        raise MhcError(f"'{source}' has no config.json. Name the folder of a transformers checkpoint.")
    model_type = settings.get("model_type")
    if model_type not in transformers.CONFIG_MAPPING and "auto_map" in settings and not trust_remote_code:
        raise MhcError(
            f"'{source}' is a {model_type} model, which needs the Python code that comes with it. "
            "Read that code, then pass --trust-remote-code to let it run."
        )
    return transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)


def _auto_class(config: Any) -> Any:
    if config.model_type == "glm5_next":  # its checkpoints have a vision tower too, which is not exported
        return transformers.AutoModelForImageTextToText
    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if config.is_encoder_decoder or not (is_remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise MhcError(
            f"{config.model_type} is not a causal language model. Export it from Python, with mhc_onnx.torch.export."
        )
    return transformers.AutoModelForCausalLM


def _dequantise_on_load(config: Any, source: str) -> bool:
    owners = [owner for owner in (config, config.get_text_config()) if getattr(owner, "quantization_config", None)]
    for owner in owners:
        method = owner.quantization_config.get("quant_method", "an unnamed method")
        if method != "fp8":
            raise MhcError(
                f"'{source}' is quantised with {method}, and only fp8 can be dequantised here. "
                "Use the unquantised checkpoint."
            )
        owner.quantization_config["dequantize"] = True
    return bool(owners)


def _refuse_unsupported(model: Any) -> None:
    config = model.config.get_text_config()
    supported = step_class(model).layer_types
    for layer_type in sorted(set(getattr(config, "layer_types", None) or ()) - set(supported)):
        raise MhcError(
            f"{config.model_type}'s {layer_type} layers cannot be exported with a cache; only {', '.join(supported)} "
            "can. Export it without one, with mhc_onnx.torch.export."
        )
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") in ("dynamic", "longrope"):
            raise MhcError(
                f"{config.model_type} uses {parameters['rope_type']} RoPE, whose frequencies change with the length, "
                "so it cannot be exported. Use a checkpoint with fixed ones, such as yarn."
            )


def _refuse_pickles(source: str, config: Any) -> None:
    """`use_safetensors` alone lets a config or an index name files of any kind."""
    named = getattr(config, "transformers_weights", None) or SAFE_WEIGHTS_INDEX_NAME
    files = [named]
    if named.endswith(".safetensors.index.json"):
        index = cached_file(source, named, _raise_exceptions_for_missing_entries=False)
        files = list(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else []
    if Path(source).is_dir() and not any(Path(source).rglob("*.safetensors")):
        files += sorted(file.name for pattern in ("*.bin", "*.pt", "*.pth") for file in Path(source).glob(pattern))
    for file in (file for file in files if not file.endswith(".safetensors")):
        raise MhcError(
            f"'{source}' keeps weights in {file}, and only .safetensors files are read, since loading a pickle can "
            "run code. Convert the checkpoint to safetensors."
        )
