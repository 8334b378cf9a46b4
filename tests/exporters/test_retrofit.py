"""Adding mHC to a model that was trained without it."""

import pickle
import re
import sys

import pytest
import torch
import transformers
from torch import nn

from mhc_onnx import MhcError
from mhc_onnx.retrofit import add_mhc
from mhc_onnx.torch import GatedCollapse, HyperConnection, MhcSite, collapse_streams, expand_streams, export_checkpoint
from support import tiny_models
from support.toolchain import ROOT, output_of
from support.torch_cases import op_counts

TOKENS = torch.tensor([[3, 14, 15, 9, 26, 5], [27, 18, 28, 1, 8, 2]])


def pretrained(model_type="llama"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=40, num_hidden_layers=2, initializer_range=0.2, **sizes
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def train(model):
    optimiser = torch.optim.Adam([weight for name, weight in model.named_parameters() if "hc" in name], lr=0.03)
    for _ in range(4):
        optimiser.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimiser.step()
    return model


def spread(model):
    streams = model(TOKENS, output_hidden_states=True).hidden_states[1]
    return (streams.std(-2).norm() / streams.mean(-2).norm()).item()


@pytest.mark.parametrize("streams", [1, 3, 4])
def test_sites_start_as_residual_connections(streams):
    sublayer = nn.Linear(8, 8)
    x = torch.randn(5, 8)
    site = MhcSite(8, hc_mult=streams)
    site.reset_to_residual(5)
    y = site(expand_streams(x, streams), sublayer)
    expected = x + sublayer(x)
    for got in (*y.unbind(-2), collapse_streams(y), GatedCollapse(8, hc_mult=streams)(y)):
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-5)


def test_the_gated_collapse_is_deepseeks():
    model = tiny_models.build_hf("deepseek_v4")
    head = model.hc_head
    ours = GatedCollapse(tiny_models.HIDDEN, hc_eps=head.eps, norm_eps=model.config.rms_norm_eps)
    for weight in head.parameters():
        nn.init.normal_(weight, std=0.3)
    ours.load_state_dict({"phi": head.hc_fn, "alpha": head.hc_scale, "bias": head.hc_base})
    x = torch.randn(2, 3, 4, tiny_models.HIDDEN)
    torch.testing.assert_close(ours(x), head(x))


def test_the_gated_collapse_refuses_what_are_not_its_streams():
    with pytest.raises(MhcError, match=r"x has shape \[2,3,8\]; it must end in \[4,8\]"):
        GatedCollapse(8)(torch.randn(2, 3, 8))


def test_the_modules_take_a_device_and_a_type():
    options = {"device": "meta", "dtype": torch.bfloat16}
    for module in (HyperConnection(nn.Identity(), 8, **options), MhcSite(8, **options), GatedCollapse(8, **options)):
        assert {(weight.device.type, weight.dtype) for weight in module.parameters()} == {("meta", torch.bfloat16)}


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "qwen3"])
def test_it_starts_at_the_original_logits_and_survives_saving(model_type, tmp_path):
    model = pretrained(model_type)
    names = set(model.state_dict())
    original = model(TOKENS).logits
    add_mhc(model, hc_mult=3)
    torch.testing.assert_close(model(TOKENS).logits, original, rtol=0, atol=1e-4)
    assert names < set(model.state_dict())
    assert spread(model) < 1e-6 < 1e-2 < spread(train(model))

    model.save_pretrained(tmp_path)
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(reloaded(TOKENS).logits, model(TOKENS).logits)
    cached, uncached = (reloaded.generate(TOKENS[:1], max_new_tokens=4, use_cache=use) for use in (True, False))
    assert torch.equal(cached, uncached)


def test_weights_that_a_checkpoint_lacks_get_their_first_values(tmp_path):
    model = add_mhc(pretrained())
    first = {name: weight.clone() for name, weight in model.state_dict().items()}
    lacking = ["model.layers.1.mlp_hc.bias", "model.layers.1.hc_head.phi"]
    trained = train(model).state_dict()
    model.save_pretrained(tmp_path, state_dict={name: trained[name] for name in trained if name not in lacking})
    for name, weight in transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict().items():
        assert torch.equal(weight, (first if name in lacking else trained)[name]), name


def test_the_new_weights_stay_float32_in_a_16_bit_model(tmp_path):
    model = add_mhc(pretrained().bfloat16())
    model.save_pretrained(tmp_path)
    for candidate in (model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)):
        assert all((weight.dtype == torch.float32) == ("hc" in name) for name, weight in candidate.named_parameters())
        assert candidate(TOKENS).logits.dtype == torch.bfloat16


def test_a_float64_model_keeps_its_logits():
    model = pretrained().double()
    original = model(TOKENS).logits
    torch.testing.assert_close(add_mhc(model)(TOKENS).logits, original, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kept", [slice(0, 1), slice(1, 2)], ids=["first", "last"])
def test_a_model_may_leave_out_layers(kept):
    models = [pretrained(), add_mhc(pretrained())]
    for model in models:
        model.model.layers = model.model.layers[kept]
    plain, with_mhc = (model(TOKENS, use_cache=False).logits for model in models)
    torch.testing.assert_close(with_mhc, plain, rtol=0, atol=1e-4)


def test_it_survives_pickling():
    model = train(add_mhc(pretrained("qwen2")))
    twin = pickle.loads(pickle.dumps(model))
    assert (type(twin).__name__, twin.config.model_type) == ("Qwen2WithMhcForCausalLM", "qwen2_with_mhc")
    assert torch.equal(twin(TOKENS).logits, model(TOKENS).logits)


def test_other_models_are_refused_and_left_as_they_were():
    with pytest.raises(MhcError, match="has mHC already"):
        add_mhc(add_mhc(pretrained()))
    with pytest.raises(MhcError, match=r"is a Linear.*MhcSite"):
        add_mhc(nn.Linear(2, 2))
    model = pretrained()
    with pytest.raises(MhcError, match="hc_mult is 17"):
        add_mhc(model, hc_mult=17)
    model.model.layers[1].forward = lambda x, **options: x
    with pytest.raises(MhcError, match="has been replaced"):
        add_mhc(model)
    assert type(model) is transformers.LlamaForCausalLM


@pytest.mark.slow
def test_it_exports_from_memory_with_a_cache(tmp_path):
    export_checkpoint(train(add_mhc(pretrained())), tmp_path / "model.onnx")  # which checks it against PyTorch
    counts = op_counts(tmp_path / "model.onnx")
    assert (counts["MhcPreSinkhorn"], counts["MhcPost"]) == (4, 4)


@pytest.mark.slow
def test_the_example_on_a_real_model(tmp_path):
    output = output_of(sys.executable, ROOT / "examples/retrofit.py", "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path)
    printed = dict(re.findall(r"^(.+?): (.*)$", output, re.MULTILINE))
    # Each of the 60 sites shrinks the streams by hc_eps. That makes 1.2e-4 here, and with an hc_eps of 0 it is 7e-6.
    assert float(printed["Largest change in a logit, over the largest logit"]) < 3e-4
    assert float(printed["Spread of the streams at the start"]) < 1e-5
    assert float(printed["Spread of the streams after training"]) > 1e-3
    assert float(printed["Loss at step 3"]) < float(printed["Loss at step 0"])
    assert "Paris" in printed["PyTorch says"]
    assert printed["The export says"] == printed["PyTorch says"]
