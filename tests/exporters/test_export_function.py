"""mhc_onnx.torch.export: its options, and what it promises of every file."""

import io

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from mhc_exporters.export.verifying import verify
from mhc_onnx import MhcError
from mhc_onnx.torch import export
from support.torch_cases import assert_near, dynamic_tokens, op_counts, random_block, run_file

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "legacy"])

X = torch.randn(2, 3, 4, 8, generator=torch.Generator().manual_seed(0))


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(x)


def standard_opset(path):
    return next(entry.version for entry in onnx.load(path).opset_import if entry.domain == "")


@each_exporter
def test_the_file_is_at_opset_18_and_runs_on_stock_onnxruntime(tmp_path, dynamo):
    block, path = nn.Sequential(random_block()).eval(), tmp_path / "模型 1.onnx"
    findings = export(block, (X,), path, verify=True, **dynamic_tokens(dynamo))

    assert [(site.op_type, site.verdict) for site in findings] == [("MhcPreSinkhorn", "fused"), ("MhcPost", "fused")]
    assert findings[0].node.endswith("0/MhcPreSinkhorn")
    assert list(tmp_path.iterdir()) == [path]
    assert standard_opset(path) == 18
    assert __file__.encode() not in path.read_bytes()
    x = torch.randn(3, 7, 4, 8)
    assert_near(onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})[0], block(x))


@each_exporter
def test_tiny_constants_are_not_optimised_away(tmp_path, dynamo):
    model = Formula(lambda x: (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-20), x * 1.000002 - x, x - 1e-12))
    x = torch.tensor([[0.0] * 8, [2.0**-36] * 8])
    export(model, (x,), tmp_path / "model.onnx", dynamo=dynamo)
    for got, expected in zip(run_file(tmp_path / "model.onnx", x), model(x), strict=True):
        assert_near(got, expected)


@each_exporter
@pytest.mark.parametrize("optimize", [True, False])
def test_bfloat16_is_valid_at_opset_18(tmp_path, dynamo, optimize):
    model = Formula(lambda x: (nn.functional.softplus(x) + torch.ones_like(x), x.sin(), x.topk(2).values))
    x, path = X.bfloat16(), tmp_path / "model.onnx"
    export(model, (x,), path, optimize=optimize, output_names=["a", "b", "c"], **dynamic_tokens(dynamo))
    onnx.checker.check_model(path, full_check=True)
    outputs = [(value.name, value.type.tensor_type.elem_type) for value in onnx.load(path).graph.output]
    assert outputs == [(name, onnx.TensorProto.BFLOAT16) for name in "abc"]
    for got, expected in zip(run_file(path, x), model(x), strict=True):
        assert_near(got, expected, 2**-7)


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 17), (True, 21)])
def test_the_file_has_the_opset_asked_for(tmp_path, dynamo, opset):
    block, path = random_block(), tmp_path / "model.onnx"
    export(block, (X,), path, dynamo=dynamo, opset_version=opset)
    assert standard_opset(path) == opset
    assert_near(run_file(path, X)[0], block(X))


def test_an_opset_that_torch_cannot_give_is_an_error(tmp_path):
    model = Formula(lambda x: x.split([3, 5], -1)[0].mean(x.dim() - 1) + x.chunk(2, -1)[1].amax(-1))
    with pytest.raises(MhcError, match="at opset 17, and gave 18"):
        export(model, (X,), tmp_path / "model.onnx", opset_version=17)
    with pytest.raises(MhcError, match="opset_version is 11"):
        export(model, (X,), tmp_path / "model.onnx", opset_version=11)
    assert not list(tmp_path.iterdir())


def test_external_data(tmp_path):
    block, path = random_block(64), tmp_path / "model.onnx"
    x = torch.randn(3, 4, 64)
    export(block, (x,), path, dynamo=False, external_data=True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert_near(run_file(path, x)[0], block(x))


@each_exporter
@pytest.mark.parametrize("options", [{"export_params": False}, {"keep_initializers_as_inputs": True}], ids=str)
def test_weights_as_inputs_can_be_replaced(tmp_path, dynamo, options):
    block, path = random_block(), tmp_path / "model.onnx"
    export(block, (X,), path, input_names=["x"], dynamo=dynamo, **options)
    for weight in block.parameters():
        nn.init.normal_(weight)
    feeds = {"x": X.numpy()} | {name: weight.numpy() for name, weight in block.state_dict().items()}
    assert_near(onnxruntime.InferenceSession(path).run(None, feeds)[0], block(X))


def test_a_failed_verification_keeps_the_earlier_file(tmp_path):
    path, calls = tmp_path / "model.onnx", iter(range(1, 100))
    path.write_bytes(b"earlier")
    with pytest.raises(MhcError, match="differs from PyTorch"):
        export(Formula(lambda x: x * next(calls)), (X,), path, dynamo=False, verify=True)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"earlier")


class Difference(nn.Module):
    def forward(self, a, b, c):
        return a - 2 * b + 5 * c


@each_exporter
def test_verification_takes_keywords_in_any_order(tmp_path, dynamo):
    keywords = {"c": X.flip(0), "b": X.flip(1)}
    export(Difference().eval(), (X,), tmp_path / "model.onnx", kwargs=keywords, dynamo=dynamo, verify=True)
    assert (tmp_path / "model.onnx").exists()


class Scaled(nn.Module):
    def forward(self, x, scale=2.0):
        return (x * scale).relu().topk(7).indices


def test_verification_takes_a_default_number_tied_indices_and_a_script(tmp_path):
    for model in (Scaled(), torch.jit.script(nn.Linear(8, 8))):
        assert export(model.eval(), (X,), tmp_path / "model.onnx", dynamo=False, verify=True) == []


def test_verification_changes_neither_the_model_nor_the_example(tmp_path):
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm2d(3)).train()
    export(model, (X.clone(),), tmp_path / "model.onnx", dynamo=False)
    example = X.clone()
    with pytest.raises(MhcError, match=r"Call model.eval\(\)"):
        verify(model, (example,), {}, False, tmp_path / "model.onnx")
    assert (model[1].num_batches_tracked, model[1].running_mean.any(), example.equal(X)) == (0, False, True)


def test_a_masked_logit_does_not_hide_a_difference_from_verification(tmp_path):
    mask = torch.tensor([-1e9] + [0] * 7)
    calls = iter(range(1, 100))
    with pytest.raises(MhcError, match="differs from PyTorch"):
        export(Formula(lambda x: x * next(calls) + mask), (X,), tmp_path / "model.onnx", dynamo=False, verify=True)


def test_a_bad_path_is_refused_before_tracing(tmp_path):
    model = Formula(lambda x: pytest.fail("traced"))
    for path, message in (
        (tmp_path / "no" / "m.onnx", "existing folder"),
        (tmp_path, "folder"),
        (f"{tmp_path}/new/", "folder"),
        (io.BytesIO(), "path"),
    ):
        with pytest.raises(MhcError, match=message):
            export(model, (X,), path)


@each_exporter
def test_float64_gets_our_own_error(tmp_path, dynamo):
    with pytest.raises(MhcError, match="x is float64"):
        export(random_block().double(), (X.double(),), tmp_path / "model.onnx", dynamo=dynamo)


def test_an_exported_program(tmp_path):
    export(torch.export.export(random_block(), (X,)), (X,), tmp_path / "model.onnx", verify=True)
    assert op_counts(tmp_path / "model.onnx")["MhcPreSinkhorn"] == 1
