"""The float64 reference, the function bodies and their lowering."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import mhc_onnx
from mhc_graph_ops.io import load
from mhc_graph_ops.ops import reference, schema
from mhc_graph_ops.passes.functions import attach_functions
from support.accuracy import assert_accurate
from support.operators import (
    case_id,
    expected_outputs,
    feeds_for,
    one_node_model,
    parse_model,
    random_inputs,
    run_operator,
)

every_operator = pytest.mark.parametrize("operator", schema.OPERATORS.values(), ids=case_id)


def with_functions(proto):
    model = load(proto)
    attach_functions(model)
    result = ir.to_proto(model)
    onnx.checker.check_model(result, full_check=True)
    return result


def lowered(proto, folder):
    mhc_onnx.lower(proto, folder / "lowered.onnx")
    return onnx.load(folder / "lowered.onnx")


def run_stock(model, inputs):
    """onnxruntime without our library."""
    return ort.InferenceSession(model.SerializeToString()).run(None, feeds_for(model, inputs))


def test_reference_on_a_token_worked_by_hand():
    """Flat phi on constant x makes every logit x / rms: 1 here, and 0 for a token of zeros."""
    x = np.stack([np.full((4, 8), 3.0), np.zeros((4, 8))])
    h_in, h_post, h_res = reference.pre_sinkhorn(x, np.full((24, 32), 1 / 32), np.ones(3), np.zeros(24))
    sigmoid_of_one = np.e / (1 + np.e)
    np.testing.assert_allclose(h_in, [[4 * 3 * sigmoid_of_one] * 8, [0] * 8], rtol=1e-5)
    np.testing.assert_allclose(h_post, [[2 * sigmoid_of_one] * 4, [1] * 4], rtol=1e-6)
    np.testing.assert_allclose(h_res, 0.25, rtol=1e-5)


def test_reference_applies_h_res_transposed():
    x, shift = np.arange(1.0, 5).reshape(1, 4, 1), np.roll(np.eye(4), 1, 1)[None]
    assert reference.post(x, shift, np.zeros((1, 1)), np.ones((1, 4))).ravel().tolist() == [4, 1, 2, 3]


@every_operator
@pytest.mark.parametrize("shape", [(2, 3, 4, 8), (5, 3, 7), (1, 1, 2), (0, 4, 8), (2, 0, 4, 8)], ids=case_id)
def test_bodies_and_lowering_compute_the_reference(operator, shape, tmp_path):
    inputs = random_inputs(operator, shape)
    model = one_node_model(operator, inputs)
    for variant in (with_functions(model), lowered(model, tmp_path)):
        assert_accurate(operator, run_stock(variant, inputs), expected_outputs(operator, inputs))


@pytest.mark.parametrize(
    "attributes", [{"num_iters": 1}, {"num_iters": 3, "hc_eps": 0.01, "norm_eps": 0.5}, {"hc_eps": 0.0}], ids=str
)
def test_attributes_reach_the_body(attributes, tmp_path):
    operator = schema.PRE_SINKHORN
    inputs = random_inputs(operator)
    model = one_node_model(operator, inputs, **attributes)
    for variant in (with_functions(model), lowered(model, tmp_path)):
        assert_accurate(operator, run_stock(variant, inputs), expected_outputs(operator, inputs, **attributes))


@pytest.mark.parametrize(
    ("logits", "expected"),
    [
        ([[0, 0, 0, -200]] * 4, [[0.25] * 4] * 4),
        # Two rows want only the first column, so entries that start at e^-120 must grow until they count.
        ([[0, -120, -120, -120]] * 2 + [[-300, 0, 0, 0]] * 2, [[1 / 2] + [1 / 6] * 3] * 2 + [[0] + [1 / 3] * 3] * 2),
    ],
    ids=["a column", "entries"],
)
def test_nothing_underflows_without_an_epsilon(logits, expected, tmp_path):
    operator, attributes = schema.PRE_SINKHORN, {"hc_eps": 0.0, "num_iters": 200}
    inputs = random_inputs(operator, (1, 4, 8))
    inputs["phi"][:], inputs["bias"][8:] = 0, np.ravel(logits)
    model = one_node_model(operator, inputs, **attributes)
    results = [run_stock(variant, inputs) for variant in (with_functions(model), lowered(model, tmp_path))]
    results += [run_operator(operator, inputs, **attributes), expected_outputs(operator, inputs, **attributes)]
    for _, _, h_res in results:
        np.testing.assert_allclose(h_res.reshape(4, 4), expected, atol=1e-4)


@every_operator
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("opset", [15, 18, onnx.defs.onnx_opset_version()])
def test_bodies_are_valid_at_the_models_own_opset(operator, dtype, opset):
    model = one_node_model(operator, random_inputs(operator, dtype=dtype))
    model.opset_import[0].version = opset
    (function,) = with_functions(model).functions
    assert (function.name, function.overload, function.opset_import[0].version) == (operator.name, "", opset)


@every_operator
def test_lowering_leaves_plain_typed_nodes(operator, tmp_path):
    model = lowered(with_functions(one_node_model(operator, random_inputs(operator))), tmp_path)
    assert not model.functions
    assert [entry.domain for entry in model.opset_import] == [""]
    assert not {"Loop", "CastLike", operator.name} & {node.op_type for node in model.graph.node}
    known = {value.name: value.type.tensor_type for value in (*model.graph.value_info, *model.graph.output)}
    assert all(known[name].HasField("shape") for node in model.graph.node for name in node.output)
    read = {name for node in model.graph.node for name in node.input} | {value.name for value in model.graph.output}
    assert all(read.intersection(node.output) for node in model.graph.node)


def test_lowering_reaches_into_functions_and_branches(tmp_path):
    model = parse_model("""
        main (bool flag, float[t,4,8] x, float[24,32] phi, float[3] alpha, float[24] bias) => (float[t,16] res) {
            res = If (flag) <
                then_branch = yes () => (float[t,16] two) { two = local.Gates <count = 2> (x, phi, alpha, bias) },
                else_branch = no () => (float[t,16] five) { five = local.Gates <count = 5> (x, phi, alpha, bias) }
            >
        }
        <domain: "local", opset_import: ["": 18, "ai.mhc": 1]>
        Gates <count> (x, phi, alpha, bias) => (res) {
            h_in, h_post, res = ai.mhc.MhcPreSinkhorn <num_iters: int = @count> (x, phi, alpha, bias)
        }""")
    plain, inputs = lowered(model, tmp_path), random_inputs(schema.PRE_SINKHORN, (3, 4, 8))
    for flag, count in ((True, 2), (False, 5)):
        expected = expected_outputs(schema.PRE_SINKHORN, inputs, num_iters=count)[2]
        np.testing.assert_allclose(run_stock(plain, inputs | {"flag": np.array(flag)})[0], expected, atol=1e-5)


@pytest.mark.parametrize("operator", [schema.PRE_SINKHORN, schema.POST], ids=case_id)
@pytest.mark.parametrize("shape", [(2, 3, 4, 8), (5, 3, 7)], ids=case_id)
def test_fuse_undoes_lower(operator, shape, tmp_path):
    inputs = random_inputs(operator, shape)
    report = mhc_onnx.fuse(lowered(one_node_model(operator, inputs), tmp_path), tmp_path / "fused.onnx")
    assert report.after.operators[operator.name] == 1
    assert_accurate(operator, run_stock(onnx.load(tmp_path / "fused.onnx"), inputs), expected_outputs(operator, inputs))


def test_fuse_attaches_functions_and_folds_the_cast_of_a_weight(tmp_path):
    operator = schema.PRE_SINKHORN
    inputs = random_inputs(operator)
    model = one_node_model(operator, inputs)
    inputs["phi"] = inputs["phi"].astype(np.float16)
    (phi,) = (tensor for tensor in model.graph.initializer if tensor.name == "phi")
    phi.CopyFrom(onnx.numpy_helper.from_array(inputs["phi"], "narrow"))
    model.graph.node.insert(0, onnx.helper.make_node("Cast", ["narrow"], ["phi"], to=onnx.TensorProto.FLOAT))
    mhc_onnx.fuse(model, tmp_path / "fused.onnx")
    result = onnx.load(tmp_path / "fused.onnx")
    assert [node.op_type for node in result.graph.node] == [function.name for function in result.functions]
    assert_accurate(operator, run_stock(result, inputs), expected_outputs(operator, inputs))
