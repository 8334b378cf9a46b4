"""Editing checkpoints, exporting them, and running transformers on each row's own text."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mhc_exporters.checkpoint.layerwise import exporting, tracing
from support.cli import mhc_onnx_command

_TRACED = {}


def _remembered(function, part_of):
    def call(outline, *args):
        settings = outline.config.to_dict()
        for key in ("_name_or_path", "num_hidden_layers", "layer_types", "mlp_layer_types", "expert_dtype"):
            settings.pop(key, None)
        key = (json.dumps(settings, sort_keys=True), outline.dtype, part_of(outline, *args))
        if key not in _TRACED:
            _TRACED[key] = function(outline, *args)
        return _TRACED[key]

    return call


def export(checkpoint, path, *options):
    """`mhc-onnx export`. A trace takes many seconds and does not depend on the weights, so tests share them."""

    def kind(outline, index, _scratch=None):
        return outline.family.kind(outline.config, index)

    def kinds(outline, _scratch):
        return outline.has_embedding, outline.has_head, *(kind(outline, index) for index in outline.layers)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tracing, "_trace_layer", _remembered(tracing._trace_layer, kind))
        patch.setattr(exporting, "trace_parts", _remembered(exporting.trace_parts, kinds))
        return mhc_onnx_command("export", checkpoint, path, *options)


def exported(checkpoint, path, *options):
    """The report of an export that must succeed."""
    result = export(checkpoint, path, "--json", *options)
    assert result.status == 0, result.err + result.out
    return result.json()


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_tensors(folder, edit):
    """Calls `edit` on all the tensors by name, and leaves them in a single file."""
    tensors = {}
    for file in sorted(folder.glob("*.safetensors")):
        tensors |= {name: tensor.clone() for name, tensor in load_file(file).items()}
        file.unlink()
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load_dequantised(folder, dtype=torch.float32):
    settings = transformers.FineGrainedFP8Config(dequantize=True)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=settings)


@torch.no_grad()
def logits_of_each_row(model, input_ids, mask):
    """For the real tokens, in order: [tokens, vocabulary]."""
    rows = zip(torch.as_tensor(input_ids), torch.as_tensor(mask).bool(), strict=True)
    return torch.cat([model(ids[real][None], use_cache=False).logits[0] for ids, real in rows])
