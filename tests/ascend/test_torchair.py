"""Graph mode: what the torchair of the torch_npu wheel makes of our operators. No numbers are computed."""

import json
import os
import sys
from pathlib import Path

import pytest

from support.toolchain import ROOT, output_of, unavailable

pytestmark = pytest.mark.toolchain


@pytest.fixture(scope="module")
def graphs():
    wheel = os.environ.get("MHC_TORCH_NPU_WHEEL")
    if not wheel:
        unavailable("MHC_TORCH_NPU_WHEEL does not name an unpacked torch_npu wheel")
    path = os.pathsep.join([str(Path(wheel, "torch_npu/dynamo")), str(ROOT / "tests")])
    output = output_of(sys.executable, Path(__file__).with_name("torchair_graphs.py"), PYTHONPATH=path)
    return json.loads(output.partition("graphs:")[2].splitlines()[0])


def mhc_nodes(graph):
    return [node for node in graph if node["type"].startswith("Mhc")]


def producer(graph, value):
    (node,) = (node for node in graph if node["name"] == value.rpartition(":")[0])
    return node


def origin(graph, value):
    """Follows first inputs back through the nodes that only change a shape."""
    node = producer(graph, value)
    if node["type"] in ("Reshape", "Identity", "Squeeze", "Unsqueeze", "TensorMove"):
        return origin(graph, next(iter(node["inputs"].values())))
    return node["type"], int(value.rpartition(":")[2])


@pytest.mark.parametrize("case", ["fixed", "dynamic"])
def test_a_block_becomes_the_vendors_two_operators(graphs, case):
    graph = graphs[case]
    pre, post = mhc_nodes(graph)
    assert (pre["type"], list(pre["inputs"]), pre["outputs"]) == ("MhcPreSinkhorn", ["x", "phi", "alpha", "bias"], 8)
    assert pre["attributes"] == {
        "hc_mult": 4,
        "num_iters": 20,
        "hc_eps": 2**-10,
        "norm_eps": 2**-20,
        "need_backward": False,
    }
    assert (post["type"], list(post["inputs"]), post["outputs"]) == ("MhcPost", ["x", "h_res", "h_out", "h_post"], 1)
    assert origin(graph, post["inputs"]["h_post"]) == ("MhcPreSinkhorn", 1)
    assert origin(graph, post["inputs"]["h_res"]) == ("MhcPreSinkhorn", 2)
    assert "Sigmoid" not in {node["type"] for node in graph}


@pytest.mark.parametrize(("case", "fused"), [("odd width", []), ("few iterations", ["MhcPost"])])
def test_outside_the_chips_limits_the_graph_has_our_formulas(graphs, case, fused):
    assert [node["type"] for node in mhc_nodes(graphs[case])] == fused
    assert "Sigmoid" in {node["type"] for node in graphs[case]}


def test_pre_is_told_the_number_of_streams_when_shapes_are_dynamic(graphs):
    graph = graphs["dynamic"]
    reshape = producer(graph, mhc_nodes(graph)[0]["inputs"]["x"])
    assert producer(graph, reshape["inputs"]["shape"])["integers"] == [1, -1, 4, 128]
