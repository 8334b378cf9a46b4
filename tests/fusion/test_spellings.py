"""Fusion on graphs as PyTorch's exporters write them."""

import functools

import numpy as np
import onnx
import onnxslim
import pytest
import torch

from mhc_onnx import Session
from support import spellings, tiny_models
from support.fusing import (
    assert_same_function,
    export_dynamo,
    export_legacy,
    fused,
    normal,
    operator_counts,
    reasons,
    site_counts,
)

X = torch.from_numpy(normal(2, 3, spellings.N, spellings.D))


@functools.cache
def legacy(name, **options):
    return export_legacy(spellings.build(name), X, **options)


def assert_verdict(name, model, shape=(3, 7)):
    spelling = spellings.SPELLINGS[name]
    result, findings = fused(model)
    assert site_counts(result) == (spelling.pre_fuses, spelling.post_fuses), reasons(findings)
    assert_same_function(model, result, {"x": normal(*shape, spellings.N, spellings.D, seed=1)})
    if spelling.pre_fuses:
        assert not {"Softmax", "Exp", "Sigmoid", "ReduceSum", "Shape"} & set(operator_counts(result))
    assert fused(result)[0] == result


@pytest.mark.parametrize("name", spellings.SPELLINGS)
def test_legacy_export_gets_its_verdict(name):
    assert_verdict(name, legacy(name))
    assert_verdict(name, onnxslim.slim(onnx.load_from_string(legacy(name).SerializeToString())))


@pytest.mark.slow
@pytest.mark.parametrize("name", spellings.SPELLINGS)
def test_dynamo_export_gets_its_verdict(name, monkeypatch):
    monkeypatch.setattr(spellings, "ITERS", 2)  # this exporter takes a while per node
    unoptimised, optimised = export_dynamo(spellings.build(name), X)
    assert_verdict(name, unoptimised)
    assert_verdict(name, optimised)
    del optimised.graph.value_info[:]
    assert_verdict(name, optimised)


@pytest.mark.parametrize("opset", [13, 14, 17, 20])
def test_any_opset_and_static_shapes(opset):
    model = legacy("transformers", dynamic_axes=(), opset=opset)
    assert_verdict("transformers", model, shape=(2, 3))
    assert fused(model)[0].opset_import[0].version == max(opset, 15)


def test_newest_opset_with_the_rms_normalization_operator(monkeypatch):
    monkeypatch.setattr(spellings, "ITERS", 2)

    class Normed(spellings.Block):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.RMSNorm(self.n * self.d, eps=1e-5)
            torch.nn.init.uniform_(self.norm.weight, 0.5, 1.5)

        def project(self, flat):
            return self.norm(flat) @ self.phi.T

    model = export_dynamo(Normed().eval(), X, opset=23)[1]
    assert operator_counts(model)["RMSNormalization"] == 1
    assert_verdict("transformers", model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["transformers", "vllm"])
def test_sixteen_bit_streams_reach_the_nodes_without_casts(name, dtype):
    block = spellings.build(name)
    block.layer.to(dtype)
    result, _ = fused(export_legacy(block, X.to(dtype)))
    assert set(operator_counts(result)) == {"MhcPreSinkhorn", "Reshape", "MatMul", "Add", "MhcPost"}
    x = (
        X.to(dtype)
        .float()
        .numpy()
        .astype(onnx.helper.tensor_dtype_to_np_dtype(result.graph.input[0].type.tensor_type.elem_type))
    )
    (y,) = Session(result).run(None, {"x": x})
    expected = block.float()(X.to(dtype).float()).detach().numpy()
    np.testing.assert_allclose(y.astype(np.float32), expected, atol=2 * torch.finfo(dtype).eps * np.abs(expected).max())


@pytest.mark.parametrize(("name", "sites"), [("deepseek_v4", 4), ("glm5_next", 4), ("hy_v4", 0)])
def test_transformers_models_fuse_at_every_site_and_not_at_their_decoys(name, sites):
    model = tiny_models.stock_export(tiny_models.build(name, layers=2), dynamo=False)
    result, findings = fused(model)
    assert (site_counts(result), reasons(findings)) == ((sites, sites), "")
    assert_same_function(model, result, {"input_ids": tiny_models.example_ids(3, 5, seed=1).numpy()})


def test_phi_keeps_its_bits_and_alpha_stays_apart():
    block = spellings.build("transformers")
    result, _ = fused(legacy("transformers"))
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in result.graph.initializer}
    (node,) = (node for node in result.graph.node if node.op_type == "MhcPreSinkhorn")
    for name, expected in zip(node.input[1:], (block.phi, block.alpha, block.bias), strict=True):
        np.testing.assert_array_equal(weights[name], expected.detach().numpy())


@pytest.mark.parametrize("n", [2, 8, 16])
def test_other_stream_counts(n):
    model = export_legacy(spellings.build("tile_kernels", n=n, d=8), torch.zeros(2, 3, n, 8))
    result, _ = fused(model)
    assert site_counts(result) == (1, 1)
    assert_same_function(model, result, {"x": normal(1, 5, n, 8)})
