"""Writing a folder of stages, and what every command makes of one."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import mhc_onnx
from mhc_graph_ops.io import placing, stage_saving
from mhc_onnx import Decoder, MhcError, Session
from support.cli import mhc_onnx_command
from support.operators import chain_model
from support.staged_models import VOCABULARY, expected_logits, first_feeds, language_model, token_ids


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    onnx.save(language_model(), folder / "model.onnx", save_as_external_data=True, location="model.data")
    (folder / "model.onnx.tokenizer").mkdir()
    (folder / "model.onnx.tokenizer" / "tokenizer.json").write_text("{}")
    assert mhc_onnx_command("split", folder / "model.onnx", folder / "stages", "--stages", 3).status == 0
    return folder


@pytest.fixture
def here(original, tmp_path, monkeypatch):
    """The current folder has model.onnx, and its three stages in stages/."""
    shutil.copytree(original, tmp_path / "模型 1")
    monkeypatch.chdir(tmp_path / "模型 1")


def contents(folder="."):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def assert_refused(message, *args):
    before = contents()
    result = mhc_onnx_command(*args)
    assert result.status == 2
    assert message in result.err
    assert contents() == before


def edit_manifest(**changes):
    path = Path("stages/stages.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_folder_stands_alone_and_has_the_tokenizer(here):
    Path("model.data").unlink()
    Path("stages").rename("moved")
    assert Path("moved/tokenizer/tokenizer.json").read_text() == "{}"
    decoder = Decoder(Session("moved"), batch_size=2)
    logits = np.concatenate([decoder.step(token_ids()[:, :4]), decoder.step(token_ids()[:, 4:])], axis=1)
    expected = expected_logits(token_ids())
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_a_session_has_the_signature_of_the_whole_model(here):
    def describe(session):
        sides = (session.get_inputs(), session.get_overridable_initializers(), session.get_outputs())
        arguments = [[(value.name, value.type, len(value.shape)) for value in side] for side in sides]
        return arguments, session.get_modelmeta().custom_metadata_map, session.rank, session.broadcast(7)

    assert describe(Session("stages")) == describe(Session("model.onnx"))


def test_any_outputs_can_be_asked_for_and_a_default_overridden(here):
    feeds = first_feeds(token_ids()) | {"logits_to_keep": np.array([2])}
    for names in (["present.1.key"], ["present.3.key", "logits", "present.0.key"]):
        for staged, whole in zip(*(Session(path).run(names, feeds) for path in ("stages", "model.onnx")), strict=True):
            np.testing.assert_array_equal(staged, whole, strict=True)


def test_a_session_refuses_names_that_the_whole_model_lacks(here):
    session = Session("stages")
    feeds = first_feeds(token_ids())
    with pytest.raises(MhcError, match="no output 'cache_shape'"):
        session.run(["cache_shape"], feeds)
    with pytest.raises(MhcError, match="no input 'cache_shape'"):
        session.run(None, feeds | {"cache_shape": np.zeros(3, np.int64)})
    with pytest.raises(MhcError, match="missing: attention_mask, past_key"):
        session.run(None, {"input_ids": token_ids()})
    with pytest.raises(MhcError, match="no single onnxruntime session"):
        session.onnxruntime_session  # noqa: B018


def test_one_process_needs_no_torch(here):
    code = "import sys, mhc_onnx; mhc_onnx.Session('stages'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_run_saves_what_the_whole_model_gives(here):
    np.save("logits_to_keep.npy", [1])
    inputs = ["--inputs", "logits_to_keep.npy"]
    report = mhc_onnx_command("run", "stages", *inputs, "-o", "out.npz", "--json").json()
    assert report["outputs"][0]["shape"] == [1, 1, VOCABULARY]
    assert mhc_onnx_command("compare", "model.onnx", "--against", "out.npz", *inputs, "--atol", 0).status == 0
    assert_refused("has a default", "run", "stages", "--input-shapes", "logits_to_keep:[1]")


def test_compare_finds_the_site_that_differs_in_a_stage(here):
    assert [site.y for site in mhc_onnx.compare("stages", "model.onnx").sites] == [0] * 4
    stage = onnx.load("stages/stage-2.onnx")
    bias = next(tensor for tensor in stage.graph.initializer if tensor.name == "bias3")
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + 1, "bias3"))
    onnx.save(stage, "stages/stage-2.onnx")
    report = mhc_onnx.compare("model.onnx", "stages")
    assert not report.passed
    assert (report.divergence.index, report.divergence.cause) == (3, "site")


def test_inspect_lists_the_nodes_of_all_stages(here):
    assert len(mhc_onnx_command("inspect", "stages", "--json").json()["nodes"]) == 8


def test_stages_can_be_split_again(here):
    again = mhc_onnx.split("stages", "again", stages=2)
    assert again.stages == mhc_onnx.split("model.onnx", "direct", stages=2).stages
    assert again.tokenizer
    assert mhc_onnx.compare("model.onnx", "again", atol=0).passed


@pytest.mark.parametrize("target", ["stages", "link"])
def test_an_earlier_split_is_replaced_whole(here, target):
    Path("link").symlink_to("stages")
    assert mhc_onnx_command("split", "model.onnx", target, "--max-size", "1 MiB").status == 0
    files = {path.name for path in Path("stages").iterdir()}
    assert files == {"stage-0.onnx", "stage-0.onnx.data", "stages.json", "tokenizer"}
    assert Path("link").is_symlink()
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize(
    "file", ["stages/notes.txt", "stages/tokenizer/tokenizer.json", "stages/tokenizer/mine.bin", "mine/stage-0.onnx"]
)
def test_a_folder_with_files_of_the_user_is_refused(here, file):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("mine")
    assert_refused("which would be lost", "split", "model.onnx", Path(file).parts[0], "--stages", 2)


@pytest.mark.parametrize(
    ("message", "args"),
    [
        ("it is a file", ["model.onnx", "model.onnx", "--stages", 2]),
        ("overwrite the input", ["model.onnx", ".", "--stages", 2]),
        ("overwrite the input", ["stages", "stages", "--stages", 2]),
        ("No such file", ["model.onnx", "no/such", "--stages", 2]),
        ("from 1 up", ["model.onnx", "stages", "--stages", 0]),
        ("at most 4", ["model.onnx", "stages", "--stages", 5]),
        ("is not a size", ["model.onnx", "stages", "--max-size", "56G"]),
        ("the limit is 1,536", ["model.onnx", "stages", "--max-size", "1.5KiB"]),
        ("the limit is 2,000", ["model.onnx", "stages", "--max-size", "2kB"]),
    ],
)
def test_bad_arguments_change_nothing(here, message, args):
    assert_refused(message, "split", *args)


def test_an_unfused_model_is_refused(here):
    mhc_onnx.lower(chain_model(), "plain.onnx")
    assert_refused("Fuse it first", "split", "plain.onnx", "new", "--stages", 2)


def test_the_disk_must_have_room_for_all_stages(here, monkeypatch):
    # Each stage alone would fit.
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=60_000))
    assert_refused("GiB of disk", "split", "model.onnx", "stages", "--stages", 4)


def test_an_interruption_leaves_the_earlier_split(here, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    before = contents()
    monkeypatch.setattr(stage_saving, "write_manifest", interrupt)
    assert mhc_onnx_command("split", "model.onnx", "stages", "--stages", 2).status == 130
    assert contents() == before


def test_a_failed_last_rename_brings_the_earlier_split_back(here, monkeypatch):
    def rename(path, target, rename=Path.rename):
        if path.name == "stages" and path.parent.name.startswith("."):
            raise OSError(5, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(placing, "_exchange", lambda *folders: False)  # as on NFS
    monkeypatch.setattr(Path, "rename", rename)
    assert_refused("Input/output error", "split", "model.onnx", "stages", "--stages", 2)


def test_weights_are_not_read_and_holes_stay_holes(tmp_path):
    model = chain_model(2)
    size = 2**36
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(size)
    table = model.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[size // 128, 32])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="weights")
    model.graph.input.append(onnx.helper.make_tensor_value_info("row", onnx.TensorProto.INT64, []))
    model.graph.output.append(onnx.helper.make_tensor_value_info("found", onnx.TensorProto.FLOAT, [32]))
    model.graph.node.append(onnx.helper.make_node("Gather", ["table", "row"], ["found"]))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    mhc_onnx.split(tmp_path / "model.onnx", tmp_path / "stages", stages=2)
    status = (tmp_path / "stages" / "stage-0.onnx.data").stat()
    assert status.st_size >= size
    assert status.st_blocks * 512 < 2**20


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("format version 2; this release reads 1. Upgrade", {"version": 2, "stages": {"a new": "form"}}),
        ("it has no version", {"version": "1"}),
        ("is not a manifest of stages", {"format": "another"}),
        ('"stages" is not a list', {"stages": []}),
        ('"outputs" is not a list', {"outputs": [1]}),
        ("not a file in its folder", {"stages": ["../model.onnx"]}),
        ("Cannot read 'stages/gone.onnx'", {"stages": ["gone.onnx"]}),
        ("which no earlier stage writes", {"stages": ["stage-0.onnx", "stage-2.onnx", "stage-1.onnx"]}),
        ("No stage writes the output 'logits'", {"stages": ["stage-0.onnx", "stage-1.onnx"]}),
    ],
)
def test_a_bad_manifest_gets_one_error(here, message, changes):
    edit_manifest(**changes)
    assert_refused(message, "run", "stages")
    with pytest.raises(MhcError, match=message):
        Session("stages")


def test_a_manifest_that_is_cut_off_gets_one_error(here):
    Path("stages/stages.json").write_text('{"format": "mhc')
    assert_refused("is damaged", "inspect", "stages")
