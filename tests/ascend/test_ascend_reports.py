"""What the `ascend` commands print for a deep model on a small screen, and when --strict fails."""

import numpy as np
import pytest

from support.ascend import ascend, saved, site
from support.operators import chain_model, parse_model

SITES = 86


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """In float32, so every node needs a cast. Site 60 has too few iterations as well."""
    model = chain_model(SITES, width=128)
    for node in model.graph.node:
        node.name = node.name and f"/model/layers/attention_hyper_connection/{node.name}"
    (odd,) = (node for node in model.graph.node if node.name.endswith("site60.pre"))
    next(attribute for attribute in odd.attribute if attribute.name == "num_iters").i = 3
    return saved(model, tmp_path_factory.mktemp("deep"))


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        (["check"], "Failed: 0 of 172"),
        (["check", "--cast", "bfloat16"], "Failed: 171 of 172"),
        (["compile", "out", "--cast", "bf16", "--lower-unsupported"], "Passed: 171 of 172"),
    ],
)
def test_a_deep_model_fits_one_screen(stand_in_atc, deep, monkeypatch, tmp_path, command, verdict):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)
    out = ascend(command[0], deep, *command[1:]).out
    assert len(out.splitlines()) < 24, out
    too_long = [line for line in out.splitlines() if len(line) > 80]
    assert all(line.strip().startswith(f"'{tmp_path}") for line in too_long), out  # a path stays whole
    assert "/model/layers/attention_hyper_connection/site60.pre" in out.split()
    assert verdict in out


def test_verbose_names_every_node(tmp_path):
    words = ascend("check", saved(chain_model(5, width=128), tmp_path), "--verbose").out.split()
    assert {f"site{index}.post" for index in range(5)} <= set(words)


@pytest.mark.parametrize(
    ("model", "options", "status"),
    [
        (site, [], 0),
        (lambda: site(dtype=np.float32), ["--cast", "float16"], 0),
        (lambda: site(dtype=np.float32), ["--lower-unsupported"], 1),
        (lambda: parse_model("g (float[2] x) => (float[2] y) { y = Neg (x) }"), [], 1),
    ],
)
def test_strict_fails_unless_there_are_nodes_and_each_reaches_a_kernel(tmp_path, model, options, status):
    path = saved(model(), tmp_path)
    lenient = ascend("check", path, *options)
    assert lenient.status == 0
    assert "0 of 0" not in lenient.out
    assert ascend("check", path, "--strict", *options).status == status


def test_the_verdict_does_not_cover_an_operator_without_a_known_plugin(tmp_path):
    model = parse_model("g (float[3] x) => (float[3] y) { y = com.microsoft.Gelu (x) }")
    model.opset_import.add(domain="com.microsoft", version=1)
    assert "1 node could not be checked" in " ".join(ascend("check", saved(model, tmp_path)).out.split())
