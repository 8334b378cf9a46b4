"""What is not mHC must be passed over by its operators alone. Traces are counted here, since times vary."""

import pytest

from mhc_graph_ops.fusion import fuse_model
from mhc_graph_ops.fusion.symbolic.tracing import Trace
from mhc_graph_ops.io import load
from support.fusing import normal
from support.written_sites import D, written_site


@pytest.fixture
def count_traces(monkeypatch):
    def count(model):
        started = []
        start = Trace.__init__
        with monkeypatch.context() as patch:
            patch.setattr(Trace, "__init__", lambda *arguments: started.append(start(*arguments)))
            assert [finding.verdict for finding in fuse_model(load(model))] == ["fused", "fused"]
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
