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


def source(graph, value):
    """Follows first inputs back through the nodes that only change a shape."""
    node = producer(graph, value)
    if node["type"] in ("Reshape", "Identity", "Squeeze", "Unsqueeze", "TensorMove"):
        return source(graph, next(iter(node["inputs"].values())))
    return value


def origin(graph, value):
    value = source(graph, value)
    return producer(graph, value)["type"], int(value.rpartition(":")[2])


def feeds(graph, node):
    """For each input, in order: its name and shape, and which result's gradient it is, counted from 1."""
    sources = {name: producer(graph, source(graph, value)) for name, value in node["inputs"].items()}
    return [(name, data["shape"], data["name"].partition("tangents_")[2]) for name, data in sources.items()]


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


@pytest.mark.parametrize("case", ["train pre_sinkhorn", "train premix"])
def test_training_a_pre_gives_the_vendors_backward_operator(graphs, case):
    forward, backward = graphs[case]
    (pre,) = mhc_nodes(forward)
    assert (pre["type"], pre["attributes"]["need_backward"]) == ("MhcPreSinkhorn", True)
    (node,) = mhc_nodes(backward)
    expected = [  # in the order of the vendor's own converter
        ("grad_hin", [2, 3, 128], "1"),
        ("grad_h_post", [2, 3, 4], "2"),
        ("grad_h_res", [2, 3, 16], "3"),
        ("x", [1, 6, 4, 128], ""),
        ("phi", [24, 512], ""),
        ("alpha", [3], ""),
        ("bias", [24], ""),
        ("h_pre", [1, 6, 4], ""),
        ("hc_before_norm", [1, 6, 24], ""),
        ("inv_rms", [1, 6, 1], ""),
        ("sum_out", [40, 1, 6, 4], ""),
        ("norm_out", [40, 1, 6, 4, 4], ""),
    ]
    if case == "train premix":
        expected += [("pre_mix", [1, 6, 4], ""), ("grad_pre", [2, 3, 4], "4")]
    assert feeds(backward, node) == expected
    assert (node["type"], node["attributes"]) == ("MhcPreSinkhornBackward", {"hc_eps": 2**-10})
    assert node["outputs"] == len(pre["inputs"])


def test_training_a_post_gives_the_vendors_backward_operator(graphs):
    forward, backward = graphs["train post"]
    assert [node["type"] for node in mhc_nodes(forward + backward)] == ["MhcPost", "MhcPostBackward"]
    assert feeds(backward, mhc_nodes(backward)[0]) == [
        ("grad_y", [2, 3, 4, 128], "1"),
        ("x", [1, 6, 4, 128], ""),
        ("h_res", [1, 6, 4, 4], ""),
        ("h_out", [1, 6, 128], ""),
        ("h_post", [1, 6, 4], ""),
    ]


@pytest.mark.parametrize(("case", "more_inputs", "need_backward"), [("premix", ["premix"], False), ("pre", [], True)])
def test_the_other_pre_operators_become_the_vendors_one(graphs, case, more_inputs, need_backward):
    (graph,) = graphs[case]
    (pre,) = mhc_nodes(graph)
    assert (pre["type"], list(pre["inputs"])) == ("MhcPreSinkhorn", ["x", "phi", "alpha", "bias", *more_inputs])
    assert pre["attributes"]["need_backward"] == need_backward
    assert "Sigmoid" not in {node["type"] for node in graph}
