"""The frame of the command line: quick help with real examples, the version, and no flags in the library."""

import argparse
import ast
import re
import shlex
import subprocess
import sys
import tomllib

import pytest

import mhc_onnx
from mhc_onnx.cli import build_parser
from support.cli import mhc_onnx_command
from support.toolchain import ROOT


def commands(parser, words=()):
    yield words, parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from commands(command, (*words, name))


LIBRARY = ("ascend_plugin", "exporters", "graph_ops")
COMMANDS = dict(commands(build_parser()))


def test_help_and_version_import_no_heavy_library():
    program = f"""
import contextlib, sys
from mhc_onnx.cli import main
for words in {[[*words, "--help"] for words in COMMANDS] + [["--version"]]}:
    with contextlib.suppress(SystemExit):
        main(words)
sys.exit(" ".join({{"numpy", "onnx", "onnx_ir", "onnxruntime", "sympy", "torch"}} & set(sys.modules)) or 0)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr, result.stdout.count("usage:")) == (0, "", len(COMMANDS))


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_help_ends_with_an_example_of_that_command(words):
    example = mhc_onnx_command(*words, "--help").out.partition("\nexample:\n")[2]
    program, *arguments = shlex.split(example.replace("\\\n", ""))
    assert (program, *arguments[: len(words)]) == ("mhc-onnx", *words)
    assert callable(build_parser().parse_args(arguments).run)


def test_the_library_advises_no_flag_of_the_command_line():
    """It names the Python parameter in backticks, which the command line spells as its flag."""
    flags = {flag for parser in COMMANDS.values() for action in parser._actions for flag in action.option_strings}
    advice = []
    for file in (file for folder in LIBRARY for file in (ROOT / folder).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        advice += [(file.name, text) for text in texts if flags & set(re.findall(r"(?<=[ `(])--[\w-]+", text))]
    assert advice == []


def test_the_version_is_the_project_s():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert mhc_onnx.__version__ == version
    assert mhc_onnx_command("--version")[:2] == (0, f"mhc-onnx {version}\n")
