"""One exact spelling for each kind of reasoning that the fixtures and their compositions do not need."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper

from mhc_graph_ops.fusion import fuse_model
from mhc_graph_ops.io import load
from support.fusing import assert_same_function, export_legacy, fused, normal, operator_counts, reasons, site_counts
from support.operators import parse_model
from support.spellings import EPS, Block, balance, inv_rms

N, D = 4, 8
REMAINS = {"Conv", "Exp", "If", "Pow", "ReduceL1", "ReduceMean", "ReduceSum", "Sigmoid", "Softmax", "Sqrt"}


def exported(shape=(2, 3, N, D), **methods):
    methods = {"mixing": lambda self, z: balance(z, iters=2)} | methods
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return export_legacy(type("Variant", (Block,), methods)(N, D).eval(), torch.zeros(shape))


def reading(h_in, write_gate=lambda z: 2 * z.sigmoid()):
    def read(self, x):
        pre, post, res = self.logits(self.project(x.flatten(2)))
        return h_in(pre.sigmoid(), x), write_gate(post), self.mixing(res)

    return {"read": read}


def without_epsilon(normalise, start=torch.exp):
    def mixing(self, z):
        m = start(z)
        for axis in (-1, -2, -1, -2):
            m = normalise(m, axis)
        return m

    return {"mixing": mixing} | reading(lambda gate, x: (gate[..., None] * x).sum(2))


def by_diagonal_matrix(m, axis):
    scaling = torch.eye(N) / m.sum(axis, keepdim=True)
    return scaling @ m if axis == -1 else m @ scaling


def logits_scaled_by(function):
    def logits(self, z):
        z = z * function(self.alpha)[0] + self.bias
        return z[..., :N], z[..., N : 2 * N], z[..., 2 * N :].unflatten(-1, (N, N))

    return {"logits": logits}


def squeezed_bmm(gate, x):
    b, s = x.shape[:2]
    return torch.bmm((gate + EPS).view(b * s, 1, N), x.view(b * s, N, D)).squeeze(1).view(b, s, D)


def indexed_logits(self, z):
    return z[..., :N], z[..., [7, 6, 5, 4]], z[..., torch.arange(8, 24).view(N, N)]


HABITS = {
    "unflatten, and alpha from any function of a parameter": logits_scaled_by(lambda a: a.erf().softmax(0)),
    "L1 normalisation": without_epsilon(lambda m, axis: F.normalize(m, p=1, dim=axis, eps=0)),
    "abs of positive values": without_epsilon(lambda m, axis: m / m.abs().sum(axis, keepdim=True)),
    "diagonal scaling matrices": without_epsilon(by_diagonal_matrix),
    "another base": without_epsilon(lambda m, axis: m / m.sum(axis, keepdim=True), lambda z: 2**z),
    "squeeze as an If": reading(squeezed_bmm),
    "a mean over the streams": reading(lambda gate, x: ((gate + EPS)[..., None] * x).mean(2)),
    "epsilon added last, and exp over 1 + exp": reading(
        lambda gate, x: (gate[..., None] * x).sum(2) + EPS * x.sum(2), lambda z: 2 * z.exp() / (1 + z.exp())
    ),
    "a table of indices": {"logits": indexed_logits},
    "a 1x1 convolution": {
        "project": lambda self, t: F.conv1d(t.transpose(1, 2), self.phi[..., None]).transpose(1, 2) * inv_rms(t, EPS)
    },
    "a projection in two steps": {
        "project": lambda self, t: (t * inv_rms(t, EPS)) @ self.phi[:3].T @ self.phi[:3, :24]
    },
    "the width read from the shape": {
        "project": lambda self, t: t @ self.phi.T * (t.square().sum(-1, keepdim=True) / t.shape[-1] + EPS).rsqrt()
    },
}


def assert_fuses_whole(model, x):
    result, findings = fused(model)
    assert (site_counts(result), reasons(findings)) == ((1, 1), "")
    assert not REMAINS & set(operator_counts(result))
    assert_same_function(model, result, {"x": x})


@pytest.mark.parametrize("name", HABITS)
def test_habit_fuses(name):
    assert_fuses_whole(exported(**HABITS[name]), normal(4, 5, N, D))


def test_streams_unfolded_from_the_batch_by_a_division():
    def forward(self, x):
        b, s = x.shape[0] // N, x.shape[1]
        y = Block.forward(self, x.view(b, N, s, D).transpose(1, 2).reshape(b, s, N, D))
        return y.transpose(1, 2).reshape(b * N, s, D)

    assert_fuses_whole(exported((2 * N, 3, D), forward=forward), normal(3 * N, 5, D))


@pytest.mark.parametrize("change", [torch.abs, torch.relu])
def test_a_logit_is_not_taken_to_be_positive(change):
    model = exported(mixing=lambda self, z: balance(change(z), iters=2))
    assert site_counts(fused(model)[0]) == (0, 1)


def test_an_if_outside_the_site_is_kept_as_it_was():
    def forward(self, x):
        h_in, post, res = self.read(x)
        return self.write(x, h_in.view(*x.shape[:2], -1, D).squeeze(2).sin(), post, res).view(-1, 1, D).squeeze(1).cos()

    model = exported(forward=forward)
    result, _ = fused(model)
    before, after = ([node for node in m.graph.node if node.op_type == "If"][-1] for m in (model, result))
    assert (after.input, after.output, len(after.attribute)) == (before.input, before.output, 2)
    assert site_counts(result) == (1, 1)
    assert_same_function(model, result, {"x": normal(4, 5, N, D)})


def test_premix_may_start_from_one_stream():
    def forward(self, x):
        pre, post, res = self.logits(self.project(x.flatten(2)))
        y = self.write(x, self.layer(x[:, :, 0]), 2 * post.sigmoid(), self.mixing(res))
        return ((pre.sigmoid() + EPS)[..., None] * y).sum(2)

    model = exported(forward=forward)
    result, _ = fused(model)
    assert operator_counts(result)["MhcPreSinkhornPremix"] == 1
    assert_same_function(model, result, {"x": normal(4, 5, N, D)})


def test_a_clamp_in_the_norm_is_blamed_rather_than_what_follows():
    model = exported(project=lambda self, t: F.normalize(t, dim=-1) @ self.phi.T)
    assert "Clip clamps" in reasons(fused(model)[1])


def written_in_onnx(split):
    """As builders such as mobius write it: a division by the RMS, mixes as Mul and ReduceSum, a final collapse."""
    model = parse_model(f"""
        block (float[b,s,4,8] x) => (float[b,s,8] collapsed) {{
            packed = Reshape (x, packed_shape)
            squares = Mul (packed, packed)
            mean = ReduceMean (squares, last)
            padded = Add (mean, eps)
            rms = Sqrt (padded)
            projected = MatMul (packed, phi)
            z = Div (projected, rms)
            {split}
            read_sigmoid = Sigmoid (z_read)
            read = Add (read_sigmoid, eps)
            write_sigmoid = Sigmoid (z_write)
            write = Mul (write_sigmoid, two)
            square = Reshape (z_mix, square_shape)
            rows = Softmax (square)
            start = Add (rows, eps)
            sums = ReduceSum (start, second_last)
            divisor = Add (sums, eps)
            mix = Div (start, divisor)
            read_column = Unsqueeze (read, last)
            weighted = Mul (read_column, x)
            h_in = ReduceSum <keepdims = 0> (weighted, second_last)
            h_out = Sin (h_in)
            write_column = Unsqueeze (write, last)
            h_row = Unsqueeze (h_out, second_last)
            written = Mul (write_column, h_row)
            mix_columns = Unsqueeze (mix, last)
            x_rows = Unsqueeze (x, second_last)
            products = Mul (mix_columns, x_rows)
            mixed = ReduceSum <keepdims = 0> (products, third_last)
            y = Add (written, mixed)
            packed_y = Reshape (y, packed_shape)
            head_logits = MatMul (packed_y, head)
            head_gate = Sigmoid (head_logits)
            head_column = Unsqueeze (head_gate, last)
            gated = Mul (head_column, y)
            collapsed = ReduceSum <keepdims = 0> (gated, second_last)
        }}""")
    integers = {"last": [-1], "second_last": [-2], "third_last": [-3], "sizes": [4, 4, 16], "i0": 0, "i1": 1, "i2": 2}
    integers |= {"packed_shape": [0, 0, -1], "square_shape": [0, 0, 4, 4]}
    floats = {"eps": EPS, "two": 2, "phi": normal(32, 24) / 6, "head": normal(32, 4) / 6}
    for values, dtype in ((integers, np.int64), (floats, np.float32)):
        model.graph.initializer.extend(numpy_helper.from_array(np.array(v, dtype), name) for name, v in values.items())
    return model


SPLIT = "z_read, z_write, z_mix = Split <axis = -1> (z, sizes)"
SEQUENCE = """parts = SplitToSequence <axis = -1> (z, sizes)
    z_read = SequenceAt (parts, i0)
    z_write = SequenceAt (parts, i1)
    z_mix = SequenceAt (parts, i2)"""


@pytest.mark.parametrize("split", [SPLIT, SEQUENCE], ids=["split", "sequence"])
def test_a_graph_built_without_torch_fuses_and_keeps_its_final_collapse(split):
    model = written_in_onnx(split)
    result, findings = fused(model)
    assert (site_counts(result), reasons(findings), operator_counts(result)["Sigmoid"]) == ((1, 1), "", 1)
    assert_same_function(model, result, {"x": normal(3, 5, N, D)})


def test_shapes_written_before_the_inputs_were_made_dynamic_are_not_believed():
    model = written_in_onnx(SPLIT)
    for node in model.graph.node:
        node.input[:] = ["cropped" if name == "x" else name for name in node.input]
    model.graph.initializer.append(numpy_helper.from_array(np.array([1]), "one"))
    model.graph.node.insert(0, helper.make_node("Slice", ["minus", "one", "last", "one"], ["cropped"]))
    model.graph.node.insert(0, helper.make_node("Neg", ["x"], ["minus"]))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "fewer"
    for name, length in (("minus", 7), ("cropped", 5)):
        model.graph.value_info.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, length, N, D]))
    result, _ = fused(model)
    assert site_counts(result) == (1, 1)
    assert_same_function(model, result, {"x": normal(3, 11, N, D)})


def test_malformed_axes_are_no_crash():
    model = written_in_onnx(SPLIT)
    next(t for t in model.graph.initializer if t.name == "third_last").CopyFrom(
        numpy_helper.from_array(np.float32([-3]), "third_last")
    )
    assert [finding.op_type for finding in fuse_model(load(model))] == ["MhcPreSinkhorn"]


def test_a_flag_that_runtimes_read_differently_is_left():
    model = written_in_onnx(SPLIT)
    next(node for node in model.graph.node if node.output == ["sums"]).attribute.append(
        helper.make_attribute("keepdims", 2)
    )
    written = [finding.op_type for finding in fuse_model(load(model)) if finding.verdict == "fused"]
    assert written == ["MhcPost", "MhcPre"]


def test_constants_whose_product_overflows_are_left():
    model = exported(project=lambda self, t: (t @ (self.phi.T * 1e-41) * 1e21 * inv_rms(t, EPS)) * 1e20)
    result, findings = fused(model)
    assert "not finite" in reasons(findings)
    assert_same_function(model, result, {"x": normal(2, 3, N, D)})


def test_a_value_that_a_branch_reads_survives():
    model = written_in_onnx(SPLIT)
    branches = {
        f"{side}_branch": helper.make_graph(
            [helper.make_node("Neg", [name], [side])], side, [], [helper.make_empty_tensor_value_info(side)]
        )
        for side, name in (("then", "mix"), ("else", "rows"))
    }
    model.graph.node.append(helper.make_node("If", ["flag"], ["seen"], **branches))
    model.graph.input.append(helper.make_tensor_value_info("flag", onnx.TensorProto.BOOL, []))
    model.graph.output.append(helper.make_tensor_value_info("seen", onnx.TensorProto.FLOAT, ["b", "s", N, N]))
    result, _ = fused(model)
    assert site_counts(result) == (1, 1)
    for flag in (True, False):
        assert_same_function(model, result, {"x": normal(2, 3, N, D), "flag": np.array(flag)})


def test_attention_over_one_more_key_than_queries_is_no_post():
    model = parse_model("""
        attention (float[b,4,5] weights, float[b,1,8] cached, float[b,4,8] new) => (float[b,4,8] y) {
            values = Concat <axis = 1> (cached, new)
            y = MatMul (weights, values)
        }""")
    assert fused(model)[1] == []
