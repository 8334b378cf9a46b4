"""The output of `fuse` and `lower` has its input's tokenizer, and never another model's."""

from pathlib import Path

import onnx
import pytest
import tokenizers

import mhc_onnx
from mhc_graph_ops.io.text_files import replacing_text_folder
from support.cli import mhc_onnx_command
from support.staged_models import VOCABULARY, language_model


def write_tokenizer(folder, prefix):
    words = {f"{prefix}{token}": token for token in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def write_model(path, prefix):
    onnx.save(language_model(), path)
    with replacing_text_folder(path) as folder:
        write_tokenizer(folder, prefix)


def text_from(model):
    result = mhc_onnx_command("generate", model, "--prompt", "w1 w2", "--greedy", "--max-new-tokens", 3, "--json")
    assert result.status == 0, result.err
    return result.json()["text"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("in.onnx", "w")


@pytest.mark.parametrize("command", ["fuse", "lower"])
def test_the_output_generates_the_same_text(command):
    write_model("out.onnx", "stale")
    getattr(mhc_onnx, command)("in.onnx", "out.onnx")
    assert text_from("out.onnx") == text_from("in.onnx")
    assert text_from("out.onnx").count("w") == 3


@pytest.mark.parametrize("source", ["in.onnx", "link.onnx", language_model()], ids=["path", "link", "proto"])
def test_in_place_the_folder_is_not_touched(source):
    Path("link.onnx").symlink_to("in.onnx")
    Path("in.onnx.tokenizer/notes.txt").write_text("mine")
    mhc_onnx.fuse(source, "in.onnx")
    assert Path("in.onnx.tokenizer/notes.txt").read_text() == "mine"
    assert not list(Path().glob("*.old*"))


def test_an_input_without_one_leaves_no_stale_tokenizer():
    onnx.save(language_model(), "bare.onnx")
    mhc_onnx.fuse("bare.onnx", "in.onnx")
    assert not Path("in.onnx.tokenizer").exists()


def test_a_folder_of_the_user_is_set_aside():
    Path("out.onnx.tokenizer").mkdir()
    Path("out.onnx.tokenizer/notes.txt").write_text("mine")
    mhc_onnx.fuse("in.onnx", "out.onnx")
    assert Path("out.onnx.tokenizer.old1/notes.txt").read_text() == "mine"


def test_the_weights_of_a_linked_checkpoint_are_not_copied():
    checkpoint = Path("in.onnx.tokenizer").rename("checkpoint")
    (checkpoint / "model.safetensors").write_text("weights")
    Path("in.onnx.tokenizer").symlink_to(checkpoint)
    mhc_onnx.fuse("in.onnx", "out.onnx")
    assert [file.name for file in Path("out.onnx.tokenizer").glob("[!.]*")] == ["tokenizer.json"]
