"""mhc_onnx.torch.export on transformers' own models, as they come."""

import copy
import sys

import numpy as np
import onnx
import pytest
import torch
from torch.export import Dim

from mhc_exporters.families import direct_sites, experts
from mhc_exporters.families.example_lengths import stretch_example
from mhc_graph_ops.io import load
from mhc_graph_ops.ops.nodes import attributes_of, mhc_nodes
from mhc_onnx import MhcError
from mhc_onnx.torch import export
from support.tiny_models import HIDDEN, REAL_MIX, SITES_PER_LAYER, build_hf, dynamic_options, example_ids
from support.torch_cases import assert_near, op_counts, run_file

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

# Dynamo takes ten seconds a layer, so it gets one. The tests of checkpoints give it every kind.
CASES = {
    "deepseek_v4-legacy": REAL_MIX["deepseek_v4"] | {"hc_sinkhorn_iters": 3},
    "glm5_next-legacy": REAL_MIX["glm5_next"] | {"hc_sinkhorn_iters": 3},
    "hy_v4-legacy": {"index_topk": 9, "index_n_heads": 32},
    "deepseek_v4-dynamo": {"layer_types": ["heavily_compressed_attention"], "n_routed_experts": 64},
}


def snapshot(model):
    """Everything that an export touches."""
    modules = [(set(vars(module)), module.training, len(module._forward_pre_hooks)) for module in model.modules()]
    functions = {name: value for name, value in vars(sys.modules[type(model).__module__]).items() if callable(value)}
    return modules, functions, copy.deepcopy(vars(model.config))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_unmodified_models_are_fused_and_right_at_other_shapes(tmp_path, case):
    name, exporter = case.split("-")
    model, path = build_hf(name, rms_norm_eps=1e-20, **CASES[case]), tmp_path / "model.onnx"
    model.layers[0].input_layernorm.train()
    before = snapshot(model)
    # One row, shorter than the window, a group and the indexer's budget: everything that a trace could freeze.
    findings = export(model, (example_ids(1, 3),), path, **dynamic_options(exporter == "dynamo"))

    assert snapshot(model) == before
    counts, expected = op_counts(path), [count * len(model.layers) for count in SITES_PER_LAYER[name]]
    assert [counts["MhcPreSinkhorn"], counts["MhcPost"]] == expected
    assert counts["MhcPre"] == (2 * len(model.layers) if name == "hy_v4" else 0)
    assert [finding.verdict for finding in findings] == ["fused"] * (sum(expected) + counts["MhcPre"])
    for node in (node for node in mhc_nodes(load(path)) if node.op_type == "MhcPreSinkhorn"):
        assert np.float32(attributes_of(node)["norm_eps"]) == np.float32(1e-20)
    for shape in [(1, 1), (3, 8), (2, 70)]:
        input_ids = example_ids(*shape, seed=1)
        assert_near(run_file(path, input_ids)[0], model(input_ids).last_hidden_state, 2e-5)


def test_a_padding_mask_by_keyword_and_bfloat16_on_the_legacy_exporter(tmp_path):
    options = {"layers": 2, "layer_types": ["linear_attention", "indexed_attention"], "mlp_layer_types": ["dense"] * 2}
    model, path = build_hf("glm5_next", dtype=torch.bfloat16, **options), tmp_path / "model.onnx"
    input_ids, mask = example_ids(), torch.ones(2, 11, dtype=torch.int64)
    export(model, (input_ids,), path, kwargs={"use_cache": False, "attention_mask": mask}, dynamo=False)

    onnx.checker.check_model(path, full_check=True)
    assert op_counts(path)["MhcPreSinkhorn"] == 4
    mask[1, :6] = 0
    expected = build_hf("glm5_next", **options)(input_ids, mask).last_hidden_state
    assert_near(run_file(path, input_ids, mask)[0][mask > 0], expected[mask > 0], 0.08)


def test_fusion_finds_the_site_in_a_dynamo_graph_when_the_module_was_changed(tmp_path):
    site = build_hf("deepseek_v4", hc_sinkhorn_iters=3).layers[0].attn_hc
    assert direct_sites.can_route(site)
    site.input_norm.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert not direct_sites.can_route(site)

    x, path = torch.randn(2, 3, 4, HIDDEN), tmp_path / "site.onnx"
    (finding,) = export(site, (x,), path)
    assert (finding.op_type, finding.verdict) == ("MhcPreSinkhorn", "fused")
    for got, expected in zip(run_file(path, x), site(x), strict=True):
        assert_near(got, expected)


def test_fuse_false_leaves_standard_operators(tmp_path):
    site, x = build_hf("glm5_next", hc_sinkhorn_iters=2).layers[0].attn_hc, torch.randn(2, 3, 4, HIDDEN)
    assert export(site, (x,), tmp_path / "site.onnx", fuse=False, verify=True) == []
    assert "MhcPreSinkhorn" not in op_counts(tmp_path / "site.onnx")


def test_a_stock_cache_is_refused_and_the_model_is_put_back(tmp_path):
    model = build_hf("glm5_next")
    before = snapshot(model)
    with pytest.raises(MhcError, match=r"DynamicCache.*mhc-onnx export"):
        export(model, (example_ids(),), tmp_path / "model.onnx", kwargs={"use_cache": True}, dynamo=False)
    assert snapshot(model) == before
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 5, 17, 100])
@pytest.mark.parametrize("skew", [0.0, 1.0, 100.0], ids=["even", "skewed", "all-alike"])
def test_blocked_experts_agree_with_transformers_under_any_routing(tokens, skew):
    torch.manual_seed(tokens)
    module = build_hf("deepseek_v4", n_routed_experts=6).layers[0].mlp.experts
    chosen = (torch.randn(tokens, 6) + skew * torch.randn(6)).topk(2).indices
    inputs = (torch.randn(tokens, HIDDEN), chosen, torch.rand(tokens, 2))
    torch.testing.assert_close(experts.forward(module, *inputs), module(*inputs))


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({}, (1, 3)),
        ({"dynamic_shapes": [{0: "b", 1: "s"}, ("b", "s")]}, (2, 7)),
        ({"dynamic_shapes": dict.fromkeys(["input_ids", "attention_mask"], (None, Dim("s", max=5)))}, (1, 5)),
        ({"dynamic_shapes": [(Dim.AUTO, Dim.STATIC)] * 2}, (2, 3)),
        ({"input_names": ["ids", "mask"], "dynamic_axes": {"ids": [1], "mask": {1: "s"}}}, (1, 7)),
    ],
)
def test_an_example_is_stretched_along_its_dynamic_axes_only(options, shape):
    model, input_ids = build_hf("deepseek_v4", layer_types=["compressed_sparse_attention"]), example_ids(1, 3)
    kwargs = {"attention_mask": torch.ones_like(input_ids)}
    args, kwargs = stretch_example(model, (input_ids,), {"kwargs": kwargs, **options})
    assert args[0].shape == kwargs["attention_mask"].shape == shape
