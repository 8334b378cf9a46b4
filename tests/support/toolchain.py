"""Running compilers and other programs from tests. What is missing skips a test, except in CI, where it fails."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(*programs):
    if missing := [program for program in programs if shutil.which(program) is None]:
        unavailable(f"{', '.join(missing)} not installed")


def output_of(*command, **environment):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[:8000]
    return result.stdout


def sanitizer_options(sanitizers):
    """For CMake. With the address sanitizer, -O1 takes minutes to compile and saves seconds of running."""
    level = "-Og" if "address" in sanitizers else "-O1"
    return f"-DMHC_SANITIZE={sanitizers}", f"-DCMAKE_CXX_FLAGS_RELEASE={level}"


def with_fixed_addresses(*command):
    """Older sanitizers crash at start-up under the address randomisation of newer kernels."""
    require("setarch")
    allowed = subprocess.run(["setarch", "-R", "true"], capture_output=True).returncode == 0
    return ("setarch", "-R", *command) if allowed else command
