"""Runs each page's snippets in order, in one empty folder. A comment `<!-- not run: ... -->` before one exempts it."""

import importlib
import inspect
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.toolchain import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
MODULES = ["mhc_onnx", "mhc_onnx.ascend", "mhc_onnx.retrofit", "mhc_onnx.torch"]
INTERPRETERS = {"python": [sys.executable, "-c"], "sh": ["bash", "-euo", "pipefail", "-c"]}


def snippets(page):
    return [(language, code) for exempt, language, code in SNIPPET.findall(page.read_text()) if not exempt]


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for language, code in snippets(page):
        result = subprocess.run(
            [*INTERPRETERS[language], code], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, f"{code}\n{result.stdout[-2000:]}\n{result.stderr[-4000:]}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def api_section(heading):
    return (ROOT / "docs/api.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_in_its_section_of_the_api_page(module):
    section = api_section(module)
    shared = api_section("What all the functions share") if module == "mhc_onnx" else ""
    names = set(re.findall(r"(?:`|^)(\w+)[`(]", shared + section, re.MULTILINE))
    assert set(importlib.import_module(module).__all__) - names == set()


@pytest.mark.parametrize("module", MODULES)
def test_the_api_page_gives_each_function_s_real_parameters(module):
    section = api_section(module)
    signatures = re.findall(r"^(\w+)(\(.*?\))\s+-> \w+$", section, re.MULTILINE | re.DOTALL)
    assert signatures
    for name, written in signatures:
        real = inspect.signature(getattr(importlib.import_module(module), name)).parameters.values()
        bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in real])
        assert " ".join(written.split()) == str(bare).replace("'", '"'), name
