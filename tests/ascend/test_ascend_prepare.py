"""The ATC copy has none of the forms that GE mishandles, and computes what the model does."""

import logging
import tracemalloc

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from mhc_ascend.prepare import prepare
from mhc_graph_ops.io import load, save
from mhc_graph_ops.ops import schema
from mhc_graph_ops.passes.functions import attach_functions
from mhc_onnx import Session
from support.ascend import A2, ascend, atc_copy, every_node, parser_keys, saved, site
from support.cli import mhc_onnx_command
from support.operators import (
    BFLOAT16,
    OPERATORS,
    case_id,
    chain_model,
    expected_outputs,
    feeds_for,
    one_node_model,
    parse_model,
    random_inputs,
)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def op_types(model):
    return [node.op_type for node in every_node(model.graph)]


def ours(model):
    return [node for node in every_node(model.graph) if node.domain.startswith(schema.DOMAIN)]


def attributes(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def inferred(copy, folder):
    """The copy with ONNX's own shapes on every value. It has then passed the checker, once its domains are short."""
    model = load(copy)
    attach_functions(model)
    save(model, folder / "checked.onnx")
    return onnx.shape_inference.infer_shapes(onnx.load(folder / "checked.onnx"), data_prop=True)


def assert_same_outputs(model, copy, *feed_sets):
    sessions = Session(model), Session(copy)
    for feeds in feed_sets:
        for expected, got in zip(*(session.run(None, feeds) for session in sessions), strict=True):
            np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=str)
def test_every_node_names_its_domain_at_an_opset_that_atc_knows(tmp_path, dtype):
    model = chain_model(2, dtype, width=128)
    model.opset_import[0].version = 22
    model.opset_import.add(domain="unused", version=3)
    with_functions = load(model)
    attach_functions(with_functions)
    save(with_functions, tmp_path / "fused.onnx")
    copy = atc_copy(onnx.load(tmp_path / "fused.onnx"), tmp_path)
    assert {entry.domain: entry.version for entry in copy.opset_import} == {"ai.onnx": 18, "ai.mhc": 1}
    assert parser_keys(copy) == {
        "ai.mhc::1::MhcPreSinkhorn",
        "ai.mhc::1::MhcPost",
        *(f"ai.onnx::18::{name}" for name in ("MatMul", "Reshape", "Tanh")),
    }
    assert not copy.functions
    assert [node.name for node in ours(copy)] == ["site0.pre", "site0.post", "site1.pre", "site1.post"]
    assert_same_outputs(model, copy, {"x": normal(2, 3, 4, 128, dtype=dtype)})


@pytest.mark.parametrize("operator", OPERATORS, ids=case_id)
def test_x_gets_rank_4(tmp_path, operator):
    inputs = random_inputs(operator, (5, 4, 128), np.float16)
    model = one_node_model(operator, inputs)
    copy = atc_copy(model, tmp_path)
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in inferred(copy, tmp_path).graph.value_info}
    assert ranks[ours(copy)[0].input[0]] == 4
    assert copy.graph.input == model.graph.input
    assert copy.graph.output == model.graph.output
    if operator is not schema.PRE:  # whose logits are computed anew, and checked below
        assert_same_outputs(model, copy, feeds_for(model, inputs))


@pytest.mark.parametrize(("x_shape", "opset", "hc_eps"), [((5, 4, 128), 18, 1e-3), ((2, 3, 4, 256), 11, 0.0)])
def test_mhc_pre_comes_from_the_training_outputs_of_pre_sinkhorn(tmp_path, x_shape, opset, hc_eps):
    epsilons = {"hc_eps": hc_eps, "norm_eps": 0.25}
    inputs = random_inputs(schema.PRE, x_shape, np.float16)
    model = one_node_model(schema.PRE, inputs, **epsilons)
    model.opset_import[0].version = opset
    (verdict,) = prepare(model, tmp_path / "atc.onnx", A2).nodes
    assert (verdict.op_type, verdict.outcome, verdict.kernel) == ("MhcPre", "kernel", "MhcPreSinkhorn")
    copy = onnx.load(tmp_path / "atc.onnx")
    assert [key for key in parser_keys(copy) if "Mhc" in key] == ["ai.mhc.atc::1::MhcPreSinkhornTraining"]
    copy.graph.output.add(name=ours(copy)[0].output[3])
    *results, h_pre = Session(copy).run(None, feeds_for(model, inputs))
    expected = expected_outputs(schema.PRE, inputs, **epsilons)
    np.testing.assert_allclose(results[0], expected[0], rtol=2**-11, atol=1e-5)
    for got, wanted in zip(results[1:], expected[1:], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5)
    weighted = h_pre.reshape(x_shape[:-1])[..., None] * inputs["x"].astype(np.float64)
    np.testing.assert_allclose(weighted.sum(-2), expected[0], rtol=0, atol=1e-5)


def test_ge_is_shown_a_constant_n_and_d(tmp_path):
    copy = atc_copy(site(), tmp_path)
    producers = {name: node for node in copy.graph.node for name in node.output}
    reshape = producers[ours(copy)[0].input[0]]
    assert reshape.op_type == "Reshape"
    assert numpy_helper.to_array(attributes(producers[reshape.input[1]])["value"]).tolist() == [0, 0, 4, 128]


def test_the_cast_of_a_16_bit_phi_is_folded(tmp_path):
    model = site()
    phi = numpy_helper.to_array(model.graph.initializer[0]).astype(np.float16)
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(phi, "narrow"))
    model.graph.node.insert(0, helper.make_node("Cast", ["narrow"], ["phi"], to=onnx.TensorProto.FLOAT))
    copy = atc_copy(model, tmp_path)
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in copy.graph.initializer}
    np.testing.assert_array_equal(weights[ours(copy)[0].input[1]], phi.astype(np.float32), strict=True)
    assert "Cast" not in op_types(copy)


@pytest.mark.parametrize("epsilon", [0.0, 1e-20, 1e-6, 1.2000001e-6, 2**-23, 0.12345678])
def test_an_epsilon_survives_ges_six_digits(tmp_path, epsilon):
    (node,) = ours(atc_copy(site(hc_eps=epsilon), tmp_path))
    written = attributes(node)["hc_eps"]
    arrived = written[0] if isinstance(written, list) else float(f"{written:g}")
    assert np.float32(arrived) == np.float32(epsilon)


def test_the_vendors_flags_are_written_only_on_request(tmp_path):
    model = chain_model(1, np.float16, width=128)
    assert set(attributes(ours(atc_copy(model, tmp_path))[0])) == set(schema.PRE_SINKHORN.defaults)
    pre, post = map(attributes, ours(atc_copy(model, tmp_path, "--no-hf32", "--need-backward")))
    assert (pre["enable_hf32"], pre["need_backward"], post) == (0, 1, {})


@pytest.mark.parametrize("options", [(), ("--cast", "bf16")])
def test_a_node_without_a_kernel_stops_it(tmp_path, options):
    (tmp_path / "atc.onnx").write_text("earlier")
    result = ascend("prepare", saved(site(dtype=np.float32, num_iters=10), tmp_path), tmp_path / "atc.onnx", *options)
    assert result.status == 1
    assert "num_iters is 10" in result.out
    assert (tmp_path / "atc.onnx").read_text() == "earlier"


@pytest.mark.parametrize(("choice", "dtype"), [("bf16", BFLOAT16), ("float16", np.float16)])
@pytest.mark.parametrize("operator", OPERATORS, ids=case_id)
def test_cast_rounds_the_streams_and_nothing_else(tmp_path, operator, choice, dtype):
    inputs = random_inputs(operator, (3, 4, 128))
    model = one_node_model(operator, inputs)
    copy = atc_copy(model, tmp_path, "--cast", choice)
    inferred(copy, tmp_path)
    rounded = inputs | {port.name: inputs[port.name].astype(dtype) for port in operator.inputs if port.has_stream_type}
    results = Session(copy).run(None, feeds_for(model, inputs))
    for port, got, expected in zip(operator.outputs, results, expected_outputs(operator, rounded), strict=True):
        assert got.dtype == np.float32
        assert np.array_equal(got, got.astype(dtype)) == port.has_stream_type
        np.testing.assert_allclose(got, expected, rtol=2**-8 if port.has_stream_type else 0, atol=1e-5)


def test_cast_prints_only_its_own_warning(tmp_path, monkeypatch):
    logged = []
    monkeypatch.setattr(logging.Logger, "callHandlers", lambda _, record: logged.append(record.getMessage()))
    result = ascend("prepare", saved(chain_model(1, width=128), tmp_path), tmp_path / "atc.onnx", "--cast", "bfloat16")
    assert (result.status, result.out.count("Warning")) == (0, 1)
    assert "warning" not in result.err.lower()
    assert logged == []


def test_only_nodes_without_a_kernel_are_lowered(tmp_path):
    model = chain_model(2, np.float16, width=128)
    next(a for a in model.graph.node[0].attribute if a.name == "num_iters").i = 3
    copy = atc_copy(model, tmp_path, "--lower-unsupported")
    assert [node.name for node in ours(copy)] == ["site0.post", "site1.pre", "site1.post"]
    assert not {"CastLike", "Loop"} & set(op_types(copy))
    assert not any(node.attribute for node in copy.graph.node if node.op_type == "Shape")
    feeds = {"x": normal(2, 3, 4, 128, dtype=np.float16)}
    np.testing.assert_allclose(*(Session(m).run(None, feeds)[0] for m in (copy, model)), rtol=2e-3, atol=2e-3)


def test_a_chip_without_kernels_gets_standard_operators(tmp_path):
    inputs = random_inputs(schema.PRE_SINKHORN, (2, 3, 4, 8))
    model = one_node_model(schema.PRE_SINKHORN, inputs)
    copy = atc_copy(model, tmp_path, "--lower-unsupported", "--cast", "fp16", soc="Ascend310P3")
    assert [entry.domain for entry in copy.opset_import] == ["ai.onnx"]
    results = ort.InferenceSession(tmp_path / "atc.onnx").run(None, feeds_for(model, inputs))
    for got, expected in zip(results, expected_outputs(schema.PRE_SINKHORN, inputs), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(("axis", "shape"), [(1, "2,7"), (-1, "2,n"), (0, "n,2"), (-2, "n,2")])
def test_split_gets_explicit_sizes(tmp_path, axis, shape):
    model = parse_model(f"""g (float[{shape}] x) => (float[?,?] a, float[?,?] b, float[?,?] c) {{
        a, b, c = Split <axis = {axis}, num_outputs = 3> (x)
    }}""")
    copy = atc_copy(model, tmp_path)
    (split,) = (node for node in copy.graph.node if node.op_type == "Split")
    assert (len(split.input), attributes(split)) == (2, {"axis": axis})
    shapes = {tuple(int(size.replace("n", n)) for size in shape.split(",")) for n in "3679"}
    assert_same_outputs(model, copy, *({"x": normal(*sizes)} for sizes in shapes))


@pytest.mark.parametrize("bounds", ["start = 1", "end = -1", "start = -2, end = 9", "start = 0", "start = -9, end = 1"])
def test_shape_loses_its_bounds(tmp_path, bounds):
    model = parse_model(f"g (float[a,b,c] x) => (int64[?] y) {{ y = Shape <{bounds}> (x) }}")
    copy = atc_copy(model, tmp_path)
    assert [attributes(node) for node in copy.graph.node if node.op_type == "Shape"] == [{}]
    assert_same_outputs(model, copy, {"x": normal(2, 3, 5)})


def test_constants_are_tensors_and_casts_name_their_type(tmp_path):
    model = parse_model("""g (float16[2] x) => (float16[1,2] y) {
        scale = Constant <value_float = 0.5> ()
        sizes = Constant <value_ints = [1, 2]> ()
        ones = ConstantOfShape <value = float16[1] {15360}> (sizes)
        half = CastLike (scale, x)
        scaled = Mul (x, half)
        y = Add (scaled, ones)
    }""")
    copy = atc_copy(model, tmp_path)
    assert "CastLike" not in op_types(copy)
    by_type = [(node.op_type, attributes(node)) for node in copy.graph.node]
    assert [list(found) for op_type, found in by_type if op_type == "Constant"] == [["value"]] * 2
    assert dict(by_type)["ConstantOfShape"]["value"].raw_data == np.float16(1).tobytes()
    assert_same_outputs(model, copy, {"x": normal(2, dtype=np.float16)})


def test_an_output_that_no_input_reaches_is_tied_to_one(tmp_path):
    model = parse_model("""g (float[n] x) => (bool flag, float[n] y, float[2] w, float[2] v) <float[2] w = {1, 2}> {
        flag = Constant <value = bool {1}> ()  y = Neg (x)  v = Neg (w)
    }""")
    copy = atc_copy(model, tmp_path)
    reached = {"x"}
    for node in copy.graph.node:
        reached |= set(node.output) if reached & set(node.input) else set()
    assert [value.name for value in copy.graph.output if value.name in reached] == ["flag", "y", "w", "v"]
    assert_same_outputs(model, copy, {"x": normal(3)}, {"x": normal(0)})


def test_names_are_unique_and_no_output_is_left_unnamed(tmp_path):
    model = parse_model("""g (float[2,4] x, float[4] w) => (float[2,4] y, float[2,1] r)
    <float[4] w = {1, 2, 3, 4}, float top = {1}> {
        a = Clip (x, , top)  b = Clip (a, top, "")  c, , r = LayerNormalization (b, w)  d = Add (c, x)  y = Neg (d)
    }""")
    for node, name in zip(model.graph.node, ["x", "twice", "twice", "", "w_Initializer_1"], strict=True):
        node.name = name
    copy = atc_copy(model, tmp_path)
    names = [node.name for node in copy.graph.node]
    assert len({*names, "", "x", "w_Initializer_1"}) == len(names) + 3
    assert all(all(node.output) and all(node.input[-1:]) for node in copy.graph.node)
    assert [value.name for value in copy.graph.input] == ["x"]
    model.graph.node[2].name = "once"  # onnxruntime refuses it too
    assert_same_outputs(model, copy, {"x": normal(2, 4)})


def test_functions_and_branches_are_prepared_too(tmp_path):
    model = parse_model("""
        g (bool c, float16[3,4,128] x) => (float16[3,128] y) {
            y = If (c) <
                then_branch = a () => (float16[3,128] read) { read = local.Read (x, phi, alpha, bias) },
                else_branch = b () => (float16[3,128] other) {
                    first = Constant <value_int = 0> ()  row = Gather <axis = 1> (x, first)  other = Add (row, big)
                }
            >
        }
        <domain: "local", opset_import: ["": 18, "ai.mhc": 1]>
        Read (x, phi, alpha, bias) => (h_in) { h_in, h_post, h_res = ai.mhc.MhcPreSinkhorn (x, phi, alpha, bias) }
    """)
    model.graph.initializer.extend(site().graph.initializer)
    model.graph.node[0].attribute[1].g.initializer.append(numpy_helper.from_array(normal(3, 128, dtype="f2"), "big"))
    copy = atc_copy(model, tmp_path)
    assert {node.domain for node in every_node(copy.graph)} == {"ai.onnx", "ai.mhc"}
    assert "big" in {tensor.name for tensor in copy.graph.initializer}
    x = normal(3, 4, 128, dtype=np.float16)
    assert_same_outputs(model, copy, *({"c": np.array(c), "x": x} for c in (True, False)))
    assert mhc_onnx_command("run", tmp_path / "atc.onnx").status == 0


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (19, "h = Cast <to = 10, saturate = 0> (x)  y = Cast <to = 1> (h)"),
        (19, "y = AveragePool <kernel_shape = [1, 1], dilations = [1, 1]> (x)"),
        (20, "y = Gelu (x)"),
        (20, 'h = Gelu <approximate = "tanh"> (x)  y = Gelu (h)'),
        (21, "s = Constant <value = float[2] {2, 3}> ()  y = GroupNormalization <num_groups = 1> (x, s, s)"),
        (23, "s = Constant <value = float[4] {1, 2, 3, 4}> ()  y = RMSNormalization <epsilon = 0.25> (x, s)"),
        (23, "y = Attention <is_causal = 1> (x, x, x)"),
        (23, 'z, "", "", w = Attention <qk_matmul_output_mode = 3> (x, x, x)  y = MatMul (w, z)'),
        (23, "c = Constant <value = float[1,3,2] {1, 0, 2, 3, 1, 1}> ()  y = RotaryEmbedding (x, c, c)"),
        (24, "y = Swish (x)"),
    ],
)
def test_newer_opsets_come_down_to_18(tmp_path, opset, body):
    model = parse_model(f"g (float[1,2,3,4] x) => (float[1,2,3,4] y) {{ {body} }}", opset)
    copy = atc_copy(model, tmp_path)
    assert [(entry.domain, entry.version) for entry in copy.opset_import] == [("ai.onnx", 18)]
    inferred(copy, tmp_path)
    feeds = {"x": normal(1, 2, 3, 4)}
    np.testing.assert_allclose(Session(copy).run(None, feeds), ReferenceEvaluator(model).run(None, feeds), atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "body", "reason"),
    [
        (19, 'p = Constant <value_ints = [0, 0, 0, 0, 0, 0, 0, 0]> ()  y = Pad <mode = "wrap"> (x, p)', "mode 'wrap'"),
        (19, "y = AveragePool <kernel_shape = [1, 1], dilations = [2, 1]> (x)", "attribute dilations"),
        (19, "h = Cast <to = 17> (x)  y = Cast <to = 1> (h)", "float8e4m3fn"),
        (20, "y = GridSample (x, x)", "changed at opset 20"),
        (20, "s = Constant <value_ints = [1, 2, 4, 4]> ()  y = AffineGrid (x, s)", "no older form"),
        (24, "y = TensorScatter (x, x)", "no older form"),
        (999, "y = Neg (x)", "newer than the installed onnx"),
    ],
)
def test_what_cannot_come_down_is_refused_by_name(tmp_path, opset, body, reason):
    path = saved(parse_model(f"g (float[1,2,3,2] x) => (float[?,?,?,?] y) {{ {body} }}", opset), tmp_path)
    for result in (ascend("check", path), ascend("prepare", path, tmp_path / "atc.onnx")):
        assert result.status == 1
        assert reason in result.out
        assert opset == 999 or body.split("y = ")[1].split()[0] in result.out
    assert not (tmp_path / "atc.onnx").exists()


def test_an_opset_that_atc_takes_is_kept(tmp_path):
    model = site()
    model.opset_import[0].version = 17
    assert "ai.onnx::17::Reshape" in parser_keys(atc_copy(model, tmp_path))


def test_external_weights_are_copied_without_being_held(tmp_path):
    model = chain_model(1, np.float16, width=128)
    model.opset_import[0].version = 20
    model.graph.initializer.append(numpy_helper.from_array(np.ones((2**19, 128), np.float16), "table"))
    model.graph.node.append(helper.make_node("Gather", ["table", "row"], ["looked_up"]))
    model.graph.input.append(helper.make_tensor_value_info("row", onnx.TensorProto.INT64, []))
    model.graph.output.append(helper.make_tensor_value_info("looked_up", onnx.TensorProto.FLOAT16, [128]))
    onnx.external_data_helper.convert_model_to_external_data(model, location="weights")
    model.graph.initializer[-1].external_data.add(key="checksum", value="da39a3ee")
    source, output = saved(model, tmp_path), tmp_path / "子 folder" / "atc 副本.onnx"
    output.parent.mkdir()
    ascend("check", source)  # imports what it needs
    tracemalloc.start()
    status, (_, peak) = ascend("prepare", source, output).status, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (status, peak < 2**26) == (0, True)  # half the table; it is copied 32 MiB at a time
    tensors = onnx.load(output, load_external_data=False).graph.initializer
    assert {entry.key for tensor in tensors for entry in tensor.external_data} == {"location", "offset", "length"}
    assert_same_outputs(source, output, {"x": normal(1, 2, 4, 128, dtype=np.float16), "row": np.array(2**19 - 1)})


def test_the_copy_never_replaces_the_model(tmp_path):
    path = saved(site(), tmp_path)
    before = path.read_bytes()
    assert ascend("prepare", path, path).status == 2
    assert path.read_bytes() == before
