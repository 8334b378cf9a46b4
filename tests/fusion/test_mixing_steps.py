"""Sites whose norm, projection, gates and read are ours, and whose mixing step is not."""

import re

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import mhc_onnx
import mhc_onnx.ascend
from support.fusing import assert_same_function, fused, normal, operator_counts, reasons, run_plain
from support.written_sites import D, N, written_site

X = normal(2, 3, N, D)
NO_SINKHORN = dict.fromkeys(["rows", "start", "sums", "divisor", "first", "row_sums", "row_divisor", "second"])
NO_SINKHORN |= dict.fromkeys(["column_sums", "column_divisor", "mix"])
FROM_EXP = "sum0 = ReduceSum (powers, last)  guarded = Add (sum0, eps)  start = Div (powers, guarded)"
NO_READ_EPSILON = {"read": "Identity (read_sigmoid)"}


def exp_start(shift=None):
    """exp, less the maximum over the axes in the constant `shift`, and then four divisions by sum + eps."""
    if shift is None:
        return {"rows": f"Identity (square)  powers = Exp (rows)  {FROM_EXP}", "start": None}
    steps = f"ReduceMax (square, {shift})  shifted = Sub (square, rows)  powers = Exp (shifted)"
    return {"rows": f"{steps}  {FROM_EXP}", "start": None}


def projection_to(count):
    rng = np.random.default_rng(1)
    phi = rng.normal(size=(N * D, 2 * N + count)) / 5
    return {"phi": phi, "bias": rng.normal(size=2 * N + count), "sizes": [N, N, count]}


CLAMPED = {"square": "Reshape (z_mix, square_shape)  clamped = Clip (square, low, high)", "rows": "Softmax (clamped)"}
LIMITS = {"low": -1.0, "high": 1.0, "both": [-2, -1]}
OVER_FIVE_MATRICES = NO_SINKHORN | {
    "square": "Softmax (z_mix)  flat_mix = MatMul (square, matrices)  mix = Reshape (flat_mix, square_shape)"
}
# The changes to the site, further constants, and what the report must say of the mixing step.
MIXING_STEPS = {
    "clamped logits": (CLAMPED, LIMITS, "Clip clamps"),
    "exp less the maximum": (exp_start("last") | NO_READ_EPSILON, {}, "starts Sinkhorn from exp"),
    "no epsilon on the read gate": (NO_READ_EPSILON, {}, "adds 0 to the read gate"),
    "one softmax": (NO_SINKHORN | {"mix": "Softmax (square)"}, {}, "This Softmax begins a mixing step"),
    "tanh": (NO_SINKHORN | {"mix": "Tanh (square)"}, {}, "This Tanh begins a mixing step"),
    "sigmoids": (NO_SINKHORN | {"mix": "Sigmoid (square)"}, {}, "This Sigmoid begins a mixing step"),
    "fewer logits": (OVER_FIVE_MATRICES, projection_to(5) | {"matrices": normal(5, 16)}, "Softmax begins"),
    "the logits themselves": (NO_SINKHORN | {"mix": "Identity (square)"}, {}, ""),
}


def assert_unchanged(model, result):
    for scale in (1, 1e-5, 1e4):
        assert_same_function(model, result, {"x": X * np.float32(scale)})


@pytest.mark.parametrize("name", MIXING_STEPS)
def test_all_but_the_mixing_step_fuses(name):
    changes, constants, reason = MIXING_STEPS[name]
    model = written_site(changes, constants)
    result, findings = fused(model)
    counts = operator_counts(result)
    assert (counts["MhcPre"], counts["MhcPost"], counts["Sqrt"]) == (1, 1, 0)
    assert reason in " ".join(finding.reason for finding in findings)
    assert_unchanged(model, result)
    again, later_findings = fused(result)
    assert (again, later_findings) == (result, [])


def test_a_site_that_does_not_mix_gets_mhc_pre():
    changes = NO_SINKHORN | {"square": None, "mixed": None, "y": "Add (written, x)"}
    changes |= {
        "z_read, z_write, z_mix": None,
        "z": "Add (normed, bias)  z_read, z_write = Split <axis = -1> (z, sizes)",
    }
    model = written_site(changes, projection_to(0) | {"sizes": [N, N]})
    result, findings = fused(model)
    assert [(finding.op_type, finding.verdict) for finding in findings] == [("MhcPre", "fused")]
    assert not {"MatMul", "Sigmoid", "Sqrt"} & set(operator_counts(result))
    assert_unchanged(model, result)


SOFTMAX_MIX = NO_SINKHORN | {"mix": "Softmax (square)"}
PER_STREAM_NORM = {
    "packed": "Mul (x, x)",
    "squares": "Identity (packed)",
    "projected": "Div (x, rms)  flat = Reshape (projected, packed_shape)",
    "normed": "MatMul (flat, phi)",
}
# The changes to the site, further constants, the value whose node is blamed, and the reason.
NOT_OURS = {
    "softmax read gates": ({"read_sigmoid": "Softmax (z_read)"}, {}, "read_sigmoid", "sigmoids in the fused nodes"),
    "softmax write gates": ({"write_sigmoid": "Softmax (z_write)"}, {}, "write_sigmoid", "sigmoids in the fused nodes"),
    "exp read gates": ({"read_sigmoid": "Exp (z_read)"}, {}, "read_sigmoid", "sigmoids in the fused nodes"),
    "exp write gates": ({"write_sigmoid": "Exp (z_write)"}, {}, "write_sigmoid", "sigmoids in the fused nodes"),
    "squared write gates": ({"write": "Pow (write_sigmoid, two)"}, {}, "write", "sigmoids in the fused nodes"),
    "a mean magnitude": ({"squares": "Abs (packed)"}, {}, "mean", "not their squares"),
    "softplus write gates": ({"write_sigmoid": "Softplus (z_write)"}, {}, "write_sigmoid", "not part of mHC"),
    "a clamped read gate": ({"read": "Clip (read_sigmoid, low, high)"}, LIMITS, "read", "clamps"),
    "a norm per stream": (PER_STREAM_NORM, {}, "", "more than one norm"),
    "no norm": ({"normed": "Identity (projected)"}, {}, "", "divided by their RMS"),
    "uneven read epsilons": ({"read": "Add (read_sigmoid, steps)"}, {"steps": [0.0, 0.1, 0.2, 0.3]}, "", "read gate"),
    "a negative read epsilon": ({"read": "Add (read_sigmoid, low)"}, LIMITS, "", "read gate"),
}


@pytest.mark.parametrize("mixing", [{}, SOFTMAX_MIX, CLAMPED], ids=["sinkhorn", "softmax", "clamped"])
@pytest.mark.parametrize("name", NOT_OURS)
def test_a_site_with_another_heavy_part_is_left_for_that_reason(name, mixing):
    changes, constants, blamed, reason = NOT_OURS[name]
    model = written_site(mixing | changes, LIMITS | constants)
    result, findings = fused(model)
    assert [op_type for op_type in operator_counts(result) if op_type.startswith("Mhc")] == ["MhcPost"]
    (left,) = (finding for finding in findings if finding.verdict == "left")
    assert left.node.endswith(blamed)
    assert reason in left.reason
    assert_unchanged(model, result)


def test_more_mixing_logits_than_the_node_has_are_named():
    model = written_site(OVER_FIVE_MATRICES, projection_to(24) | {"matrices": normal(24, 16)})
    assert "projects 24 logits for its mixing step, where the fused nodes project 16" in reasons(fused(model)[1])


# We do not fold ReduceLogSumExp, so the second is a chain to us.
CONSTANT_CHAIN = """ReduceLogSumExp (matrix, last)  a = Sub (matrix, rows)  b = Softmax <axis = 0> (a)
    c = ReduceSum (b, last)  d = Div (b, c)  mix = Softmax <axis = 0> (d)"""


@pytest.mark.parametrize("mixing", [{"mix": "Identity (matrix)"}, {"rows": CONSTANT_CHAIN}], ids=["folded", "chain"])
def test_constant_gates_get_a_finding(mixing):
    matrix = np.full((N, N), 0.1) + 0.6 * np.eye(N)
    changes = NO_SINKHORN | mixing | {"square": None, "write": "Identity (gates)", "read": "Identity (gates)"}
    (finding,) = fused(written_site(changes, {"matrix": matrix, "gates": np.linspace(0.2, 1, N)}))[1]
    assert (finding.verdict, finding.node) == ("left", "MatMul -> mixed")
    assert "gates that are constants" in finding.reason


@pytest.mark.parametrize("shift", [None, "last", "both"])
def test_approximate_fuses_an_exp_start_whole_and_gives_its_error_on_sharp_logits(shift):
    model = written_site(exp_start(shift), LIMITS)
    result, findings = fused(model, approximate=True)
    (finding,) = (finding for finding in findings if finding.verdict == "approximated")
    assert finding.op_type == "MhcPreSinkhorn"
    assert_same_function(model, result, {"x": X}, tolerance=1e-3)
    # With the same weights times 8, the logits are sharp, and the two models must differ about as much as is claimed.
    claimed = float(re.search(r"changes h_res by up to ([\d.]+)", finding.reason)[1])
    phi = np.random.default_rng(0).normal(size=(N * D, 24)) * 8 / (N * D) ** 0.5
    sharp = written_site(exp_start(shift), LIMITS | {"phi": phi}, outputs=f", float[b,s,{N},{N}] mix")
    feeds = {"x": normal(1, 2000, N, D)}
    theirs, ours = (run_plain(each, feeds)[1] for each in (sharp, fused(sharp, approximate=True)[0]))
    assert claimed / 2 < np.abs(theirs - ours).max() < claimed * 2


@pytest.mark.parametrize(
    ("changes", "constants"),
    [
        (exp_start("last"), {"eps": 1e-2}),
        (exp_start("second_last"), {}),
        (exp_start("last") | {"row_divisor": "Identity (row_sums)"}, {}),
        (exp_start() | {"rows": f"Clip (square, low, high)  powers = Exp (rows)  {FROM_EXP}"}, LIMITS),
    ],
    ids=["a large epsilon", "less the maximum of each column", "one epsilon missing", "clamped"],
)
def test_approximate_does_not_stretch_to_other_exp_starts(changes, constants):
    model = written_site(changes, constants)
    result, findings = fused(model, approximate=True)
    assert operator_counts(result)["MhcPre"] == 1
    assert not any(finding.verdict == "approximated" for finding in findings)
    assert_unchanged(model, result)


def reduced_shapes(model):
    """The shape of each ReduceSum's result, as the model states it."""
    inferred = {value.name: value.type.tensor_type.shape.dim for value in model.graph.value_info}
    sums = [node.output[0] for node in model.graph.node if node.op_type == "ReduceSum"]
    return [[dim.dim_value or "tokens" for dim in inferred[name]] for name in sums]


def test_the_mixing_step_runs_with_the_tokens_last_even_after_onnxruntime_has_optimised_it(tmp_path):
    model = written_site(exp_start("last"))
    result, _ = fused(model)
    assert reduced_shapes(result) == [[N, 1, "tokens"], [1, N, "tokens"]] * 2
    options = ort.SessionOptions()
    options.register_custom_ops_library(mhc_onnx.get_library_path())
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    session = ort.InferenceSession(result.SerializeToString(), options)
    graph = onnx.load(tmp_path / "optimised.onnx").graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    assert [constants[node.input[1]].item() for node in graph.node if node.op_type == "ReduceSum"] == [1, 0, 1, 0]
    for x in (X, X[:1, :1]):
        np.testing.assert_allclose(session.run(None, {"x": x})[0], run_plain(model, {"x": x})[0], atol=1e-5)
    assert session.run(None, {"x": X[:, :0]})[0].shape == X[:, :0].shape


@pytest.mark.parametrize(
    ("changes", "constants", "outputs"),
    [
        ({}, {}, f", float[b,s,{N},{N}] first"),
        ({}, {}, f", float[b,s,{N},{N}] mix"),
        ({"row_divisor": "Add (row_sums, steps)"}, {"steps": [[0.1], [0.2], [0.3], [0.4]]}, ""),
        ({"column_sums": "ReduceSum (second, tokens)"}, {"tokens": [1]}, ""),
    ],
    ids=["an iterate is an output", "the result is an output", "a constant for each row", "a sum over tokens"],
)
def test_a_mixing_step_that_cannot_be_moved_keeps_its_meaning(changes, constants, outputs):
    model = written_site(exp_start("last") | changes, constants, outputs=outputs)
    result, _ = fused(model)
    assert operator_counts(result)["MhcPre"] == 1
    assert_unchanged(model, result)


def test_compare_and_the_ascend_check_take_such_a_site_like_any_other(tmp_path):
    model = written_site(CLAMPED, LIMITS)
    mhc_onnx.fuse(model, tmp_path / "fused.onnx")
    assert mhc_onnx.compare(model, tmp_path / "fused.onnx").passed
    report = mhc_onnx.ascend.check(tmp_path / "fused.onnx", soc="Ascend910B3")
    assert [node.op_type for node in report.nodes] == ["MhcPre", "MhcPost"]
