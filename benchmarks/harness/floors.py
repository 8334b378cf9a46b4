"""The time that neither memory nor the float32 multiply-add units allow an operator to beat."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from harness.timing import CORES, Stopwatch
from harness.workloads import Workload

_FLAGS = {"avx512": ["-mavx512f", "-mfma"], "avx2": ["-mavx2", "-mfma"]}


class _Way(NamedTuple):
    ahead: int  # bytes to prefetch along each row; with none, stores go through the cache
    in_order: bool = False  # also prefetch the next token from start to end
    in_runs: bool = False  # write 512 bytes of one of Post's rows at a time


_WAYS = (_Way(0), _Way(1024), _Way(2048), _Way(3072), _Way(512, True), _Way(512, True, True), _Way(1024, False, True))


@functools.cache
def _library(isa: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        path, source = Path(folder, f"{isa}.so"), Path(__file__).with_suffix(".cc")
        options = ["-std=c++17", "-O3", "-ffp-contract=fast", "-pthread", "-shared", "-fPIC", *_FLAGS.get(isa, [])]
        subprocess.run(["c++", *options, str(source), "-o", str(path)], check=True)
        library = ctypes.CDLL(str(path))
    for function, arguments in ((library.MoveBytes, 12), (library.MultiplyAdd, 2)):
        function.argtypes, function.restype = [ctypes.c_size_t] * arguments, ctypes.c_double
    ctypes.c_int.in_dll(library, "helper_core").value = CORES[0]
    return library


def limits(workload: Workload, isa: str, threads: int = 1, label: str = "", phis: int = 1) -> dict[str, Stopwatch]:
    """Ways to only move the bytes, and to only do the projection's multiply-adds, for `floor` to choose among.

    The bytes are one call's streams and `phis` different weights.
    """
    library, x, y = _library(isa), workload.inputs[0], workload.empty_outputs()[0]
    phi = workload.inputs[1].repeat(phis, 1) if workload.is_pre else x[:0]
    h_out = 0 if workload.is_pre else workload.inputs[2].data_ptr()

    def move(way: _Way) -> float:
        sizes = (phi.nbytes, workload.tokens, workload.streams, workload.width * x.element_size(), *way)
        return library.MoveBytes(threads, x.data_ptr(), h_out, y.data_ptr(), phi.data_ptr(), *sizes)

    ways = [way for way in _WAYS if not (way.in_runs and workload.is_pre)]  # Pre writes a single row
    watches: dict[str, Stopwatch] = {f"{label}move {way}": functools.partial(move, way) for way in ways}
    return watches | {
        f"{label}multiply": functools.partial(library.MultiplyAdd, threads, workload.tokens * phi.numel())
    }


def floor(seconds: Mapping[str, float], label: str = "") -> float:
    move = min(time for name, time in seconds.items() if name.startswith(f"{label}move "))
    return max(move, seconds[f"{label}multiply"])
