"""mHC added to a pretrained transformers model. Importing this lets transformers' Auto classes load such a model."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama
from transformers.models.qwen2 import modeling_qwen2
from transformers.models.qwen3 import modeling_qwen3

from mhc_exporters.ops.functional import HC_MULT
from mhc_exporters.ops.hyper_connection import MhcSite
from mhc_exporters.ops.streams import GatedCollapse, collapse_streams, expand_streams
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops import schema

__all__ = ["add_mhc"]

_PLAIN_RANK = 3  # of [B,S,D]. Streams are [B,S,N,D]


class _Layer(nn.Module):
    """A pre-norm decoder layer with mHC around both sublayers. The first makes the streams, and the last joins them."""

    attn_hc: MhcSite
    mlp_hc: MhcSite
    hc_head: nn.Module
    input_layernorm: Any
    self_attn: Any
    post_attention_layernorm: Any
    mlp: Any

    def forward(self, hidden_states: Tensor, **options: Any) -> Tensor:
        x = expand_streams(hidden_states, self.attn_hc.hc_mult) if hidden_states.dim() == _PLAIN_RANK else hidden_states
        x = self.attn_hc(x, lambda h_in: self.self_attn(hidden_states=self.input_layernorm(h_in), **options)[0])
        x = self.mlp_hc(x, lambda h_in: self.mlp(self.post_attention_layernorm(h_in)))
        return self.hc_head(x)


class _FinalNorm(nn.Module):
    """Streams reach it when the last layer is left out, as by an early exit or by pruning. It takes their mean."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        return super().forward(hidden_states if hidden_states.dim() == _PLAIN_RANK else collapse_streams(hidden_states))


class _Model(transformers.PreTrainedModel):
    # A step of training is too small to change a 16-bit bias of 4.
    _keep_in_fp32_modules_strict = ["attn_hc", "mlp_hc", "hc_head"]  # noqa: RUF012 (transformers' own attribute)
    layer_class: type[_Layer]
    norm_class: type[_FinalNorm]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.add_sites()
        self.post_init()

    def add_sites(self) -> None:
        layers: list[Any] = list(self.get_submodule("model.layers").children())
        hidden_size = self.config.hidden_size
        for index, layer in enumerate(layers):
            device = next(layer.input_layernorm.parameters()).device
            options = {"hc_mult": self.config.hc_mult, "device": device, "dtype": torch.float32}
            layer.__class__ = self.layer_class
            layer.attn_hc = MhcSite(hidden_size, **options)
            layer.attn_hc.reset_to_residual(2 * index)
            layer.mlp_hc = MhcSite(hidden_size, **options)
            layer.mlp_hc.reset_to_residual(2 * index + 1)
            layer.hc_head = GatedCollapse(hidden_size, **options) if layer is layers[-1] else nn.Identity()
        self.get_submodule("model.norm").__class__ = self.norm_class
        self._no_split_modules = {self.layer_class.__name__}


def _define_class(name: str, *bases: type, **attributes: object) -> Any:
    """pickle finds a class by its name in its module."""
    globals()[name] = type(name, bases, {"__module__": __name__, **attributes})
    return globals()[name]


def _define_family(plain_model: Any, plain_layer: type, plain_norm: type) -> Any:
    """From LlamaForCausalLM, say, makes LlamaWithMhcForCausalLM, and the classes of its config and parts."""
    prefix = plain_model.__name__.replace("ForCausalLM", "WithMhc")
    # With a model_type of its own, transformers without this module refuses the model, rather than drop its mHC.
    model_type = f"{plain_model.config_class.model_type}_with_mhc"
    fields = {"__annotations__": {"hc_mult": int}, "hc_mult": HC_MULT}
    config = _define_class(f"{prefix}Config", plain_model.config_class, model_type=model_type, **fields)
    model = _define_class(
        f"{prefix}ForCausalLM",
        _Model,
        plain_model,
        config_class=config,
        layer_class=_define_class(f"{prefix}Layer", _Layer, plain_layer),
        norm_class=_define_class(f"{prefix}RMSNorm", _FinalNorm, plain_norm),
    )
    transformers.AutoConfig.register(model_type, config)
    transformers.AutoModelForCausalLM.register(config, model)
    return model


_PLAIN_PARTS: dict[type, tuple[type, type]] = {
    transformers.LlamaForCausalLM: (modeling_llama.LlamaDecoderLayer, modeling_llama.LlamaRMSNorm),
    transformers.Qwen2ForCausalLM: (modeling_qwen2.Qwen2DecoderLayer, modeling_qwen2.Qwen2RMSNorm),
    transformers.Qwen3ForCausalLM: (modeling_qwen3.Qwen3DecoderLayer, modeling_qwen3.Qwen3RMSNorm),
}
_WITH_MHC = {model: _define_family(model, *parts) for model, parts in _PLAIN_PARTS.items()}


def add_mhc(model: Any, *, hc_mult: int = HC_MULT) -> transformers.PreTrainedModel:
    """Puts mHC around every sublayer of `model`, in place, and returns it. Only training changes its logits.

    Its weights keep their names. The new ones are float32, and have `attn_hc`, `mlp_hc` or `hc_head` in theirs.
    """
    schema.PRE_SINKHORN.check_attributes({"hc_mult": hc_mult}, "add_mhc")
    model_class = _require_known(model)
    old_config = model.config
    config = copy.deepcopy(old_config)  # another model may share it
    config.__class__ = model_class.config_class
    config.model_type = model_class.config_class.model_type
    config.hc_mult = hc_mult
    for module in model.modules():
        if getattr(module, "config", None) is old_config:
            module.config = config
    model.__class__ = model_class
    model.add_sites()
    return model.train(model.training)


def _require_known(model: Any) -> Any:
    if isinstance(model, _Model):
        raise MhcError("add_mhc: the model has mHC already. Use it as it is.")
    if type(model) not in _WITH_MHC:
        known = ", ".join(model_class.__name__ for model_class in _WITH_MHC)
        raise MhcError(
            f"add_mhc: the model is a {type(model).__name__}, and must be one of {known}. "
            "For another model, put an mhc_onnx.torch.MhcSite around each sublayer."
        )
    for part in (*model.model.layers, model.model.norm):
        if "forward" in vars(part) or type(part) not in _PLAIN_PARTS[type(model)]:
            raise MhcError(
                "add_mhc: the code of the model's layers has been replaced, as a device_map does. "
                "Load it on one device, and add mHC before any other change."
            )
    return _WITH_MHC[type(model)]
