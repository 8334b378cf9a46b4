"""Files of format version 1 must open, whole, in every later release. Never change or regenerate one.

Each .npz holds a model's inputs and, from the float64 formulas, its outputs, all as float64.
"""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import mhc_onnx
from support.cli import mhc_onnx_command

FOLDER = Path(__file__).parent / "stored" / "v1"
TOLERANCES = {"float32": 1e-5, "float16": 2**-10, "bfloat16": 2**-7}

every_file = pytest.mark.parametrize(
    "name",
    [
        "pre_sinkhorn_and_post_float32",
        "pre_sinkhorn_and_post_bfloat16",
        "pre_and_post_float16",
        "premix_and_post_float32",
        "external_data",
        "without_functions",
    ],
)


def assert_gives_stored_outputs(session, name):
    graph, stored = onnx.load(FOLDER / f"{name}.onnx").graph, np.load(FOLDER / f"{name}.npz")
    types = {
        value.name: onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type) for value in graph.input
    }
    outputs = session.run(None, {key: stored[key].astype(dtype) for key, dtype in types.items()})
    for value, got in zip(graph.output, outputs, strict=True):
        expected = stored[value.name]
        assert got.shape == expected.shape
        tolerance = TOLERANCES[got.dtype.name] * np.abs(expected).max()
        np.testing.assert_allclose(got.astype(np.float64), expected, rtol=0, atol=tolerance)


@every_file
def test_it_runs_on_our_kernels(name):
    assert_gives_stored_outputs(mhc_onnx.Session(FOLDER / f"{name}.onnx"), name)


@pytest.mark.parametrize("name", ["pre_sinkhorn_and_post_float32", "pre_and_post_float16", "premix_and_post_float32"])
def test_it_runs_on_stock_onnxruntime(name):
    assert_gives_stored_outputs(ort.InferenceSession(FOLDER / f"{name}.onnx"), name)


@every_file
@pytest.mark.parametrize("command", ["fuse", "lower"])
def test_it_can_be_rewritten(name, command, tmp_path):
    assert mhc_onnx_command(command, FOLDER / f"{name}.onnx", tmp_path / "out.onnx").status == 0
    assert_gives_stored_outputs(mhc_onnx.Session(tmp_path / "out.onnx"), name)


def test_inspect_shows_ports_and_attributes():
    path = FOLDER / "pre_sinkhorn_and_post_bfloat16.onnx"
    pre, post = mhc_onnx_command("inspect", path, "--json").json()["nodes"]
    assert pre["attributes"] == {"hc_mult": 4, "num_iters": 20, "hc_eps": 1e-6, "norm_eps": 1e-20}
    assert post["outputs"] == [{"port": "y", "value": "y", "type": "bfloat16", "shape": ["batch", "sequence", 4, 24]}]
    table = mhc_onnx_command("inspect", path, "--verbose").out
    assert all(text in table for text in ("x=bfloat16[batch,sequence,4,24]", "norm_eps=1e-20", "1 MhcPost"))


@pytest.mark.parametrize("split_again", [False, True])
def test_a_folder_of_stages_runs_with_its_caches(split_again, tmp_path):
    folder = FOLDER / "stages"
    if split_again:
        mhc_onnx.split(folder, tmp_path / "stages", stages=2)
        folder = tmp_path / "stages"
    stored = np.load(FOLDER / "stages.npz")
    decoder = mhc_onnx.Decoder(mhc_onnx.Session(folder))
    steps = [decoder.step(ids) for ids in np.split(stored["input_ids"].astype(np.int64), [3], axis=1)]
    tolerance = TOLERANCES["float32"] * np.abs(stored["logits"]).max()
    np.testing.assert_allclose(np.concatenate(steps, axis=1), stored["logits"], rtol=0, atol=tolerance)
