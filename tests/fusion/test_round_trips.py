"""Fused files that go on through other people's tools, and quantised files on their way in. The tools are real."""

import json
import logging
import os

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort
import pytest

import mhc_onnx
from support.fusing import normal, operator_counts, reasons, run_plain
from support.toolchain import output_of, require, unavailable
from support.written_sites import D, N, written_site

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

X = {"x": normal(2, 3, N, D)}
SUBLAYER = {"h_out": "MatMul (h_in, w)"}
CLAMPED = {"square": "Reshape (z_mix, square_shape)  clamped = Clip (square, low, high)", "rows": "Softmax (clamped)"}
# With no epsilon, the function body takes its other branch, in log space.
NO_EPSILON = {"read": "Identity (read_sigmoid)", "start": "Identity (rows)", "divisor": "Identity (sums)"}
NO_EPSILON |= {"row_divisor": "Identity (row_sums)", "column_divisor": "Identity (column_sums)"}
SITES = {"whole": ({}, "MhcPreSinkhorn"), "no epsilon": (NO_EPSILON, "MhcPreSinkhorn"), "clamped": (CLAMPED, "MhcPre")}


@pytest.fixture(autouse=True)
def root_logger_restored():
    """Importing onnxruntime's quantisers configures logging, which other tests would notice."""
    root = logging.getLogger()
    level = root.level
    handlers = list(root.handlers)
    yield
    root.setLevel(level)
    root.handlers = handlers


def two_sites(changes=None):
    """So that each function is called twice."""
    first = written_site(SUBLAYER | (changes or {}), {"w": normal(D, D) / 3, "low": -1.0, "high": 1.0})
    second = onnx.compose.add_prefix(first, "later_")
    return onnx.compose.merge_models(first, second, [("y", "later_x")])


def fuse(model, folder):
    """The fused model, and the report."""
    report = mhc_onnx.fuse(model, folder / "fused.onnx")
    return onnx.load(folder / "fused.onnx"), report


def our_nodes(model):
    return {op_type: count for op_type, count in operator_counts(model).items() if op_type.startswith("Mhc")}


def assert_runs_like(original, model, tolerance=2e-5):
    """On stock onnxruntime, with and without its optimiser, and on our kernels."""
    (expected,) = run_plain(original, X)
    stock = ort.InferenceSession(model.SerializeToString())
    for (got,) in (run_plain(model, X), stock.run(None, X), mhc_onnx.Session(model).run(None, X)):
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def saved_by_onnxruntime(model, folder, level=ort.GraphOptimizationLevel.ORT_ENABLE_BASIC):
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    options.optimized_model_filepath = str(folder / "saved.onnx")
    ort.InferenceSession(model.SerializeToString(), options)
    return onnx.load(folder / "saved.onnx")


def optimised_by_onnxscript(model, _):
    import onnxscript.optimizer

    return onnxscript.optimizer.optimize(model)


def slimmed(model, _):
    import onnxslim

    return onnxslim.slim(model)


OPTIMISERS = {
    "onnxruntime, basic": saved_by_onnxruntime,
    "onnxruntime, extended": lambda *given: saved_by_onnxruntime(
        *given, ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ),
    "onnx's inliner": lambda model, _: onnx.inliner.inline_local_functions(model),
    "onnxscript": optimised_by_onnxscript,
    "onnxslim": slimmed,
}


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("tool", OPTIMISERS)
def test_an_optimised_file_fuses_again(tool, site, tmp_path):
    changes, pre = SITES[site]
    original = two_sites(changes)
    model = original
    for _ in range(2):
        model, _ = fuse(OPTIMISERS[tool](fuse(model, tmp_path)[0], tmp_path), tmp_path)
        assert our_nodes(model) == {pre: 2, "MhcPost": 2}
        assert not {"If", "Loop", "Sigmoid", "Sqrt"} & set(operator_counts(model))
        assert_runs_like(original, model)


def to_float16(model, **options):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(model, **{"keep_io_types": True} | options)


@pytest.mark.parametrize("site", SITES)
def test_a_file_converted_to_float16_is_repaired(site, tmp_path):
    changes, pre = SITES[site]
    original = two_sites(changes)
    converted = to_float16(fuse(original, tmp_path)[0])
    with pytest.raises(mhc_onnx.MhcError, match=r"phi is float16.*mhc-onnx fuse"):
        mhc_onnx.Session(converted)
    model, _ = fuse(converted, tmp_path)
    assert our_nodes(model) == {pre: 2, "MhcPost": 2}
    assert_runs_like(original, model, tolerance=4e-3)
    types = {node.op_type: [port.type for port in node.inputs] for node in mhc_onnx.inspect(model).nodes}
    assert types == {pre: ["float16", *["float32"] * 3], "MhcPost": ["float16", "float32"] * 2}
    # Only the graph's input and output are cast, and what the mixing step that stayed reads and gives.
    assert operator_counts(model)["Cast"] == (6 if pre == "MhcPre" else 2)


def test_a_converted_file_without_value_info_is_repaired(tmp_path):
    original = two_sites(CLAMPED)
    model, _ = fuse(original, tmp_path)
    del model.graph.value_info[:]
    repaired, _ = fuse(to_float16(model, disable_shape_infer=True), tmp_path)
    assert_runs_like(original, repaired, tolerance=4e-3)


def test_a_gate_that_is_an_output_stays_float16(tmp_path):
    original = written_site(outputs=f", float[b,s,{N}] write")
    converted = to_float16(fuse(original, tmp_path)[0], keep_io_types=False)
    model, _ = fuse(converted, tmp_path)
    assert model.graph.output == converted.graph.output
    _, write = run_plain(model, {"x": X["x"].astype(np.float16)})
    np.testing.assert_allclose(write, run_plain(original, X)[1], atol=4e-3)


def weights_to(bits, **options):
    def quantise(model, _):
        from onnxruntime.quantization import QuantFormat
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        form = QuantFormat[options.get("form", "QOperator")]
        symmetric = options.get("symmetric", False)
        quantiser = MatMulNBitsQuantizer(model, bits=bits, block_size=16, is_symmetric=symmetric, quant_format=form)
        quantiser.process()
        return quantiser.model.model

    return quantise


def activations_to_int8(form):
    def quantise(model, folder):
        from onnxruntime import quantization

        class Samples(quantization.CalibrationDataReader):
            remaining = iter([X])

            def get_next(self):
                return next(self.remaining, None)

        paths = folder / "float.onnx", folder / "int8.onnx"
        onnx.save(model, paths[0])
        if form == "dynamic":
            quantization.quantize_dynamic(*paths)
        else:
            quantization.quantize_static(*paths, Samples(), quant_format=quantization.QuantFormat[form])
        return onnx.load(paths[1])

    return quantise


OF_WEIGHTS = {
    "int4": weights_to(4),
    "int4, symmetric": weights_to(4, symmetric=True),
    "int4, DequantizeLinear": weights_to(4, form="QDQ"),
    "int8": weights_to(8),
}
OF_ACTIVATIONS = {form: activations_to_int8(form) for form in ("dynamic", "QDQ", "QOperator")}


@pytest.mark.parametrize("quantiser", OF_WEIGHTS)
def test_quantised_weights_fuse_with_their_quantised_values(quantiser, tmp_path):
    quantised = OF_WEIGHTS[quantiser](two_sites(), tmp_path)
    model, _ = fuse(quantised, tmp_path)
    assert our_nodes(model) == {"MhcPreSinkhorn": 2, "MhcPost": 2}
    counts = [operator_counts(each) for each in (quantised, model)]
    assert [count["MatMulNBits"] + count["DequantizeLinear"] for count in counts] == [4, 2]
    np.testing.assert_allclose(run_plain(model, X)[0], run_plain(quantised, X)[0], atol=2e-5)


@pytest.mark.parametrize("quantiser", OF_ACTIVATIONS)
def test_quantised_activations_are_refused_by_name(quantiser, tmp_path):
    quantised = OF_ACTIVATIONS[quantiser](two_sites(), tmp_path)
    model, report = fuse(quantised, tmp_path)
    assert set(our_nodes(model)) <= {"MhcPost"}
    left = [finding for finding in report.findings if finding.verdict == "left"]
    assert len(left) >= 2
    assert all("quantised activations" in finding.reason for finding in left), reasons(left)


@pytest.mark.parametrize("quantiser", [*OF_WEIGHTS, *OF_ACTIVATIONS])
def test_quantising_a_fused_file_leaves_our_nodes_whole(quantiser, tmp_path):
    original = two_sites()
    quantised = (OF_WEIGHTS | OF_ACTIVATIONS)[quantiser](fuse(original, tmp_path)[0], tmp_path)
    assert our_nodes(quantised) == {"MhcPreSinkhorn": 2, "MhcPost": 2}
    assert len(quantised.graph.initializer) > len(fuse(original, tmp_path)[0].graph.initializer)
    assert_runs_like(original, quantised, tolerance=0.1)


@pytest.mark.parametrize("site", SITES)
def test_openvino_needs_the_lowered_file(site, tmp_path):
    try:
        import openvino
    except ImportError:
        unavailable("openvino not installed")
    original = two_sites(SITES[site][0])
    fuse(original, tmp_path)
    with pytest.raises(RuntimeError, match=r"ai\.mhc"):
        openvino.Core().read_model(tmp_path / "fused.onnx")
    mhc_onnx.lower(tmp_path / "fused.onnx", tmp_path / "lowered.onnx")
    compiled = openvino.Core().compile_model(tmp_path / "lowered.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(compiled(X)[0], run_plain(original, X)[0], atol=1e-4)


IN_NODE = """
const ort = require("onnxruntime-node");
const [model, data, dims] = process.argv.slice(1);
ort.InferenceSession.create(model)
    .then((session) => session.run({ x: new ort.Tensor("float32", JSON.parse(data), JSON.parse(dims)) }))
    .then((outputs) => console.log(JSON.stringify(Array.from(Object.values(outputs)[0].data))));
"""


def test_onnxruntime_node_runs_the_function_bodies(tmp_path):
    require("node")
    modules = os.environ.get("MHC_NODE_MODULES") or unavailable("MHC_NODE_MODULES is not set")
    original = two_sites()
    fuse(original, tmp_path)
    x = X["x"]
    arguments = tmp_path / "fused.onnx", x.ravel().tolist(), list(x.shape)
    y = json.loads(output_of("node", "-e", IN_NODE, *arguments, NODE_PATH=modules))
    np.testing.assert_allclose(np.reshape(y, x.shape), run_plain(original, X)[0], atol=2e-5)
