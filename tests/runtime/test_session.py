import concurrent.futures
import gc
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

from mhc_graph_ops.ops.schema import POST, PRE_SINKHORN
from mhc_graph_ops.passes.functions import attach_functions
from mhc_graph_ops.runtime import session as session_module
from mhc_onnx import MhcError, Session
from support.accuracy import assert_accurate, assert_same_bits
from support.operators import (
    BFLOAT16,
    STREAM_DTYPES,
    case_id,
    chain_model,
    expected_outputs,
    feeds_for,
    one_node_model,
    parse_model,
    random_inputs,
)

every_type = pytest.mark.parametrize("dtype", STREAM_DTYPES, ids=case_id)


def streams(dtype, tokens=3, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((1, tokens, 4, 32)).astype(dtype)}


@every_type
def test_a_path_bytes_and_a_proto_give_the_same_result_and_stay_unchanged(dtype, tmp_path):
    model, path = chain_model(dtype=dtype), tmp_path / "模型 one.onnx"
    path.write_bytes(original := model.SerializeToString())
    results = [Session(source).run(None, streams(dtype))[0] for source in (path, str(path), original, model)]
    assert results[0].dtype == dtype
    for result in results:
        assert_same_bits(result, results[0])
    assert path.read_bytes() == model.SerializeToString() == original


@every_type
def test_external_weights_are_found_from_any_folder_and_python_never_reads_them(dtype, tmp_path, monkeypatch):
    model = chain_model(dtype=dtype)
    (expected,) = Session(model).run(None, streams(dtype))
    (tmp_path / "权重 here").mkdir()
    onnx.save(model, tmp_path / "权重 here/model.onnx", save_as_external_data=True, location="model.data")
    monkeypatch.chdir(tmp_path)
    for method in ("numpy", "tobytes", "tofile"):
        monkeypatch.delattr(ir.ExternalTensor, method)
    assert_same_bits(Session("权重 here/model.onnx").run(None, streams(dtype))[0], expected)
    assert sorted(file.name for file in tmp_path.rglob("*.*")) == ["model.data", "model.onnx"]


def test_external_weights_in_a_subgraph_and_in_a_constant(tmp_path):
    values = ", ".join(["3"] * 600)
    model = parse_model(f"""
        g (float[600] x, bool go) => (bfloat16[600] y) {{
            k = Constant <value = float[600] {{{values}}}> ()
            sum = Add (x, k)
            narrow = Cast <to = 16> (sum)
            y = If (go) <
                then_branch = yes () => (bfloat16[600] a) <float[600] w = {{{values}}}> {{
                    narrow_w = Cast <to = 16> (w)
                    a = Mul (narrow, narrow_w)
                }},
                else_branch = no () => (bfloat16[600] b) {{ b = Neg (narrow) }}
            >
        }}""")
    (tmp_path / "sub").mkdir()
    ir.save(ir.from_proto(model), tmp_path / "model.onnx", external_data="sub/model.data", convert_attributes=True)
    assert (tmp_path / "sub/model.data").stat().st_size == 2 * 600 * 4
    (y,) = Session(tmp_path / "model.onnx").run(None, {"x": np.ones(600, np.float32), "go": np.array(True)})
    assert (y == 12).all()


def test_a_proto_too_large_to_serialise_goes_through_a_temporary_file(monkeypatch):
    model = chain_model(dtype=BFLOAT16)
    (expected,) = Session(model).run(None, streams(BFLOAT16))
    monkeypatch.setattr(session_module, "_MAX_BYTES_IN_MEMORY", 1000)
    monkeypatch.delattr(session_module, "_create_from_memory")
    assert_same_bits(Session(model).run(None, streams(BFLOAT16))[0], expected)


@every_type
def test_our_kernels_win_over_the_function_bodies(dtype):
    bare = chain_model(dtype=dtype)
    with_functions = ir.from_proto(bare)
    attach_functions(with_functions)
    assert_same_bits(*(Session(model).run(None, streams(dtype))[0] for model in (ir.to_proto(with_functions), bare)))


def test_omitted_attributes_take_their_defaults(tmp_path):
    inputs = random_inputs(PRE_SINKHORN)
    model = one_node_model(PRE_SINKHORN, inputs)
    model.graph.node[0].ClearField("attribute")
    onnx.save(model, tmp_path / "model.onnx")
    got = Session(tmp_path / "model.onnx").run(None, feeds_for(model, inputs))
    assert_accurate(PRE_SINKHORN, got, expected_outputs(PRE_SINKHORN, inputs))


@every_type
def test_strided_misaligned_and_byte_swapped_feeds(dtype):
    inputs = random_inputs(POST, dtype=dtype)
    session = Session(one_node_model(POST, inputs))
    x = inputs["x"]
    views = {
        "x": np.frombuffer(b"\0" + x.tobytes(), dtype, offset=1).reshape(x.shape),
        "h_res": inputs["h_res"].swapaxes(-1, -2).copy().swapaxes(-1, -2),
        "h_out": np.asfortranarray(inputs["h_out"]),
        "h_post": np.repeat(inputs["h_post"], 2, axis=-1).astype(">f4")[..., ::2],
    }
    assert_same_bits(session.run(None, views)[0], session.run(None, inputs)[0])


def test_outputs_come_in_the_order_asked_and_outlive_the_session():
    inputs = random_inputs(PRE_SINKHORN, (64, 4, 512), BFLOAT16)
    session = Session(one_node_model(PRE_SINKHORN, inputs))
    h_res, h_in, h_post = session.run(["h_res", "h_in", "h_post"], {"x": inputs["x"]})
    session.run(None, {"x": -inputs["x"]})
    del session
    gc.collect()
    assert_accurate(PRE_SINKHORN, [h_in, h_post, h_res], expected_outputs(PRE_SINKHORN, inputs))


def test_scalars_booleans_and_an_input_that_is_also_an_output():
    model = parse_model("""
        g (bfloat16[N] x, bfloat16 scale, bool flip) => (bfloat16[N] x, bfloat16 y, bool kept) {
            y = Neg (scale)
            kept = Not (flip)
        }""")
    x = np.arange(2000).astype(BFLOAT16)[::2]
    same, y, kept = Session(model).run(None, {"x": x, "scale": BFLOAT16.type(3), "flip": np.array(False)})
    assert_same_bits(same, x.copy())
    assert (y.shape, float(y), kept.item()) == ((), -3, True)


@every_type
def test_threads_may_share_a_session(dtype):
    session = Session(chain_model(dtype=dtype), threads=2)
    feeds = [streams(dtype, tokens=1 + seed % 40, seed=seed) for seed in range(100)]
    expected = [session.run(None, feed)[0] for feed in feeds]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for got, wanted in zip(pool.map(lambda feed: session.run(None, feed)[0], feeds), expected, strict=True):
            assert_same_bits(got, wanted)


@pytest.mark.parametrize("kind", ["float", "double"])
@pytest.mark.parametrize("guard", ["Add (mean, eps)", "Add (eps, mean)"])
@pytest.mark.parametrize(
    "centre", ["c = Identity (x)", "mu = ReduceMean <axes = [-1]> (x) c = Sub (x, mu)"], ids=["rms", "layer"]
)
def test_the_runtimes_optimiser_keeps_a_tiny_epsilon(kind, guard, centre):
    model = parse_model(
        f"""g ({kind}[1,1,2] x) => ({kind}[1,1,2] y)
            <{kind} two = {{2}}, {kind} eps = {{1e-20}}, {kind}[2] gain = {{2, 2}}, {kind}[2] shift = {{0, 1}}> {{
            {centre}
            squares = Pow (c, two)
            mean = ReduceMean <axes = [-1]> (squares)
            guarded = {guard}
            rms = Sqrt (guarded)
            normal = Div (c, rms)
            scaled = Mul (normal, gain)
            y = Add (scaled, shift)
        }}""",
        opset=17,
    )
    x = np.array([[[1e-11, -1e-11]]], np.float32 if kind == "float" else np.float64)
    session = Session(model)
    assert session.run(None, {"x": x})[0][0, 0, 0] == pytest.approx(2e-11 / np.sqrt(1e-22 + 1e-20), rel=1e-5)
    assert session.run(None, {"x": 0 * x})[0][0, 0, 0] == 0


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), BFLOAT16], ids=case_id)
def test_bad_feeds_get_one_error_and_no_log(dtype, capfd):
    session = Session(chain_model(dtype=dtype))
    x = streams(dtype)["x"]
    other = x.astype(BFLOAT16 if dtype == np.float32 else np.float32)
    for feeds, expected in [
        ({}, "missing: x"),
        ({"x": x, "z": x}, "z"),
        ({"x": other}, "bfloat16"),
        ({"x": x[0]}, "rank"),
    ]:
        with pytest.raises(MhcError, match=expected):
            session.run(None, feeds)
    assert capfd.readouterr() == ("", "")


def test_a_shape_that_only_the_run_reveals_names_the_node(capfd):
    inputs = random_inputs(POST)
    session = Session(one_node_model(POST, inputs, shaped=False))
    with pytest.raises(MhcError, match=r"MhcPost node 'site': h_out has shape \[1,3,8\].*must be \[2,3,8\]"):
        session.run(None, inputs | {"h_out": inputs["h_out"][:1]})
    assert capfd.readouterr() == ("", "")


def test_a_model_that_onnxruntime_refuses_gets_one_error(capfd):
    with pytest.raises(MhcError, match=r"cannot load the model: .*Frobnicate"):
        Session(parse_model("g (float[1] x) => (float[1] y) { y = Frobnicate (x) }"))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("threads", [0, -1, 10**6])
def test_a_senseless_thread_count_is_refused(threads):
    with pytest.raises(MhcError, match="`threads` is"):
        Session(chain_model(), threads=threads)


def test_an_old_onnxruntime_is_told_both_versions(monkeypatch):
    monkeypatch.setattr(ort, "__version__", "1.19.2")
    with pytest.raises(MhcError, match=r"1\.19\.2.*1\.20"):
        Session(chain_model())


def test_importing_the_package_imports_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, mhc_onnx; assert 'torch' not in sys.modules"], check=True)


def test_a_bfloat16_output_may_be_asked_for_twice():
    session = Session(chain_model(dtype=BFLOAT16))
    name = session.get_outputs()[0].name
    (expected,) = session.run(None, streams(BFLOAT16))
    for got in session.run([name, name], streams(BFLOAT16)):
        assert_same_bits(got, expected)
