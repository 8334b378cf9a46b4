"""What is not mHC must be passed over by its operators alone. Traces are counted here, since times vary."""

import pytest

from mhc_graph_ops.fusion import fuse_model
from mhc_graph_ops.fusion.symbolic.tracing import Trace
from mhc_graph_ops.io import load
from support.fusing import normal
from support.written_sites import D, written_site

WHOLE_SITE = [("MhcPost", "fused"), ("MhcPreSinkhorn", "fused")]


@pytest.fixture
def count_traces(monkeypatch):
    def count(model):
        started = []
        start = Trace.__init__
        with monkeypatch.context() as patch:
            patch.setattr(Trace, "__init__", lambda *arguments: started.append(start(*arguments)))
            assert [(f.op_type, f.verdict) for f in fuse_model(load(model))] == WHOLE_SITE
        return len(started)

    return count


def site_around_experts(count):
    """The sublayer is a router, and `count` unrolled experts with a sigmoid in each."""
    lines = ["Identity (h_in)  scores = MatMul (total0, router)  gates = Sigmoid (scores)"]
    constants = {"router": normal(D, count), "up": normal(D, 4), "down": normal(4, D)}
    for i in range(count):
        lines.append(f"""u{i} = MatMul (h_in, up)  s{i} = Sigmoid (u{i})  a{i} = Mul (u{i}, s{i})
            e{i} = MatMul (a{i}, down)  g{i} = Gather <axis = -1> (gates, index{i})  t{i} = Mul (e{i}, g{i})""")
        lines.append(f"total{i + 1} = Add (total{i}, t{i})" if i else "total1 = Identity (t0)")
        constants[f"index{i}"] = [i]
    sublayer = f"ReduceSum <keepdims = 0> (weighted, second_last)  total0 = {'  '.join(lines)}"
    return written_site({"h_in": sublayer, "h_out": f"Identity (total{count})"}, constants)


def test_unrolled_experts_start_no_traces(count_traces):
    assert count_traces(site_around_experts(40)) == count_traces(written_site())


def site_before_terms(count, weighted):
    """The site's result gets `count` more terms, each a gate from the streams times `weighted`."""
    lines = ["Add (written, mixed)"]
    for i in range(count):
        lines.append(f"""v{i} = MatMul (x, w)  g{i} = Sigmoid (v{i})  row{i} = Cos (h_row)
            t{i} = Mul (g{i}, {weighted.format(i=i)})  total{i + 1} = Add (total{i}, t{i})""")
    changes = {"y": None, "total0": "  ".join(lines) + f"  y = Identity (total{count})"}
    return written_site(changes, {"w": normal(D, 1)})


@pytest.mark.parametrize("weighted", ["x", "row{i}"])
def test_more_gated_terms_after_a_site_start_no_more_traces(weighted, count_traces):
    assert count_traces(site_before_terms(40, weighted)) == count_traces(site_before_terms(20, weighted))
