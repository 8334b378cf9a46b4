"""The accuracy contract, through onnxruntime, on every instruction set of this CPU."""

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

from mhc_graph_ops.ops.schema import POST, PRE, PRE_SINKHORN
from mhc_onnx import Session
from support.accuracy import assert_accurate, assert_same_bits, assert_streams_accurate
from support.operators import (
    BFLOAT16,
    OPERATORS,
    STREAM_DTYPES,
    WEIGHTS,
    case_id,
    expected_outputs,
    feeds_for,
    one_node_model,
    random_inputs,
    run_operator,
)

every_operator = pytest.mark.parametrize("operator", OPERATORS, ids=case_id)
every_type = pytest.mark.parametrize("dtype", STREAM_DTYPES, ids=case_id)
both_kinds_of_phi = pytest.mark.parametrize("constants", [WEIGHTS, ()], ids=["packed", "fed"])

VENDOR_WIDTHS = [(1, 80, 4, width) for width in (1280, 1920, 2560)]
VENDOR_PRE_SHAPES = [(8, 4, 128), (128, 4, 5120), (256, 4, 128), (1024, 4, 5120), (4096, 4, 2560), (128, 8, 5120)]
CASES = [
    *((op, shape, dtype, 1) for op in (PRE_SINKHORN, POST) for shape in VENDOR_WIDTHS for dtype in STREAM_DTYPES),
    *((PRE, shape, BFLOAT16, 1) for shape in VENDOR_PRE_SHAPES),
    *((op, (20, 8, 5120), dtype, 1) for op in (PRE_SINKHORN, POST) for dtype in STREAM_DTYPES),
    *((op, (80, 4, 1280), dtype, scale) for op in OPERATORS for dtype in STREAM_DTYPES for scale in (100, 1e-6)),
]


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(case_id(part) or str(part) for part in case))
def case(request):
    operator, shape, dtype, scale = request.param
    inputs = random_inputs(operator, shape, dtype, scale=scale)
    return operator, inputs, expected_outputs(operator, inputs), scale


def test_real_sizes_meet_the_contract(case, isa):
    operator, inputs, expected, scale = case
    assert_accurate(operator, run_operator(operator, inputs, threads=2), expected, scale)


@every_type
def test_a_phi_that_is_fed_meets_the_contract(dtype, isa):
    inputs = random_inputs(PRE_SINKHORN, (40, 4, 2560), dtype)
    got = run_operator(PRE_SINKHORN, inputs, constants=())
    assert_accurate(PRE_SINKHORN, got, expected_outputs(PRE_SINKHORN, inputs))


@pytest.mark.parametrize("operator", [PRE_SINKHORN, POST], ids=case_id)
def test_every_stream_count(operator, isa):
    for streams in range(1, 17):
        inputs = random_inputs(operator, (19, streams, 37), STREAM_DTYPES[streams % 3], seed=streams)
        assert_accurate(operator, run_operator(operator, inputs), expected_outputs(operator, inputs))


def take_tokens(inputs, tokens):
    return {name: array if name in WEIGHTS else array[tokens] for name, array in inputs.items()}


@pytest.mark.parametrize(
    ("operator", "constants"), [(PRE_SINKHORN, WEIGHTS), (PRE_SINKHORN, ()), (POST, ())], ids=["packed", "fed", "post"]
)
@every_type
def test_a_token_has_the_same_bits_whatever_its_batch_position_and_threads(operator, constants, dtype, isa):
    inputs = random_inputs(operator, (150, 4, 1283), dtype)
    model = one_node_model(operator, inputs, constants)
    whole = Session(model, threads=1).run(None, feeds_for(model, inputs))
    threaded = Session(model, threads=3)
    for tokens in (np.arange(150), np.arange(150)[::-1], [149], [3, 77], np.arange(5, 22)):
        part = threaded.run(None, feeds_for(model, take_tokens(inputs, tokens)))
        for got, expected in zip(part, whole, strict=True):
            assert_same_bits(got, expected[tokens])


@every_operator
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_non_finite_value_stays_in_its_token(operator, poison, isa):
    inputs = random_inputs(operator, (21, 4, 70), BFLOAT16)
    clean = run_operator(operator, inputs)
    inputs["x"][9, 2, 69] = poison
    others = np.arange(21) != 9
    results = run_operator(operator, inputs)
    assert not np.isfinite(results[0][9]).all()
    for got, expected in zip(results, clean, strict=True):
        assert_same_bits(got[others], expected[others])


@pytest.mark.parametrize("dtype", STREAM_DTYPES, ids=case_id)
@pytest.mark.skipif(tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32), reason="needs HyperConnectionPostMix")
def test_post_agrees_with_onnxruntimes_own_operator(dtype, isa):
    inputs = random_inputs(POST, (2, 5, 4, 130), dtype)
    wide = {name: array.astype(np.float32) for name, array in inputs.items()}
    model = one_node_model(POST, wide)
    ports = ["x", "h_out", "h_post", "h_res"]
    model.graph.node[0].CopyFrom(helper.make_node("HyperConnectionPostMix", ports, ["y"], domain="com.microsoft"))
    model.opset_import[1].CopyFrom(helper.make_opsetid("com.microsoft", 1))
    (theirs,) = ort.InferenceSession(model.SerializeToString()).run(None, wide)
    assert_streams_accurate(run_operator(POST, inputs)[0], theirs.astype(np.float64))


def flat_inputs(x):
    size = x.shape[-2] * x.shape[-1]
    weights = {"phi": np.full((24, size), 1 / size), "alpha": np.ones(3), "bias": np.zeros(24)}
    return {name: array.astype(np.float32) for name, array in {"x": x, **weights}.items()}


@both_kinds_of_phi
@pytest.mark.parametrize(("value", "h_post"), [(1e-11, 1.04971), (0, 1)])
def test_a_tiny_norm_epsilon_is_used(value, h_post, constants, isa):
    got = run_operator(PRE_SINKHORN, flat_inputs(np.full((1, 4, 8), value)), constants, norm_eps=1e-20)
    np.testing.assert_allclose(got[1], h_post, atol=1e-5)


def test_an_all_zero_token(isa):
    inputs = random_inputs(PRE_SINKHORN, (5, 4, 1920)) | {"bias": np.zeros(24, np.float32)}
    inputs["x"][2] = 0
    h_in, h_post, h_res = got = run_operator(PRE_SINKHORN, inputs)
    assert not h_in[2].any()
    np.testing.assert_allclose(h_post[2], 1, atol=1e-6)
    np.testing.assert_allclose(h_res[2], 0.25, atol=1e-6)
    assert_accurate(PRE_SINKHORN, got, expected_outputs(PRE_SINKHORN, inputs))


def test_the_mixing_matrix_is_applied_transposed(isa):
    inputs = {
        "x": np.broadcast_to(np.arange(1, 5, dtype=np.float32)[:, None], (1, 4, 8)),
        "h_res": np.roll(np.eye(4, dtype=np.float32), 1, axis=1)[None],
        "h_out": np.zeros((1, 8), np.float32),
        "h_post": np.ones((1, 4), np.float32),
    }
    assert run_operator(POST, inputs)[0][0, :, 0].tolist() == [4, 1, 2, 3]


@every_operator
@every_type
@pytest.mark.parametrize("shape", [(0, 4, 8), (2, 0, 4, 8)], ids=case_id)
def test_no_tokens_give_empty_outputs(operator, dtype, shape):
    inputs = random_inputs(operator, shape, dtype)
    got = run_operator(operator, inputs)
    assert [array.shape for array in got] == [array.shape for array in expected_outputs(operator, inputs)]
    assert got[0].dtype == dtype
