"""DTensor, DDP and FSDP2, with two processes on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.toolchain import ROOT


@pytest.mark.slow
def test_two_ranks_get_the_results_and_gradients_of_one_process(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT / "tests")}
    script = Path(__file__).with_name("distributed_ranks.py")
    logs = [tmp_path / f"rank{rank}.log" for rank in range(2)]
    ranks = []
    for rank, log in enumerate(logs):
        with log.open("w") as output:
            command = [sys.executable, script, str(rank), tmp_path / "store"]
            ranks.append(subprocess.Popen(command, stdout=output, stderr=output, env=environment))
    codes = [process.wait() for process in ranks]
    texts = [log.read_text() for log in logs]
    assert codes == [0, 0], "\n".join(text[-3000:] for text in texts)
    assert all("All agree." in text for text in texts)
