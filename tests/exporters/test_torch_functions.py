import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from mhc_graph_ops.ops import reference, schema
from mhc_onnx import MhcError
from mhc_onnx.torch import HyperConnection, mhc_post, mhc_pre_sinkhorn
from support import tiny_models
from support.accuracy import assert_accurate, assert_gates_accurate
from support.operators import expected_outputs
from support.torch_cases import FUNCTIONS, as_list, assert_near, random_block, random_tensors, to_numpy

each_operator = pytest.mark.parametrize("operator", FUNCTIONS, ids=lambda operator: operator.name)


def assert_follows_formula(operator, tensors, results, **attributes):
    inputs = {port.name: to_numpy(tensor) for port, tensor in zip(operator.inputs, tensors, strict=True)}
    assert_accurate(operator, list(map(to_numpy, as_list(results))), expected_outputs(operator, inputs, **attributes))


@each_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 50, 4, 1280), (5, 4, 9), (0, 4, 8), (2, 0, 4, 8)], ids=str)
def test_functions_meet_the_accuracy_contract(operator, dtype, shape):
    tensors = random_tensors(operator, shape, dtype)
    results = FUNCTIONS[operator](*tensors)
    assert as_list(results)[0].dtype == dtype
    assert_follows_formula(operator, tensors, results)


@pytest.mark.parametrize("streams", [1, 3, 8])
def test_attributes_are_honoured(streams):
    attributes = {"hc_mult": streams, "num_iters": 3, "hc_eps": 1e-2, "norm_eps": 0.5}
    tensors = random_tensors(schema.PRE_SINKHORN, (7, streams, 8))
    assert_follows_formula(schema.PRE_SINKHORN, tensors, mhc_pre_sinkhorn(*tensors, *attributes.values()), **attributes)


@pytest.mark.parametrize("name", ["deepseek_v4", "glm5_next"])
def test_pre_sinkhorn_agrees_with_transformers(name):
    model = tiny_models.build_hf(name)
    site, x = model.layers[0].attn_hc, torch.randn(2, 9, 4, tiny_models.HIDDEN) * 1e-2
    post, comb, collapsed = site(x)
    results = mhc_pre_sinkhorn(x, site.fn, site.scale, site.base, norm_eps=model.config.rms_norm_eps)
    for ours, theirs in zip(results, (collapsed, post, comb.flatten(2)), strict=True):
        assert_near(to_numpy(ours), theirs, 2e-6)


def test_the_example_of_ascends_mhc_pre_sinkhorn_runs():
    x = torch.randn(1, 1024, 4, 1280, dtype=torch.bfloat16)
    h_in, h_post, h_res = mhc_pre_sinkhorn(
        x, torch.randn(24, 4 * 1280), torch.randn(3), torch.randn(24), 4, 20, 1e-6, 1e-6, True
    )
    assert [(result.shape[2:], result.dtype) for result in (h_in, h_post, h_res)] == [
        ((1280,), torch.bfloat16),
        ((4,), torch.float32),
        ((16,), torch.float32),
    ]


def test_the_example_of_ascends_mhc_post_runs():
    x, h_out = torch.randn(2, 8, 4, 128, dtype=torch.bfloat16), torch.randn(2, 8, 128, dtype=torch.bfloat16)
    tensors = [x, torch.randn(2, 8, 4, 4), h_out, torch.randn(2, 8, 4)]
    assert_follows_formula(schema.POST, tensors, mhc_post(*tensors))


def test_the_operator_gives_the_intermediates_only_on_request():
    tensors = random_tensors(schema.PRE_SINKHORN)
    x, phi, alpha, bias = (to_numpy(tensor).astype(np.float64) for tensor in tensors)
    results = torch.ops.mhc.pre_sinkhorn(*tensors, 4, 20, 1e-6, 1e-6, True)
    h_pre, projected, inv_rms, sums, matrices = map(to_numpy, results[3:])
    flat, logits = x.reshape(2, 3, 32), reference.pre(x, phi, alpha, bias)[2]

    assert_gates_accurate(h_pre, reference.pre_sinkhorn_premix(x, phi, alpha, bias, np.ones((2, 3, 4)))[3])
    assert_gates_accurate(projected, flat @ phi.T)
    assert_gates_accurate(inv_rms, ((flat**2).mean(-1, keepdims=True) + 1e-6) ** -0.5)
    assert (sums.shape, matrices.shape) == ((40, 2, 3, 4), (40, 2, 3, 4, 4))
    for iterations in (1, 7, 20):
        assert_gates_accurate(matrices[2 * iterations - 1].reshape(2, 3, 16), reference.sinkhorn(logits, iterations))
    assert_gates_accurate(sums[0], np.exp(logits - logits.max(-1, keepdims=True)).sum(-1) + 1e-6)
    assert_gates_accurate(sums[1::2], matrices[0::2].sum(-2) + 1e-6)
    assert_gates_accurate(sums[2::2], matrices[1:-1:2].sum(-1) + 1e-6)

    without = torch.ops.mhc.pre_sinkhorn(*tensors, 4, 20, 1e-6, 1e-6, False)
    assert [result.shape for result in without[3:]] == [(0,)] * 5
    assert all(map(torch.equal, without[:3], results[:3]))


def test_post_applies_h_res_transposed_whether_flat_or_square():
    x = torch.arange(1.0, 5).reshape(1, 4, 1)
    h_res = torch.eye(4).roll(1, 1)[None]
    for matrix in (h_res, h_res.flatten(1)):
        assert mhc_post(x, matrix, torch.zeros(1, 1), torch.ones(1, 4)).flatten().tolist() == [4, 1, 2, 3]


def test_strided_gates_give_the_same_result():
    x, h_res, h_out, _ = random_tensors(schema.POST)
    strided = (x, h_res.mT, h_out, torch.randn(2, 3, 8)[..., ::2])
    assert_follows_formula(schema.POST, strided, mhc_post(*strided))


def test_an_all_zero_token_is_harmless():
    x, phi, *_ = random_tensors(schema.PRE_SINKHORN, (3, 4, 1920))
    x[1] = 0
    tensors = (x, phi, torch.ones(3), torch.zeros(24))
    h_in, h_post, h_res = results = mhc_pre_sinkhorn(*tensors)
    assert (h_in[1].abs().max(), h_post[1].tolist()) == (0, [1] * 4)
    assert h_res[1].tolist() == pytest.approx([0.25] * 16, abs=1e-5)
    assert_follows_formula(schema.PRE_SINKHORN, tensors, results)


def test_sharp_logits_without_an_epsilon_stay_finite():
    x, phi, alpha, bias = tensors = random_tensors(schema.PRE_SINKHORN)
    bias[9::4] = -300  # one column of h_res
    h_res = mhc_pre_sinkhorn(x, phi, alpha, bias, hc_eps=0.0)[2]
    # float32 holds a logit of that size to 3e-5.
    assert_near(reference.pre_sinkhorn(*map(to_numpy, tensors), hc_eps=0.0)[2], h_res, 1e-4)


def test_16_bit_weights_are_widened():
    tensors = [tensor.bfloat16() for tensor in random_tensors(schema.PRE_SINKHORN)]
    assert_follows_formula(schema.PRE_SINKHORN, tensors, mhc_pre_sinkhorn(*tensors))


@each_operator
def test_autocast_does_not_narrow_the_arithmetic(operator):
    tensors = random_tensors(operator)
    with torch.autocast("cpu", torch.bfloat16):
        results = FUNCTIONS[operator](*tensors)
    assert_follows_formula(operator, tensors, results)


@each_operator
def test_gradients(operator):
    tensors = [tensor.double().requires_grad_() for tensor in random_tensors(operator, (2, 4, 3))]
    assert torch.autograd.gradcheck(FUNCTIONS[operator], tensors, fast_mode=True)


@pytest.mark.parametrize(
    ("name", "operator", "attributes"),
    [
        ("pre_sinkhorn", schema.PRE_SINKHORN, (4, 2, 1e-6, 1e-6, False)),
        ("pre_sinkhorn", schema.PRE_SINKHORN, (4, 2, 1e-6, 1e-6, True)),
        ("pre_sinkhorn_premix", schema.PRE_SINKHORN_PREMIX, (4, 2, 1e-6, 1e-6)),
        ("pre", schema.PRE, (1e-6, 1e-6)),
        ("post", schema.POST, ()),
    ],
)
def test_opcheck(name, operator, attributes):
    tensors = [tensor.requires_grad_() for tensor in random_tensors(operator, (3, 4, 8))]
    # The fourth check, of compiled forward and backward, is the next test, at a fraction of the time.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    results = torch.library.opcheck(getattr(torch.ops.mhc, name), (*tensors, *attributes), test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


def test_torch_compile_gives_one_graph_with_the_same_values_and_gradients():
    block, x = random_block(num_iters=2), torch.randn(2, 3, 4, 8)
    outcomes = []
    for run in (block, torch.compile(block, fullgraph=True, backend="aot_eager")):
        y = run(x)
        outcomes.append((y, torch.autograd.grad(y.square().sum(), list(block.parameters()))))
    torch.testing.assert_close(*outcomes)


def test_vmap_computes_the_whole_batch_at_once():
    block = random_block()
    x = torch.randn(2, 3, 4, 8)
    torch.testing.assert_close(torch.vmap(block)(x), block(x))
    assert torch.vmap(block)(x[:0]).shape == (0, 3, 4, 8)  # torch's loop over the batch refuses this


def test_shapes_are_known_on_the_meta_device():
    assert random_block().to("meta")(torch.empty(2, 3, 4, 8, device="meta")).shape == (2, 3, 4, 8)


@pytest.mark.parametrize(
    ("operator", "index", "change", "attributes", "message"),
    [
        (schema.PRE_SINKHORN, 0, torch.Tensor.long, {}, "x is int64"),
        (schema.PRE_SINKHORN, 0, lambda x: x[0, 0], {}, r"\[T,N,D\] or \[B,S,N,D\]"),
        (schema.PRE_SINKHORN, 1, torch.t, {}, r"phi has shape \[32,24\].*must be \[24,32\]"),
        (schema.PRE_SINKHORN, 0, torch.clone, {"hc_mult": 2}, "hc_mult is 2"),
        (schema.PRE_SINKHORN, 0, torch.clone, {"num_iters": 0}, "num_iters is 0"),
        (schema.PRE, 0, torch.clone, {"norm_eps": -1.0}, "norm_eps is -1"),
        (schema.PRE_SINKHORN_PREMIX, 4, lambda premix: premix[:1], {}, "premix has shape"),
        (schema.POST, 1, lambda h_res: h_res[..., 0], {}, "h_res has shape"),
        (schema.POST, 2, torch.Tensor.half, {}, "h_out is float16; cast it to float32"),
        (schema.POST, 3, lambda h_post: h_post[:, :1], {}, "h_post has shape"),
    ],
)
def test_bad_arguments_are_named(operator, index, change, attributes, message):
    tensors = random_tensors(operator)
    tensors[index] = change(tensors[index])
    with pytest.raises(MhcError, match=message):
        FUNCTIONS[operator](*tensors, **attributes)


def test_a_new_hyper_connection_is_nearly_a_residual_connection():
    sublayer, x = nn.Linear(8, 8), torch.randn(5, 8)
    y = HyperConnection(sublayer, 8)(x[:, None].expand(-1, 4, -1))
    assert_near(to_numpy(y), (x + sublayer(x))[:, None].expand(-1, 4, -1), 0.03)


def test_hyper_connection_passes_arguments_in_and_extra_results_out():
    class Scaled(nn.Module):
        def forward(self, h, factor, *, note):
            return h * factor, note

    block, x = HyperConnection(Scaled(), 8), torch.randn(5, 4, 8)
    y, note = block(x, 3.0, note="kept")
    h_in, h_post, h_res = reference.pre_sinkhorn(*map(to_numpy, (x, block.phi, block.alpha, block.bias)))
    assert note == "kept"
    assert_near(reference.post(x.numpy(), h_res.reshape(5, 4, 4), 3 * h_in, h_post), y)


def test_hyper_connection_trains_under_autocast():
    block, x = random_block(), torch.randn(16, 4, 8)
    optimiser, losses = torch.optim.Adam(block.parameters(), 0.05), []
    for _ in range(30):
        with torch.autocast("cpu", torch.bfloat16):
            loss = (block(x) - x.flip(1)).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert all(weight.grad.abs().max() > 0 for weight in block.parameters())
    assert losses[-1] < losses[0] / 4


def test_without_torch_the_extra_is_named():
    script = """
import sys
sys.modules["torch"] = None
from mhc_onnx.cli import main
assert main(["export", "checkpoint", "out.onnx"]) == 2
import mhc_onnx.torch
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr.splitlines()
    assert errors[0].endswith("pip install 'mhc-onnx[transformers]'")
    assert errors[-1].endswith("pip install 'mhc-onnx[torch]'")
