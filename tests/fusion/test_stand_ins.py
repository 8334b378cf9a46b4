"""Sites with a part in a Loop, in an If or in quantised weights."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from mhc_graph_ops.fusion import fuse_model
from mhc_graph_ops.fusion.stand_ins import quantised
from mhc_graph_ops.io import load
from support.fusing import assert_same_function, fused, normal, operator_counts, reasons, site_counts
from support.written_sites import LINES, D, N, written_site

X = {"x": normal(2, 3, N, D)}
ITERATION = """a = ReduceSum (m, last)  b = Add (a, eps)  c = Div (m, b)
    d = ReduceSum (c, second_last)  e = Add (d, eps)  next = Div (c, e)"""


def looped(count="count", body=ITERATION, go_on="Identity (go)"):
    """The site, with its iterations after the first in a Loop."""
    loop = f"""Loop ({count}, , first) <body = step (int64 i, bool go, float[?,?,?,?] m)
        => (bool go_on, float[?,?,?,?] next) {{ go_on = {go_on}  {body} }}>"""
    return dict.fromkeys(["row_sums", "row_divisor", "second", "column_sums", "column_divisor"]) | {"mix": loop}


def control_flow(model):
    nodes = [node for node in model.graph.node if node.op_type in ("If", "Loop")]
    return [(node.output, [inner.op_type for a in node.attribute for inner in a.g.node]) for node in nodes]


@pytest.mark.parametrize("count", [0, 1, 19])
def test_a_loop_with_a_constant_count_fuses(count):
    model = written_site(looped(), {"count": count})
    result, _ = fused(model)
    (node,) = (node for node in result.graph.node if node.op_type == "MhcPreSinkhorn")
    assert onnx.helper.get_node_attr_value(node, "num_iters") == count + 1
    assert not {"Loop", "Softmax", "Div", "Constant"} & set(operator_counts(result))
    assert_same_function(model, result, X)


@pytest.mark.parametrize(("flag", "node"), [(True, "MhcPreSinkhorn"), (False, "MhcPre")])
def test_an_if_with_a_constant_condition_is_read_as_its_branch(flag, node):
    branches = """then_branch = ours () => (float[?,?,?,?] p) { p = Softmax (square) },
        else_branch = other () => (float[?,?,?,?] q) { q = Softmax <axis = 2> (square) }"""
    model = written_site({"rows": f"If (flag) <{branches}>"}, {"flag": flag})
    result, _ = fused(model)
    assert operator_counts(result)[node] == 1
    assert control_flow(result) == ([] if flag else control_flow(model))
    assert_same_function(model, result, X)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        (looped(body=ITERATION.replace("Add (d, eps)", "Identity (d)")), "Div -> next: Only the mixing step"),
        (looped(go_on="Identity (stop)"), "constant count"),
    ],
    ids=["not ours", "an early end"],
)
def test_a_loop_that_does_not_fuse_stays_a_loop(changes, reason):
    model = written_site(changes, {"count": 5, "stop": False})
    result, findings = fused(model)
    assert reason in reasons(findings)
    assert control_flow(result) == control_flow(model)
    assert operator_counts(result)["Div"] == 3
    assert_same_function(model, result, X)


def test_a_count_from_the_caller_still_decides():
    model = written_site(looped("given"), inputs=", int64 given")
    result, findings = fused(model)
    assert "give it a constant count" in reasons(findings)
    assert [finding.op_type for finding in findings if finding.verdict == "left"] == ["MhcPreSinkhorn", "MhcPost"]
    assert control_flow(result) == control_flow(model)
    for count in (0, 3):
        assert_same_function(model, result, X | {"given": np.array(count)})


def test_a_loop_whose_result_is_an_output_keeps_its_name():
    model = written_site(looped(), {"count": 2}, outputs=f", float[b,s,{N},{N}] mix")
    result, _ = fused(model)
    assert (site_counts(result), result.graph.output) == ((1, 1), model.graph.output)
    assert_same_function(model, result, X)


def test_a_huge_count_is_not_unrolled():
    findings = fuse_model(load(written_site(looped(), {"count": 10**15})))
    assert "Loop" in reasons(findings)


CODES = np.random.default_rng(0).integers(-100, 100, (N * D, 24), np.int8)
STEPS = np.linspace(0.001, 0.004, 24)


@pytest.mark.parametrize(
    ("weight", "constants"),
    [
        ("DequantizeLinear (codes, step)", {"step": 0.003}),
        ("DequantizeLinear <axis = 1> (codes, step, zero)", {"step": STEPS, "zero": np.arange(24, dtype=np.int8)}),
        ("QuantizeLinear (phi, step, zero)  w = DequantizeLinear (q, step, zero)", {"step": 0.05, "zero": np.int8(3)}),
    ],
    ids=["per tensor", "per column", "quantised in the graph"],
)
def test_quantised_weights_are_folded(weight, constants):
    first = "q" if weight.startswith("Quantize") else "w"
    model = written_site(
        {"rms": f"Sqrt (padded)  {first} = {weight}", "projected": "MatMul (packed, w)"}, constants | {"codes": CODES}
    )
    result, _ = fused(model)
    assert set(operator_counts(result)) == {"MhcPreSinkhorn", "Reshape", "Transpose", "Sin", "MhcPost"}
    assert_same_function(model, result, X)


DEQUANTISED = {"rms": "Sqrt (padded)  w = DequantizeLinear (codes, step, zero)", "projected": "MatMul (packed, w)"}
QUANTISED_PARTS = {"codes": CODES, "step": 0.003, "zero": np.int8(2)}


@pytest.mark.parametrize(
    ("name", "declared", "given"),
    [("codes", f"int8[{N * D},24]", -CODES), ("step", "float", np.float32(0.001)), ("zero", "int8", np.int8(40))],
)
def test_a_quantised_weight_that_the_caller_may_override_is_not_folded(name, declared, given):
    model = written_site(DEQUANTISED, QUANTISED_PARTS, inputs=f", {declared} {name}")
    result, findings = fused(model)
    assert "quantised parts are not constant" in reasons(findings)
    assert_same_function(model, result, X | {name: np.asarray(given)})


def test_a_site_that_is_left_alone_keeps_no_trace_of_its_stand_ins():
    foreign = {"read_sigmoid": "Softplus (z_read)", "y": "Max (written, mixed)"}
    model = load(written_site(DEQUANTISED | looped() | foreign, QUANTISED_PARTS | {"count": 3}))
    before = ir.to_proto(model)
    assert [finding.verdict for finding in fuse_model(model)] == ["left", "left"]
    assert ir.to_proto(model) == before


def test_quantised_weights_outside_a_site_stay_quantised_and_are_not_read(monkeypatch):
    read = []
    monkeypatch.setattr(quantised, "_evaluate", lambda node, _: read.append(node))
    sublayer = {
        "h_out": "MatMul (hidden, w)",
        "h_in": f"{LINES['h_in']}  hidden = Sin (h_in)  w = DequantizeLinear (codes, step)",
    }
    model = written_site(sublayer, {"codes": CODES[:D, :D], "step": 0.01})
    result, _ = fused(model)
    assert site_counts(result) == (1, 1)
    kept = {node.output[0]: (node.op_type, node.input) for node in result.graph.node}
    assert (kept["w"], kept["h_out"]) == (("DequantizeLinear", ["codes", "step"]), ("MatMul", ["hidden", "w"]))
    assert not operator_counts(result)["Constant"]
    assert not read


def test_quantised_activations_are_refused_by_name():
    rounded = "Reshape (x, packed_shape)  q = QuantizeLinear (packed, step)  rounded = DequantizeLinear (q, step)"
    model = written_site({"packed": rounded, "projected": "MatMul (rounded, phi)"}, {"step": 0.05})
    result, findings = fused(model)
    assert "quantised activations" in reasons(findings)
    assert_same_function(model, result, X)
