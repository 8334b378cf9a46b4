"""Each form that experts are written in, against float64."""

import dataclasses
import math
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from mhc_graph_ops.commands.convert import LOWERING_PASSES
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import load, save
from mhc_graph_ops.io.streaming import FileRange
from mhc_graph_ops.passes.experts import require_runtime
from mhc_graph_ops.passes.running import run_passes
from mhc_graph_ops.runtime import session
from mhc_graph_ops.runtime.session import Session
from support.experts import (
    FORMS,
    TYPES,
    empty_experts,
    experts_model,
    fp8_values,
    random_experts,
    random_feeds,
    relative_error,
    runnable,
    save_experts,
    store,
)

EXACT = 2e-6
HALF_TYPES = [TYPES.BFLOAT16, TYPES.FLOAT16]


def form_of(model):
    (node,) = (node for node in model.graph if node.domain)
    return node.op_type, model.graph.initializers["layer.experts.down"].dtype


@pytest.mark.parametrize(
    ("kind", "sizes", "form"),
    [
        ("fp4", {}, ("QMoE", TYPES.UINT8)),
        ("fp4", {"count": 2}, ("QMoE", TYPES.UINT8)),  # fewer experts than choices
        ("float", {"hidden": 7, "inner": 5}, ("ExpertsFloat32", TYPES.FLOAT)),
        ("bfloat16", {"hidden": 130, "inner": 300}, ("Experts16Bit", TYPES.BFLOAT16)),
        ("float16", {"count": 1}, ("Experts16Bit", TYPES.FLOAT16)),
        ("fp8:128x128", {"hidden": 256, "inner": 384}, ("ExpertsFp8", TYPES.UINT8)),
        ("fp8:128x128:float", {"hidden": 200, "inner": 130}, ("ExpertsFp8", TYPES.UINT8)),
        ("fp8:48x40:float", {"hidden": 200, "inner": 130}, ("ExpertsFp8", TYPES.UINT8)),
        ("fp8:256x32", {"hidden": 300}, ("ExpertsFp8", TYPES.UINT8)),
        ("fp8:999x999:float", {"hidden": 200}, ("ExpertsFp8", TYPES.UINT8)),  # one scale for a matrix
        ("fp4:1x32:float", {}, ("ExpertsFloat32", TYPES.FLOAT)),
        ("fp4", {"inner": 48}, ("ExpertsFloat32", TYPES.FLOAT)),
        ("fp8:32x32+fp8:16x16", {}, ("ExpertsFloat32", TYPES.FLOAT)),
        ("fp4+fp8:32x32+bfloat16", {}, ("ExpertsFloat32", TYPES.FLOAT)),
        ("float16+bfloat16", {}, ("ExpertsFloat32", TYPES.FLOAT)),
    ],
)
def test_a_float32_model_is_exact_on_stock_onnxruntime(tmp_path, kind, sizes, form):
    experts = random_experts(tmp_path, kind, **sizes)
    path = save_experts(tmp_path, experts.weights)
    assert form_of(load(path)) == form
    stock = ort.InferenceSession(runnable(path))
    for tokens in (1, 2, 40):
        feeds = random_feeds(experts.weights, tokens)
        assert relative_error(stock.run(None, feeds)[0], experts.expected(feeds)) < EXACT
    assert stock.run(None, random_feeds(experts.weights, 0))[0].shape == (0, experts.gate.shape[2])


@pytest.mark.parametrize("kind", FORMS)
def test_no_limit(tmp_path, kind):
    experts = random_experts(tmp_path, kind, limit=math.inf)
    feeds = random_feeds(experts.weights, 9)
    feeds["x"] *= 30
    (result,) = Session(runnable(save_experts(tmp_path, experts.weights))).run(None, feeds)
    assert relative_error(result, experts.expected(feeds)) < EXACT


@pytest.mark.parametrize("kind", FORMS)
def test_a_nan_stays_in_its_token(tmp_path, kind):
    experts = random_experts(tmp_path, kind)
    feeds = random_feeds(experts.weights, 9)
    expected = experts.expected(feeds)
    feeds["x"][0, 0] = np.nan
    (result,) = Session(runnable(save_experts(tmp_path, experts.weights))).run(None, feeds)
    assert np.isnan(result[0]).all()
    assert relative_error(result[1:], expected[1:]) < EXACT


@pytest.mark.parametrize("in_function", [False, True])
@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize("kind", [*FORMS, "fp4:1x32:float"])
def test_a_16_bit_model_rounds_the_result_once(tmp_path, kind, dtype, in_function):
    experts = random_experts(tmp_path, kind)
    model = experts_model(experts.weights, dtype)
    if ":" not in kind and kind != "fp4":
        assert form_of(model) == ("Experts16Bit", dtype)
        for name in ("gate", "up", "down"):
            setattr(experts, name, getattr(experts, name).astype(dtype.numpy()).astype(np.float64))
    save(inside_a_function(model) if in_function else model, tmp_path / "model.onnx", external_data=True)
    feeds = random_feeds(experts.weights, 60, dtype)
    (result,) = Session(runnable(tmp_path / "model.onnx")).run(None, feeds)
    assert result.dtype == dtype.numpy()
    assert np.mean(result == experts.expected(feeds).astype(dtype.numpy())) > 0.99


def inside_a_function(model):
    body = model.graph.clone()
    weights = list(body.initializers.values())
    body.initializers.clear()
    body.inputs.extend(weights)
    function = ir.Function("user", "Layer", graph=body, attributes=[])
    graph = model.graph
    (old,) = graph.outputs
    call = ir.node("Layer", [*graph.inputs, *graph.initializers.values()], domain="user")
    call.outputs[0].name = "result"
    call.outputs[0].type = old.type
    call.outputs[0].shape = old.shape
    graph.outputs[0] = call.outputs[0]
    graph.remove(list(graph), safe=True)
    graph.append(call)
    graph.opset_imports["user"] = 1
    model.functions[function.identifier()] = function
    return model


def test_every_fp8_code_has_its_value(tmp_path):
    experts = random_experts(tmp_path, "fp8:999x999", count=1, hidden=256, inner=1)
    codes = np.arange(256, dtype=np.uint8)[:, None]
    (down,) = experts.weights.down
    down = dataclasses.replace(down, data=store(tmp_path / "shard", codes, down.dtype).data)
    path = save_experts(tmp_path, dataclasses.replace(experts.weights, down=[down]))
    (result,) = Session(path).run(None, random_feeds(experts.weights, 1))[0]
    np.testing.assert_allclose(result / result[0x38], fp8_values(codes[:, 0]), rtol=1e-6)  # 0x38 is 1


@pytest.mark.parametrize("dtype", [TYPES.FLOAT, TYPES.BFLOAT16])
@pytest.mark.parametrize("kind", FORMS)
def test_writing_reads_nothing_and_types_every_value(tmp_path, monkeypatch, kind, dtype):
    experts = random_experts(tmp_path, kind)
    monkeypatch.setattr(FileRange, "read", lambda _: pytest.fail("a weight was read"))
    graph = experts_model(experts.weights, dtype).graph
    assert [value.name for value in graph.outputs] == ["y"]
    assert all(value.type and value.shape is not None for node in graph for value in node.outputs)
    for name, value in graph.initializers.items():
        assert name.startswith("layer.experts.")
        assert max(piece.nbytes for piece in value.const_value.pieces) <= value.const_value.nbytes // 5


MEASURE_MEMORY = """
import sys
import numpy as np
import onnxruntime as ort
from mhc_graph_ops.runtime.session import Session

def resident(kind):
    (line,) = (line for line in open("/proc/self/status") if line.startswith(kind))
    return int(line.split()[1]) * 1024

def stock(path, disable_prepacking):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", disable_prepacking)
    return ort.InferenceSession(path, options)

path, dtype = sys.argv[1:]
feeds = {"x": np.ones((1, 1024), dtype), "indices": np.array([[3, 90, 7]]), "shares": np.ones((1, 3), np.float32)}
openers = [Session] if dtype == "bfloat16" else [Session, lambda path: stock(path, "0"), lambda path: stock(path, "1")]
for open_model in openers:
    before = resident("RssAnon"), resident("RssFile")
    session = open_model(path)
    session.run(None, feeds)
    print(resident("RssAnon") - before[0], resident("RssFile") - before[1])
    del session
"""


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("fp4", TYPES.BFLOAT16),
        ("fp4", TYPES.FLOAT),
        ("fp8", TYPES.FLOAT16),
        ("float", TYPES.FLOAT),
        ("bfloat16", TYPES.FLOAT),
        ("bfloat16", TYPES.BFLOAT16),
        ("float16", TYPES.FLOAT16),
    ],
)
def test_a_step_copies_no_weights_and_reads_only_its_experts(tmp_path, kind, dtype):
    """The weights take from 0.4 to 3 GiB."""
    path = save_experts(tmp_path, empty_experts(tmp_path, kind, count=256, size=1024), dtype)
    data = path.with_suffix(".onnx.data").stat()
    assert data.st_blocks * 512 < 2**20
    command = [sys.executable, "-c", MEASURE_MEMORY, runnable(path), dtype.numpy().name]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    private, mapped = np.array([line.split() for line in lines], int).max(axis=0)
    assert private < 2**26
    assert mapped < data.st_size / 4


@pytest.mark.parametrize(
    ("kind", "too_old", "first"), [("fp4", (1, 31, 1), (1, 32)), ("float", (1, 23, 0), (1, 23, 1))]
)
def test_an_old_runtime_is_told_to_upgrade_or_lower(tmp_path, kind, too_old, first):
    model = load(save_experts(tmp_path, random_experts(tmp_path, kind).weights))
    with pytest.raises(MhcError, match=rf"{'.'.join(map(str, first))} or later.*Upgrade.*mhc-onnx lower"):
        require_runtime(model, too_old)
    require_runtime(model, first)
    run_passes(model, LOWERING_PASSES)
    require_runtime(model, (1, 20))


@pytest.mark.parametrize("kind", ["bfloat16", "fp8:32x32"])
def test_the_loop_forms_need_no_new_runtime(tmp_path, kind):
    model = experts_model(random_experts(tmp_path, kind).weights)
    require_runtime(model, (1, 20))
    assert model.ir_version == 10
    assert "com.microsoft" not in model.opset_imports


def test_session_gives_that_advice(tmp_path, monkeypatch):
    monkeypatch.setattr(session.ort, "__version__", "1.24.1")
    with pytest.raises(MhcError, match="mhc-onnx lower"):
        Session(save_experts(tmp_path, random_experts(tmp_path, "fp4").weights))
