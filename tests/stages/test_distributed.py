"""Two ranks on loopback, started once by torchrun. rank_program.py is what they run."""

import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import mhc_onnx
from mhc_onnx import Decoder, Session
from support.cli import mhc_onnx_command
from support.operators import BFLOAT16
from support.staged_models import decode, first_feeds, language_model, token_ids

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for dtype in (np.dtype(np.float32), BFLOAT16):
        onnx.save(language_model(dtype), folder / f"{dtype.name}.onnx")
        mhc_onnx.split(folder / f"{dtype.name}.onnx", folder / dtype.name, stages=2)
    mhc_onnx.split(folder / "float32.onnx", folder / "three", stages=3)
    shutil.copytree(folder / "float32", folder / "broken")
    (folder / "broken" / "stage-1.onnx").write_bytes(b"")
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(HERE.parent)}
    # `timeout` turns a hang into a failure. Its SIGTERM lets torchrun stop the ranks, which a kill would not.
    command = ["timeout", "300", *torchrun, *loopback, HERE / "rank_program.py"]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in (0, 1)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_both_ranks_get_the_logits_of_the_whole_model(folder, ranks, dtype):
    whole = decode(Decoder(Session(folder / f"{dtype}.onnx"), batch_size=2))
    assert whole.dtype.name == dtype
    for seen in ranks:
        np.testing.assert_array_equal(seen[dtype], whole, strict=True)


def test_each_rank_lists_only_its_own_caches(ranks):
    for rank, seen in enumerate(ranks):
        layers = (2 * rank, 2 * rank + 1)
        inputs = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{n}.key" for n in layers)]
        assert seen["names"] == [*inputs, "logits", *(f"present.{n}.key" for n in layers)]
        assert (seen["rank"], seen["defaults"], seen["broadcast"]) == (rank, ["logits_to_keep"], 10)


@pytest.mark.parametrize("case", ["file", "undistributed"])
def test_data_parallel_programs_keep_working(folder, ranks, case):
    for rank, seen in enumerate(ranks):
        (expected,) = Session(folder / "float32.onnx").run(["logits"], first_feeds(token_ids(seed=rank)))
        np.testing.assert_array_equal(seen[case], expected)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("different inputs", "'input_ids' differs between rank 0 and rank 1"),
        ("missing input", "On rank 1: These inputs are missing"),
        ("bad cache 0", "On rank 0: The model failed to run"),
        ("bad cache 3", "On rank 1: The model failed to run"),
        ("wrong count", "The number of ranks, 2, is not the number of stages, 3"),
        ("broken stage", "On rank 1: 'broken/stage-1.onnx' is empty"),
    ],
)
def test_a_failure_on_one_rank_is_raised_on_both(ranks, case, message):
    assert message in ranks[0][case]
    assert message in ranks[1][case]


def test_a_rank_that_has_ended_is_not_waited_for(ranks):
    assert "The other ranks cannot be reached" in ranks[0]["peer gone"]


def test_run_prints_and_saves_every_output_on_rank_0_only(folder, ranks):
    assert "present.0.key and 3 more" in ranks[0]["run"].out
    assert (ranks[1]["run"].status, ranks[1]["run"].out) == (0, "")
    assert not (folder / "run1.npz").exists()
    result = mhc_onnx_command("compare", folder / "float32.onnx", "--against", folder / "run0.npz", "--atol", 0)
    assert result.status == 0
