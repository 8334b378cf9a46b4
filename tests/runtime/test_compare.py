import pathlib
import sys
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from mhc_graph_ops.compare import plot, rule
from mhc_graph_ops.compare.differences import summarise
from mhc_graph_ops.passes.functions import attach_functions
from mhc_onnx import MhcError, Session, compare
from support.cli import mhc_onnx_command
from support.operators import BFLOAT16, STREAM_DTYPES, case_id, chain_model, parse_model

SITES = 16  # eight layers
FLOAT32, FLOAT16, _ = STREAM_DTYPES


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def changed(model, weight, index=(5, 7), by=0.5):
    """The model with one number of one weight changed."""
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == weight)
    array = numpy_helper.to_array(tensor).copy()
    array[index] += by
    tensor.CopyFrom(numpy_helper.from_array(array, weight))
    return model


def unfused(model):
    """Standard operators in place of our nodes, with the same value names around them."""
    model = ir.from_proto(model)
    attach_functions(model)
    ir.passes.common.InlinePass()(model)
    return ir.to_proto(model)


def blame(report):
    return report.divergence and (report.divergence.index, report.divergence.cause)


@pytest.mark.parametrize("dtype", STREAM_DTYPES, ids=case_id)
def test_a_model_agrees_with_itself(dtype):
    report = compare(chain_model(3, dtype), chain_model(3, dtype))
    assert (report.passed, report.divergence, report.outputs[0].max_error) == (True, None, 0)
    assert [(site.name, site.y) for site in report.sites] == [(f"site{i}.pre", 0) for i in range(3)]


@pytest.mark.parametrize("types", [(FLOAT32, BFLOAT16), (FLOAT16, FLOAT32), (BFLOAT16, FLOAT16)], ids=str)
def test_rounding_alone_passes_and_blames_no_site(types):
    report = compare(*(chain_model(SITES, dtype) for dtype in types))
    assert (report.passed, report.divergence, report.sites[0].x < 1e-3) == (True, None, True)
    assert report.outputs[0].max_error > 0


@pytest.mark.parametrize("types", [(FLOAT32, FLOAT32), (BFLOAT16, BFLOAT16), (FLOAT32, BFLOAT16)], ids=str)
@pytest.mark.parametrize(
    ("site", "weight", "index"), [(0, "phi", (1, 7)), (9, "phi", (20, 100)), (4, "alpha", 1), (15, "bias", 11)]
)
def test_one_changed_weight_is_traced_to_its_site(types, site, weight, index):
    other = changed(chain_model(SITES, types[1]), f"site{site}.{weight}", index, by=0.02)
    first = compare(chain_model(SITES, types[0]), other).divergence
    assert (first.index, first.name, first.cause) == (site, f"site{site}.pre", "site")
    assert f"its {weight} differs" in first.explanation


def test_a_changed_attribute_is_named():
    other = chain_model(4)
    next(attribute for attribute in other.graph.node[10].attribute if attribute.name == "num_iters").i = 1
    report = compare(chain_model(4), other)
    assert (report.passed, blame(report)) == (False, (2, "site"))
    assert "its num_iters differs" in report.divergence.explanation
    assert "out of tolerance" in report.outputs[0].problem


def test_weights_that_were_rounded_on_loading_are_no_change():
    other = chain_model(4, BFLOAT16)
    for tensor in (tensor for tensor in other.graph.initializer if tensor.name.endswith("phi")):
        tensor.raw_data = numpy_helper.to_array(tensor).astype(BFLOAT16).astype(np.float32).tobytes()
    assert compare(chain_model(4), other).divergence is None


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=case_id)
def test_a_changed_sublayer_is_told_from_its_site(dtype):
    assert blame(compare(chain_model(8, dtype), changed(chain_model(8, dtype), "site5.w"))) == (5, "sublayer")


def test_a_cause_before_the_first_site():
    other = chain_model(3)
    for node in other.graph.node[:5]:
        node.input[0] = "negated" if node.input[0] == "x" else node.input[0]
    other.graph.node.append(onnx.helper.make_node("Neg", ["x"], ["negated"]))
    assert blame(compare(chain_model(3), other)) == (0, "before")


def test_fused_models_are_matched_whatever_their_value_names():
    other = changed(chain_model(4), "site2.phi")
    for node in other.graph.node:
        for names in (node.input, node.output):
            names[:] = [{"site0.y": "site1.y", "site1.y": "site0.y"}.get(name, name) for name in names]
    assert blame(compare(chain_model(4), other)) == (2, "site")


@pytest.mark.parametrize("order", [1, -1], ids=["fused first", "unfused first"])
@pytest.mark.parametrize(("weight", "expected"), [(None, None), ("phi", (2, "site")), ("w", (2, "sublayer"))])
def test_a_fused_model_beside_its_original(order, weight, expected):
    original = unfused(changed(chain_model(4), f"site2.{weight}") if weight else chain_model(4))
    report = compare(*[chain_model(4), original][::order])
    assert (report.passed, len(report.sites), blame(report)) == (expected is None, 4, expected)


def test_a_nan_on_one_side_fails_and_is_traced():
    report = compare(chain_model(4), changed(chain_model(4), "site1.bias", 5, np.nan), atol=1e9)
    assert (report.passed, blame(report)) == (False, (1, "site"))
    assert "NaN or infinite on one side only" in report.outputs[0].problem


def constant(*values, name="y", kind="float"):
    tensor = f"{kind}[{len(values)}] {{{', '.join(map(str, values))}}}"
    return parse_model(f"g () => ({kind}[?] {name}) {{ {name} = Constant <value = {tensor}> () }}")


@pytest.mark.parametrize(
    ("a", "b", "options", "passed"),
    [
        ((1000, 0), (1000, 0.01), {}, True),
        ((1000, 0), (1000, 0.2), {}, False),
        ((1e-9, 0), (1e-9, 1e-10), {}, False),
        ((-3.4028235e38, 1), (-3.4028235e38, 2), {}, False),
        ((1000, 0), (1001, 0.05), {"atol": 0.1, "rtol": 0.01}, True),
        ((1000, 0), (1001, 0.05), {"atol": 0.1}, False),
        ((1000, 0), (1001, 0.05), {"rtol": 0.01}, False),
        ((1, "nan"), (1, "nan"), {}, False),
        ((1, "inf"), (1, "inf"), {}, False),
        ((1, "-inf"), (1, "-inf"), {}, True),
        (("-inf",), ("-inf",), {}, False),
        ((1, "inf"), (1, "-inf"), {}, False),
        (("nan",), ("nan",), {}, False),
        ((1, 1), (1,), {}, False),
    ],
)
def test_the_verdict(a, b, options, passed):
    assert compare(constant(*a), constant(*b), **options).passed == passed


def test_one_huge_token_does_not_hide_errors_in_the_others(tmp_path):
    model = parse_model("main (float16[16,8] x) => (float16[16,8] y) { y = Identity (x) }")
    x = np.ones((16, 8), np.float16)
    x[0, 0] = 1000
    np.savez(tmp_path / "inputs.npz", x=x)
    for token, passed in ((0, True), (1, False)):
        y = x.copy()
        y[token, 0] += 1
        np.savez(tmp_path / "outputs.npz", y=y)
        assert compare(model, against=tmp_path / "outputs.npz", inputs=tmp_path / "inputs.npz").passed == passed


def test_the_cpus_own_test_data_is_not_taken_for_an_npus(tmp_path):
    model, x = parse_model("main (float[2] x) => (float[2] y) { y = Identity (x) }"), np.ones(2, np.float32)
    (tmp_path / "expected").mkdir()
    x.tofile(tmp_path / "expected" / "y.bin")
    assert compare(model, against=tmp_path / "expected", inputs={"x": x}).passed
    assert not compare(model, against=tmp_path, inputs={"x": x}).passed


@pytest.mark.parametrize("gates", [slice(0, 4), slice(4, 8)], ids=["read", "write"])
def test_nearly_shut_gates_and_faint_streams_are_no_fault(gates):
    """Trained models have both. onnxruntime's Sigmoid is far off there, for its size."""
    model = changed(chain_model(1), "site0.bias", gates, -10)
    changed(model, "site0.bias", [8, 13, 18, 23], 30)
    x = np.random.default_rng(0).standard_normal((1, 8, 4, 32)).astype(np.float32)
    x[:, :, 1] *= 1e-6
    assert compare(model, unfused(model), inputs={"x": x}).passed


def test_small_probabilities_agree_with_their_exact_values():
    model = parse_model("g (float[4,64] x) => (float[4,64] y) { y = Sigmoid (x) }")
    x = np.random.default_rng(0).uniform(-10, -8, (4, 64)).astype(np.float32)
    exact = 1 / (1 + np.exp(-x.astype(np.float64)))
    assert [compare(model, against={"y": exact * by}, inputs={"x": x}).passed for by in (1, 1.05)] == [True, False]


def test_a_weight_that_is_only_stored_in_16_bits_does_not_widen_the_tolerance():
    def model(factor):
        return parse_model(f"""g (int64[16] ids) => (float[16] y) <bfloat16[2] table = {{16256, 16384}}> {{
            rows = Gather (table, ids) wide = Cast <to = 1> (rows)
            factor = Constant <value_float = {factor}> () y = Mul (wide, factor) }}""")

    report = compare(model(1.0), model(1.001))
    assert (report.precision, report.passed) == ("float32", False)


def test_a_model_that_lost_its_cache_fails():
    header = "g (int64[B,S] input_ids{}) => (int64[B,?] present_ids)"
    keeps = parse_model(
        header.format(", int64[B,P] past_ids") + "{ present_ids = Concat <axis = 1> (past_ids, input_ids) }"
    )
    report = compare(keeps, parse_model(header.format("") + "{ present_ids = Identity (input_ids) }"))
    assert (report.passed, report.step) == (False, "decoding one token")


def test_a_recurrent_state_is_tried_after_the_first_step():
    def model(update):
        return parse_model(
            f"g (float[4] x, float[4] past_state) => (float[4] present_state) {{ present_state = {update} }}"
        )

    reports = [
        compare(model("Add (x, past_state)"), model(update)) for update in ("Add (past_state, x)", "Identity (x)")
    ]
    assert [(report.passed, report.steps[-1]) for report in reports] == [
        (True, "the next step"),
        (False, "the next step"),
    ]


def test_a_model_of_fixed_shapes_sets_the_inputs():
    fixed = parse_model("g (float[3,2] x) => (float[3,2] y) { y = Neg (x) }")
    report = compare(parse_model("g (float[n,2] x) => (float[n,2] y) { y = Neg (x) }"), fixed)
    assert (report.passed, report.axes) == (True, {"n": 3})


def test_names_that_two_exports_share_by_chance_are_not_taken_for_sites():
    other = unfused(chain_model(2))
    for node in other.graph.node:
        for names in (node.input, node.output):
            names[:] = ["between" if name == "site0.y" else name for name in names]
    other.graph.node.append(onnx.helper.make_node("Neg", ["x"], ["site0.y"]))
    report = compare(chain_model(2), other)
    assert (report.passed, report.sites) == (True, [])


def test_a_large_output_is_judged_in_little_memory():
    expected = np.random.default_rng(0).standard_normal((32, 200_000), np.float32)
    actual = expected.copy()
    actual[7, -1] += 1
    tracemalloc.start()
    errors = rule.token_errors(actual, expected)
    summary = summarise("y", expected, actual)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (errors.nonzero()[0].tolist(), summary.max_error) == ([7], pytest.approx(1))
    assert peak < expected.nbytes / 2


@pytest.mark.parametrize(
    ("signature", "right", "wrong"),
    [
        (
            "(int64[1,8] attention_mask) => (int64[1,1] y)",
            "y = ArgMax <axis = 1, select_last_index = 1> (attention_mask)",
            "y = ArgMax <axis = 1> (attention_mask)",
        ),
        (
            "(float[1,8] attention_mask) => (int64[1,1] y)",
            "y = ArgMax <axis = 1, select_last_index = 1> (attention_mask)",
            "y = ArgMax <axis = 1> (attention_mask)",
        ),
        (
            "(float[8,64] x) => (int64[8,9] y) <int64[1] k = {9}>",
            "best, y = TopK (x, k)",
            "best, y = TopK <sorted = 0> (x, k)",
        ),
        (
            "(float[4] x) => (seq(float[4]) y, float[4] side)",
            "side = Abs (x) y = SequenceConstruct (x, side)",
            "side = Abs (x) y = SequenceConstruct (side, x)",
        ),
        (
            "(float[4] x) => (string[4] y, float[4] side)",
            "side = Abs (x) y = Cast <to = 8> (x)",
            "side = Abs (x) other = Neg (x) y = Cast <to = 8> (other)",
        ),
        (
            "(float[2,2] masked_image) => (float[2,2] y)",
            "y = Identity (masked_image)",
            "y = Transpose (masked_image)",
        ),
        (
            "(int64[2] position, float[2] past_x) => (float[2] present_x)",
            "at = Cast <to = 1> (position) present_x = Add (past_x, at)",
            "at = Constant <value_floats = [0.0, 1.0]> () present_x = Add (past_x, at)",
        ),
    ],
    ids=["integer ties", "exact ties", "order", "sequence", "text", "not a mask", "later positions"],
)
def test_faults_that_are_easy_to_overlook(signature, right, wrong):
    models = [parse_model(f"g {signature} {{ {body} }}") for body in (right, wrong)]
    assert [compare(models[0], other).passed for other in models] == [True, False]


def test_a_single_saved_token_may_have_taken_the_runner_up_on_a_near_tie():
    model = parse_model("""g (float16[1,3] scores, float16[3,32] experts) => (float16[1,1,32] y) <int64[1] k = {1}> {
        best, chosen = TopK (scores, k)
        y = Gather (experts, chosen)
    }""")
    experts = np.random.default_rng(0).standard_normal((3, 32)).astype(np.float16)
    inputs = {"scores": np.array([[1.001, 1, 0.2]], np.float16), "experts": experts}
    reports = [compare(model, against={"y": row[None, None]}, inputs=inputs) for row in experts]
    assert [(report.passed, report.near_ties) for report in reports] == [(True, 0), (True, 1), (False, 0)]


def test_a_model_of_an_old_opset_gets_a_verdict():
    header = '<ir_version: 4, opset_import: ["": 8]> g (float[4,32] x) => (float[4,32] y)'
    models = [onnx.parser.parse_model(f"{header} {{ t = Tanh (x) y = {last} (t) }}") for last in ("Identity", "Tanh")]
    assert not compare(*models).passed


def test_integers_must_be_equal():
    assert not compare(constant(100000, kind="int64"), constant(100001, kind="int64")).passed


def test_sole_outputs_are_paired_whatever_their_names():
    assert [compare(constant(1), constant(value, name="z")).passed for value in (1, 2)] == [True, False]


def test_a_side_output_that_agrees_does_not_stand_in_for_the_main_one():
    def model(main, operator):
        return parse_model(
            f"g (float[2] x) => (float[2] {main}, float[2] side) {{ {main} = {operator} (x) side = Abs (x) }}"
        )

    report = compare(model("logits", "Neg"), model("output_0", "Exp"))
    assert (report.passed, report.missing) == (False, ["logits"])
    only_side = parse_model("g (float[2] x) => (float[2] side) { side = Abs (x) }")
    assert compare(only_side, model("logits", "Neg")).passed


def test_the_verdict_does_not_depend_on_value_info():
    wide = parse_model("g (float[2,8] x) => (float[2,8] y) { y = Tanh (x) }")
    narrow = parse_model(
        "g (float[2,8] x) => (float[2,8] y) { h = Cast <to = 16> (x) t = Tanh (h) y = Cast <to = 1> (t) }"
    )
    assert [compare(wide, other).passed for other in (narrow, onnx.shape_inference.infer_shapes(narrow))] == [True] * 2


def test_it_fails_when_nothing_was_compared():
    onnx.save(constant(1), "a.onnx")
    onnx.save(parse_model("g () => (float u, float v) { u = Constant <value_float = 1.0> () v = Neg (u) }"), "b.onnx")
    pathlib.Path("empty").mkdir()
    for args in (["b.onnx"], ["--against", "empty"]):
        result = mhc_onnx_command("compare", "a.onnx", *args)
        assert (result.status, result.out.splitlines()[-1]) == (1, "FAILED: nothing was compared.")
    assert not compare(chain_model(), chain_model(), input_shapes={"x": (1, 0, 4, 32)}).passed


def test_the_command_names_the_site_and_plots_it():
    pytest.importorskip("matplotlib")
    onnx.save(chain_model(SITES), "甲 a.onnx")
    onnx.save(changed(chain_model(SITES), "site9.phi"), "b.onnx")
    result = mhc_onnx_command("compare", "甲 a.onnx", "b.onnx", "--input-shapes", "x:[2,5,4,32]", "--plot", "图.png")
    assert result.status == 1
    assert "The runs part at site 9 (site9.pre). The site itself is the cause" in result.out
    assert "batch=2, sequence=5" in result.out
    assert pathlib.Path("图.png").read_bytes().startswith(b"\x89PNG")
    assert mhc_onnx_command("compare", "甲 a.onnx", "b.onnx", "--json").json()["divergence"]["index"] == 9
    assert mhc_onnx_command("compare", "甲 a.onnx", "b.onnx", "--atol", 100).status == 0

    report = compare("甲 a.onnx", "b.onnx")
    axes = plot.draw(report).axes[0]
    assert "site 9" in axes.get_title()
    assert list(axes.lines[0].get_ydata()) == [site.y for site in report.sites]


def test_plotting_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "mhc-onnx[plot]" in mhc_onnx_command("compare", "a.onnx", "b.onnx", "--plot", "depth.png").err


@pytest.fixture
def npu_result():
    """A bfloat16 model with two outputs, its input, and the outputs that a right NPU would give."""
    model = chain_model(2, BFLOAT16)
    model.graph.output.append(onnx.helper.make_tensor_value_info("site0.h_post", 1, None))
    onnx.save(model, "model.onnx")
    x = np.random.default_rng(1).standard_normal((1, 3, 4, 32)).astype(BFLOAT16)
    np.save("x.npy", x)
    pathlib.Path("result/2026_01_02-03_04_05").mkdir(parents=True)
    return Session(model).run(None, {"x": x})


def against(path="result"):
    return mhc_onnx_command("compare", "model.onnx", "--against", path, "--inputs", "x.npy", "--json")


@pytest.mark.parametrize("suffix", ["bin", "npy"])
def test_outputs_as_ais_bench_writes_them(npu_result, suffix):
    def write(arrays):
        for index, array in enumerate(arrays):
            file = f"result/2026_01_02-03_04_05/x_{index}.{suffix}"
            bits = array.view(np.uint16) if array.dtype == BFLOAT16 else array
            bits.tofile(file) if suffix == "bin" else np.save(file, bits)

    write(npu_result)
    assert [(output["name"], output["max_error"]) for output in against().json()["outputs"]] == [
        ("y", 0),
        ("site0.h_post", 0),
    ]
    assert against().status == 0
    npu_result[0][0, 1, 2, 3] = np.nan
    write(npu_result)
    assert against().status == 1


@pytest.mark.parametrize("saved", ["out", "out.npz"])
def test_outputs_that_run_saved(npu_result, saved):
    mhc_onnx_command("run", "model.onnx", "--inputs", "x.npy", "-o", saved)
    assert (against(saved).status, against(saved).json()["skipped"]) == (0, [])
    mhc_onnx_command("run", "model.onnx", "--input-shapes", "x:[1,3,4,32]", "-o", saved)
    assert against(saved).status == 1


@pytest.mark.parametrize("newer", ["x_0.bin", "2026_01_02-03_04_05/x_0.bin"])
def test_an_older_file_does_not_stand_in_for_the_npus(npu_result, newer):
    mhc_onnx_command("run", "model.onnx", "--inputs", "x.npy", "-o", "result")
    assert against().json()["files"] == {"y": "result/y.npy", "site0.h_post": "result/site0.h_post.npy"}
    np.zeros_like(npu_result[0]).tofile(f"result/{newer}")
    assert (against().status, "could hold the output 'y'" in against().err) == (2, True)


def test_saved_outputs_that_are_partial_short_or_ambiguous(npu_result):
    npu_result[0].tofile("result/y.bin")
    assert (against().status, against().json()["skipped"]) == (1, ["site0.h_post"])
    npu_result[0][:, :2].tofile("result/y.bin")
    assert "holds 512 bytes, but bfloat16[1,3,4,32] takes 768" in against().err
    np.save("result/y.npy", npu_result[0])
    assert "could hold the output 'y'" in against().err
    assert "does not exist" in against("nowhere").err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "either a second model or"),
        ({"b": chain_model(), "against": "."}, "and not both"),
        ({"b": chain_model(), "atol": -1}, "atol is -1"),
        ({"b": chain_model(), "rtol": np.nan}, "rtol is nan"),
        ({"b": constant(1)}, "share no input"),
        ({"b": chain_model(width=8)}, "it must be"),
    ],
)
def test_bad_usage_is_refused(arguments, expected):
    with pytest.raises(MhcError, match=expected):
        compare(chain_model(), **arguments)
