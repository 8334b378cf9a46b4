"""Whole 16-bit models. The expected values are NumPy's, which rounds after each operation as the graph says to."""

import numpy as np
import onnx_ir as ir
import pytest

from mhc_graph_ops.ops import reference
from mhc_graph_ops.ops.nodes import mhc_nodes
from mhc_graph_ops.runtime.preparation import prepare_for_runtime
from mhc_onnx import Session
from support.accuracy import assert_same_bits, correctly_rounded
from support.operators import BFLOAT16, WEIGHTS, case_id, chain_model, parse_model

pytestmark = pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=case_id)


def run(text, dtype, opset=18, **feeds):
    """HALF in `text` is the type's name, and CODE its number."""
    text = text.replace("HALF", dtype.name).replace("CODE", str(int(ir.DataType.from_numpy(dtype))))
    return Session(parse_model(text, opset)).run(None, feeds)


def noise(dtype, shape=(500,), seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def test_every_step_is_rounded(dtype):
    a, b = noise(dtype), noise(dtype, seed=1) * dtype.type(100)
    text = "g (HALF[N] a, HALF[N] b) => (HALF[N] y, HALF[N] s) { s = Add (a, b) d = Sub (s, b) y = Mul (d, d) }"
    y, s = run(text, dtype, a=a, b=b)
    assert_same_bits(s, a + b)
    assert_same_bits(y, (a + b - b) * (a + b - b))
    assert np.mean(y != a * a) > 0.5


def test_rounding_survives_moves_between_steps_and_the_graphs_own_casts(dtype):
    a = noise(np.float32)
    text = """g (float[N] a) => (float[N] y, float[N] z) {
        narrow = Cast <to = CODE> (a)
        y = Cast <to = 1> (narrow)
        square = Mul (narrow, narrow)
        moved = Transpose (square)
        cube = Mul (moved, narrow)
        z = CastLike (cube, a)
    }"""
    y, z = run(text, dtype, a=a)
    narrow = a.astype(dtype)
    assert_same_bits(y, narrow.astype(np.float32))
    assert_same_bits(z, (narrow * narrow * narrow).astype(np.float32))


def test_rounding_survives_patterns_that_the_runtime_fuses(dtype):
    rng = np.random.default_rng(0)
    # Integers, so that float32 sums are exact in any order.
    x, w, b = (rng.integers(-40, 40, shape).astype(dtype) for shape in [(50, 16), (16, 16), (16,)])
    text = """g (HALF[50,16] x, HALF[16,16] w, HALF[16] b) => (HALF[50,16] y, HALF[50,16] silu)
        <float small = {0.001}> {
        product = MatMul (x, w)
        y = Add (product, b)
        scale = Cast <to = CODE> (small)
        scaled = Mul (product, scale)
        gate = Sigmoid (scaled)
        silu = Mul (scaled, gate)
    }"""
    y, silu = run(text, dtype, x=x, w=w, b=b)
    product = (x.astype(np.float32) @ w.astype(np.float32)).astype(dtype)
    scaled = product * dtype.type(0.001)
    assert_same_bits(y, product + b)
    assert np.mean(silu == scaled * correctly_rounded(1 / (1 + np.exp(-scaled.astype(np.float64))), dtype)) > 0.99


def test_rounding_inside_a_norm_survives(dtype):
    text = """g (HALF[N,64] x, HALF[64] gain) => (HALF[N,64] y) <float two = {2}, float eps = {1e-6}> {
        wide = Cast <to = 1> (x)
        squares = Pow (wide, two)
        mean = ReduceMean <axes = [-1]> (squares)
        guarded = Add (mean, eps)
        rms = Sqrt (guarded)
        normal = Div (wide, rms)
        narrow = Cast <to = CODE> (normal)
        y = Mul (narrow, gain)
    }"""
    x, gain = noise(dtype, (30, 64)), noise(dtype, (64,), seed=1)
    wide = x.astype(np.float64)
    expected = correctly_rounded(wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-6), dtype) * gain
    assert np.mean(run(text, dtype, opset=17, x=x, gain=gain)[0] == expected) > 0.99


def test_subgraphs_are_widened(dtype):
    text = """g (HALF[N] a, int64 count, bool go) => (HALF[N] y) {
        start = If (go) <
            then_branch = yes () => (HALF[N] squared) { squared = Mul (a, a) },
            else_branch = no () => (HALF[N] negated) { negated = Neg (a) }
        >
        y = Loop (count, go, start) <body = step (int64 i, bool on, HALF[N] before) => (bool still, HALF[N] after) {
            still = Identity (on)
            scaled = Mul (before, a)
            after = Add (scaled, start)
        }>
    }"""
    a = noise(dtype)
    (y,) = run(text, dtype, a=a, count=np.array(2), go=np.array(True))
    assert_same_bits(y, (a * a * a + a * a) * a + a * a)


def test_one_function_may_be_called_with_several_types(dtype):
    text = """g (float[N] a) => (float[N] y, float[N] z) {
            y = local.Cube <kind = CODE> (a)
            z = local.Cube <kind = 1> (a)
        }
        <domain: "local", opset_import: ["": 18]>
        Cube <kind> (x) => (y) {
            narrow = Cast <to: int = @kind> (x)
            square = Mul (narrow, narrow)
            cube = Mul (square, narrow)
            y = Cast <to = 1> (cube)
        }"""
    a = noise(np.float32)
    y, z = run(text, dtype, a=a)
    narrow = a.astype(dtype)
    assert_same_bits(y, (narrow * narrow * narrow).astype(np.float32))
    assert_same_bits(z, a * a * a)


def test_operators_of_mixed_types_and_with_types_in_attributes(dtype):
    text = """g (HALF[6] a) => (HALF[2] top, int64[2] where, HALF[6] picked, HALF[6] summed, HALF[2,2] eye, int64 size)
        <int64[1] k = {2}, int64[2,1] at = {0, 0}, float[2,2] like = {0, 0, 0, 0}> {
        top, where = TopK (a, k)
        shape = Shape (a)
        zeros = ConstantOfShape <value = HALF[1] {0}> (shape)
        positive = Greater (a, zeros)
        picked = Where (positive, a, zeros)
        summed = ScatterND <reduction = "add"> (zeros, at, top)
        eye = EyeLike <dtype = CODE> (like)
        size = Size (a)
    }"""
    results = run(text, dtype, a=np.array([1, -2, 3, -4, 5, -6]).astype(dtype))
    expected = [[5, 3], [4, 2], [1, 0, 3, 0, 5, 0], [8, 0, 0, 0, 0, 0], [[1, 0], [0, 1]], 6]
    assert [result.tolist() for result in results] == expected


def test_operators_that_only_move_values_keep_their_type(dtype):
    text = """g (HALF[2,4] a) => (HALF[1,1] y) <int64[1] z = {0}, int64[1] one = {1}, int64[1,1] at = {1}> {
        b = Concat <axis = 0> (a, a)
        c, unused = Split <num_outputs = 2> (b)
        d = Transpose (c)
        e = Unsqueeze (d, z)
        f = Squeeze (e, z)
        shape = Shape (a)
        h = Reshape (f, shape)
        i = GatherND (h, at)
        j = GatherElements <axis = 1> (i, at)
        k = Gather (j, z)
        l = Slice (k, z, one)
        m = Flatten (l)
        y = Identity (m)
    }"""
    assert not prepare_for_runtime(ir.from_proto(parse_model(text.replace("HALF", dtype.name))))
    assert run(text, dtype, a=np.arange(8).reshape(2, 4).astype(dtype))[0].item() == 6


def test_our_nodes_stay_on_their_16_bit_kernels(dtype):
    model = ir.from_proto(chain_model(dtype=dtype))
    assert prepare_for_runtime(model)
    assert [node.inputs[0].dtype.numpy() for node in mhc_nodes(model)] == [dtype] * 4


def test_a_chain_of_sites_matches_the_formulas_rounded_at_each_value(dtype):
    model = chain_model(dtype=dtype)
    weights = {name: value.const_value.numpy() for name, value in ir.from_proto(model).graph.initializers.items()}
    x = noise(dtype, (2, 9, 4, 32))
    (got,) = Session(model).run(None, {"x": x})

    def rounded(values):
        return correctly_rounded(values, dtype).astype(np.float64)

    for at in ("site0.", "site1."):
        h_in, h_post, h_res = reference.pre_sinkhorn(x, *(weights[at + name] for name in WEIGHTS))
        h_out = rounded(np.tanh(rounded(rounded(h_in) @ weights[at + "w"].astype(np.float64))))
        x = rounded(reference.post(x, h_res.reshape(2, 9, 4, 4), h_out, h_post))
    assert np.mean(got == x) > 0.9


def test_a_functions_inner_name_may_be_that_of_a_value_in_a_later_branch(dtype):
    text = """
        g (HALF[2] x, bool go) => (HALF[2] y) {
            called = local.F (x)
            y = If (go) <
                then_branch = yes () => (HALF[2] a) { inner = Neg (called)  a = Add (inner, inner) },
                else_branch = no () => (HALF[2] b) { b = Abs (called) }
            >
        }
        <domain: "local", opset_import: ["": 18]> F (v) => (w) { inner = Add (v, v)  w = Add (inner, v) }"""
    (y,) = run(text, dtype, x=np.array([1, 2], dtype), go=np.array(True))
    assert y.tolist() == [-6, -12]
