"""With low_memory, a 16-bit weight is widened on every run, and only when its turn comes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from mhc_graph_ops.runtime import memory, session
from mhc_onnx import Session
from support.accuracy import assert_same_bits
from support.operators import BFLOAT16, chain_model

SITES = 6
FEEDS = {"x": np.random.default_rng(0).standard_normal((1, 3, 4, 32)).astype(BFLOAT16)}


@pytest.fixture
def path(tmp_path):
    onnx.save(chain_model(SITES, BFLOAT16), tmp_path / "model.onnx", save_as_external_data=True, location="data")
    return tmp_path / "model.onnx"


def widened_at_each_product(path, monkeypatch, **options):
    """For each matrix product of a run, how many weights onnxruntime's profile shows widened by then."""
    make_options = session._options

    def profiling(threads):
        made = make_options(threads)
        made.enable_profiling = True
        made.profile_file_prefix = str(path.with_name("profile"))
        return made

    monkeypatch.setattr(session, "_options", profiling)
    opened = Session(path, **options)
    opened.run(None, FEEDS)
    counts = []
    widened = 0
    for event in json.loads(Path(opened.onnxruntime_session.end_profiling()).read_text()):
        if not event["name"].endswith("_kernel_time"):
            continue
        widened += ".w/widened" in event["name"]
        if "MatMul" in event["args"]["op_name"]:
            counts.append(widened)
    return counts


def test_the_results_are_the_same(path):
    assert_same_bits(*(Session(path, low_memory=choice).run(None, FEEDS)[0] for choice in (True, False)))


def test_each_weight_is_widened_just_before_its_use(path, monkeypatch):
    assert widened_at_each_product(path, monkeypatch, low_memory=True) == list(range(1, SITES + 1))


@pytest.mark.parametrize(("machine_bytes", "expected"), [(2**40, 0), (2**14, SITES)])
def test_the_default_follows_the_size_of_the_machine(path, monkeypatch, machine_bytes, expected):
    monkeypatch.setattr(memory, "_MOST_BYTES_TO_PACK", 0)
    monkeypatch.setattr(memory, "memory_limit", lambda: machine_bytes)
    assert widened_at_each_product(path, monkeypatch)[-1] == expected
