"""A file that we write is right in a user's own session, in which all of onnxruntime's optimisers are on.

Only onnxruntime 1.20 is known to misread a norm, so the form that is written is checked as well as the result.
"""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import mhc_onnx
from mhc_graph_ops.ops import schema
from support.operators import (
    OPERATORS,
    case_id,
    expected_outputs,
    feeds_for,
    one_node_model,
    parse_model,
    plain_session,
    random_inputs,
)

each_command = pytest.mark.parametrize("command", ["fuse", "lower"])


def norm_model(kind, guard, *, centred=False, exponent=2):
    centre = "middle = ReduceMean <axes = [-1]> (x)  c = Sub (x, middle)" if centred else "c = Neg (x)"
    text = f"""g ({kind}[1,2] x) => ({kind}[1,2] y)
        <{kind} power = {{{exponent}}}, {kind} eps = {{1e-12}},
         {kind}[2] gain = {{3, 3}}, {kind}[2] shift = {{1, 1}}> {{
        {centre}
        squares = Pow (c, power)
        mean = ReduceMean <axes = [-1]> (squares)
        guarded = Add ({guard})
        rms = Sqrt (guarded)
        normal = Div (c, rms)
        scaled = Mul (normal, gain)
        y = Add (scaled, shift)
    }}"""
    return parse_model(text, opset=17)


def operators_in(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@each_command
@pytest.mark.parametrize("operator", [operator for operator in OPERATORS if operator is not schema.POST], ids=case_id)
def test_our_definitions_keep_their_epsilon(command, operator, tmp_path):
    # At this scale, 1e-5 for the epsilon would change every logit several times over.
    inputs = random_inputs(operator, scale=1e-4)
    model = one_node_model(operator, inputs, norm_eps=1e-8)
    expected = expected_outputs(operator, inputs, norm_eps=1e-8)
    path = tmp_path / "out.onnx"
    getattr(mhc_onnx, command)(model, path)
    for session in (ort.InferenceSession(path), plain_session(onnx.load(path))):
        for got, wanted in zip(session.run(None, feeds_for(model, inputs)), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


@each_command
@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize(("kind", "guard"), [("float", "eps, mean"), ("double", "mean, eps")])
def test_a_norm_that_would_be_misread_keeps_its_epsilon(command, kind, guard, centred, tmp_path):
    path = tmp_path / "out.onnx"
    getattr(mhc_onnx, command)(norm_model(kind, guard, centred=centred), path)
    x = np.array([[1e-6, -1e-6]], np.float32 if kind == "float" else np.float64)
    (y,) = ort.InferenceSession(path).run(None, {"x": x})
    signs = np.array([[1, -1]] if centred else [[-1, 1]])
    np.testing.assert_allclose(y, 1 + 3 * signs / np.sqrt(2), rtol=1e-5)
    assert "Pow" not in operators_in(path)


@pytest.mark.parametrize(("guard", "exponent"), [("mean, eps", 2), ("eps, mean", 4)])
def test_other_powers_stay_as_they_are(guard, exponent, tmp_path):
    mhc_onnx.fuse(norm_model("float", guard, exponent=exponent), tmp_path / "out.onnx")
    assert "Pow" in operators_in(tmp_path / "out.onnx")
