"""Each way of installing runs the main job outside the checkout, first without torch and then with it."""

import re
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

from support.toolchain import ROOT, output_of

pytestmark = pytest.mark.slow

WITHOUT_TORCH = """
import importlib.util, subprocess, sys
from pathlib import Path
import mhc_onnx

assert Path(mhc_onnx.get_library_path()).is_relative_to(sys.prefix) and not importlib.util.find_spec("torch")

def command(*arguments, status=0):
    result = subprocess.run([f"{sys.prefix}/bin/mhc-onnx", *arguments], capture_output=True, text=True)
    assert result.returncode == status, result
    return result.stdout + result.stderr

command("lower", sys.argv[1], "plain.onnx")
assert "MhcPreSinkhorn" in command("fuse", "plain.onnx", "fused.onnx")
command("inspect", "fused.onnx")
command("run", "fused.onnx")
command("compare", "plain.onnx", "fused.onnx")
command("ascend", "check", "fused.onnx", "--soc", "Ascend910B3", status=1)
command("ascend", "prepare", "fused.onnx", "atc.onnx", "--soc", "Ascend910B3", "--lower-unsupported")
assert "mhc-onnx[transformers]" in command("export", "checkpoint", "out.onnx", status=2)
"""
WITH_TORCH = """
import sys
import numpy as np, torch, mhc_onnx
from mhc_onnx.torch import HyperConnection, export

assert mhc_onnx.__file__.startswith(sys.prefix)
block, x = HyperConnection(torch.nn.Linear(16, 16), 16).eval(), torch.randn(2, 3, 4, 16)
export(block, (x,), "block.onnx", input_names=["x"])
(y,) = mhc_onnx.Session("block.onnx").run(None, {"x": x.numpy()})
np.testing.assert_allclose(y, block(x).detach().numpy(), atol=1e-5)
"""
STORED = ROOT / "tests/stored/v1/pre_sinkhorn_and_post_float32.onnx"


def build(kind, folder):
    output_of(sys.executable, "-m", "build", f"--{kind}", "--outdir", folder / "dist", ROOT)
    (built,) = (folder / "dist").iterdir()
    return built


def repaired_wheel(folder):
    scripts = sysconfig.get_path("scripts")
    output_of(
        f"{scripts}/auditwheel",
        "repair",
        "--wheel-dir",
        folder,
        build("wheel", folder),
        PATH=f"{scripts}:/usr/bin:/bin",
    )
    (wheel,) = folder.glob("*.whl")
    assert re.search(r"-py3-none-manylinux_2_\d+_", wheel.name)
    names = zipfile.ZipFile(wheel).namelist()
    assert sum(name.endswith("/py.typed") for name in names) == 4
    assert [name for name in names if ".so" in name] == ["mhc_graph_ops/runtime/libmhc_onnx_ops.so"]
    plugin = (ROOT / "ascend_plugin/mhc_ascend/framework").iterdir()
    assert all(f"mhc_ascend/framework/{source.name}" in names for source in plugin)
    return wheel


def new_environment(folder, *requirements, **environment):
    """Most of the installed modules are never imported, so Python compiles each one when it is first used."""
    python = folder / "venv/bin/python"
    output_of(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    output_of(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements, **environment)
    return python


@pytest.fixture(autouse=True)
def _keep_byte_code(monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)


@pytest.mark.parametrize(
    "package",
    [repaired_wheel, lambda folder: build("sdist", folder), lambda folder: f"git+file://{ROOT}"],
    ids=["wheel", "sdist", "git"],
)
def test_installed_package_does_the_main_job(package, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The wheel is built by now, with optimisation. The other two have the same sources, and build quicker without it.
    python = new_environment(tmp_path, package(tmp_path), SKBUILD_CMAKE_BUILD_TYPE="Debug")
    output_of(python, "-c", WITHOUT_TORCH, STORED)
    # torch is large, so the new environment borrows this one's. Its own packages still come first.
    packages = Path(output_of(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    output_of(python, "-c", WITH_TORCH)


def test_oldest_supported_dependencies(tmp_path):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    oldest = [requirement.replace(">=", "==") for requirement in dependencies]
    python = new_environment(tmp_path, ROOT, *oldest, "hypothesis", "matplotlib", "pytest")
    suites = [ROOT / "tests" / name for name in ("graph_ops", "runtime", "test_stored_files.py")]
    report = output_of(
        python.with_name("pytest"), "-p", "no:cacheprovider", "-m", "not toolchain and not slow", *suites
    )
    assert " passed" in report
