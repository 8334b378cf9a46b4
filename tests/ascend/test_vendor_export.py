"""Models that call the vendor's operators export to our nodes. The operators here are stand-ins."""

import collections
import concurrent.futures

import numpy as np
import onnx
import pytest
import torch

from mhc_exporters.vendor.interception import vendor_operators_as_ours
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops import schema
from mhc_onnx import Session
from mhc_onnx.torch import export
from support import stand_in_vendor
from support.ascend import torch_npu_package
from support.operators import random_inputs
from support.stand_in_vendor import mhc_post, mhc_pre_sinkhorn

npu, cann, custom = torch.ops.npu, torch.ops.cann_ops_transformer, torch.ops.custom

# Unequal and large, so that swapping the epsilons would show.
ITERS, HC_EPS, NORM_EPS = 3, 1e-2, 0.5
EPSILONS = {"hc_eps": HC_EPS, "norm_eps": NORM_EPS}
FUSED = {"MhcPreSinkhorn": 1, "MhcPost": 1}


@pytest.fixture(scope="module", autouse=True)
def vendor():
    with stand_in_vendor.installed():
        yield


class Block(torch.nn.Module):
    def __init__(self, spelling):
        super().__init__()
        arrays = random_inputs(schema.PRE_SINKHORN)
        self.weights = torch.nn.ParameterList(torch.tensor(arrays[name]) for name in ("phi", "alpha", "bias"))
        self.gamma = torch.nn.Parameter(torch.linspace(0.5, 1.5, 32).view(4, 8))
        self.spelling = spelling

    def forward(self, x):
        return self.spelling(x, *self.weights, gamma=self.gamma)


def cann_functions(x, *weights, gamma):
    h_in, h_post, h_res = mhc_pre_sinkhorn(x, *weights, 4, ITERS, HC_EPS, norm_eps=NORM_EPS)
    return mhc_post(x, h_res.unflatten(-1, (4, 4)), h_in.tanh(), h_post)


def cann_operators(x, *weights, gamma):
    h_in, h_post, h_res, *_ = cann.mhc_pre_sinkhorn.default(x, *weights, 4, ITERS, HC_EPS, NORM_EPS, True)
    return cann.mhc_post(x, h_res.unflatten(-1, (4, 4)), hPost=h_post, hOut=h_in.tanh())


def cann_premix(x, *weights, gamma):
    h_in, _, _, h_pre = mhc_pre_sinkhorn(x, *weights, 4, ITERS, HC_EPS, NORM_EPS, pre_mix=x[..., 0])
    second = cann.mhc_pre_sinkhorn(x, *weights, 4, ITERS, HC_EPS, NORM_EPS, False, pre_mix=h_pre, enable_hf32=False)
    return h_in + second[0]


def torch_npu(between=lambda logits: logits, eps=HC_EPS):
    def spelling(x, *weights, gamma):
        h_in, h_post, logits, *_ = npu.npu_mhc_pre(x, *weights, gamma=gamma, inner_precise=1, **EPSILONS)
        h_out = h_in.tanh()
        h_res = npu.npu_mhc_sinkhorn(between(logits), eps=eps, num_iters=ITERS)[0]
        return npu.npu_mhc_post(x, h_res.view_as(logits), h_out, h_post)

    return spelling


def torch_npu_parts(x, *weights, gamma):
    h_in, h_post, logits, *intermediates = npu.npu_mhc_pre(x, *weights, gamma=gamma, out_flag=1, **EPSILONS)
    return npu.npu_mhc_post(x, None, h_in, h_post), logits, *intermediates


def torch_npu_without_mixing(x, phi, alpha, bias, gamma):
    return tuple(npu.npu_mhc_pre(x, phi[:8], alpha[:2], bias[:8], gamma=gamma, out_flag=1, **EPSILONS))


def recipes(x, *weights, gamma):
    h_in, post, comb = custom.npu_hc_pre(x, *weights, hc_sinkhorn_iters=ITERS, **EPSILONS)
    return custom.npu_hc_post(h_in.tanh(), x, post, comb)


def recipes_premix(x, *weights, gamma):
    h_pre = custom.npu_hc_pre_v2(x, *weights, **EPSILONS)[3]
    return custom.npu_hc_pre_v2(x, *weights, h_pre, hc_sinkhorn_iters=ITERS, **EPSILONS)


def recipes_split(x, phi, alpha, bias, gamma):
    mixes, rsqrt = x.flatten(-2).float() @ phi.T, custom.npu_hc_pre_inv_rms(x, epsilon=NORM_EPS)
    h_in, post, comb = custom.npu_hc_pre_sinkhorn(mixes, rsqrt, alpha, bias, x, 4, ITERS, HC_EPS)
    return custom.npu_hc_post(h_in.tanh(), x, post, comb)


def vllm(x, *weights, gamma):
    h_in, post, comb = torch.ops._C_ascend.npu_hc_pre_v2(x, *weights, 4, ITERS, NORM_EPS, HC_EPS)
    return h_in, post, comb


def streams(*tokens):
    return torch.randn(*tokens, 4, 8, generator=torch.Generator().manual_seed(0))


def exported(spelling, path, exporter):
    """Traces at one size, checks against the stand-ins at another, and returns the graph."""
    model, example = Block(spelling).eval(), (streams(2, 3),)
    dynamic = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    if exporter == "legacy":
        export(model, example, path, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "b", 1: "s"}})
    elif exporter == "program":
        export(torch.export.export(model, example, dynamic_shapes=dynamic), example, path)
    else:
        export(model, example, path, dynamic_shapes=dynamic)
    x = streams(3, 5)
    with torch.no_grad():
        expected = model(x)
    results = Session(path).run(None, {"x": x.numpy()})
    for got, wanted in zip(results, expected if isinstance(expected, tuple) else [expected], strict=True):
        np.testing.assert_allclose(got, wanted.numpy(), atol=1e-5)
    return onnx.load(path).graph


def ours(graph):
    return collections.Counter(node.op_type for node in graph.node if node.domain)


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
@pytest.mark.parametrize(
    ("spelling", "nodes"),
    [
        (cann_functions, FUSED),
        (cann_operators, FUSED),
        (cann_premix, {"MhcPreSinkhornPremix": 2}),
        (torch_npu_parts, {"MhcPre": 1}),
        (torch_npu_without_mixing, {"MhcPre": 1}),
        (recipes, FUSED),
        (recipes_premix, {"MhcPreSinkhornPremix": 1}),
        (recipes_split, FUSED),
        (vllm, {"MhcPreSinkhorn": 1}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_each_family_exports_to_our_nodes(tmp_path, spelling, nodes, exporter):
    assert ours(exported(spelling, tmp_path / "model.onnx", exporter)) == nodes


@pytest.mark.parametrize("exporter", ["dynamo", "legacy", "program"])
@pytest.mark.parametrize("between", [lambda t: t, lambda t: t.float().view(-1, 4, 4)], ids=["direct", "reshaped"])
def test_pre_then_sinkhorn_is_one_node_with_gamma_in_phi(tmp_path, exporter, between):
    graph = exported(torch_npu(between), tmp_path / "model.onnx", exporter)
    assert ours(graph) == FUSED
    (node,) = (node for node in graph.node if node.op_type == "MhcPreSinkhorn")
    assert node.input[1] in {tensor.name for tensor in graph.initializer}


@pytest.mark.parametrize("exporter", ["dynamo", "legacy"])
@pytest.mark.parametrize(
    "spelling",
    [torch_npu(eps=0.1), torch_npu(lambda t: t.mul_(2)), torch_npu(lambda t: t.transpose(-1, -2))],
    ids=["other-epsilon", "changed-in-place", "transposed"],
)
def test_a_lone_sinkhorn_is_standard_operators(tmp_path, spelling, exporter):
    graph = exported(spelling, tmp_path / "model.onnx", exporter)
    assert ours(graph) == {"MhcPre": 1, "MhcPost": 1}


def test_an_argument_that_we_do_not_know_is_refused(tmp_path):
    def newer(x, *_, gamma):
        return torch.ops._C_ascend.npu_hc_post(x[..., 0, :], x, x[..., 0], x[..., :4], 0.5)

    with pytest.raises(MhcError, match="npu_hc_post has an argument 'novelty'"):
        export(Block(newer).eval(), (streams(2, 3),), tmp_path / "model.onnx", dynamo=False)


def test_the_vendor_is_untouched_outside_an_export_and_in_other_threads(tmp_path):
    def kernels_run():
        stand_in_vendor.calls.clear()
        for spelling in (cann_functions, cann_operators):
            Block(spelling)(streams(1, 2))
        return len(stand_in_vendor.calls)

    with pytest.raises(ZeroDivisionError), vendor_operators_as_ours(), concurrent.futures.ThreadPoolExecutor() as pool:
        inside = kernels_run(), pool.submit(kernels_run).result()
        _ = 1 / 0
    assert (*inside, kernels_run()) == (0, 4, 4)
    program = torch.export.export(Block(cann_operators), (streams(1, 2),)).run_decompositions()
    assert "cann_ops_transformer.mhc_post" in str(program.graph)


@pytest.mark.toolchain
def test_the_stand_ins_have_torch_npus_schemas():
    declared = (torch_npu_package() / "csrc/aten/npu_native_functions_by_codegen.yaml").read_text()
    for signature in stand_in_vendor.TORCH_NPU:
        assert f"func: {signature}\n" in declared
