"""Running a command in a new process, and watching its memory."""

import dataclasses
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

_SECONDS_BETWEEN_LOOKS = 0.01


@dataclasses.dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    private_bytes: int  # the peak of what the system cannot take back; mapped files are not counted
    resident_bytes: int  # the peak with them


def watch(command: Sequence[object]) -> Finished:
    """The command's progress goes to our own stderr. It must succeed."""
    peaks = {"RssAnon": 0, "VmHWM": 0}
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, subprocess.Popen(list(map(str, command)), stdout=output) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            for name, kibibytes in re.findall(r"(RssAnon|VmHWM):\s*(\d+)", status):
                peaks[name] = max(peaks[name], 1024 * int(kibibytes))
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args, text)
    return Finished(text, time.perf_counter() - start, peaks["RssAnon"], peaks["VmHWM"])
