"""Recognition is given a fault, and the numeric check must then refuse the site and leave it as it was."""

import numpy as np
import pytest

from mhc_graph_ops.fusion import fuse_model, fusing_post, fusing_pre
from mhc_graph_ops.fusion.rewrite import arranging, check
from mhc_graph_ops.fusion.symbolic import operations
from mhc_graph_ops.fusion.symbolic.algebra import Poly
from mhc_graph_ops.fusion.symbolic.operations import Kind, Operation
from mhc_graph_ops.io import load
from support.written_sites import written_site


def refusal(proto, op_type):
    """Why the node was not written, after making sure that its part of the site is still whole."""
    model = load(proto)
    (finding,) = (finding for finding in fuse_model(model) if finding.op_type == op_type)
    assert finding.verdict == "left"
    kept = {value.name for node in model.graph for value in node.outputs}
    assert kept >= ({"written", "mixed"} if op_type == "MhcPost" else {"rows", "first", "second"})
    return finding.reason


def corrupt(monkeypatch, matcher, change):
    module = fusing_post if matcher == "match_post" else fusing_pre
    original = getattr(module, matcher)

    def faulty(*arguments, **options):
        match = original(*arguments, **options)
        change(match)
        return match

    monkeypatch.setattr(module, matcher, faulty)


def with_attribute(name, value):
    return lambda match: match.attributes.update({name: value})


def with_weight(index, place, change):
    return lambda match: np.add.at(match.inputs[index], place, change)


def test_the_site_fuses_when_nothing_is_wrong():
    assert [finding.verdict for finding in fuse_model(load(written_site()))] == ["fused", "fused"]


PRE_FAULTS = {
    "one more iteration": with_attribute("num_iters", 3),
    "hc_eps doubled": with_attribute("hc_eps", 2e-6),
    "a read row of phi": with_weight(1, (0, 3), 1e-6),
    "a write row of phi": with_weight(1, (5, 31), 1e-6),
    "a mixing row of phi": with_weight(1, (22, 0), 1e-6),
    "alpha": with_weight(2, 1, 1e-6),
    "bias": with_weight(3, 9, 1e-6),
}


@pytest.mark.parametrize("name", PRE_FAULTS)
def test_a_misread_weight_or_attribute_is_refused(name, monkeypatch):
    corrupt(monkeypatch, "match_pre_sinkhorn", PRE_FAULTS[name])
    assert "differs from the fused node" in refusal(written_site(), "MhcPreSinkhorn")


@pytest.mark.parametrize("name", [name for name in PRE_FAULTS if name != "one more iteration"])
def test_a_misread_mhc_pre_is_refused(name, monkeypatch):
    corrupt(monkeypatch, "match_pre", lambda found: PRE_FAULTS[name](found.match))
    model = load(written_site({"rows": "Softsign (square)"}))
    assert "differs from the fused node" in " ".join(finding.reason for finding in fuse_model(model))
    assert "MhcPre" not in {node.op_type for node in model.graph}


@pytest.mark.parametrize("misread", [0, 1e-19])
def test_a_norm_epsilon_that_only_tiny_tokens_show_is_refused(misread, monkeypatch):
    corrupt(monkeypatch, "match_pre_sinkhorn", with_attribute("norm_eps", misread))
    site = written_site({"padded": "Add (mean, tiny)"}, {"tiny": 1e-20})
    assert "differs from the fused node" in refusal(site, "MhcPreSinkhorn")


CLAMPED_LOGITS = {"square": "Reshape (z_mix, square_shape)  c = Clip (square, low, high)", "rows": "Softmax (c)"}
CLAMPED_STREAMS = {"packed": "Reshape (x, packed_shape)  c = Clip (packed, low, high)", "squares": "Mul (c, c)"}


@pytest.mark.parametrize(("changes", "limit"), [(CLAMPED_LOGITS, 5.0), (CLAMPED_STREAMS, 1e3)])
def test_a_clamp_that_the_algebra_overlooks_is_refused(changes, limit, monkeypatch):
    """Only tokens that point along phi reach the first clamp, and only huge ones the second."""

    def ignore(reader):
        return Operation(Kind.OTHER, reader.inputs[:1], lambda tensor: tensor)

    monkeypatch.setitem(operations._DESCRIBERS, "Clip", ignore)
    site = written_site(changes, {"low": -limit, "high": limit})
    assert "differs from the fused node" in refusal(site, "MhcPreSinkhorn")


def test_a_false_identity_in_the_algebra_is_refused(monkeypatch):
    monkeypatch.setitem(operations._DESCRIBERS, "Tanh", operations.arithmetic._unary(Poly.sigmoid))
    assert "differs from the fused node" in refusal(written_site({"write_sigmoid": "Tanh (z_write)"}), "MhcPreSinkhorn")


def test_a_mix_in_the_wrong_orientation_is_refused(monkeypatch):
    def transpose_h_res(match):
        match.inputs[1] = match.inputs[1].transpose([0, 1, 3, 2])

    corrupt(monkeypatch, "match_post", transpose_h_res)
    assert "differs from the fused node" in refusal(written_site(), "MhcPost")


def test_a_forgotten_transpose_is_refused(monkeypatch):
    monkeypatch.setattr(arranging.Arranger, "_transpose", lambda self, value, source, target: value)
    assert "differs from the fused node" in refusal(written_site(), "MhcPost")


def test_a_nan_from_the_new_node_is_refused(monkeypatch):
    monkeypatch.setattr(check.reference, "post", lambda x, *_: np.full(x.shape, np.nan))
    assert "differs from the fused node by inf" in refusal(written_site(), "MhcPost")


def test_a_site_that_cannot_be_run_is_refused(monkeypatch):
    monkeypatch.setattr(check, "evaluate_node", None)
    assert "could not be run" in refusal(written_site(), "MhcPreSinkhorn")
