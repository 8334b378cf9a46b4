"""torch.onnx.export itself, with nothing but the import."""

import threading

import onnx
import pytest
import torch
from torch import nn

from mhc_graph_ops.io import load
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import attributes_of, mhc_nodes, type_of
from mhc_onnx import MhcError
from mhc_onnx.torch import mhc_post, mhc_pre, mhc_pre_sinkhorn_premix
from support.torch_cases import assert_near, dynamic_tokens, op_counts, random_block, run_file

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
each_exporter = pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "legacy"])


def assert_typed_and_shaped(path, x_shape, x_type):
    """None in `x_shape` stands for a dynamic axis."""
    onnx.checker.check_model(path, full_check=True)
    for node in mhc_nodes(load(path)):
        operator = schema.OPERATORS[node.op_type]
        assert set(node.attributes) == set(operator.defaults)
        for port, value in zip(operator.outputs, node.outputs, strict=True):
            assert type_of(value) == (x_type if port.has_stream_type else "float32")
            assert [size if isinstance(size, int) else None for size in value.shape] == port.shape(x_shape)


@each_exporter
@pytest.mark.parametrize(
    ("tokens", "others", "dtype"),
    [((2, 3), [(1, 1), (3, 7), (2, 0)], torch.float32), ((5,), [(1,), (9,)], torch.bfloat16)],
    ids=["BSND", "TND-bfloat16"],
)
def test_one_typed_and_shaped_node_per_call(tmp_path, capfd, dynamo, tokens, others, dtype):
    attributes = {"hc_mult": 4, "num_iters": 7, "hc_eps": 1e-4, "norm_eps": 1e-20}
    block, path = random_block(**attributes).to(dtype), tmp_path / "block.onnx"
    torch.onnx.export(block, (torch.randn(*tokens, 4, 8, dtype=dtype),), path, **dynamic_tokens(dynamo, len(tokens)))

    assert "shape inference" not in capfd.readouterr().err
    pre, post = mhc_nodes(load(path))
    assert (pre.op_type, post.op_type) == ("MhcPreSinkhorn", "MhcPost")
    assert attributes_of(pre) == pytest.approx(attributes, rel=1e-6, abs=0)
    assert "Shape" not in op_counts(path), "the Reshape of h_res has a constant shape"
    assert_typed_and_shaped(path, [None] * len(tokens) + [4, 8], str(dtype).removeprefix("torch."))
    for shape in others:
        x = torch.randn(*shape, 4, 8, dtype=dtype)
        assert_near(run_file(path, x)[0], block(x), 1e-5 if dtype == torch.float32 else 2**-6)


class OtherOperators(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = random_block()

    def forward(self, x):
        weights = (self.block.phi, self.block.alpha, self.block.bias)
        h_in, h_post, logits = mhc_pre(x, *weights)
        x = mhc_post(x, logits, h_in, h_post)
        h_in, _, h_res = torch.ops.mhc.pre_sinkhorn(x, *weights, 4, 2, 1e-6, 1e-6, True)[:3]
        return (h_in, h_res, *mhc_pre_sinkhorn_premix(x, *weights, h_post))


@each_exporter
def test_the_other_operators_and_out_flag(tmp_path, dynamo):
    model, path = OtherOperators().eval(), tmp_path / "others.onnx"
    torch.onnx.export(model, (torch.randn(2, 3, 4, 8),), path, **dynamic_tokens(dynamo))
    assert op_counts(path) == dict.fromkeys(schema.OPERATORS, 1)
    assert_typed_and_shaped(path, [None, None, 4, 8], "float32")
    x = torch.randn(3, 5, 4, 8)
    for got, expected in zip(run_file(path, x), model(x), strict=True):
        assert_near(got, expected)


class UsesAnIntermediate(OtherOperators):
    def forward(self, x):
        results = torch.ops.mhc.pre_sinkhorn(x, self.block.phi, self.block.alpha, self.block.bias, 4, 1, 0.0, 0.0, True)
        return results[0] * results[5]


def test_an_intermediate_is_computed_by_dynamo_and_refused_by_the_legacy_exporter(tmp_path):
    model, x, path = UsesAnIntermediate().eval(), torch.randn(3, 4, 8), tmp_path / "model.onnx"
    torch.onnx.export(model, (x,), path, verbose=False)
    assert_near(run_file(path, x)[0], model(x))
    with pytest.raises(MhcError, match="dynamo=True"):
        torch.onnx.export(model, (x,), path, dynamo=False)


def test_a_saved_exported_program(tmp_path):
    block, dynamic = random_block(), dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    program = torch.export.export(block, (torch.randn(2, 3, 4, 8),), dynamic_shapes=(dynamic,))
    torch.export.save(program, tmp_path / "block.pt2")
    program, path = torch.export.load(tmp_path / "block.pt2"), tmp_path / "block.onnx"
    torch.onnx.export(program, f=path, verbose=False)

    assert [node.op_type for node in mhc_nodes(load(path))] == ["MhcPreSinkhorn", "MhcPost"]
    x = torch.randn(3, 7, 4, 8)
    assert_near(run_file(path, x)[0], block(x))
    torch.testing.assert_close(program.module()(x), block(x))


def test_another_thread_computes_real_values_during_an_export():
    block, x, results = random_block(), torch.randn(2, 4, 8), []

    class Exported(nn.Module):
        def forward(self, value):
            thread = threading.Thread(target=lambda: results.append(mhc_pre(x, block.phi, block.alpha, block.bias)))
            thread.start()
            thread.join()
            return value + 1

    torch.onnx.export(Exported().eval(), (x.clone(),), verbose=False)
    torch.testing.assert_close(results[0], mhc_pre(x, block.phi, block.alpha, block.bias))
