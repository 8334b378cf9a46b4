import json
import shutil

import pytest
import transformers

from mhc_exporters.checkpoint.source import open_checkpoint
from mhc_exporters.checkpoint.text_files import keep_text_files
from mhc_graph_ops.io.text_files import text_folder
from mhc_graph_ops.runtime.generation_config import GenerationConfig
from mhc_graph_ops.runtime.tokenizer import Tokenizer
from mhc_onnx import MhcError
from support.text_models import CHAT_TEMPLATE, byte_tokenizer

FILES = ["chat_template.jinja", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
TEXT = "the cat é"


@pytest.fixture
def bare(tmp_path):
    """A checkpoint without a tokenizer."""
    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=[1, 5])
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "bare")
    return tmp_path / "bare"


@pytest.fixture
def checkpoint(bare):
    folder = shutil.copytree(bare, bare.with_name("checkpoint"))
    byte_tokenizer(chat_template=CHAT_TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture
def model(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "model.onnx"


def keep(checkpoint, model, trust_remote_code=False):
    return keep_text_files(open_checkpoint(str(checkpoint), None, trust_remote_code), model)


def names_beside(model):
    return sorted(path.name for path in model.parent.iterdir())


def assert_same_tokens(checkpoint, model):
    expected = transformers.AutoTokenizer.from_pretrained(checkpoint)(TEXT)["input_ids"]
    assert len(expected) > 3
    assert Tokenizer(text_folder(model)).encode(TEXT, None) == expected


def test_the_folder_lies_beside_a_file_and_inside_a_folder_of_stages(tmp_path):
    assert text_folder(tmp_path / "a.onnx") == tmp_path / "a.onnx.tokenizer"
    assert text_folder(f"{tmp_path}/") == tmp_path / "tokenizer"


def test_the_links_of_the_hub_cache_become_files(checkpoint, model, tmp_path):
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for file in checkpoint.iterdir():
        (snapshot / file.name).symlink_to(f"../checkpoint/{file.name}")
    assert keep(snapshot, model) == FILES
    assert not any(file.is_symlink() for file in text_folder(model).iterdir())
    assert Tokenizer(text_folder(model)).chat_template() == CHAT_TEMPLATE
    assert_same_tokens(checkpoint, model)


def test_end_tokens_come_from_the_config_only_without_a_generation_config(checkpoint, model):
    (checkpoint / "generation_config.json").write_text('{"eos_token_id": 3}')
    keep(checkpoint, model)
    assert GenerationConfig(text_folder(model)).end_tokens == [3]
    (checkpoint / "generation_config.json").unlink()
    keep(checkpoint, model)
    assert GenerationConfig(text_folder(model)).end_tokens == [1, 5]


def test_a_slow_tokenizer_is_converted(bare, model):
    byte_tokenizer().backend_tokenizer.model.save(str(bare))  # vocab.json and merges.txt
    assert "tokenizer.json" in keep(bare, model)
    assert_same_tokens(bare, model)


def test_a_checkpoint_without_a_tokenizer_leaves_no_folder_not_even_an_earlier_one(bare, checkpoint, model, capsys):
    keep(checkpoint, model)
    assert keep(bare, model) == []
    assert names_beside(model) == []
    assert "tokenizer" not in capsys.readouterr().err


def test_nothing_of_an_earlier_export_stays(checkpoint, model):
    keep(checkpoint, model)
    (checkpoint / "chat_template.jinja").unlink()
    keep(checkpoint, model)
    assert Tokenizer(text_folder(model)).chat_template() is None
    assert names_beside(model) == ["model.onnx.tokenizer"]


@pytest.mark.parametrize("name", ["notes.txt", "chat_template.jinja"], ids=["added", "edited"])
def test_a_folder_that_the_user_changed_is_set_aside(checkpoint, model, name, capsys):
    keep(checkpoint, model)
    for content in ("first", "second"):
        (text_folder(model) / name).write_text(content)
        assert keep(checkpoint, model) == FILES
    assert (model.parent / "model.onnx.tokenizer.old1" / name).read_text() == "first"
    assert (model.parent / "model.onnx.tokenizer.old2" / name).read_text() == "second"
    assert "model.onnx.tokenizer.old2" in capsys.readouterr().err
    assert Tokenizer(text_folder(model)).chat_template() == CHAT_TEMPLATE


def test_a_link_to_another_models_folder_is_not_followed(bare, checkpoint, model):
    other = model.with_name("other.onnx")
    keep(checkpoint, other)
    text_folder(model).symlink_to(text_folder(other))
    keep(bare, model)
    assert names_beside(model) == ["model.onnx.tokenizer.old1", "other.onnx.tokenizer"]
    assert_same_tokens(checkpoint, other)


@pytest.mark.parametrize("damage", ["cut off", "missing"])
def test_a_damaged_tokenizer_is_a_warning_and_leaves_no_folder(checkpoint, model, damage, capsys):
    keep(checkpoint, model)
    (checkpoint / "tokenizer.json").write_text('{"version": ')
    if damage == "missing":
        (checkpoint / "tokenizer.json").unlink()
        (checkpoint / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert keep(checkpoint, model) == []
    assert "The tokenizer was not kept" in capsys.readouterr().err
    assert names_beside(model) == []


def test_a_full_disk_leaves_neither_a_part_nor_the_earlier_folder(checkpoint, model, monkeypatch):
    def fail(self, folder):
        (folder / "tokenizer.json").write_text("{")
        raise OSError(28, "No space left on device")

    keep(checkpoint, model)
    monkeypatch.setattr(transformers.TokenizersBackend, "save_pretrained", fail)
    with pytest.raises(MhcError, match="No space left"):
        keep(checkpoint, model)
    assert names_beside(model) == []


@pytest.mark.parametrize("is_trusted", [False, True])
def test_the_checkpoints_own_code_runs_only_if_trusted(checkpoint, model, tmp_path, monkeypatch, is_trusted):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    sign = tmp_path / "ran"
    code = f"import transformers\nopen({str(sign)!r}, 'w').close()\nclass Own(transformers.TokenizersBackend): pass\n"
    (checkpoint / "own.py").write_text(code)
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (checkpoint / "tokenizer_config.json").write_text(json.dumps(settings))
    assert "tokenizer.json" in keep(checkpoint, model, is_trusted)
    assert sign.exists() == is_trusted
