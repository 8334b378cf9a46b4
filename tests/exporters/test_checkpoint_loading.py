"""What mhc-onnx export accepts and refuses, and models other than the two it knows."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mhc_exporters.checkpoint.whole.loading import open_checkpoint
from support.cli import mhc_onnx_command
from support.tiny_models import build_causal_lm, build_hf, example_ids

REMOTE_CODE = """
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()


class HomeMadeConfig(LlamaConfig):
    model_type = "home_made"


class HomeMadeModel(LlamaForCausalLM):
    config_class = HomeMadeConfig

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, use_cache=None):
        output = super().forward(input_ids, attention_mask, position_ids, past_key_values, use_cache=use_cache)
        {afterwards}
        return output
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    build_causal_lm("deepseek_v4", layer_types=["compressed_sparse_attention"]).save_pretrained(folder)
    return folder


@pytest.fixture
def checkpoint(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


def configure(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def assert_refused(folder, *phrases, options=(), status=2):
    path = folder.parent / "model.onnx"
    path.write_bytes(b"earlier")
    result = mhc_onnx_command("export", folder, path, *options)
    assert result.status == status, result.err
    message = result.err.splitlines()[-1]
    assert message.startswith("mhc-onnx: error:")
    assert all(phrase in message for phrase in phrases), message
    assert path.read_bytes() == b"earlier"
    assert not list(folder.parent.glob(".mhc-onnx*"))
    return result


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, ["gptq", "unquantised"]),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, ["dynamic RoPE"]),
        ({"n_routed_experts": 2**30}, ["parameters in float32", "GiB", "--no-memory-check"]),
        ({"model_type": "unheard_of"}, ["unheard_of"]),
        ({"hidden_size": 64}, ["Cannot load"]),
        ({"transformers_weights": "adapter_model.bin"}, ["adapter_model.bin", "safetensors"]),
        (
            {"num_hidden_layers": 2, "layer_types": ["sliding_attention"] * 2, "mlp_layer_types": ["moe"] * 2},
            ["lacks", "layers.1", "random"],
        ),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_is_refused_by_name(checkpoint, settings, phrases):
    configure(checkpoint, **settings)
    assert_refused(checkpoint, *phrases)


def test_what_is_no_checkpoint(checkpoint, tmp_path):
    assert_refused(tmp_path / "absent", "no folder")
    assert_refused(checkpoint / "config.json", "is a file")
    (checkpoint / "model.safetensors").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    assert_refused(checkpoint, "Cannot load")
    (checkpoint / "config.json").unlink()
    assert_refused(checkpoint, "config.json")


def test_a_file_of_the_checkpoint_is_not_overwritten(checkpoint):
    result = mhc_onnx_command("export", checkpoint, checkpoint / "model.safetensors")
    assert (result.status, "part of the checkpoint" in result.err) == (2, True)


def test_models_without_a_head_or_with_other_layers_are_refused_by_name(tmp_path):
    build_hf("glm5_next").save_pretrained(tmp_path / "headless")
    assert_refused(tmp_path / "headless", "glm5_next_text is not a causal language model")
    build_causal_lm("hy_v4").save_pretrained(tmp_path / "hy")
    assert_refused(tmp_path / "hy", "hy_v4's", "layers cannot be exported")


@pytest.mark.parametrize("through_index", [False, True])
def test_pickles_are_never_opened(checkpoint, monkeypatch, through_index):
    weights = load_file(checkpoint / "model.safetensors")
    torch.save(weights, checkpoint / "pytorch_model.bin")
    (checkpoint / "model.safetensors").rename(checkpoint / ("other.safetensors" if through_index else "other"))
    if through_index:
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, "pytorch_model.bin")}
        (checkpoint / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: pytest.fail("unpickled"))
    assert_refused(checkpoint, "pytorch_model.bin", "safetensors")


def test_kernels_that_a_config_names_are_not_used(checkpoint):
    configure(checkpoint, _attn_implementation="./absent-kernel", attn_implementation="./absent-kernel")
    assert open_checkpoint(str(checkpoint), None, False).load().config._attn_implementation == "eager"


def as_fp8(weight):
    """The stored values, their scales, and what the two stand for. A scale serves a block of 8 by 8."""
    blocks = weight.unflatten(1, (-1, 8)).unflatten(0, (-1, 8))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    narrow = (blocks / scale).to(torch.float8_e4m3fn)
    return narrow.reshape_as(weight), scale[:, 0, :, 0], (narrow.float() * scale).reshape_as(weight)


def as_fp4(weight):
    """Likewise with random E2M1 values, two to a byte, and a power of two for each 8 of a row."""
    codes, exponents = torch.randint(16, weight.shape), torch.randint(-8, -3, (len(weight), weight.shape[1] // 8))
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    packed, scale = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8), 2.0**exponents
    return packed, scale.to(torch.float8_e8m0fnu), values * scale.repeat_interleave(8, 1)


def quantise(folder, expert_format):
    """Stores the attention and expert matrices as DeepSeek does. Returns what they then stand for, by name."""
    weights, meant = load_file(folder / "model.safetensors"), {}
    for name, weight in list(weights.items()):
        if any(part in name for part in ("wq_a", "wo_a", "wo_b", "experts.")):
            convert = expert_format if ".experts." in name else as_fp8
            weights[name], weights[name.replace(".weight", ".scale")], meant[name] = convert(weight)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return meant


@pytest.mark.parametrize(("expert_dtype", "expert_format"), [("fp8", as_fp8), ("fp4", as_fp4)], ids=["fp8", "fp4"])
def test_fp8_is_dequantised(checkpoint, original, tmp_path, expert_dtype, expert_format):
    meant = quantise(checkpoint, expert_format)
    assert len(meant) > 12
    settings = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    configure(checkpoint, quantization_config=settings, expert_dtype=expert_dtype)
    plain = shutil.copytree(original, tmp_path / "plain")
    save_file(load_file(original / "model.safetensors") | meant, plain / "model.safetensors", {"format": "pt"})
    opened = open_checkpoint(str(checkpoint), "float32", False)
    assert opened.is_quantised
    model, expected = opened.load(), transformers.AutoModelForCausalLM.from_pretrained(plain)
    assert [type(module) for module in model.modules()] == [type(module) for module in expected.modules()]
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_scales_without_a_quantisation_config_are_refused(checkpoint):
    quantise(checkpoint, as_fp8)
    assert_refused(checkpoint, "scales that were not applied")


@torch.no_grad()
def test_the_default_type_is_the_checkpoints_own_and_float16_runs(checkpoint):
    configure(checkpoint, dtype="float16")
    assert open_checkpoint(str(checkpoint), None, False).load()(example_ids()).logits.dtype == torch.float16


def home_made(tmp_path, monkeypatch, afterwards="pass"):
    """A checkpoint that brings its own code, and the file which that code creates when it runs."""
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, marker = tmp_path / tmp_path.name, tmp_path / "ran"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 32}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained(folder)
    (folder / "home_made.py").write_text(REMOTE_CODE.format(marker=str(marker), afterwards=afterwards))
    classes = {"AutoConfig": "home_made.HomeMadeConfig", "AutoModelForCausalLM": "home_made.HomeMadeModel"}
    configure(folder, model_type="home_made", auto_map=classes)
    return folder, marker


def test_remote_code_runs_only_when_trusted_and_a_failed_check_writes_nothing(tmp_path, monkeypatch):
    # The trace sees a cache and the reference does not, so this model's export is wrong.
    folder, marker = home_made(tmp_path, monkeypatch, "output.logits = output.logits * (1.01 if use_cache else 1)")
    assert_refused(folder, "home_made", "--trust-remote-code")
    assert not marker.exists()
    result = assert_refused(folder, "differs from PyTorch", options=["--trust-remote-code"], status=1)
    assert marker.exists()
    assert result.out.count("FAILED") == 4
    assert result.out.count("1.0e-02") == 4, "that factor is the only difference"


def test_a_branch_on_the_length_is_refused(tmp_path, monkeypatch):
    folder, _ = home_made(tmp_path, monkeypatch, "output.logits *= 2 if input_ids.shape[1] > 1000 else 1")
    assert_refused(folder, "by the length of the text", options=["--trust-remote-code"])
