"""What onnxruntime's QMoE and MoE do on CPU, little of which is documented. The export of experts relies on it all."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from ml_dtypes import float8_e8m0fnu
from onnx import helper, numpy_helper

from support.experts import OLD_RUNTIME, fp4_values, relative_error

pytestmark = pytest.mark.skipif(OLD_RUNTIME, reason="needs onnxruntime 1.32")

COUNT = 4
HIDDEN = 64
INNER = 32
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.0, "activation_beta": 0.0}
FP4 = {"quant_type": "fp4", "expert_weight_bits": 4, "block_size": 32, "weights_prepacked": 1}
EXACT = 2e-6


def run(op_type, inputs, attributes):
    """`inputs` has an array or None for each port. Those of rank 2 are fed, and the others are weights."""
    named = {f"in{index}": array for index, array in enumerate(inputs) if array is not None}
    feeds = {name: array.astype(np.float32) for name, array in named.items() if array.ndim == 2}
    ports = ["" if array is None else f"in{index}" for index, array in enumerate(inputs)]
    given = {name: value for name, value in attributes.items() if value is not None}
    graph = helper.make_graph(
        [helper.make_node(op_type, ports, ["y"], domain="com.microsoft", **given)],
        "one node",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in feeds],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in named.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=12)
    return ort.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


class Case:
    """Each token selects two experts, and has a weight for all four."""

    def __init__(self, tokens=5):
        random = np.random.default_rng(0)
        self.x = random.standard_normal((tokens, HIDDEN)).astype(np.float32)
        self.selection = (random.random((tokens, COUNT)).argsort() < 2).astype(np.float32)
        self.weighting = random.uniform(-1, 2, (tokens, COUNT)).astype(np.float32)
        shapes = [(COUNT, 2 * INNER, HIDDEN), (COUNT, HIDDEN, INNER)]
        self.codes = [random.integers(0, 256, (e, n, k // 2), np.uint8) for e, n, k in shapes]
        self.scales = [random.integers(122, 126, (e, n, k // 32), np.uint8) for e, n, k in shapes]

    def matrices(self):
        pairs = zip(self.codes, self.scales, strict=True)
        return [fp4_values(codes) * 2.0 ** (scales.repeat(32, -1) - 127.0) for codes, scales in pairs]

    def expected(self, limit=1.0, weights=None):
        gate_up, down = self.matrices()
        both = np.einsum("enk,tk->ten", gate_up, self.x)
        gate = np.minimum(both[..., 0::2], limit)
        inner = gate * (1 + np.tanh(gate / 2)) / 2 * np.clip(both[..., 1::2], -limit, limit)
        weights = self.selection * self.weighting if weights is None else weights
        return np.einsum("te,edi,tei->td", weights, down, inner)

    def qmoe(self, **changes):
        first, second = (scales.view(float8_e8m0fnu) for scales in self.scales)
        ones = np.ones(COUNT, np.float32)
        inputs = [self.x, self.selection, self.codes[0], first, None, self.codes[1], second, *[None] * 7]
        return run(
            "QMoE", [*inputs, self.weighting, ones, ones], SWIGLU | FP4 | {"k": 2, "swiglu_limit": 1.0} | changes
        )

    def moe(self, **changes):
        gate_up, down = (matrix.astype(np.float32) for matrix in self.matrices())
        attributes = SWIGLU | {"k": 2, "swiglu_limit": 1.0, "normalize_routing_weights": 1} | changes
        return run("MoE", [self.x, self.selection, gate_up, None, down], attributes)


@pytest.mark.parametrize("tokens", [1, 5, 200])
def test_qmoe_chooses_by_one_table_and_weighs_by_the_other(tokens):
    case = Case(tokens)
    assert relative_error(case.qmoe(), case.expected()) < EXACT
    assert relative_error(case.qmoe(), case.expected(weights=case.weighting)) > 0.1


def test_qmoe_takes_the_even_column_from_the_low_nibble():
    case = Case()
    result = case.qmoe()
    case.codes = [codes << 4 | codes >> 4 for codes in case.codes]
    assert relative_error(result, case.expected()) > 0.1
    assert relative_error(case.qmoe(), case.expected()) < EXACT


def test_gate_and_up_rows_alternate_with_gate_first():
    case = Case()
    case.codes[0][:, 0::2] = 0x22  # every gate weight is positive,
    case.x = -np.abs(case.x) * 1000  # so silu shuts, where a clipped up would not
    assert np.abs(case.qmoe()).max() < 1e-6
    assert np.abs(case.moe()).max() < 1e-6


@pytest.mark.parametrize("change", [{"weights_prepacked": None}, {"swiglu_fusion": 0}, {"swiglu_fusion": 2}])
def test_qmoe_refuses_other_layouts(change):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        Case().qmoe(**change)


def test_qmoe_does_not_normalise_the_weights_that_it_is_given():
    case = Case()
    assert relative_error(case.qmoe(normalize_routing_weights=1), case.expected()) < EXACT


@pytest.mark.parametrize(("attribute", "limit"), [(0.5, 0.5), (np.inf, np.inf), (None, np.inf)])
def test_the_limit_bounds_gate_from_above_and_up_on_both_sides(attribute, limit):
    case = Case()
    case.x *= 8
    assert relative_error(case.qmoe(swiglu_limit=attribute), case.expected(limit)) < EXACT
    assert relative_error(case.moe(swiglu_limit=attribute), case.expected(limit, case.selection / 2)) < EXACT
    assert relative_error(case.expected(10.0), case.expected(limit)) > 0.1


def test_qmoe_drops_no_small_weight():
    case = Case()
    case.weighting *= 1e-20
    assert relative_error(case.qmoe(), case.expected()) < EXACT


def test_a_spare_choice_of_weight_zero_adds_nothing():
    case = Case()
    case.weighting *= case.selection
    case.weighting[0] = 0
    result = case.qmoe(k=3)
    assert relative_error(result, case.expected()) < EXACT
    assert not result[0].any()


@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize(("byte", "input_scale"), [(0, 2.0**120), (1, 2.0**120), (250, 2.0**-120), (254, 2.0**-120)])
def test_qmoe_takes_extreme_scales_at_their_value(tokens, byte, input_scale):
    case = Case(tokens)
    case.codes[0] &= 0xBB  # at most 1.5, so that every weight is a finite float32
    case.scales[0][:] = byte
    case.x *= input_scale
    assert relative_error(case.qmoe(swiglu_limit=np.inf), case.expected(np.inf)) < EXACT


def test_scale_byte_255_is_nan():
    case = Case()
    case.scales[1][:, 3] = 255
    assert (np.isnan(case.qmoe()) == (np.arange(HIDDEN) == 3)).all()


def test_no_tokens():
    case = Case(0)
    assert case.qmoe().shape == case.moe().shape == (0, HIDDEN)


def test_moe_gives_a_single_choice_the_weight_one():
    case = Case()
    case.selection = np.eye(COUNT)[[2, 0, 3, 3, 1]]
    assert relative_error(case.moe(k=1), case.expected(weights=case.selection)) < EXACT
    assert relative_error(case.moe(k=1, normalize_routing_weights=0), case.expected(weights=case.selection)) > 0.1
