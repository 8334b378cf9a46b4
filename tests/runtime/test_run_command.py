import pathlib

import numpy as np
import onnx
import pytest
from onnx import helper

from mhc_graph_ops.io.tensor_files import file_stems, read_named, read_npy, read_raw, save_arrays
from mhc_graph_ops.ops.schema import POST, PRE_SINKHORN
from mhc_onnx import MhcError, instruction_set
from support.accuracy import assert_accurate, assert_same_bits
from support.cli import mhc_onnx_command
from support.operators import (
    BFLOAT16,
    STREAM_DTYPES,
    case_id,
    chain_model,
    expected_outputs,
    make_model,
    one_node_model,
    random_inputs,
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "工作 folder").mkdir()
    monkeypatch.chdir(tmp_path / "工作 folder")
    onnx.save(chain_model(dtype=BFLOAT16), "chain.onnx")
    return pathlib.Path.cwd()


def refusal(*args):
    result = mhc_onnx_command("run", *args)
    assert (result.status, result.out) == (2, "")
    return result.err


def test_generated_inputs_are_reported_with_their_axes():
    result = mhc_onnx_command("run", "chain.onnx")
    assert result.status == 0
    assert "Dynamic axes: batch=1, sequence=16." in result.out
    assert "bfloat16[1,16,4,32]" in result.out
    assert f"the {instruction_set()} kernels" in result.out


def test_input_shapes_and_json():
    report = mhc_onnx_command("run", "chain.onnx", "--input-shapes", "x:[2, 3,4,32]", "--json").json()
    assert (report["axes"], report["generated"]) == ({"batch": 2, "sequence": 3}, ["x"])
    assert (report["outputs"][0]["shape"], report["outputs"][0]["non_finite"]) == ([2, 3, 4, 32], 0)


@pytest.mark.parametrize("dtype", STREAM_DTYPES, ids=case_id)
@pytest.mark.parametrize("output", ["out.npz", "new/out"])
def test_every_type_goes_in_and_out_through_files(dtype, output):
    inputs = random_inputs(PRE_SINKHORN, dtype=dtype)
    onnx.save(one_node_model(PRE_SINKHORN, inputs), "pre.onnx")
    np.save("any name.npy", inputs["x"])
    assert mhc_onnx_command("run", "pre.onnx", "--inputs", "any name.npy", "-o", output).status == 0
    saved = read_named(output, [])
    got = [saved[port.name] for port in PRE_SINKHORN.outputs]
    assert got[0].dtype == dtype
    assert_accurate(PRE_SINKHORN, got, expected_outputs(PRE_SINKHORN, inputs))


def test_sources_can_be_mixed():
    inputs = random_inputs(POST, dtype=BFLOAT16)
    onnx.save(one_node_model(POST, inputs), "post.onnx")
    np.savez("gates.npz", h_res=np.asfortranarray(inputs["h_res"]), h_post=inputs["h_post"].astype(">f8"))
    np.save("x.npy", inputs["x"].astype(np.float32))
    np.save("bits.npy", inputs["h_out"].view(np.uint16))
    sources = ["gates.npz", "x.npy", "h_out=bits.npy"]
    assert mhc_onnx_command("run", "post.onnx", "--inputs", *sources, "-o", "out").status == 0
    assert_accurate(POST, [read_npy("out/y.npy")], expected_outputs(POST, inputs))


@pytest.mark.parametrize("saved", ["in.npz", "in"])
def test_saved_inputs_repeat_a_run(saved):
    mhc_onnx_command("run", "chain.onnx", "--seed", 5, "--save-inputs", saved, "-o", "first")
    assert mhc_onnx_command("run", "chain.onnx", "--inputs", saved, "-o", "second", "--json").json()["generated"] == []
    assert_same_bits(read_npy("first/y.npy"), read_npy("second/y.npy"))


HOSTILE_NAMES = [
    "../up",
    "/abs",
    "..",
    ".hidden",
    "-rf",
    "a/b",
    "a_b",
    "A_B",
    "a_b_2",
    "长" * 300,
    "\x1b[31m[red]",
    "file",
]


@pytest.mark.parametrize("output", ["out", "out.npz"])
def test_names_from_the_model_never_become_unsafe_paths(output, folder):
    values = [helper.make_tensor_value_info(name, 1, []) for name in HOSTILE_NAMES]
    nodes = [helper.make_node("Constant", [], [name], value_float=float(i)) for i, name in enumerate(HOSTILE_NAMES)]
    onnx.save(make_model(nodes, [], values), "chain.onnx")
    result = mhc_onnx_command("run", "chain.onnx", "-o", output)
    assert result.status == 0
    assert "\x1b" not in result.out
    assert sorted(path.name for path in folder.parent.glob("*/*")) == ["chain.onnx", output]
    saved = read_named(output, HOSTILE_NAMES)
    assert [saved[name].item() for name in HOSTILE_NAMES] == list(range(len(HOSTILE_NAMES)))


def test_plain_names_are_kept():
    assert list(file_stems(["logits", "present.0.key", "输出"]).values()) == ["logits", "present.0.key", "输出"]


def test_raw_files_round_trip():
    x = random_inputs(POST, dtype=BFLOAT16)["x"]
    file = save_arrays({"x": np.asfortranarray(x)}, "raw", raw=True)["x"]
    assert file.read_bytes() == x.tobytes()
    assert_same_bits(read_raw(file, BFLOAT16, x.shape), x)
    with pytest.raises(MhcError, match=r"holds 384 bytes, but float32\[2,3,4,8\] takes 768"):
        read_raw(file, np.dtype(np.float32), x.shape)


class Trap:
    def __reduce__(self):
        return pathlib.Path.touch, (pathlib.Path("unpickled"),)


def test_nothing_is_unpickled(folder):
    np.save("x.npy", np.array([Trap()]))
    np.savez("x.npz", x=np.array([Trap()]))
    for file in ("x.npy", "x.npz"):
        assert f"Cannot read '{file}'" in refusal("chain.onnx", "--inputs", file)
    assert not (folder / "unpickled").exists()


@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_a_missing_or_damaged_file_is_refused(name, folder):
    assert "No such file" in refusal("chain.onnx", "--inputs", name)
    (np.save if name == "x.npy" else np.savez_compressed)(name, np.arange(500.0))
    whole = (folder / name).read_bytes()
    for content in (b"", b"text", whole[:20], whole[:-30], whole[:12] + b"(" * 90 + whole[102:]):
        (folder / name).write_bytes(content)
        assert f"Cannot read '{name}'" in refusal("chain.onnx", "--inputs", name)


def test_a_header_that_claims_too_much_is_refused(folder):
    with (folder / "x.npy").open("wb") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (2**50,)})
    assert "Cannot read 'x.npy'" in refusal("chain.onnx", "--inputs", "x.npy")


def test_inputs_are_never_overwritten(folder):
    np.savez("in.npz", x=np.ones((1, 1, 4, 32)))
    before = (folder / "in.npz").read_bytes()
    assert "would overwrite the input" in refusal("chain.onnx", "--inputs", "in.npz", "-o", "in.npz")
    assert "Cannot make the folder" in refusal("chain.onnx", "-o", "chain.onnx")
    assert (folder / "in.npz").read_bytes() == before


def test_a_failed_write_replaces_no_earlier_output(folder):
    save_arrays({"a": np.zeros(1)}, "out")
    (folder / "out/b.npy").mkdir()
    with pytest.raises(MhcError, match=r"b\.npy"):
        save_arrays({"a": np.ones(1), "b": np.ones(1)}, "out")
    assert read_npy("out/a.npy") == 0
    assert sorted(path.name for path in (folder / "out").iterdir()) == ["a.npy", "b.npy"]


@pytest.mark.parametrize("shape", ["x", "x:1,2", "x:[1,-2]", "x:[a]"])
def test_a_malformed_shape_is_refused(shape):
    assert "NAME:[1,2,3]" in refusal("chain.onnx", "--input-shapes", shape)
