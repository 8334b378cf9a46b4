"""Builds kernels_test.cc and runs it natively, emulated and sanitized."""

import os
import platform
import subprocess
from pathlib import Path

import pytest

from support.toolchain import ROOT, output_of, require, sanitizer_options, with_fixed_addresses

ON_X86 = platform.machine() == "x86_64"

x86_only = pytest.mark.skipif(not ON_X86, reason="needs an x86-64 build")


def run(*command, isa=""):
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"MHC_ONNX_ISA": isa})


def build(folder, *options, target="kernels_test"):
    require("cmake")
    output_of("cmake", "-S", ROOT, "-B", folder, "-DMHC_BUILD_TESTS=ON", *options)
    output_of("cmake", "--build", folder, "--target", target, "--parallel", "2")
    return folder / "tests/kernels/kernels_test"


def available(*command):
    return output_of(*command).split("available:")[1].split()


def assert_passes(*command):
    assert "cases passed" in output_of(*command)


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return build(tmp_path_factory.mktemp("native"))


@pytest.mark.parametrize("isa", ["avx512", "avx2", "neon", "portable"])
def test_kernels_match_their_float64_twin(native, isa):
    if isa not in available(native):
        pytest.skip(f"this CPU has no {isa}")
    assert_passes(native, isa)


def test_available_sets_are_those_that_linux_reports(native):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
        "avx2": {"avx2", "fma", "f16c"},
        "neon": {"asimd"},
        "portable": set(),
    }
    expected = [isa for isa, needed in needs.items() if needed <= flags]
    assert output_of(native, MHC_ONNX_ISA="") == f"default: {expected[0]}\navailable: {' '.join(expected)}\n"


def test_environment_forces_a_set(native):
    assert output_of(native, MHC_ONNX_ISA="portable").startswith("default: portable\n")


@pytest.mark.parametrize("isa", ["sse9", "neon" if ON_X86 else "avx2"])
def test_unusable_set_is_refused_with_the_choices(native, isa):
    result = run(native, isa=isa)
    assert result.returncode == 1
    assert f"MHC_ONNX_ISA is '{isa}'" in result.stderr
    assert ", ".join(available(native)) in result.stderr


@pytest.mark.toolchain
@x86_only
@pytest.mark.parametrize(
    ("cpu", "sets"), [("Haswell", ["avx2", "portable"]), ("SandyBridge", ["portable"]), ("Nehalem", ["portable"])]
)
def test_older_cpus_run_only_what_they_have(native, cpu, sets):
    require("qemu-x86_64")
    emulated = ("qemu-x86_64", "-cpu", cpu, native)
    assert available(*emulated) == sets
    assert_passes(*emulated, "--smoke", *sets)
    assert run(*emulated, isa="avx512").returncode == 1


@pytest.mark.toolchain
@x86_only
def test_vector_code_shares_no_symbol_that_the_linker_could_hand_to_other_code(tmp_path):
    require("nm")
    # Without optimisation nothing is inlined, so every shared function shows.
    build(tmp_path, "-DCMAKE_BUILD_TYPE=Debug", target="mhc_kernels")
    for isa in ("avx2", "avx512"):
        (compiled,) = tmp_path.rglob(f"{isa}.cc.o")
        symbols = output_of("nm", "--defined-only", "--extern-only", "--format=posix", compiled).splitlines()
        assert any(f"k{isa.capitalize()}" in symbol for symbol in symbols)
        assert [symbol for symbol in symbols if symbol.split()[1] in "TW"] == [], "these are code"
        assert "_GLOBAL__sub_I" not in output_of("nm", compiled), "an initialiser would run on every CPU"


@pytest.mark.toolchain
@x86_only
def test_neon_under_emulation(tmp_path):
    require("aarch64-linux-gnu-g++", "qemu-aarch64")
    program = build(
        tmp_path,
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
        "-DMHC_WERROR=ON",
    )
    emulated = ("qemu-aarch64", "-cpu", "cortex-a72", program)
    assert available(*emulated) == ["neon", "portable"]
    assert_passes(*emulated, "neon")
    assert_passes(*emulated, "--smoke", "portable")


@pytest.mark.toolchain
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_sanitizers_find_nothing(tmp_path, sanitizers):
    program = build(tmp_path, *sanitizer_options(sanitizers))
    command = with_fixed_addresses(program)
    assert_passes(*command, *available(*command))
