"""The worked trace in docs/fusion-internals.md is what its program prints."""

import re

import pytest

from mhc_graph_ops.fusion.findings import NoMatchError
from support.toolchain import ROOT

PAGE = (ROOT / "docs" / "fusion-internals.md").read_text()


def block(language):
    return re.search(rf"^```{language}\n(.*?)^```$", PAGE, re.MULTILINE | re.DOTALL)[1]


def test_the_page_shows_what_its_program_prints(capsys):
    exec(block("python"), {})
    assert capsys.readouterr().out == block("text")


def test_the_change_that_the_page_suggests_is_refused_at_the_division():
    change = re.search(r"Now write `(.*?)`", PAGE)[1]
    with pytest.raises(NoMatchError, match="departs from Sinkhorn after 1 pass") as refusal:
        exec(block("python").replace("divisor = Add(sums, eps)", change), {})
    assert refusal.value.node.outputs[0].name == "h_res"
