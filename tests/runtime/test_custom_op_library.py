"""The library in a plain onnxruntime session, where no Python of ours has checked the model."""

import ctypes

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

import mhc_onnx
from mhc_graph_ops.ops.schema import MAX_ITERS, MAX_STREAMS, POST, PRE, PRE_SINKHORN, PRE_SINKHORN_PREMIX
from support.accuracy import assert_accurate, assert_same_bits
from support.operators import (
    OPERATORS,
    WEIGHTS,
    case_id,
    expected_outputs,
    feeds_for,
    one_node_model,
    parse_model,
    plain_session,
    random_inputs,
)

every_operator = pytest.mark.parametrize("operator", OPERATORS, ids=case_id)


def refusal(model, inputs):
    with pytest.raises(Exception, match="site") as caught:
        plain_session(model).run(None, feeds_for(model, inputs))
    return str(caught.value)


@every_operator
def test_output_shapes_are_inferred_with_their_symbols(operator):
    model = one_node_model(operator, random_inputs(operator, (2, 3, 5, 8), np.float16))
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    shapes = [output.shape for output in plain_session(model).get_outputs()]
    assert shapes == [port.shape(["batch", "sequence", 5, 8]) for port in operator.outputs]


@pytest.mark.parametrize("declared", ["[?,4,8]", "[T,N,D]", "[?,?,?]", "[]"])
def test_sizes_may_be_unknown_until_the_run(declared):
    model = parse_model(f"""
        g (float{declared} x, float[] phi, float[] alpha, float[] bias) => (int64[?] shape) {{
            h_in, h_post, h_res = ai.mhc.MhcPreSinkhorn
                <hc_mult = 4, num_iters = 2, hc_eps = 0.0, norm_eps = 0.0> (x, phi, alpha, bias)
            shape = Shape (h_res)
        }}""")
    assert plain_session(model).run(None, random_inputs(PRE_SINKHORN, (3, 4, 8)))[0].tolist() == [3, 16]


def test_three_types_in_one_graph_without_value_info_and_with_unused_gates():
    nodes = "".join(
        f"""x{to} = Cast <to = {to}> (x)
            h_in{to}, unused{to}, h_res{to} = ai.mhc.MhcPre <hc_eps = 1e-6, norm_eps = 1e-6> (x{to}, phi, alpha, bias)
            y{to} = ai.mhc.MhcPost (x{to}, h_res{to}, h_in{to}, gate)
        """
        for to in (1, 10, 16)
    )
    inputs = "float[T,4,8] x, float[24,32] phi, float[3] alpha, float[24] bias, float[T,4] gate"
    model = parse_model(f"g ({inputs}) => () {{ {nodes} }}")
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in ("y1", "y10", "y16", "h_res16"))
    session = plain_session(model)
    assert [output.type[7:-1] for output in session.get_outputs()] == ["float", "float16", "bfloat16", "float"]
    feeds = random_inputs(PRE, (3, 4, 8)) | {"gate": np.ones((3, 4), np.float32)}
    np.testing.assert_allclose(*session.run(["y10", "y1"], feeds), atol=0.02)


@pytest.mark.parametrize("kept", range(4))
def test_outputs_may_be_left_unnamed(kept):
    inputs = random_inputs(PRE_SINKHORN_PREMIX)
    model = one_node_model(PRE_SINKHORN_PREMIX, inputs)
    expected = plain_session(model).run(None, feeds_for(model, inputs))[kept]
    for index in reversed(range(4)):
        if index != kept:
            model.graph.node[0].output[index] = ""
            del model.graph.output[index]
    assert_same_bits(plain_session(model).run(None, feeds_for(model, inputs))[0], expected)


def test_an_initializer_that_is_also_an_input_can_be_overridden():
    inputs = random_inputs(PRE)
    model = one_node_model(PRE, inputs)
    model.graph.input.append(helper.make_tensor_value_info("phi", 1, [24, 32]))
    inputs["phi"] = -inputs["phi"]
    assert_accurate(PRE, plain_session(model).run(None, feeds_for(model, inputs)), expected_outputs(PRE, inputs))


PORTS = [(operator, port) for operator in OPERATORS for port in operator.inputs[1:]]


@pytest.mark.parametrize(("operator", "port"), PORTS, ids=case_id)
@pytest.mark.parametrize("constants", [WEIGHTS, ()], ids=["constant", "fed"])
def test_a_wrong_shape_is_refused_with_both_shapes(operator, port, constants):
    inputs = random_inputs(operator)
    right = inputs[port.name]
    for wrong in (right[..., :-1], right[:-1], right[None], right.reshape(-1)[:1].reshape(())):
        inputs[port.name] = wrong.copy()
        got, needed = (str(list(array.shape)).replace(" ", "") for array in (wrong, right))
        message = refusal(one_node_model(operator, inputs, constants, shaped=False), inputs)
        assert f"{operator.name} node 'site': {port.name} has shape {got}; " in message
        assert f"beside x of shape [2,3,4,8] it must be {needed}." in message


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((4, 8), "it must be [T,N,D] or [B,S,N,D]"),
        ((1,) * 12, "x has shape [1,1,1,1,1,1,1,1,...]"),
        ((2, 0, 8), f"N must be from 1 to {MAX_STREAMS}"),
        ((2, MAX_STREAMS + 1, 8), f"N must be from 1 to {MAX_STREAMS}"),
        ((2, 2, 16), "hc_mult is 4 but x of shape [2,2,16] has 2 streams"),
        ((0, 4, 2**58), "must fit in 64 bits"),
        ((2**29, 2**29, 4, 0), "must fit in 64 bits"),
    ],
    ids=case_id,
)
def test_a_wrong_x_is_refused(shape, expected):
    inputs = random_inputs(PRE_SINKHORN)
    model = one_node_model(PRE_SINKHORN, inputs, shaped=False)
    assert expected in refusal(model, {"x": np.zeros(shape, np.float32)})


def test_an_output_that_cannot_be_allocated_is_an_error():
    inputs = random_inputs(PRE, (1, 4, 0))
    message = refusal(one_node_model(PRE, inputs), {"x": np.zeros((2**55, 4, 0), np.float32)})
    assert f"MhcPre node 'site': cannot allocate h_post of shape [{2**55},4]" in message


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("num_iters", 0, f"num_iters is 0; it must be from 1 to {MAX_ITERS}"),
        ("num_iters", MAX_ITERS + 1, f"num_iters is {MAX_ITERS + 1}; it must be from 1 to {MAX_ITERS}"),
        ("num_iters", 2**32 + 20, "num_iters is 4294967316"),
        ("num_iters", 20.0, "num_iters is missing or has the wrong type; it must be an int"),
        ("num_iters", None, "num_iters is missing"),
        ("hc_mult", -4, "hc_mult is -4"),
        ("hc_mult", [4], "hc_mult is missing or has the wrong type"),
        ("hc_eps", -1e-6, "hc_eps is -1e-06; it must be finite and not negative"),
        ("hc_eps", 0, "hc_eps is missing or has the wrong type; it must be a float"),
        ("norm_eps", np.nan, "norm_eps is nan"),
        ("norm_eps", np.inf, "norm_eps is inf"),
        ("norm_eps", "1e-6", "norm_eps is missing or has the wrong type"),
    ],
)
def test_a_wrong_attribute_is_refused(name, value, expected):
    inputs = random_inputs(PRE_SINKHORN)
    message = refusal(one_node_model(PRE_SINKHORN, inputs, **{name: value}), inputs)
    assert f"MhcPreSinkhorn node 'site': {expected}" in message


@every_operator
@pytest.mark.parametrize("fault", ["few inputs", "many inputs", "unnamed input", "few outputs", "many outputs"])
def test_a_wrong_number_of_ports_is_refused(operator, fault):
    inputs = random_inputs(operator)
    model = one_node_model(operator, inputs)
    node = model.graph.node[0]
    if fault == "few inputs":
        node.input.pop()
    elif fault == "many inputs":
        node.input.append("x")
    elif fault == "unnamed input":
        node.input[1] = ""
    elif fault == "few outputs":
        node.output.pop()
        model.graph.output[-1].CopyFrom(model.graph.input[0])
    else:
        node.output.append("extra")
    assert operator.name in refusal(model, inputs)


@pytest.mark.parametrize(
    ("operator", "port", "dtype"),
    [(PRE, "x", np.float64), (PRE, "phi", np.float16), (POST, "h_out", np.float16), (POST, "h_post", np.int32)],
    ids=case_id,
)
def test_a_wrong_type_is_refused(operator, port, dtype):
    inputs = random_inputs(operator)
    inputs[port] = inputs[port].astype(dtype)
    assert operator.name in refusal(one_node_model(operator, inputs), inputs)


def test_the_instruction_set_can_be_forced(isa):
    assert mhc_onnx.instruction_set() == isa


def test_the_best_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv("MHC_ONNX_ISA", raising=False)
    available = mhc_onnx.available_instruction_sets()
    assert (available[0], available[-1]) == (mhc_onnx.instruction_set(), "portable")


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("MHC_ONNX_ISA", "sse9")
    inputs = random_inputs(POST)
    assert "sse9" in refusal(one_node_model(POST, inputs), inputs)
    with pytest.raises(mhc_onnx.MhcError, match=r"MHC_ONNX_ISA is 'sse9'.*portable"):
        mhc_onnx.Session(one_node_model(POST, inputs))


def test_a_session_outlives_its_options():
    inputs = random_inputs(POST)
    first = plain_session(one_node_model(POST, inputs))
    ort.SessionOptions().register_custom_ops_library(mhc_onnx.get_library_path())
    assert_accurate(POST, first.run(None, inputs), expected_outputs(POST, inputs))


def test_a_runtime_that_is_too_old_is_told_both_versions():
    """The runtime here is a mock that, like onnxruntime 1.16, has no API newer than 16."""
    messages, version = [], ctypes.create_string_buffer(b"1.16.3")

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)
    def create_status(code, message):
        messages.append(message.decode())
        return 1

    api = (ctypes.c_void_p * 1)(ctypes.cast(create_status, ctypes.c_void_p))
    get_api = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint32)(lambda v: ctypes.addressof(api) if v <= 16 else None)
    get_version = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: ctypes.addressof(version))
    base = (ctypes.c_void_p * 2)(*(ctypes.cast(function, ctypes.c_void_p) for function in (get_api, get_version)))
    assert ctypes.CDLL(mhc_onnx.get_library_path()).RegisterCustomOps(None, base) == 1
    assert messages == ["mhc-onnx: this is onnxruntime 1.16.3, and the library needs 1.17 or later; upgrade it."]
