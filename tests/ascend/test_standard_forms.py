"""No form that GE mishandles reaches the ATC copy: it is rewritten to the same values, or refused by name."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

from mhc_ascend.chips.names import find_chip
from mhc_ascend.passes import unrolling
from mhc_ascend.passes.findings import Findings
from mhc_ascend.passes.standard_forms import rewriting
from mhc_ascend.passes.standard_forms.ge_types import CheckGeTypesPass
from mhc_ascend.passes.standard_forms.table import MISHANDLED_FORMS
from mhc_ascend.prepare import Options, adapt, check, prepare
from mhc_onnx import MhcError, Session
from support.ascend import A2, every_node
from support.operators import BFLOAT16, parse_model
from support.standard_forms import CASES, LOOP_CASES, Case, X, ints, normal

BY_NAME = {case.name: case for case in CASES + LOOP_CASES}


def named(case):
    return case.name


def on_onnxruntime(model, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def copy_of(model, folder, **options):
    report = prepare(model, folder / "atc.onnx", A2, **options)
    assert report.passed, report.obstacles
    return onnx.load(folder / "atc.onnx")


def nodes_of(model, op_type):
    return [node for node in every_node(model.graph) if node.op_type == op_type]


def attributes(node):
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def assert_same_values(model, copy, feeds):
    if any(array.dtype == BFLOAT16 for array in feeds.values()):  # which plain onnxruntime cannot be given
        pairs = zip(Session(model).run(None, feeds), Session(copy).run(None, feeds), strict=True)
    else:
        pairs = zip(on_onnxruntime(model, feeds), on_onnxruntime(copy, feeds), strict=True)
    for expected, got in pairs:
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(got.astype(np.float64), expected.astype(np.float64), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("open_sizes", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("case", CASES, ids=named)
def test_a_rewrite_keeps_the_values(tmp_path, case, open_sizes):
    model = case.model(open_sizes)
    assert_same_values(model, copy_of(model, tmp_path), case.feeds)


# What GE needs of each node of a type, written down apart from the table.
TAKEN = {
    "ArgMax": lambda node: not attributes(node).get("select_last_index"),
    "ArgMin": lambda node: not attributes(node).get("select_last_index"),
    "Clip": lambda node: len(node.input) > 1,
    "Constant": lambda node: list(attributes(node)) == ["value"],
    "ConstantOfShape": lambda node: attributes(node)["value"].raw_data,
    "Conv": lambda node: "kernel_shape" in attributes(node),
    "DepthToSpace": lambda node: attributes(node)["blocksize"] > 1,
    "GatherND": lambda node: not attributes(node) and node.input[1] != "i",
    "GatherElements": lambda node: node.input[1] != "i",
    "Gemm": lambda node: attributes(node)["alpha"] == 1,
    "GlobalMaxPool": lambda node: node.input[0] != "x",
    "Hardmax": lambda node: attributes(node)["axis"] == -1,
    "IsInf": lambda node: not attributes(node),
    "LayerNormalization": lambda node: len(node.input) == 3,
    "LogSoftmax": lambda node: attributes(node)["axis"] == -1,
    "MatMul": lambda node: "v" not in node.input and list(node.input) != ["x", "x"],
    "Mod": lambda node: attributes(node)["fmod"] == 1,
    "Pad": lambda node: len(node.input) < 4,
    "ScatterND": lambda node: not attributes(node) and node.input[1] != "i",
    "ScatterElements": lambda node: node.input[1] != "i",
    "Shape": lambda node: not attributes(node),
    "SoftmaxCrossEntropyLoss": lambda node: attributes(node)["ignore_index"] < 0,
    "Split": lambda node: (len(node.input), len(node.output)) == (2, 2),
    "Transpose": lambda node: "perm" in attributes(node),
    "Expand": lambda node: node.input[1] != "s",
}
NEVER_TAKEN = "CastLike Dropout EyeLike Loop Mean OneHot PRelu ReduceL1 ReduceL2 ReduceSumSquare Scan Selu Sum"


@pytest.mark.parametrize("case", CASES + LOOP_CASES, ids=named)
def test_the_mishandled_form_is_gone(tmp_path, case):
    for node in every_node(copy_of(case.model(), tmp_path).graph):
        assert node.op_type not in NEVER_TAKEN.split()
        assert node.op_type not in TAKEN or TAKEN[node.op_type](node), node


@pytest.mark.parametrize("name", [name for name in BY_NAME if name.startswith(("gather", "scatter"))])
def test_no_negative_index_reaches_ge(tmp_path, name):
    case = BY_NAME[name]
    copy = copy_of(case.model(), tmp_path)
    (node,) = (node for node in copy.graph.node if node.op_type.endswith(("ND", "Elements")))
    copy.graph.output.add(name=node.input[1])
    assert case.feeds["i"].min() < 0 <= on_onnxruntime(copy, case.feeds)[-1].min()


@pytest.mark.parametrize(("op_type", "dtype"), [("RandomNormalLike", 10), ("RandomUniformLike", 10)])
def test_random_numbers_name_their_type(tmp_path, op_type, dtype):
    copy = copy_of(parse_model(f"g (float16[2] x) => (float16[2] y) {{ y = {op_type} (x) }}"), tmp_path)
    assert attributes(nodes_of(copy, op_type)[0]) == {"dtype": dtype}


def test_a_stale_declared_size_is_not_built_into_the_copy(tmp_path):
    model = parse_model("""g (float[n] x, int64[1] i) => (float[3] t, float[1] y) {
        t = Neg (x)  y = GatherElements (t, i)
    }""")
    _, last = on_onnxruntime(copy_of(model, tmp_path), {"x": np.arange(5, dtype=np.float32), "i": ints(-1)})
    assert last.tolist() == [-4]


def test_a_split_does_not_trust_the_declared_size_of_an_output(tmp_path):
    model = parse_model("""g (float[n] x) => (float[4] t, float[a] y, float[b] z) {
        t = Neg (x)  y, z = Split <num_outputs = 2> (t)
    }""")
    assert_same_values(model, copy_of(model, tmp_path), {"x": normal(7)})


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case("mean", "float16 y", "y = Mean (x, x)", {"x": np.float16([60000])}), 60000),
        (Case("gemm", "float16 y", "y = Gemm <alpha = 0.001> (x, x)", {"x": np.float16([[300]])}), 90),
        (Case("gemm bfloat16", "bfloat16 y", "y = Gemm <alpha = 0.3> (x, x)", {"x": np.array([[5]], BFLOAT16)}), 7.5),
        (Case("gemm int32", "int32 y", "y = Gemm <alpha = 0.5> (x, x)", {"x": np.int32([[8194]])}), 8194**2 // 2),
        (Case("pow", "float y", "y = Pow (x, e)", {"x": np.float32([-1]), "e": ints(2**24 + 1)}), -1),
        (Case("pow constant", "float y", "y = Pow (x, e)", {"x": np.float32([-1])}, "int64 e = {4294967297}"), -1),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_rewrite_loses_nothing_in_its_own_steps(case, expected):
    """onnxruntime would hide it, as it keeps float32 between 16-bit nodes. onnx's evaluator rounds each."""
    model = ir.from_proto(case.model())
    assert adapt(model, find_chip(A2), Options()).passed
    (result,) = ReferenceEvaluator(ir.to_proto(model)).run(None, case.feeds)
    assert (result.dtype, result.item()) == (case.feeds["x"].dtype, expected)


def test_a_small_constant_exponent_needs_no_float64(tmp_path):
    casts = nodes_of(copy_of(BY_NAME["pow"].model(), tmp_path), "Cast")
    assert [attributes(node)["to"] for node in casts] == [onnx.TensorProto.FLOAT]


def test_an_input_that_is_no_tensor_is_an_obstacle():
    (obstacle,) = check(parse_model("g (seq(float[2]) x) => (int64 y) { y = SequenceLength (x) }"), A2).obstacles
    assert "Input 'x' is not a tensor" in obstacle


def test_expand_is_lengthened_where_the_rank_is_unknown(tmp_path):
    model = BY_NAME["expand"].model()
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.ClearField("shape")
    copy = copy_of(model, tmp_path)
    copy.graph.output.add(name=nodes_of(copy, "Expand")[0].input[1])
    for shape, target in (((2, 3, 1), [1, 1, 5]), ((), [5])):
        result, given = on_onnxruntime(copy, {"x": normal(*shape)})
        np.testing.assert_array_equal(result, normal(*shape) * np.ones(5, np.float32))
        assert given.tolist() == target


IMAGE = {"x": normal(1, 2, 4, 4)}
SCALES = "float[4] s = {1, 1, 2, 2}"
RECURRENT = {"x": normal(2, 1, 3), "w": normal(1, 6, 3), "r": normal(1, 6, 2)}
UPDATES = {**X, "i": ints([0]), "u": normal(1, 4)}
REFUSED = [
    Case("ignores the reduction", "float y", 'y = ScatterND <reduction = "max"> (x, i, u)', UPDATES),
    Case("no max or min", "float y", 'y = ScatterElements <reduction = "min"> (x, i, i)', {"x": ints(1), "i": ints(0)}),
    Case("ignores axis", "float y", "y = Unique <axis = 0> (x)", X),
    Case("zeros for the indices", "int64 y", "v, y = Unique (x)", X),
    Case("the values of input 3", "float y", 'y = Pad (x, p, "", a)', {**X, "a": ints(1)}, "int64[2] p = {1, 1}"),
    Case("no rank over 6", "float y", "y = MatMul (x, x)", {"x": normal(*[1] * 7)}),
    Case("its mask", "bool y", "z, y = Dropout (x)", X),
    Case("training mode", "float y", 'y = Dropout (x, "", t)', X, "bool t = {1}"),
    Case("ignores sample_size", "int32 y", "y = Multinomial <sample_size = 2> (x)", X),
    Case("auto_pad", "float y", 'y = Conv <auto_pad = "SAME_UPPER"> (x, x)', {"x": normal(1, 1, 2, 2, 2)}),
    Case("output_shape", "float y", "y = ConvTranspose <output_shape = [7, 7]> (x, x)", {"x": normal(1, 1, 4, 4)}),
    Case("SAME_LOWER", "float y", 'y = AveragePool <kernel_shape = [2, 2], auto_pad = "SAME_LOWER"> (x)', IMAGE),
    Case("to give indices", "int64 y", "z, y = MaxPool <kernel_shape = [2, 2]> (x)", IMAGE),
    Case("ignores dilations", "float y", "y = MaxPool <kernel_shape = [2, 2], dilations = [2, 1]> (x)", IMAGE),
    Case("ceil_mode", "float y", "y = LpPool <kernel_shape = [3, 3], ceil_mode = 1> (x)", IMAGE),
    Case("even size", "float y", "y = LRN <size = 2> (x)", IMAGE),
    Case("antialias", "float y", 'y = Resize <mode = "linear", antialias = 1> (x, "", s)', IMAGE, SCALES),
    Case("ignores axes", "float y", 'y = Resize <mode = "linear", axes = [0, 1, 3, 2]> (x, "", s)', IMAGE, SCALES),
    Case("nearest_mode", "float y", 'y = Resize (x, "", s)', IMAGE, SCALES),
    Case("activations", "float y", 'y = GRU <hidden_size = 2, activations = ["Relu", "Tanh"]> (x, w, r)', RECURRENT),
    Case("ignores clip", "float y", "y = GRU <hidden_size = 2, clip = 1.0> (x, w, r)", RECURRENT),
    Case("linear_before_reset", "float y", "y = GRU <hidden_size = 2, linear_before_reset = 1> (x, w, r)", RECURRENT),
    Case("does not take double", "double y", "y = MatMul (x, x)", {"x": normal(2, 2, dtype=np.float64)}),
    Case(
        "ignores momentum",
        "float y",
        "y, m, d = BatchNormalization <training_mode = 1> (x, v, v, v, v)",
        {**IMAGE, "v": normal(2)},
    ),
]


@pytest.mark.parametrize("case", REFUSED, ids=named)
def test_a_form_without_a_rewrite_is_an_obstacle(case):
    model = case.model()
    report = check(model, A2)
    (obstacle,) = report.obstacles
    assert not report.passed
    assert case.name in obstacle
    assert model.graph.node[0].op_type in obstacle


def test_the_neighbours_of_refused_forms_pass():
    bodies = [
        'y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (x, "", s)',
        'y = Resize <mode = "cubic", cubic_coeff_a = -0.75> (x, "", s)',
        'y = MaxPool <kernel_shape = [2, 2], dilations = [1, 1], auto_pad = "SAME_UPPER"> (x)',
        "y = LRN <size = 3> (x)",
        "y, unused = Unique (x)",
    ]
    assert [check(Case("", "float y", body, IMAGE, SCALES).model(), A2).obstacles for body in bodies] == [[]] * 5


def test_equal_obstacles_are_counted():
    model = Case("", "float y", "a = LRN <size = 2> (x)  b = LRN <size = 4> (a)  y = LRN <size = 2> (b)", IMAGE).model()
    (obstacle,) = check(model, A2).obstacles
    assert "writes 'a' and 2 more" in obstacle


MIXED = {
    "Equal": "v, i = TopK (x, k)  j = Transpose <perm = [1, 0]> (i)  e = Equal (j, k)  y = Cast <to = 7> (e)",
    "Where": "i = ArgMin (x)  j = Neg (i)  c = IsNaN (x)  w = Where (c, k, j)  y = Cast <to = 7> (w)",
    "Concat": "v, i = TopK (x, k)  j = Gather (i, k)  s = Reshape (j, k)  y = Concat <axis = 0> (s, k)",
    "Unsqueeze": "v, i = TopK (k, one)  y = Unsqueeze (k, i)",
    "TopK": "v, y = TopK (x, k)",
    "Neg": """v, i = TopK (x, k)  c = Constant <value = bool {1}> ()  y = If (c) <
        then_branch = t () => (int64[3,2] a) { a = Neg (i) },
        else_branch = e () => (int64[3,2] b) { b = Cast <to = 7> (v) }>""",
}


@pytest.mark.parametrize("op_type", MIXED)
def test_a_mixed_pair_is_found_wherever_the_indices_go(monkeypatch, op_type):
    model = Case("", "int64 y", MIXED[op_type], X, "int64[1] k = {2}, int64[1] one = {1}").model()
    assert check(model, A2).obstacles == []
    without_the_cast = [form for form in MISHANDLED_FORMS if "int32 indices" not in form.fault]
    monkeypatch.setattr(rewriting, "MISHANDLED_FORMS", without_the_cast)
    (obstacle,) = check(model, A2).obstacles
    assert obstacle.startswith(f"ATC cannot take the {op_type} node")
    assert "int32 and int64" in obstacle


@pytest.mark.parametrize("name", ["pow", "einsum", "neg int16", "scatter_elements bool"])
def test_the_types_of_the_original_would_be_refused(name):
    findings = Findings()
    CheckGeTypesPass(findings)(ir.from_proto(BY_NAME[name].model()))
    assert len(findings.obstacles) == 1


@pytest.mark.parametrize("case", LOOP_CASES, ids=named)
def test_a_loop_of_fixed_length_is_unrolled(tmp_path, case):
    assert_same_values(case.model(), copy_of(case.model(), tmp_path), case.feeds)


def test_given_shapes_let_a_scan_be_unrolled(tmp_path):
    case = BY_NAME["scan"]
    model = case.model()
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "steps"
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "steps"
    for shapes in (None, {"x": [3, "1~4"]}):
        (obstacle,) = check(model, A2, input_shapes=shapes).obstacles
        assert "Scan" in obstacle
        assert "`input_shapes`" in obstacle
    assert_same_values(model, copy_of(model, tmp_path, input_shapes={"x": [3, 4]}), case.feeds)


@pytest.mark.parametrize(
    ("old", "new"), [("on = Identity (go)", "on = Less (i, i)"), ("(n, ", "(m, "), ('(n, ""', "(n, c")]
)
def test_a_loop_that_the_data_could_end_is_an_obstacle(old, new):
    loop = BY_NAME["loop"]
    feeds = {**X, "m": np.array(2), "c": np.array(True)}
    model = Case("", loop.outputs, loop.body.replace(old, new), feeds, loop.constants).model()
    (obstacle,) = check(model, A2).obstacles
    assert "GE has no loops" in obstacle


def test_a_long_loop_is_refused_before_it_fills_the_memory():
    loop = BY_NAME["loop"]
    (obstacle,) = check(Case("", loop.outputs, loop.body, X, "int64 n = {1000000000}").model(), A2).obstacles
    assert f"{unrolling.MAX_NEW_NODES:,} nodes" in obstacle


@pytest.mark.parametrize("name", ["pad", "split", "scan"])
def test_a_node_that_does_not_fit_its_input_gets_one_error(name):
    model = BY_NAME[name].model()
    del model.graph.input[0].type.tensor_type.shape.dim[:]
    with pytest.raises(MhcError, match=f"malformed node, the {model.graph.node[0].op_type} node"):
        check(model, A2)


def test_an_opset_before_11_is_refused():
    with pytest.raises(MhcError, match="ATC needs 11 or later"):
        check(parse_model("g (float[2] x) => (float[2] y) { y = Neg (x) }", 10), A2)


def test_int64_arithmetic_on_data_draws_a_warning_on_a2_only():
    body = "s = Shape (x)  half = Div (s, k)  a = CumSum (x, z)  b = Div (a, half)  y = Div (b, k)"
    model = Case("", "int64 y", body, {"x": ints(1, 2)}, "int64 k = {2}, int64 z = {0}").model(open_sizes=True)
    assert "AI CPU: CumSum (1), Div (2)." in check(model, A2).warnings[-1]
    assert not any("AI CPU" in warning for warning in check(model, "Ascend950PR_9579").warnings)
