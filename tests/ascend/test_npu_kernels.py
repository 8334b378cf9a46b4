"""Which kernel our PyTorch functions choose on an NPU. CPU tensors stand in for NPU ones, and stand-ins for kernels."""

import contextlib
import sys
import types

import numpy as np
import pytest
import torch

from mhc_exporters.ops import cpu_eager, cpu_kernels, npu_kernels
from mhc_onnx.torch import mhc_post, mhc_pre, mhc_pre_sinkhorn, mhc_pre_sinkhorn_premix
from support import stand_in_vendor
from support.operators import OPERATORS, case_id, expected_outputs, random_inputs
from support.torch_cases import as_list, random_tensors

PRE_SINKHORN, PREMIX, PRE, POST = OPERATORS
FUNCTIONS = dict(zip(OPERATORS, (mhc_pre_sinkhorn, mhc_pre_sinkhorn_premix, mhc_pre, mhc_post), strict=True))
A2, ASCEND_950 = "Ascend910B3", "Ascend950PR_9579"


@pytest.fixture
def pretend(monkeypatch):
    """Gives a function that makes the CPU pass for that chip, with that revision of the vendor's package."""

    def forget():
        npu_kernels._family.cache_clear()
        npu_kernels._function.cache_clear()
        npu_kernels._takes_any_width.cache_clear()
        stand_in_vendor.calls.clear()

    def pretend(chip, revision="middle"):
        package.close()
        package.enter_context(stand_in_vendor.installed(revision))
        monkeypatch.setattr(npu_kernels, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(cpu_kernels, "STREAM_TYPES", ())
        monkeypatch.setattr(cpu_eager, "PLAIN_TYPES", ())
        monkeypatch.setattr(torch.cpu, "get_device_name", lambda device: chip, raising=False)
        forget()

    with contextlib.ExitStack() as package:
        yield pretend
    forget()


def call(operator, shape, dtype=np.float16, requires_grad=False, **attributes):
    """Checks the results against the float64 formulas, and returns them with the inputs."""
    arrays = random_inputs(operator, shape, dtype)
    inputs = [torch.tensor(array, requires_grad=requires_grad) for array in arrays.values()]
    results = FUNCTIONS[operator](*inputs, **attributes)
    results = [results] if operator is POST else results
    for got, expected in zip(results, expected_outputs(operator, arrays, **attributes), strict=True):
        assert got.shape == expected.shape
        np.testing.assert_allclose(got.detach(), expected, rtol=2**-10 if got.dtype == torch.half else 0, atol=1e-5)
    return inputs, results


@pytest.mark.parametrize("tokens", [(3,), (1, 2)], ids=case_id)
@pytest.mark.parametrize("operator", OPERATORS, ids=case_id)
def test_the_kernel_gets_rank_4_and_the_attributes(pretend, operator, tokens):
    pretend(ASCEND_950)
    call(operator, (*tokens, 4, 4096), **({"hc_eps": 1e-2, "norm_eps": 0.5} if operator.defaults else {}))
    ((_, inputs, options),) = stand_in_vendor.calls
    assert inputs[0].dim() == 4
    assert not options.get("out_flag")


@pytest.mark.parametrize("operator", [PRE_SINKHORN, PREMIX, POST], ids=case_id)
def test_gradients_flow_through_the_kernel(pretend, operator):
    def gradients():
        inputs, results = call(operator, (3, 4, 128), requires_grad=True)
        return torch.autograd.grad(sum(result.float().square().sum() for result in results), inputs)

    from_formulas = gradients()
    pretend(A2)
    for got, expected in zip(gradients(), from_formulas, strict=True):
        torch.testing.assert_close(got, expected, rtol=0, atol=2e-3 * expected.abs().max().item())
    assert len(stand_in_vendor.calls) == 1


@pytest.mark.parametrize("operator", [PRE_SINKHORN, PRE], ids=case_id)
@pytest.mark.parametrize("training", [False, True])
def test_intermediates_are_saved_only_for_a_backward_pass(pretend, operator, training):
    pretend(ASCEND_950)
    with torch.set_grad_enabled(training):
        call(operator, (1, 4, 4096), requires_grad=True)
    assert [options["out_flag"] for _, _, options in stand_in_vendor.calls] == [training]


@pytest.mark.parametrize(
    ("chip", "operator", "shape", "options"),
    [
        (A2, PRE_SINKHORN, (2, 4, 128), {"dtype": np.float32}),
        (A2, PRE_SINKHORN, (2, 4, 136), {}),
        (A2, PRE_SINKHORN, (2, 2, 128), {"hc_mult": 2}),
        (A2, PRE_SINKHORN, (2, 4, 128), {"num_iters": 10}),
        (A2, PRE_SINKHORN, (2, 4, 128), {"hc_eps": 0.0}),
        (A2, PRE, (2, 4, 128), {}),
        (A2, POST, (0, 4, 128), {}),
        (ASCEND_950, PRE_SINKHORN, (2, 4, 136), {}),
        (ASCEND_950, POST, (2, 2, 128), {"requires_grad": True}),
        ("Ascend310P3", POST, (2, 4, 128), {}),
        ("Ascend9000", POST, (2, 4, 128), {}),
    ],
    ids=case_id,
)
def test_outside_the_limits_our_formulas_serve(pretend, chip, operator, shape, options):
    pretend(chip)
    call(operator, shape, **options)
    assert stand_in_vendor.calls == []


@pytest.mark.parametrize(("operator", "shape"), [(PRE_SINKHORN, (1, 4, 5120)), (POST, (2, 2, 128))], ids=case_id)
@pytest.mark.parametrize("revision", ["middle", "last"])
def test_the_950_takes_what_its_newest_kernels_take(pretend, operator, shape, revision):
    pretend(ASCEND_950, revision)
    call(operator, shape)
    assert len(stand_in_vendor.calls) == 1


def test_an_early_950_package_is_named_as_the_reason_for_running_unfused(pretend):
    pretend(ASCEND_950, "first")
    with pytest.warns(UserWarning, match="unfused at a hidden size of 5120"):
        call(PRE_SINKHORN, (1, 4, 5120))
    assert stand_in_vendor.calls == []


@pytest.mark.parametrize("allowed", [False, True])
def test_premix_without_a_gradient_follows_the_hf32_setting(pretend, monkeypatch, allowed):
    pretend(A2)
    monkeypatch.setattr(torch.cpu, "aclnn", types.SimpleNamespace(allow_hf32=allowed), raising=False)
    call(PREMIX, (1, 4, 128))
    assert [options["enable_hf32"] for _, _, options in stand_in_vendor.calls] == [allowed]


def test_strided_gates_reach_the_kernel_dense(pretend):
    pretend(A2)
    x, h_res, h_out, h_post = map(torch.tensor, random_inputs(POST, (1, 2, 4, 128), np.float16).values())
    mhc_post(x, h_res.mT, h_out, h_post.repeat(1, 1, 2)[..., ::2])
    assert [tensor.is_contiguous() for tensor in stand_in_vendor.calls[0][1]] == [True] * 4


def test_without_the_vendors_package_it_warns_once_and_goes_on(pretend, monkeypatch):
    pretend(A2)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="Install cann_ops_transformer") as warned:
        patch.setitem(sys.modules, "cann_ops_transformer.ops", None)
        for _ in range(2):
            call(POST, (2, 4, 128))
    assert len(warned) == 1


def test_function_transforms_use_our_formulas(pretend):
    pretend(A2)
    x, *others = random_tensors(POST, (2, 4, 128), torch.half)
    gradient = torch.func.grad(lambda x: mhc_post(x, *others).float().sum())(x)
    torch.testing.assert_close(gradient, others[0].sum(-1, keepdim=True).expand(x.shape).half())
    assert stand_in_vendor.calls == []


def check_compiled(operator, shape, training, **options):
    """Compares results and gradients with float64's, and gives the names of the kernels that ran."""

    def outcome(function, tensors):
        inputs = [tensor.requires_grad_(training) for tensor in tensors]
        results = as_list(function(*inputs, **attributes))
        loss = sum(result.double().sin().sum() for result in results)
        return [*results, *(torch.autograd.grad(loss, inputs) if training else ())]

    attributes = {"hc_eps": 0.05, "norm_eps": 0.5} if operator.defaults else {}
    tensors = random_tensors(operator, shape, torch.half)
    expected = outcome(FUNCTIONS[operator], [tensor.double() for tensor in tensors])
    torch.compiler.reset()
    compiled = torch.compile(FUNCTIONS[operator], fullgraph=True, backend="aot_eager", **options)
    for got, want in zip(outcome(compiled, tensors), expected, strict=True):
        torch.testing.assert_close(got.double(), want, rtol=0, atol=4e-3 * want.abs().max().item())
    return [name.removeprefix("mhc_") for name, _, _ in stand_in_vendor.calls]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "training", "revision", "kernels"),
    [
        (PRE_SINKHORN, False, "first", ["pre_sinkhorn"]),
        (PRE_SINKHORN, True, "first", ["pre_sinkhorn", "pre_sinkhorn_backward"]),
        (PRE_SINKHORN, True, "last", ["pre_sinkhorn", "pre_sinkhorn_backward"]),
        (PREMIX, False, "last", ["pre_sinkhorn"]),
        (PREMIX, True, "middle", ["pre_sinkhorn", "pre_sinkhorn_backward"]),
        (PREMIX, False, "first", []),
        (PRE, False, "first", ["pre_sinkhorn"]),
        (PRE, True, "last", []),
        (POST, False, "first", ["post"]),
        (POST, True, "first", ["post", "post_backward"]),
    ],
    ids=case_id,
)
def test_a_compiled_graph_calls_the_kernels(pretend, operator, training, revision, kernels):
    pretend(A2, revision)
    assert check_compiled(operator, (2, 3, 4, 128), training) == kernels


@pytest.mark.slow
def test_compiled_training_follows_the_hf32_setting_with_dynamic_shapes(pretend, monkeypatch):
    pretend(A2)
    monkeypatch.setattr(torch.cpu, "aclnn", types.SimpleNamespace(allow_hf32=False), raising=False)
    check_compiled(PRE_SINKHORN, (5, 4, 128), True, dynamic=True)
    assert [options["enable_hf32"] for _, _, options in stand_in_vendor.calls] == [False, False]


@pytest.mark.slow
def test_compiled_training_uses_our_formulas_without_a_backward_kernel(pretend):
    pretend(ASCEND_950)
    assert check_compiled(POST, (3, 2, 128), True) == []
