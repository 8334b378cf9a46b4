"""What the whole-model export reads from a checkpoint, and what it refuses."""

import pytest
import torch
import transformers

from mhc_exporters.checkpoint.source import open_checkpoint
from mhc_exporters.checkpoint.whole import loading, memory
from mhc_exporters.checkpoint.whole.unused import count_left_over
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io.stored import StoredTensor
from support.cli import mhc_onnx_command
from support.whole_models import configure, edit_weights, export, save_mhc_llama, save_model

REMOTE_CODE = """
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()


class HomeMadeConfig(LlamaConfig):
    model_type = "home_made"


class HomeMadeModel(LlamaForCausalLM):
    config_class = HomeMadeConfig

    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.ones(1))

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, use_cache=None):
        output = super().forward(input_ids, attention_mask, position_ids, past_key_values, use_cache=use_cache)
        output.logits = output.logits * {factor}
        return output
"""
UP = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    return tmp_path / tmp_path.name  # transformers names a checkpoint's module after its folder


def left_over(folder):
    checkpoint = open_checkpoint(str(folder), None, False)
    return count_left_over(checkpoint, loading.load_model(checkpoint))


def add_tensors(folder, *names):
    edit_weights(folder, lambda weights: weights.update({name: torch.ones(2) for name in names}))


def assert_refused(folder, pattern, **options):
    path = folder.parent / "model.onnx"
    path.write_bytes(b"earlier")
    with pytest.raises(MhcError, match=pattern):
        export(folder, path, **options)
    assert path.read_bytes() == b"earlier"
    assert not list(folder.parent.glob(".mhc-onnx*"))


def test_tensors_that_are_known_to_be_unused_are_counted(folder):
    save_model(folder, num_hidden_layers=2, tie_word_embeddings=True)
    assert left_over(folder) == {}
    configure(folder, num_hidden_layers=1)
    add_tensors(folder, "mtp.0.norm.weight", "model.visual.a", "model.visual.b")
    add_tensors(folder, "model.layers.0.self_attn.rotary_emb.inv_freq")
    edit_weights(folder, lambda stored: stored.update({"lm_head.weight": stored["model.embed_tokens.weight"].clone()}))
    assert left_over(folder) == {
        "layers beyond num_hidden_layers": 9,
        "multi-token prediction": 1,
        "vision tower": 2,
        "declared ignorable by the model's code": 1,
        "copy of a tied weight": 1,
    }


def test_the_masks_in_an_old_gpt2_are_ignored(folder):
    save_model(folder, "gpt2")
    add_tensors(folder, "transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias")
    assert left_over(folder) == {"declared ignorable by the model's code": 2}


def test_mhc_weights_under_a_known_model_type_are_not_dropped(folder):
    save_mhc_llama(folder)
    assert_refused(folder, r"LlamaForCausalLM has no place for.*attn_site\.phi and 3 more.*trust_remote_code")
    configure(folder, auto_map={})
    assert_refused(folder, r"attn_site\.phi.*Remove them")


@pytest.mark.parametrize(
    ("settings", "pattern"),
    [
        ({"num_hidden_layers": 2}, r"lacks 9 .*layers\.1.*random"),
        ({"intermediate_size": 8}, r"down_proj.weight has shape \[32,40\].*\[32,8\]"),
        ({"intermediate_size": 2**40}, "parameters in float32.*GiB.*num_hidden_layers"),
        ({"layer_types": ["chunked_attention"]}, "chunked_attention layers cannot be exported"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, settings, pattern):
    save_model(folder)
    configure(folder, **settings)
    assert_refused(folder, pattern)


def test_leaving_out_the_check_is_advised_only_where_it_helps(monkeypatch):
    monkeypatch.setattr(memory, "_available_memory", lambda: 8 * 2**30)
    memory.require_memory(2**30, "bfloat16", check=False)
    with pytest.raises(MhcError, match=r"Without the check against PyTorch, it needs about 6\.0 GiB"):
        memory.require_memory(2**30, "bfloat16", check=True)
    with pytest.raises(MhcError) as refusal:
        memory.require_memory(2**30, "float32", check=True)
    assert "Without" not in str(refusal.value)


def test_kernels_that_a_config_names_are_not_used(folder):
    save_model(folder)
    configure(folder, _attn_implementation="./absent-kernel", attn_implementation="./absent-kernel")
    assert loading.load_model(open_checkpoint(str(folder), None, False)).model.config._attn_implementation == "eager"


def quantise(folder):
    """Stores one matrix of 40 by 32 in blocks of 16 by 24, so both last blocks are partial. Returns its values."""
    codes = torch.randn(40, 32).to(torch.float8_e4m3fn)
    scales = torch.rand(3, 2) / 4
    edit_weights(folder, lambda weights: weights.update({UP: codes, f"{UP}_scale_inv": scales}))
    configure(folder, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 24]})
    return codes.float() * scales[torch.arange(40) // 16][:, torch.arange(32) // 24]


def test_fp8_is_dequantised_by_two_readers(folder, monkeypatch):
    save_model(folder)
    expected = quantise(folder)
    checkpoint = open_checkpoint(str(folder), "bfloat16", False)
    assert loading.load_model(checkpoint).model.get_parameter(UP).equal(expected.bfloat16())
    monkeypatch.setattr(StoredTensor, "read", lambda *args: pytest.fail("the export's own dequantiser"))
    assert loading.load_reference(checkpoint).get_parameter(UP).equal(expected.bfloat16().float())


def test_fp8_without_its_scales_is_refused(folder):
    save_model(folder)
    quantise(folder)
    edit_weights(folder, lambda weights: weights.pop(f"{UP}_scale_inv"))
    assert_refused(folder, "up_proj.weight as FLOAT8E4M3FN, but not its scales")


def home_made(folder, factor):
    """Gives the checkpoint its own code, and returns the file which that code creates when it runs."""
    marker = folder.parent / "ran"
    save_model(folder)
    edit_weights(folder, lambda weights: weights.update(gain=torch.ones(1)))
    (folder / "home_made.py").write_text(REMOTE_CODE.format(marker=str(marker), factor=factor))
    classes = {"AutoConfig": "home_made.HomeMadeConfig", "AutoModelForCausalLM": "home_made.HomeMadeModel"}
    configure(folder, model_type="home_made", auto_map=classes)
    return marker


def test_remote_code_runs_only_when_trusted_and_a_failed_export_is_kept_aside(folder):
    # The trace sees a cache and the reference does not, so this model's export is wrong.
    marker = home_made(folder, "self.gain * (1.01 if use_cache else 1)")
    assert_refused(folder, "home_made.*needs the Python code")
    assert not marker.exists()

    path = folder.parent / "model.onnx"
    result = mhc_onnx_command("export", folder, path, "--trust-remote-code", "--json")
    assert result.status == 1, result.err
    assert marker.exists()
    (failed,) = (check for check in result.json()["checks"] if not check["passed"])
    assert (failed["name"], failed["error"]) == ("head", pytest.approx(0.01, rel=1e-3))
    assert path.read_bytes() == b"earlier"
    assert mhc_onnx_command("inspect", folder.parent / "model.failed.onnx").status == 0
    for phase in ("Loading weights", "Tracing", "Fusing and optimising", "Writing", "Checking against PyTorch"):
        assert f"{phase} ...\n" in result.err


@pytest.mark.slow
def test_a_weight_that_loads_but_is_never_read_is_refused(folder):
    home_made(folder, "1")
    assert_refused(folder, "loads but does not use for its logits: gain", trust=True)


def test_a_branch_on_the_length_is_refused(folder):
    home_made(folder, "(self.gain if input_ids.shape[1] > 1000 else 1)")
    assert_refused(folder, "by the length of the text", trust=True)
