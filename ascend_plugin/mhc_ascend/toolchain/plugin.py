"""Builds the GE plugin against the user's toolkit, whose headers may not be redistributed."""

from __future__ import annotations

import dataclasses
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from mhc_ascend.toolchain.toolkit import Toolkit, find_toolkit, prepend
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import PathLike, atomic_output
from mhc_graph_ops.progress import progress

__all__ = ["SEARCH_PATH", "SOURCES", "Plugin", "build_plugin", "compile_command"]

SEARCH_PATH = "ASCEND_CUSTOM_OPP_PATH"
SOURCES = Path(__file__).parents[1] / "framework"

# ATC looks under framework/ in each entry of the search path, for names that end in .so.
_LIBRARY = Path("framework", "onnx", "libmhc_onnx_plugin.so")
# CANN's own settings. The plugin calls nothing that they change.
_CANN_FLAGS = ("-D_GLIBCXX_USE_CXX11_ABI=0", "-Dgoogle=ascend_private")


@dataclasses.dataclass(frozen=True)
class Plugin:
    library: Path
    environment: dict[str, str]  # what ATC needs to find it


def _compiler() -> list[str]:
    return [*shlex.split(os.environ.get("CXX") or "c++"), "-std=c++17"]


def _ge_libraries(toolkit: Toolkit) -> list[Path]:
    files = (toolkit.libraries / name for name in ("libregister.so", "libgraph.so", "libgraph_base.so"))
    return [file for file in files if file.exists()]


def compile_command(toolkit: Toolkit, library: Path, flags: Sequence[str] = _CANN_FLAGS) -> list[str]:
    sources = [str(SOURCES / name) for name in ("plugin.cc", "attributes.cc", "json.cc")]
    linked = [f"-l:{file.name}" for file in _ge_libraries(toolkit)]
    return [
        *_compiler(),
        *("-shared", "-fPIC", "-fvisibility=hidden", *flags),
        *("-isystem", str(toolkit.include), *sources),
        *("-L", str(toolkit.libraries), *linked, "-o", str(library)),
    ]


def build_plugin(folder: PathLike) -> Plugin:
    """Builds the plugin under `folder`. It takes an earlier one's place only after it has loaded."""
    toolkit, root = find_toolkit(), Path(folder).absolute()
    _make_folder(root)
    with atomic_output(root / _LIBRARY) as staged, progress("Building the plugin"):
        failure = f"The plugin does not build against '{toolkit.home}'"
        remedy = "It needs a C++17 compiler (set CXX to choose one) and CANN 8.5.0 or later."
        probe = staged.with_name("load_probe")
        _run(compile_command(toolkit, staged), failure, remedy)
        _run([*_compiler(), str(SOURCES / "load_probe.cc"), "-ldl", "-o", str(probe)], failure, remedy)
        _run(
            [str(file) for file in (probe, *_ge_libraries(toolkit), staged)],
            "The plugin was built, but does not load",
            "Source the toolkit's set_env.sh, and build with the system's own compiler.",
            prepend("LD_LIBRARY_PATH", toolkit.libraries),
        )
    return Plugin(root / _LIBRARY, prepend(SEARCH_PATH, root))


def _make_folder(root: Path) -> None:
    if os.pathsep in str(root):
        raise MhcError(f"'{root}' has a colon, at which {SEARCH_PATH} is split. Name another folder.")
    for file in (*root.glob("*.py"), *root.glob("*/__init__.py")):
        raise MhcError(f"'{root}' holds '{file.relative_to(root)}', which ATC would run. Name an empty folder.")
    try:
        (root / _LIBRARY).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MhcError(f"Cannot make the folder '{root}': {error.strerror}. Name another.") from error


def _run(command: list[str], failure: str, remedy: str, environment: Mapping[str, str] | None = None) -> None:
    try:
        result = subprocess.run(
            command, env={**os.environ, **(environment or {})}, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise MhcError(f"{failure}: cannot run '{command[0]}' ({error.strerror}). {remedy}") from error
    if result.returncode != 0:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        raise MhcError(f"{failure}: {next((line for line in lines if 'error' in line), lines[0])[:600]}. {remedy}")
