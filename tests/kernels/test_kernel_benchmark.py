"""Keeps the benchmark runnable. Its figures are not judged here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks/cpu.py"


@pytest.mark.slow
def test_benchmark_prints_its_rows():
    groups = ["prefill", "threads", "phi", "pair", "chain", "pytorch", "training", "token"]
    options = [*groups, "--no-peers", "--width", "64", "--rounds", "1"]
    unfolded = os.environ | {"COLUMNS": "200"}
    result = subprocess.run([sys.executable, BENCHMARK, *options], capture_output=True, text=True, env=unfolded)
    assert result.returncode == 0, result.stderr
    for row in ("Pre bfloat16 T=1024", "Post float32 T=1024", "bfloat16 phi", "Post, Pre", "86 pairs bfloat16 T=512"):
        assert row in result.stdout
    for row in ("PyTorch pair float32 T=1", "and back", "times x", "Session.run"):
        assert row in result.stdout
