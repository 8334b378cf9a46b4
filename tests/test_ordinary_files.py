"""A file that stock onnxruntime runs, as other tools and caches leave it, gives the same result as a clean one."""

import gc
import os

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import mhc_onnx
import mhc_onnx.ascend
from mhc_graph_ops.garbage_collection import collecting_rarely
from mhc_graph_ops.runtime import library
from support.cli import mhc_onnx_command
from support.operators import BFLOAT16, case_id, chain_model, parse_model


def in_the_hub_cache(model, folder):
    for name in ("blobs", "snapshots/abc"):
        (folder / name).mkdir(parents=True)
    path = folder / "snapshots/abc/model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="model.onnx_data")
    for number, file in enumerate(list(path.parent.iterdir())):
        file.rename(folder / f"blobs/{number}")
        file.symlink_to(f"../../blobs/{number}")
    return path


def hard_linked(model, folder):
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="data", convert_attribute=True)
    os.link(folder / "data", folder / "backup")
    return folder / "model.onnx"


@pytest.mark.parametrize("dtype", [np.dtype(np.float32), BFLOAT16], ids=case_id)
@pytest.mark.parametrize("store", [in_the_hub_cache, hard_linked])
def test_linked_files(tmp_path, store, dtype):
    path = store(chain_model(2, dtype), tmp_path)
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 3, 4, 32)).astype(dtype)}
    (expected,) = mhc_onnx.Session(chain_model(2, dtype)).run(None, feeds)
    mhc_onnx.fuse(path, tmp_path / "fused.onnx")
    mhc_onnx.split(path, tmp_path / "stages", stages=2)
    for model in (path, tmp_path / "fused.onnx", tmp_path / "stages"):
        np.testing.assert_array_equal(mhc_onnx.Session(model).run(None, feeds)[0], expected)


def test_a_link_out_of_the_cache_is_refused_as_onnxruntime_does(tmp_path):
    model = parse_model("g (float[512] x) => (float[512] y) { y = Add (x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.ones(512, np.float32), "w"))
    path = in_the_hub_cache(model, tmp_path)
    ort.InferenceSession(path)
    data = path.with_name("model.onnx_data")
    outside = data.resolve().rename(tmp_path / "outside")
    data.unlink()
    data.symlink_to(outside)
    with pytest.raises(Exception, match=r"(?i)external data"):
        ort.InferenceSession(path)
    with pytest.raises(mhc_onnx.MhcError, match="leaves the model's folder"):
        mhc_onnx.Session(path)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(tmp_path, indices):
    model = parse_model("g (float[2,3] x) => (float[2,3] y) { y = Add (x, s) }")
    values = numpy_helper.from_array(np.array([7, 9], np.float32), "s")
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 3])
    )
    mhc_onnx.fuse(model, tmp_path / "out.onnx")
    for source in (model, tmp_path / "out.onnx"):
        (y,) = mhc_onnx.Session(source).run(None, {"x": np.zeros((2, 3), np.float32)})
        assert y.tolist() == [[0, 7, 0], [0, 0, 9]]
    assert len(model.graph.sparse_initializer) == 1


def test_an_import_that_no_node_uses(tmp_path):
    options = ort.SessionOptions()
    options.register_custom_ops_library(mhc_onnx.get_library_path())
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    model = parse_model("g (float[2] x) => (float[2] y) { y = Neg (x) }")
    del model.opset_import[1:]
    ort.InferenceSession(model.SerializeToString(), options)
    assert {entry.domain: entry.version for entry in onnx.load(tmp_path / "optimised.onnx").opset_import}["ai.mhc"] > 1
    assert mhc_onnx_command("run", tmp_path / "optimised.onnx").status == 0


def with_minus_one_for_a_dynamic_axis():
    return parse_model("g (float[-1] x) => (float[-1] y) <float[2] w = {1, 1}> { t = Mul (x, w)  y = Neg (t) }")


def with_a_tools_own_attribute():
    model = parse_model("g (float[2] x) => (float[2] y) { y = Neg (x) }")
    model.graph.node[0].attribute.append(helper.make_attribute("__note", 1))
    return model


def with_standard_operators_only_in_a_function():
    model = parse_model("""g (float[2] x) => (float[2] y) { y = local.F (x) }
        <domain: "local", opset_import: ["": 18]> F (a) => (b) { b = Neg (a) }""")
    del model.opset_import[0]
    return model


@pytest.mark.parametrize(
    "build", [with_minus_one_for_a_dynamic_axis, with_a_tools_own_attribute, with_standard_operators_only_in_a_function]
)
def test_habits_of_other_converters(tmp_path, build):
    feeds = {"x": np.array([1, 2], np.float32)}
    onnx.save(build(), tmp_path / "in.onnx")
    mhc_onnx.lower(tmp_path / "in.onnx", tmp_path / "out.onnx")
    for name in ("in.onnx", "out.onnx"):
        assert ort.InferenceSession(tmp_path / name).run(None, feeds)[0].tolist() == [-1, -2]
        assert mhc_onnx.Session(tmp_path / name).run(None, feeds)[0].tolist() == [-1, -2]


def test_an_atc_copy_with_a_subgraph_opens_by_its_path(tmp_path):
    model = parse_model("""g (float[2] x, bool c) => (float[2] y) {
        y = If (c) <then_branch = t () => (float[2] a) { a = Neg (x) },
                    else_branch = e () => (float[2] b) { b = Abs (x) }>
    }""")
    assert mhc_onnx.ascend.prepare(model, tmp_path / "copy.onnx", "Ascend910B3").passed
    (y,) = mhc_onnx.Session(tmp_path / "copy.onnx").run(None, {"x": np.float32([1, -2]), "c": np.array(True)})
    assert y.tolist() == [-1, 2]


def test_overlapping_calls_put_the_garbage_collector_back():
    before = gc.get_threshold()
    calls = [collecting_rarely(), collecting_rarely()]
    for call in calls:
        call.__enter__()
    for call in calls:
        call.__exit__(None, None, None)
    assert gc.get_threshold() == before


def test_a_library_that_does_not_load_is_named(tmp_path, monkeypatch):
    (tmp_path / "broken.so").write_text("not a library")
    monkeypatch.setattr(library, "get_library_path", lambda: str(tmp_path / "broken.so"))
    with pytest.raises(mhc_onnx.MhcError, match=r"Cannot load .*broken\.so.*Install"):
        library.load_library.__wrapped__()
