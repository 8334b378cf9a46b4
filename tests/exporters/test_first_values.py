"""The first values of our modules' weights, however a model is built and loaded."""

import copy
import math
import pickle

import pytest
import torch
import transformers
from torch import nn

from mhc_onnx.torch import GatedCollapse, HyperConnection, MhcSite, expand_streams

NAMES = ("phi", "alpha", "bias")


class Config(transformers.PreTrainedConfig):
    model_type = "a_users_own"


class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config, device=None):
        super().__init__(config)
        self.block = HyperConnection(nn.Linear(8, 8), 8, device=device)
        self.site = MhcSite(8, device=device, dtype=torch.float32)
        self.site.reset_to_residual(2)
        self.head = GatedCollapse(8, device=device, dtype=torch.float32)
        self.post_init()


@pytest.fixture(autouse=True)
def raw_memory_is_nan(monkeypatch):
    empty_like = torch.empty_like

    def poisoned(*args, **kwargs):
        return empty_like(*args, **kwargs).fill_(math.nan).clone()  # the clone has no write on record

    monkeypatch.setattr(torch, "empty_like", poisoned)


def save_without(folder, lacking):
    """Gives the saved weights, none of which is a first value."""
    model = Model(Config())
    saved = {name: torch.rand_like(weight) + 5 for name, weight in model.state_dict().items() if name not in lacking}
    model.save_pretrained(folder, state_dict=dict(saved))
    return saved


def assert_is_residual(site, stream):
    assert not site.phi.any()
    shares = site.bias[:4].sigmoid().tolist()
    assert shares == pytest.approx([0.625 if index == stream else 0.125 for index in range(4)], abs=1e-5)
    x = torch.randn(3, 8)
    torch.testing.assert_close(site(expand_streams(x), torch.sin), expand_streams(x + x.sin()), rtol=0, atol=2e-5)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"device": "cpu"}, {"device_map": "cpu"}], ids=str)
def test_from_pretrained_gives_what_the_constructor_would(tmp_path, options, mode):
    save_without(tmp_path, [f"{module}.{name}" for module in ("block", "site", "head") for name in NAMES])
    with mode():
        model = Model.from_pretrained(tmp_path, **options)
        assert_is_residual(model.site, 2)
        x = torch.randn(3, 4, 8)
        torch.testing.assert_close(model.head(x), x.mean(-2))
    assert model.block.phi.detach().std().item() == pytest.approx(32**-0.5, rel=0.2)
    assert model.block.alpha.tolist() == pytest.approx([0.01] * 3, rel=0.01)
    assert model.block.bias[8:].tolist() == (4 * torch.eye(4)).flatten().tolist()


class ModelThatResets(Model):
    def _init_weights(self, module):
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()


@pytest.mark.parametrize("model_class", [Model, ModelThatResets])
@pytest.mark.parametrize("name", NAMES)
def test_loaded_weights_are_kept_beside_a_missing_one(tmp_path, model_class, name):
    saved = save_without(tmp_path, [f"site.{name}", f"head.{name}"])
    model = model_class.from_pretrained(tmp_path)
    torch.testing.assert_close(model.state_dict(), Model(Config()).state_dict() | saved, rtol=0, atol=0)
    model.site.reset_to_residual(1)  # afterwards, a reset takes in the loaded weights too
    assert_is_residual(model.site, 1)


def test_a_models_own_initialisation_wins(tmp_path):
    class ModelWithOwnAlpha(Model):
        def _init_weights(self, module):
            if isinstance(module, MhcSite):
                nn.init.constant_(module.alpha, 0.5)

    save_without(tmp_path, [f"site.{name}" for name in NAMES])
    for model in (ModelWithOwnAlpha(Config()), ModelWithOwnAlpha.from_pretrained(tmp_path)):
        assert model.site.alpha.tolist() == [0.5] * 3
        assert_is_residual(model.site, 2)


def test_a_model_with_a_parametrised_weight_loads(tmp_path):
    class ModelWithPositiveAlpha(Model):
        def __init__(self, config):
            super().__init__(config)
            nn.utils.parametrize.register_parametrization(self.site, "alpha", nn.Softplus())

    model = ModelWithPositiveAlpha(Config())
    model.save_pretrained(tmp_path)
    assert torch.equal(ModelWithPositiveAlpha.from_pretrained(tmp_path).site.alpha, model.site.alpha)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_meta_model_can_be_filled_in_torchs_ways(duplicate):
    def on_meta():
        with torch.device("meta"):
            return duplicate(Model(Config()))

    model = on_meta().to_empty(device="cpu")
    model.site.reset_parameters()
    assert_is_residual(model.site, 2)

    model = on_meta().to_empty(device="cpu")
    model.init_weights()
    assert_is_residual(model.site, 2)

    model = on_meta()
    model.load_state_dict({name: torch.ones(weight.shape) for name, weight in model.state_dict().items()}, assign=True)
    model.init_weights()
    assert all((weight == 1).all() for weight in model.site.parameters())
