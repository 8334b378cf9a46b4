"""`generate` on hand-built models."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

from mhc_graph_ops.io.text_files import text_folder
from mhc_graph_ops.runtime.sampling import Sampling
from mhc_onnx import MhcError, generate
from support.cli import mhc_onnx_command
from support.text_models import CHAT_TEMPLATE, EOS, byte_tokenizer, reciting_model, summing_model

TOKENIZER = byte_tokenizer()
SIZE = len(TOKENIZER)
PROMPT = "the"


@pytest.fixture
def save(tmp_path):
    def save(model, **generation_config):
        path = tmp_path / "model.onnx"
        onnx.save(model, path)
        TOKENIZER.save_pretrained(text_folder(path))
        (text_folder(path) / "generation_config.json").write_text(json.dumps(generation_config))
        return path

    return save


def reciting(text):
    return reciting_model(TOKENIZER.encode(PROMPT) + TOKENIZER.encode(text), SIZE)


def rambling():
    table = np.random.default_rng(0).normal(size=(SIZE, SIZE))
    table[:, TOKENIZER.eos_token_id] = -99
    return summing_model(table, window=2)


def command(model, *options):
    return mhc_onnx_command("generate", model, "--prompt", PROMPT, *options)


def test_text_comes_a_whole_character_at_a_time(save):
    pieces = []
    report = generate(save(reciting(f"é猫🙂!{EOS}")), PROMPT, on_text=pieces.append)
    assert pieces == ["é", "猫", "🙂", "!"]
    assert report.text == "é猫🙂!"
    assert report.tokens == TOKENIZER.encode(f"é猫🙂!{EOS}")
    assert report.stopped_by == "end_token"


def test_text_is_passed_on_before_the_next_token_is_computed(save):
    model = reciting("xyz")
    # The model fails when it is fed "z", which is past the end of its table.
    table = model.graph.initializer[-1]
    rows = onnx.numpy_helper.to_array(table)[: TOKENIZER.encode("z")[0]].copy()
    rows[TOKENIZER.encode("!"), TOKENIZER.encode("x")] = 1
    table.CopyFrom(onnx.numpy_helper.from_array(rows, "table"))
    result = mhc_onnx_command("generate", save(model), "--prompt", "!")
    assert (result.status, result.out) == (2, "xyz\n")


def test_any_of_the_end_tokens_stops_the_text(save):
    model = save(reciting("xyz"), eos_token_id=[1, *TOKENIZER.encode("z")])
    assert generate(model, PROMPT).text == "xy"


def test_a_text_that_ends_at_once_has_no_decode_rate(save):
    result = command(save(reciting(EOS)))
    assert (result.status, result.out) == (0, "")
    assert "Decode: 1 token, greedy." in result.err


def test_a_character_cut_off_by_the_limit_is_marked(save):
    report = generate(save(reciting("x猫")), PROMPT, max_new_tokens=3)
    assert (report.text, report.stopped_by) == ("x\ufffd", "length")


def test_control_codes_are_escaped_but_for_newlines_and_tabs(save):
    text = "\x1b[2J\x07\r\x7f\x9b\t\n\u202eé"
    model = save(reciting(text + EOS))
    assert command(model).out == "\\x1b[2J\\x07\\r\\x7f\\x9b\t\n\\u202eé\n"
    as_json = command(model, "--json")
    assert as_json.out.replace("\n", "").isprintable()
    assert as_json.json()["text"] == text


def test_the_rates_are_tokens_over_seconds(save, monkeypatch):
    clock = iter([0, 4, 10, 10.5, 20, 20.5])  # the start and end of each token
    monkeypatch.setattr("mhc_graph_ops.commands.generate.time", type("Clock", (), {"perf_counter": clock.__next__}))
    result = mhc_onnx_command("generate", save(rambling()), "--prompt", "0123456789", "--max-new-tokens", 3)
    assert "Prefill: 10 tokens at 2.50 tokens/s" in result.err
    assert "Decode: 3 tokens at 2.00 tokens/s" in result.err
    assert "--max-new-tokens" in result.err


def test_the_chat_template_is_applied_unless_turned_off(save):
    model = save(rambling(), max_new_tokens=1)
    (text_folder(model) / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    assert TOKENIZER.decode(command(model, "--json").json()["prompt_tokens"]) == "<s><|user|>the\nreply:"
    assert TOKENIZER.decode(command(model, "--json", "--no-chat-template").json()["prompt_tokens"]) == "the"


def test_the_reported_seed_repeats_a_sampled_text(save):
    model = save(rambling(), do_sample=True, max_new_tokens=20)
    first = generate(model, PROMPT)
    assert generate(model, PROMPT).tokens != first.tokens
    assert command(model, "--json", "--seed", first.seed).json()["tokens"] == first.tokens


SAMPLED = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ({}, [], Sampling(0, 50, 1, 1)),
        ({"temperature": 0.6, "top_k": None}, [], Sampling(0, 50, 1, 1)),
        ({"temperature": 0.6}, ["--sample"], Sampling(0.6, 50, 1, 1)),
        ({"temperature": 0}, ["--sample"], Sampling(1, 50, 1, 1)),
        ({}, ["--top-k", 0], Sampling(1, 0, 1, 1)),
        ({}, ["--top-p", 0.5], Sampling(1, 50, 0.5, 1)),
        ({}, ["--repetition-penalty", 2], Sampling(0, 50, 1, 2)),
        ({"do_sample": True, "top_k": -1}, [], Sampling(1, 0, 1, 1)),
        (SAMPLED, [], Sampling(0.6, 50, 0.9, 1.1)),
        (SAMPLED, ["--temperature", 2], Sampling(2, 50, 0.9, 1.1)),
        (SAMPLED, ["--temperature", 0], Sampling(0, 50, 0.9, 1.1)),
        (SAMPLED, ["--greedy"], Sampling(0, 50, 0.9, 1.1)),
    ],
)
def test_options_go_before_the_generation_config(save, config, options, expected):
    report = command(save(rambling(), max_new_tokens=1, **config), "--json", *options).json()
    assert Sampling(**report["sampling"]) == expected


@pytest.mark.parametrize(
    ("config", "option", "count"),
    [
        ({}, None, 256),
        ({"max_length": 9}, None, 6),
        ({"max_length": 9, "max_new_tokens": 8}, None, 8),
        ({"max_length": 2, "max_new_tokens": 8}, 4, 4),
    ],
)
def test_the_length_follows_the_generation_config(save, config, option, count):
    assert len(generate(save(rambling(), **config), "123", max_new_tokens=option).tokens) == count


def test_settings_that_are_not_applied_are_named(save):
    model = save(rambling(), max_new_tokens=1, num_beams=4, min_p=0.1, no_repeat_ngram_size=0, use_cache=True)
    assert "asks for it: num_beams." in command(model).err
    assert generate(model, PROMPT, sample=True).not_applied == ["min_p", "num_beams"]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_are_an_error(save, value):
    table = np.zeros((SIZE, SIZE))
    table[:, 9] = value
    with pytest.raises(MhcError, match="NaN or infinity"):
        generate(save(summing_model(table)), PROMPT, max_new_tokens=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--temperature", "nan"], "temperature is nan"),
        (["--temperature=-1"], "temperature is -1"),
        (["--top-k=-1"], "top_k is -1"),
        (["--top-p", 1.5], "top_p is 1.5"),
        (["--repetition-penalty", 0], "repetition_penalty is 0"),
        (["--max-new-tokens", 0], "max_new_tokens is 0"),
        (["--seed=-1"], "seed is -1"),
        (["--threads", 0], "threads is 0"),
        (["--greedy", "--top-k", 5], "one or the other"),
        (["--prompt", ""], "no tokens"),
        (["--prompt", "caf\udce9"], "valid UTF-8"),
        (["--tokenizer", "nowhere"], "There is no 'nowhere/tokenizer.json'"),
    ],
)
def test_bad_options_are_named(save, options, message):
    result = command(save(rambling()), *options)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("generation_config.json", b"{", "not valid JSON"),
        ("generation_config.json", b"[]", "JSON object"),
        ("generation_config.json", b'{"top_p": "0.9"}', "top_p is '0.9'"),
        ("generation_config.json", b'{"do_sample": "false"}', "do_sample is 'false'"),
        ("generation_config.json", b'{"eos_token_id": ["</s>"]}', "eos_token_id is '</s>'"),
        ("generation_config.json", b'{"max_new_tokens": 0}', "max_new_tokens is 0"),
        ("tokenizer_config.json", b"", "not valid JSON"),
        ("tokenizer.json", b"version https://git-lfs", "Cannot load"),
        ("chat_template.jinja", b"caf\xe9", "UTF-8"),
    ],
)
def test_bad_files_are_named(save, name, content, message):
    model = save(rambling())
    (text_folder(model) / name).write_bytes(content)
    result = command(model)
    assert result.status == 2
    assert name in result.err
    assert message in result.err


def test_files_saved_on_windows_give_the_same_tokens(save):
    model = save(rambling(), max_new_tokens=5)
    (text_folder(model) / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    before = generate(model, PROMPT)
    for file in text_folder(model).iterdir():
        file.write_text(file.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    after = generate(model, PROMPT)
    assert (after.prompt_tokens, after.tokens) == (before.prompt_tokens, before.tokens)


def test_a_prompt_that_fills_max_length_is_an_error(save):
    with pytest.raises(MhcError, match="max_length is 3"):
        generate(save(rambling(), max_length=3), "123")


def test_a_tokenizer_of_another_model_is_an_error(save):
    with pytest.raises(MhcError, match="knows only 8 tokens"):
        generate(save(summing_model(np.eye(8))), PROMPT)


def test_the_tokenizer_may_lie_elsewhere(save, tmp_path):
    model = save(reciting(f"xy{EOS}"))
    folder = text_folder(model).rename(tmp_path / "checkpoint")
    assert "Export the checkpoint again" in command(model).err
    assert command(model, "--tokenizer", folder).out == "xy\n"


def test_it_needs_neither_torch_nor_transformers_nor_a_unicode_terminal(save):
    model = save(reciting(f"x猫{EOS}"))
    (text_folder(model) / "chat_template.jinja").write_text("{{ bos_token + messages[0].content }}")
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None);from mhc_onnx.cli import main; sys.exit(main())"
    )
    arguments = [sys.executable, "-c", program, "generate", model, "--prompt", PROMPT, "--top-k", "1"]
    result = subprocess.run(arguments, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "x\\u732b\n"), result.stderr
