"""No write may lose the input or an earlier output."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import mhc_onnx
from mhc_graph_ops.io import load, save
from mhc_graph_ops.io.origin import data_files
from mhc_graph_ops.ops import schema
from support.cli import mhc_onnx_command
from support.operators import chain_model, one_node_model, random_inputs

FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 3, 4, 32), np.float32)}
SOC = ["--soc", "Ascend910B3", "--lower-unsupported"]
DRY_RUN = [*SOC, "--dry-run", "--input-shapes", "x:[1,3,4,32]"]


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "模型 in.onnx"
    onnx.save(chain_model(), path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def assert_whole(path):
    (expected,), (got,) = (mhc_onnx.Session(model).run(None, FEEDS) for model in (chain_model(), path))
    np.testing.assert_allclose(got, expected, atol=1e-5)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def total_size(folder):
    return sum(map(len, contents(folder).values()))


@pytest.mark.parametrize("command", [mhc_onnx.fuse, mhc_onnx.lower])
def test_writing_again_does_not_grow_the_folder(source, command):
    target = source.with_name("out.onnx")
    sizes = []
    for origin in (source, source, target, target):
        command(origin, target)
        assert_whole(target)
        assert len(contents(source.parent)) == 4
        sizes.append(total_size(source.parent))
    assert max(sizes) - min(sizes) < 100  # the data file's name may differ
    assert_whole(source)


@pytest.mark.slow
def test_a_weight_past_protobufs_limit_is_streamed_in_place(source):
    size, model = 2_200_000_000, onnx.load(source, load_external_data=False)
    large = model.graph.initializer.add(name="large", data_type=onnx.TensorProto.UINT8, dims=[size])
    large.data_location = onnx.TensorProto.EXTERNAL
    large.external_data.add(key="location", value=f"{source.name}.large")
    source.write_bytes(model.SerializeToString())
    with Path(f"{source}.large").open("wb") as file:
        file.seek(size - 3)
        file.write(b"end")
    mhc_onnx.fuse(source, source)
    (data,) = (file for file in source.parent.iterdir() if file != source)
    assert bytes(load(source).graph.initializers["large"].const_value.numpy()[-3:]) == b"end"
    data.unlink()


def test_a_data_file_that_another_model_uses_is_kept(source):
    backup = shutil.copy(source, source.with_name("backup"))
    mhc_onnx.fuse(source, source)
    assert_whole(source)
    assert_whole(backup)


def test_a_file_with_the_data_files_name_is_not_overwritten(source):
    bystander = source.with_name("out.onnx.data")
    bystander.write_text("mine")
    mhc_onnx.fuse(source, source.with_name("out.onnx"))
    assert_whole(source.with_name("out.onnx"))
    assert bystander.read_text() == "mine"


def test_the_inputs_data_file_is_refused_as_an_output(source):
    with pytest.raises(mhc_onnx.MhcError, match="would overwrite the input"):
        mhc_onnx.fuse(source, f"{source}.data")
    assert_whole(source)


def test_a_data_file_is_still_protected_when_every_weight_in_it_is_replaced(tmp_path):
    operator, path = schema.PRE_SINKHORN, tmp_path / "in.onnx"
    mhc_onnx.lower(one_node_model(operator, random_inputs(operator)), path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="phi")
    with pytest.raises(mhc_onnx.MhcError, match="would overwrite the input"):
        mhc_onnx.fuse(path, tmp_path / "phi")
    mhc_onnx.fuse(path, tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").exists()


def test_a_full_disk_changes_nothing(source, monkeypatch):
    def fill_the_disk(proto, path, **_):
        Path(path).write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(source.parent)
    monkeypatch.setattr(onnx, "save", fill_the_disk)
    result = mhc_onnx_command("fuse", source, source)
    assert (result.status, "No space left" in result.err) == (2, True)
    assert (contents(source.parent), len(list(source.parent.iterdir()))) == (before, 2)


@pytest.mark.parametrize("renames", [1, 2, 3])
def test_a_kill_at_any_rename_leaves_a_whole_model(source, renames):
    program = """
import itertools, os, sys, mhc_onnx
count = itertools.count(1)
sys.addaudithook(lambda event, _: event == "os.rename" and next(count) == int(sys.argv[2]) and os.kill(os.getpid(), 9))
mhc_onnx.lower(sys.argv[1], sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", program, source, str(renames)]).returncode == -9
    assert_whole(source)


def renamed_copy(source, path, location):
    """A second model that reaches the weights of `source` by another name."""
    model = onnx.load(source, load_external_data=False)
    for entry in (entry for weight in model.graph.initializer for entry in weight.external_data):
        entry.value = location if entry.key == "location" else entry.value
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("is_the_input", [False, True])
@pytest.mark.parametrize("way", ["link", "folder above"])
def test_a_data_file_that_is_reached_by_another_name_is_kept(tmp_path, way, is_the_input):
    target = tmp_path / "sub" / "model.onnx"
    target.parent.mkdir()
    onnx.save(chain_model(), target, save_as_external_data=True, location="model.onnx.data")
    if way == "link":
        target.with_name("alias").symlink_to("model.onnx.data")
        other = renamed_copy(target, target.with_name("other.onnx"), "alias")
    else:  # under a name that only the command itself can know to be a model's
        other = renamed_copy(target, tmp_path / ("input" if is_the_input else "top.onnx"), "sub/model.onnx.data")
    mhc_onnx.fuse(other if is_the_input else target, target)
    assert_whole(target)
    assert_whole(other)


def test_a_writer_that_is_overtaken_leaves_the_other_ones_weights_alone(source, tmp_path):
    target = tmp_path / "out.onnx"

    def overtake(_staged):
        mhc_onnx.lower(source, target)
        shutil.copy(target, tmp_path / "overtaker.onnx")

    save(load(source), target, check=False, verify=overtake)
    assert data_files(load(target)).isdisjoint(data_files(load(tmp_path / "overtaker.onnx")))
    assert_whole(target)
    assert_whole(tmp_path / "overtaker.onnx")


def test_private_weights_stay_private_in_place(source):
    source.chmod(0o644)
    Path(f"{source}.data").chmod(0o600)
    mhc_onnx.fuse(source, source)
    (data,) = data_files(load(source))
    assert (source.stat().st_mode & 0o777, data.stat().st_mode & 0o777) == (0o644, 0o600)


def test_sigterm_leaves_no_hidden_copy(source):
    program = """
import os, signal, sys, onnx, mhc_onnx
onnx.checker.check_model = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGTERM)
mhc_onnx.lower(sys.argv[1], sys.argv[1])
"""
    before = sorted(source.parent.iterdir())
    assert subprocess.run([sys.executable, "-c", program, source]).returncode == 143
    assert sorted(source.parent.iterdir()) == before


def test_small_external_weights_that_were_read_can_be_saved(tmp_path):
    onnx.save(chain_model(), tmp_path / "in.onnx", save_as_external_data=True, location="data", size_threshold=0)
    model = load(tmp_path / "in.onnx")
    views = [weight.const_value.numpy() for weight in model.graph.initializers.values()]
    assert min(view.nbytes for view in views) < 1024
    save(model, tmp_path / "out.onnx", check=False)
    assert_whole(tmp_path / "out.onnx")


def test_a_model_that_fails_the_checker_is_only_written_on_request(tmp_path):
    model = chain_model()
    next(node for node in model.graph.node if node.op_type == "Tanh").op_type = "VendorTanh"
    onnx.save(model, tmp_path / "in.onnx")
    arguments = ("fuse", tmp_path / "in.onnx", tmp_path / "out.onnx")
    result = mhc_onnx_command(*arguments)
    assert (result.status, (tmp_path / "out.onnx").exists()) == (2, False)
    assert "VendorTanh" in result.err
    assert "--no-check" in result.err
    assert mhc_onnx_command(*arguments, "--no-check").status == 0


def test_another_models_data_file_is_refused_as_an_output(source):
    with pytest.raises(mhc_onnx.MhcError, match=f"would overwrite the weights of '{source}'"):
        mhc_onnx.fuse(chain_model(), f"{source}.data")
    assert_whole(source)


@pytest.mark.parametrize(
    ("location", "arguments"),
    [
        ("data.png", ["compare", "in.onnx", "in.onnx", "--plot", "data.png"]),
        ("y.npy", ["run", "in.onnx", "--output", "."]),
        ("data.npz", ["run", "in.onnx", "--save-inputs", "data.npz"]),
        ("data", ["ascend", "prepare", "in.onnx", "data", *SOC]),
        ("data", ["ascend", "prepare", "in.onnx", "in.onnx", *SOC]),
        ("data.om", ["ascend", "compile", "in.onnx", "data.om", *DRY_RUN]),
        ("inputs/x.bin", ["ascend", "compile", "in.onnx", "out.om", "--test-data", ".", *DRY_RUN]),
    ],
)
def test_no_kind_of_output_replaces_a_file_of_the_input(tmp_path, monkeypatch, location, arguments):
    monkeypatch.chdir(tmp_path)
    Path("inputs").mkdir()
    onnx.save(chain_model(), "in.onnx", save_as_external_data=True, location=location)
    result = mhc_onnx_command(*arguments)
    assert (result.status, "would overwrite the" in result.err) == (2, True), result.err
    assert_whole("in.onnx")


def test_weights_that_were_replaced_after_loading_are_not_written(source, tmp_path):
    data = Path(f"{source}.data")
    os.utime(data, (0, 0))  # the clock may not tick during this test
    model = load(source)
    other = tmp_path / "other"
    other.write_bytes(data.read_bytes()[::-1])
    other.replace(data)
    for loaded in (model, model.clone()):
        with pytest.raises(mhc_onnx.MhcError, match="changed while it was being read"):
            save(loaded, tmp_path / "out.onnx", check=False)


def test_a_stop_between_the_two_moves_leaves_no_unused_data_file(source, monkeypatch):
    def replace(path, target, replace=Path.replace):
        if target.suffix == ".onnx":
            raise KeyboardInterrupt
        return replace(path, target)

    before = contents(source.parent)
    monkeypatch.setattr(Path, "replace", replace)
    with pytest.raises(KeyboardInterrupt):
        mhc_onnx.fuse(source, source)
    assert contents(source.parent) == before
