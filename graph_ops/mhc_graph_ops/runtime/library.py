"""The compiled custom-op library: where it is, and which kernels it will use."""

import ctypes
import functools
import itertools
import os
from pathlib import Path

from mhc_graph_ops import runtime
from mhc_graph_ops.errors import MhcError, first_line

__all__ = ["available_instruction_sets", "get_library_path", "instruction_set", "load_library"]

_FILE_NAME = "libmhc_onnx_ops.so"


def get_library_path() -> str:
    """The library to pass to `onnxruntime.SessionOptions.register_custom_ops_library`."""
    # In an editable install the package spans two folders: the sources, and what CMake installed.
    for folder in runtime.__path__:
        path = Path(folder, _FILE_NAME)
        if path.is_file():
            return str(path)
    raise MhcError(f"{_FILE_NAME} has not been built; install mhc-onnx with pip, which compiles it.")


@functools.cache
def load_library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(get_library_path())
    except OSError as error:
        raise MhcError(f"Cannot load {first_line(error)}. Install mhc-onnx again, on this machine.") from error
    library.MhcInstructionSet.restype = ctypes.c_char_p
    library.MhcAvailableInstructionSet.restype = ctypes.c_char_p
    library.MhcAvailableInstructionSet.argtypes = [ctypes.c_size_t]
    return library


def available_instruction_sets() -> list[str]:
    """Those of avx512, avx2, neon and portable that this CPU can run, best first."""
    names = map(load_library().MhcAvailableInstructionSet, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def instruction_set() -> str:
    """The instruction set that a session created now would use: the best, or the one that MHC_ONNX_ISA names."""
    name = load_library().MhcInstructionSet()
    if name is None:
        raise MhcError(
            f"MHC_ONNX_ISA is {os.environ.get('MHC_ONNX_ISA')!r}, which this CPU cannot run; "
            f"unset it or choose one of {', '.join(available_instruction_sets())}."
        )
    return name.decode()
