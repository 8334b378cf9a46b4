"""The library as an earlier commit of this repository had it, to see that no kernel has become slower."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path(__file__).parents[2]


@contextlib.contextmanager
def library_at(commit: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "source.tar")
        build = Path(folder, "build")
        for command in (
            ["git", "-C", _ROOT, "archive", "--output", archive, commit],
            ["tar", "--extract", "--file", archive, "--directory", folder],
            ["cmake", "-S", folder, "-B", build],
            ["cmake", "--build", build, "--parallel", "2"],
        ):
            subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        yield str(next(build.rglob("libmhc_onnx_ops.so")))
