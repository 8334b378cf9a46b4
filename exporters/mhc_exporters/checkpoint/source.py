"""Opening a checkpoint: its config is read and accepted, and its weights are left where they lie."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from mhc_exporters.checkpoint.shards import Quantisation, Shards
from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.ops import schema

__all__ = ["PLAIN_CODE", "Checkpoint", "open_checkpoint", "reading"]

# A config may name kernels on the hub for these, which would be remote code.
PLAIN_CODE = {"attn_implementation": "eager", "experts_implementation": "eager"}

_MODELSLIM_DESCRIPTION = "quant_model_description*.json"
_LISTS_BY_LAYER = ("layer_types", "mlp_layer_types", "indexer_types", "compress_ratios")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """`config` has no quantization_config: `shards` deals with that."""

    source: str
    config: Any
    dtype: str
    shards: Shards
    is_quantised: bool
    trust_remote_code: bool

    @property
    def auto_class(self) -> Any:
        return _auto_class(self.config)

    def outline(self, dtype: str | None = None) -> Any:
        """transformers' model on the meta device, which holds no weights."""
        options = {"trust_remote_code": self.trust_remote_code, **PLAIN_CODE}
        with reading(self.source), torch.device("meta"):
            return self.auto_class.from_config(self.config, dtype=getattr(torch, dtype or self.dtype), **options).eval()


def open_checkpoint(source: str, dtype: str | None, trust_remote_code: bool) -> Checkpoint:
    """`source` is a folder or a hub id. Without a `dtype`, the checkpoint's own is used."""
    with reading(source):
        config = _read_config(source, trust_remote_code)
        quantisation = _take_quantisation(config, source)
    _auto_class(config)
    text_config = config.get_text_config()
    _refuse_changing_rope(text_config)
    for owner in (config, text_config):
        owner.return_dict = True
    # In DeepSeek's own code, a limit of 0 means none. transformers would clamp every activation to 0.
    if getattr(text_config, "swiglu_limit", 1) <= 0:
        text_config.swiglu_limit = math.inf
    own_dtype = str(config.dtype or text_config.dtype).removeprefix("torch.")
    dtype = dtype or (own_dtype if own_dtype in schema.STREAM_TYPES else "float32")
    if dtype not in schema.STREAM_TYPES:
        raise MhcError(f"dtype is {dtype}; it must be one of {', '.join(schema.STREAM_TYPES)}.")
    shards = Shards(source, getattr(config, "transformers_weights", None), quantisation)
    return Checkpoint(source, config, dtype, shards, quantisation is not None, trust_remote_code)


@contextlib.contextmanager
def reading(source: str) -> Iterator[None]:
    try:
        yield
    except MhcError:
        raise
    except StrictDataclassError as error:
        raise MhcError(
            f"The config.json of '{source}' is not valid: {first_line(error.__cause__ or error)}. Correct it."
        ) from error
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
    _refuse_other_formats(source, settings)
    model_type = str(settings.get("model_type"))
    if model_type.endswith("_with_mhc"):
        from mhc_exporters import retrofit  # noqa: F401 (it tells transformers of these types)
    if model_type not in transformers.CONFIG_MAPPING and "auto_map" in settings and not trust_remote_code:
        raise MhcError(
            f"'{source}' is a {model_type} model, which needs the Python code that comes with it. "
            "Read that code, then let it run with `trust_remote_code=True`."
        )
    if model_type in transformers.CONFIG_MAPPING and not (trust_remote_code and "auto_map" in settings):
        for owner in (settings, settings.get("text_config") or {}):
            _shorten_lists(owner)
        return transformers.CONFIG_MAPPING[model_type].from_dict(settings, name_or_path=source)
    return transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)


def _shorten_lists(settings: dict[str, Any]) -> None:
    """So that lowering num_hidden_layers is the only edit needed to try a model's first layers."""
    for key in _LISTS_BY_LAYER:
        if isinstance(settings.get(key), list):
            settings[key] = settings[key][: settings.get("num_hidden_layers")]


def _refuse_other_formats(source: str, settings: dict[str, Any]) -> None:
    if str(settings.get("model_type")).startswith("deepseek_v41"):
        raise MhcError(
            f"'{source}' is a deepseek_v41 model, whose layers and weight format cannot be read. "
            "Export it from Python with its own code, using mhc_onnx.torch.export."
        )
    if any(Path(source).glob(_MODELSLIM_DESCRIPTION)) or "model_quant_type" in (
        settings.get("quantization_config") or {}
    ):
        raise MhcError(
            f"'{source}' was quantised with msModelSlim, whose format cannot be read. Use the original checkpoint."
        )


def _auto_class(config: Any) -> Any:
    if config.model_type == "glm5_next":  # its checkpoints have a vision tower too, which is not exported
        return transformers.AutoModelForImageTextToText
    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if config.is_encoder_decoder or not (is_remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise MhcError(
            f"{config.model_type} is not a causal language model. Export it from Python, with mhc_onnx.torch.export."
        )
    return transformers.AutoModelForCausalLM


def _take_quantisation(config: Any, source: str) -> Quantisation | None:
    """Removes the quantization_config, so that transformers builds ordinary layers."""
    found = [vars(owner).pop("quantization_config", None) for owner in (config, config.get_text_config())]
    settings = next(filter(None, found), None)
    if settings is None:
        return None
    method = settings.get("quant_method", "an unnamed method")
    if method != "fp8":
        raise MhcError(
            f"'{source}' is quantised with {method}, and only fp8 can be read. Use the unquantised checkpoint."
        )
    block = settings.get("weight_block_size", (128, 128))
    if block is not None and (len(block) != 2 or not all(isinstance(size, int) and size > 0 for size in block)):
        raise MhcError(f"'{source}' has a weight_block_size of {block}. Correct it to two sizes, such as [128, 128].")
    return Quantisation(None if block is None else (block[0], block[1]), settings.get("expert_dtype"))


def _refuse_changing_rope(config: Any) -> None:
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *rope.values()):
        if isinstance(parameters, dict) and parameters.get("rope_type") in ("dynamic", "longrope"):
            raise MhcError(
                f"{config.model_type} uses {parameters['rope_type']} RoPE, whose frequencies change with the length, "
                "so it cannot be exported. Use a checkpoint with fixed ones, such as yarn."
            )
