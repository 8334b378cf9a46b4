"""Tiny checkpoints of the models that are exported whole."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from mhc_exporters.checkpoint.source import open_checkpoint
from mhc_exporters.checkpoint.whole.exporting import export_whole
from support import mhc_llama

BOS = 1
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.2,
    "bos_token_id": BOS,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def save_model(folder, model_type="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def save_mhc_llama(folder, **settings):
    """Its model_type stays "llama", as a fine-tune's does."""
    torch.manual_seed(0)
    model = mhc_llama.MhcLlama(transformers.LlamaConfig(**SIZES | settings)).eval()
    model.save_pretrained(folder)
    shutil.copy(mhc_llama.__file__, folder)
    configure(folder, auto_map={"AutoModelForCausalLM": "mhc_llama.MhcLlama"})
    return model


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def export(folder, path, dtype=None, trust=False):
    return export_whole(open_checkpoint(str(folder), dtype, trust), Path(path), check=True, check_memory=True)
