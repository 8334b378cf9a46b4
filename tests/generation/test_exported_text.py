"""From a checkpoint to text, through the command line, against transformers' `generate`."""

import json
import os
import socket
import subprocess
import sys

import pytest
import transformers

from support.cli import mhc_onnx_command
from support.text_models import CHAT_TEMPLATE, byte_tokenizer
from support.tiny_models import build_causal_lm

SMALL_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def succeed(*arguments):
    result = mhc_onnx_command(*arguments)
    assert result.status == 0, result.out + result.err
    return result


def assert_same_greedy_text(checkpoint, path, prompt, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=count)[0, inputs["input_ids"].shape[1] :]

    options = ["--prompt", prompt, "--greedy", "--max-new-tokens", count, "--threads", 1, "--json"]
    report = succeed("generate", path, *options).json()
    assert report["prompt_tokens"] == inputs["input_ids"][0].tolist()
    assert report["tokens"] == tokens.tolist()
    assert report["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
    return report


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A folder with a DeepSeek-V4 `checkpoint`, and its `model.onnx`."""
    folder = tmp_path_factory.mktemp("exported")
    tokenizer = byte_tokenizer(chat_template=CHAT_TEMPLATE)
    model = build_causal_lm("deepseek_v4", layers=2, vocab_size=len(tokenizer), mlp_layer_types=["moe", "moe"])
    model.generation_config.repetition_penalty = 1.3
    model.save_pretrained(folder / "checkpoint")
    tokenizer.save_pretrained(folder / "checkpoint")
    succeed("export", folder / "checkpoint", folder / "model.onnx", "--no-check")
    return folder


@pytest.mark.slow
def test_a_prompt_of_several_chunks_gets_the_greedy_text_of_transformers(exported):
    prompt = " ".join(map(str, range(100)))
    report = assert_same_greedy_text(exported / "checkpoint", exported / "model.onnx", prompt, 40)
    assert len(report["prompt_tokens"]) > 256
    assert len(report["tokens"]) > 10  # enough to compare, although the end token may come early


@pytest.mark.slow
def test_two_ranks_sample_one_text_and_print_it_once(exported, tmp_path):
    succeed("split", exported / "model.onnx", tmp_path / "stages", "--stages", 2)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    options = ["--prompt", "the cat", "--sample", "--max-new-tokens", "20", "--threads", "1", "--json"]
    program = [sys.executable, "-c", "import sys, mhc_onnx.cli; sys.exit(mhc_onnx.cli.main())"]
    command = [*torchrun, *program, "generate", tmp_path / "stages", *options]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-4000:]
    report = json.loads(result.stdout)  # fails if both print
    alone = succeed("generate", exported / "model.onnx", *options, "--seed", report["seed"]).json()
    assert report["tokens"] == alone["tokens"]


@pytest.mark.slow
def test_a_released_chat_model_gives_the_greedy_text_of_transformers(tmp_path):
    path = tmp_path / "model.onnx"
    succeed("export", SMALL_CHAT_MODEL, path, "--dtype", "float32", "--no-check")
    report = assert_same_greedy_text(SMALL_CHAT_MODEL, path, "What is the capital of France?", 64)
    assert "Paris" in report["text"]
    assert report["stopped_by"] == "end_token"
