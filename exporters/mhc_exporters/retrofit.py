"""mHC added to a pretrained transformers model. Importing this lets transformers' Auto classes load such a model."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama
from transformers.models.qwen2 import modeling_qwen2
from transformers.models.qwen3 import modeling_qwen3

from mhc_exporters.ops.functional import HC_MULT
from mhc_exporters.ops.hyper_connection import MhcSite
from mhc_exporters.ops.streams import GatedCollapse, expand_streams
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops import schema

__all__ = ["add_mhc"]


class _Layer(nn.Module):
    """A pre-norm decoder layer with mHC around both sublayers. The first makes the streams, and the last joins them."""

    attn_hc: MhcSite
    mlp_hc: MhcSite
    hc_head: nn.Module
    is_first: bool
    input_layernorm: Any
    self_attn: Any
    post_attention_layernorm: Any
    mlp: Any

    def forward(self, hidden_states: Tensor, **options: Any) -> Tensor:
        x = expand_streams(hidden_states, self.attn_hc.hc_mult) if self.is_first else hidden_states
        x = self.attn_hc(x, lambda h_in: self.self_attn(hidden_states=self.input_layernorm(h_in), **options)[0])
        x = self.mlp_hc(x, lambda h_in: self.mlp(self.post_attention_layernorm(h_in)))
        return self.hc_head(x)


class _Model(transformers.PreTrainedModel):
    # A step of training is too small to change a 16-bit bias of 4.
    _keep_in_fp32_modules_strict = ["attn_hc", "mlp_hc", "hc_head"]  # noqa: RUF012 (transformers' own attribute)
    layer_class: type[_Layer]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.add_sites()
        self.post_init()

    def add_sites(self) -> None:
        layers = self._layers()
        hidden_size = self.config.hidden_size
        for layer in layers:
            device = next(layer.input_layernorm.parameters()).device
            options = {"hc_mult": self.config.hc_mult, "device": device, "dtype": torch.float32}
            layer.__class__ = self.layer_class
            layer.is_first = layer is layers[0]
            layer.attn_hc = MhcSite(hidden_size, **options)
            layer.mlp_hc = MhcSite(hidden_size, **options)
            layer.hc_head = GatedCollapse(hidden_size, **options) if layer is layers[-1] else nn.Identity()
        for _, reset in self._resets():
            reset()
        self._no_split_modules = {self.layer_class.__name__}

    def initialize_weights(self) -> None:
        """transformers calls this for the weights that a checkpoint lacks, and would leave ours as raw memory."""
        super().initialize_weights()
        for module, reset in self._resets():
            weights = module.named_parameters()
            loaded = {
                name: weight.detach().clone() for name, weight in weights if hasattr(weight, "_is_hf_initialized")
            }
            reset()
            module.load_state_dict(loaded, strict=False)

    def _layers(self) -> list[Any]:
        return list(self.get_submodule("model.layers").children())

    def _resets(self) -> Iterator[tuple[nn.Module, Callable[[], None]]]:
        layers = self._layers()
        for index, site in enumerate(site for layer in layers for site in (layer.attn_hc, layer.mlp_hc)):
            yield site, functools.partial(site.reset_to_residual, index)
        yield layers[-1].hc_head, layers[-1].hc_head.reset_parameters


# Each has a model_type of its own, so that transformers without this module refuses it, rather than drop its mHC.
class LlamaWithMhcConfig(transformers.LlamaConfig):
    model_type = "llama_with_mhc"
    hc_mult: int = HC_MULT


class LlamaWithMhcLayer(_Layer, modeling_llama.LlamaDecoderLayer):
    pass


class LlamaWithMhcForCausalLM(_Model, transformers.LlamaForCausalLM):
    config_class = LlamaWithMhcConfig
    layer_class = LlamaWithMhcLayer


class Qwen2WithMhcConfig(transformers.Qwen2Config):
    model_type = "qwen2_with_mhc"
    hc_mult: int = HC_MULT


class Qwen2WithMhcLayer(_Layer, modeling_qwen2.Qwen2DecoderLayer):
    pass


class Qwen2WithMhcForCausalLM(_Model, transformers.Qwen2ForCausalLM):
    config_class = Qwen2WithMhcConfig
    layer_class = Qwen2WithMhcLayer


class Qwen3WithMhcConfig(transformers.Qwen3Config):
    model_type = "qwen3_with_mhc"
    hc_mult: int = HC_MULT


class Qwen3WithMhcLayer(_Layer, modeling_qwen3.Qwen3DecoderLayer):
    pass


class Qwen3WithMhcForCausalLM(_Model, transformers.Qwen3ForCausalLM):
    config_class = Qwen3WithMhcConfig
    layer_class = Qwen3WithMhcLayer


_WITH_MHC: dict[type, Any] = {
    transformers.LlamaForCausalLM: LlamaWithMhcForCausalLM,
    transformers.Qwen2ForCausalLM: Qwen2WithMhcForCausalLM,
    transformers.Qwen3ForCausalLM: Qwen3WithMhcForCausalLM,
}

for _model_class in _WITH_MHC.values():
    transformers.AutoConfig.register(_model_class.config_class.model_type, _model_class.config_class)
    transformers.AutoModelForCausalLM.register(_model_class.config_class, _model_class)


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
    model_class = _WITH_MHC[type(model)]
    for layer in model.model.layers:
        if "forward" in vars(layer) or type(layer) is not model_class.layer_class.__bases__[1]:
            raise MhcError(
                "add_mhc: the code of the model's layers has been replaced, as a device_map does. "
                "Load it on one device, and add mHC before any other change."
            )
    return model_class
