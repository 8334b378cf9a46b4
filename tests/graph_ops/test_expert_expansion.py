"""What `lower`, `fuse`, `inspect` and the Ascend commands do with experts."""

import math
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import mhc_onnx
from mhc_graph_ops.commands.inspect import inspect
from mhc_graph_ops.io import load, save
from mhc_graph_ops.io.streaming import FileRange
from mhc_graph_ops.runtime.session import Session
from support.ascend import ascend
from support.cli import mhc_onnx_command
from support.experts import (
    FORMS,
    TYPES,
    empty_experts,
    experts_model,
    random_experts,
    random_feeds,
    relative_error,
    runnable,
    save_experts,
)

STORED = Path(__file__).parents[1] / "stored" / "experts_v1"
EXACT = 2e-6
OF_DATA_DEPENDENT_SHAPE = {"Compress", "If", "Loop", "NonZero", "Scan", "Unique"}


def lowered(path):
    mhc_onnx.lower(path, path.with_name("lowered.onnx"))
    return path.with_name("lowered.onnx")


def operators(path):
    return [node.op_type for node in load(path).graph if node.domain]


@pytest.fixture
def no_reading(monkeypatch):
    """Call it to make every later reading of an expert's weights fail."""
    to_array = ir.ExternalTensor.numpy

    def refuse(tensor):
        assert "experts" not in tensor.name
        return to_array(tensor)

    def forbid():
        monkeypatch.setattr(FileRange, "read", lambda _: pytest.fail("a weight was read"))
        monkeypatch.setattr(ir.ExternalTensor, "numpy", refuse)

    return forbid


@pytest.mark.parametrize("limit", [1.0, math.inf])
@pytest.mark.parametrize("kind", FORMS)
def test_lowering_is_exact_in_float32(tmp_path, kind, limit):
    experts = random_experts(tmp_path, kind, hidden=160, inner=288, limit=limit)
    session = Session(lowered(save_experts(tmp_path, experts.weights)))
    for tokens in (1, 2, 40):
        feeds = random_feeds(experts.weights, tokens)
        assert relative_error(session.run(None, feeds)[0], experts.expected(feeds)) < EXACT
    assert session.run(None, random_feeds(experts.weights, 0))[0].shape == (0, 160)


def test_the_blocks_hold_any_routing(tmp_path):
    experts = random_experts(tmp_path, "float", hidden=4, inner=3)
    session = Session(lowered(save_experts(tmp_path, experts.weights)))
    random = np.random.default_rng(0)
    for tokens in range(1, 25):
        feeds = random_feeds(experts.weights, tokens)
        for evenness in (0.01, 0.3, 10):
            feeds["indices"] = random.choice(5, (tokens, 3), p=random.dirichlet([evenness] * 5))
            assert relative_error(session.run(None, feeds)[0], experts.expected(feeds)) < EXACT


@pytest.mark.parametrize("dtype", [TYPES.BFLOAT16, TYPES.FLOAT16])
@pytest.mark.parametrize("kind", FORMS)
def test_a_lowered_model_is_plain_and_has_weights_of_its_own_type(tmp_path, kind, dtype):
    experts = random_experts(tmp_path, kind)
    path = lowered(save_experts(tmp_path, experts.weights, dtype))
    model = load(path)
    assert (model.ir_version, model.opset_imports, model.functions) == (10, {"": 18}, {})
    assert OF_DATA_DEPENDENT_SHAPE.isdisjoint(node.op_type for node in model.graph)
    assert all(value.type and value.shape is not None for node in model.graph for value in node.outputs)
    for value, expected in zip(
        model.graph.initializers.values(), (experts.gate, experts.up, experts.down), strict=True
    ):
        assert value.dtype == dtype
        np.testing.assert_array_equal(value.const_value.numpy(), expected.astype(np.float32).astype(dtype.numpy()))
    feeds = random_feeds(experts.weights, 20, dtype)
    last_place = 2.0**-7 if dtype == TYPES.BFLOAT16 else 2.0**-10
    assert relative_error(Session(path).run(None, feeds)[0], experts.expected(feeds)) < 2 * last_place


@pytest.mark.parametrize("kind", FORMS)
def test_lowering_in_place_with_fixed_sizes_embedded_weights_and_no_value_info(tmp_path, kind):
    experts = random_experts(tmp_path, kind)
    proto = ir.to_proto(experts_model(experts.weights, tokens=4))
    del proto.graph.value_info[:]
    onnx.save(proto, tmp_path / "model.onnx")
    mhc_onnx.lower(tmp_path / "model.onnx", tmp_path / "model.onnx")
    assert operators(tmp_path / "model.onnx") == []
    feeds = random_feeds(experts.weights, 4)
    assert relative_error(Session(tmp_path / "model.onnx").run(None, feeds)[0], experts.expected(feeds)) < EXACT


@pytest.mark.parametrize("name", ["fp4", "float", "bfloat16", "fp8"])
def test_stored_files_expand_to_what_they_compute(tmp_path, name):
    """If this fails, a layout has changed. Give the new one a new version, and keep reading these files."""
    path = Path(shutil.copy(STORED / f"{name}.onnx", tmp_path))
    random = np.random.default_rng(0)
    feeds = {
        "x": random.standard_normal((6, 32), np.float32),
        "indices": random.integers(0, 2, (6, 3)),
        "shares": random.random((6, 3), np.float32),
    }
    assert operators(path)
    assert operators(lowered(path)) == []
    assert (
        relative_error(Session(lowered(path)).run(None, feeds)[0], Session(runnable(path)).run(None, feeds)[0]) < EXACT
    )


@pytest.mark.parametrize("kind", ["fp4", "fp8", "float", "bfloat16"])
def test_holes_stay_holes_and_are_never_read(tmp_path, no_reading, kind):
    no_reading()
    path = save_experts(tmp_path, empty_experts(tmp_path, kind, count=64, size=2048))
    assert ascend("prepare", path, tmp_path / "atc.onnx").status == 0
    for output in (lowered(path), tmp_path / "atc.onnx"):
        data = output.with_suffix(".onnx.data").stat()
        assert data.st_size >= 3 * 2**30
        assert data.st_blocks * 512 < 2**20


@pytest.mark.parametrize("kind", FORMS)
def test_check_and_inspect_read_no_weights(tmp_path, no_reading, kind):
    path = save_experts(tmp_path, random_experts(tmp_path, kind).weights, TYPES.BFLOAT16)
    no_reading()
    report = ascend("check", path, "--json").json()
    assert (report["passed"], report["without_plugin"]) == (True, {})
    assert inspect(path).findings == []


@pytest.mark.parametrize("kind", FORMS)
def test_fuse_leaves_experts_whole(tmp_path, kind):
    path = save_experts(tmp_path, random_experts(tmp_path, kind).weights, TYPES.BFLOAT16)
    report = mhc_onnx.fuse(path, tmp_path / "fused.onnx", inline_functions=True)
    assert (report.after, report.findings) == (report.before, [])
    assert operators(tmp_path / "fused.onnx") == operators(path)


@pytest.mark.parametrize("kind", FORMS)
def test_the_atc_copy_computes_the_same(tmp_path, kind):
    experts = random_experts(tmp_path, kind)
    assert ascend("prepare", save_experts(tmp_path, experts.weights), tmp_path / "atc.onnx").status == 0
    assert operators(tmp_path / "atc.onnx") == []
    feeds = random_feeds(experts.weights, 7)
    assert relative_error(Session(tmp_path / "atc.onnx").run(None, feeds)[0], experts.expected(feeds)) < EXACT


def test_an_input_with_a_default_is_a_constant_in_the_atc_copy_and_the_test_data(tmp_path):
    experts = random_experts(tmp_path, "fp4")
    model = experts_model(experts.weights, tokens=4)
    indices = model.graph.inputs[1]
    indices.const_value = ir.tensor(random_feeds(experts.weights, 4)["indices"], name="indices")
    model.graph.register_initializer(indices)
    path = tmp_path / "model.onnx"
    save(model, path, external_data=True)

    assert ascend("prepare", path, tmp_path / "atc.onnx").status == 0
    assert [value.name for value in load(tmp_path / "atc.onnx").graph.inputs] == ["x", "shares"]
    result = ascend(
        "compile", runnable(path), tmp_path / "out", "--json", "--dry-run", "--test-data", tmp_path / "data"
    )
    data = result.json()["test_data"]
    x, shares, y = (np.fromfile(file, np.float32).reshape(4, -1) for file in data["inputs"] + data["expected"])
    assert (
        relative_error(y, experts.expected({"x": x, "indices": indices.const_value.numpy(), "shares": shares})) < EXACT
    )


def set_attribute(name, value):
    return lambda node: node.attributes.add(ir.convenience.convert_attribute(name, value))


def copy_input(source, target):
    return lambda node: node.replace_input_with(target, node.inputs[source])


def edit_producer(port, edit):
    return lambda node: edit(node.inputs[port].producer())


@pytest.mark.parametrize(
    "edit",
    [
        set_attribute("activation_alpha", 1.702),
        set_attribute("normalize_routing_weights", 1),
        set_attribute("quant_type", "nvfp4"),
        set_attribute("k", 2),
        copy_input(14, 1),  # chooses by the weights
        copy_input(14, 4),  # a bias
        copy_input(3, 6),  # scales of another shape
        lambda node: node.replace_input_with(14, None),
        edit_producer(14, set_attribute("reduction", "max")),
        edit_producer(15, set_attribute("value", ir.tensor(np.float32([2])))),
    ],
)
def test_another_qmoe_is_left_alone_and_reported(tmp_path, edit):
    model = experts_model(random_experts(tmp_path, "fp4").weights)
    edit(next(node for node in model.graph if node.op_type == "QMoE"))
    save(model, tmp_path / "model.onnx")
    assert operators(lowered(tmp_path / "model.onnx")) == ["QMoE"]
    assert load(tmp_path / "lowered.onnx").ir_version == 12
    assert ascend("check", tmp_path / "model.onnx", "--json").json()["without_plugin"] == {"com.microsoft::QMoE": 1}


def test_another_moe_is_left_alone_and_reported(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
        moe (float[T,1] x, float[T,2] logits) => (float[T,1] y) <float[2,1,1] w = {1, 2}> {
            y = com.microsoft.MoE <k = 1> (x, logits, w, "", w)
        }
    """)
    onnx.save(model, tmp_path / "model.onnx")
    assert operators(lowered(tmp_path / "model.onnx")) == ["MoE"]
    assert ascend("check", tmp_path / "model.onnx", "--json").json()["without_plugin"] == {"com.microsoft::MoE": 1}


@pytest.mark.parametrize(
    "edit",
    [
        set_attribute("inner_size", 1000),
        set_attribute("limit", "none"),
        copy_input(0, 3),
        copy_input(8, 6),
        lambda node: node.graph.opset_imports.update({node.domain: 2}),
    ],
)
def test_a_damaged_or_newer_call_is_refused(tmp_path, edit):
    model = experts_model(random_experts(tmp_path, "fp8:32x32").weights)
    edit(next(node for node in model.graph if node.domain))
    save(model, tmp_path / "model.onnx", check=False)
    result = mhc_onnx_command("lower", tmp_path / "model.onnx", tmp_path / "out.onnx")
    assert result.status == 2
    assert "export the model again" in " ".join(result.err.split())


@pytest.mark.parametrize("command", [["lower"], ["ascend", "prepare", "--soc", "Ascend910B3"]])
def test_a_disk_too_small_for_the_expansion_is_explained(tmp_path, monkeypatch, command):
    path = save_experts(tmp_path, random_experts(tmp_path, "fp4").weights, TYPES.BFLOAT16)
    usage = shutil.disk_usage(tmp_path)._replace(free=2 * path.with_suffix(".onnx.data").stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    result = mhc_onnx_command(*command, path, tmp_path / "out.onnx")
    assert result.status == 2
    assert "standard operators need them in bfloat16" in " ".join(result.err.split())
    assert not list(tmp_path.glob("out*"))
