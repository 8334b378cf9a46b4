"""`check` and `prepare` as a program calls them."""

import dataclasses
import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import mhc_onnx
from mhc_ascend.chips.limits import FAMILIES
from mhc_ascend.prepare import check, prepare
from mhc_graph_ops.io import load
from mhc_graph_ops.ops.nodes import mhc_nodes
from mhc_graph_ops.passes.lowering import lower_nodes
from mhc_onnx import MhcError, Session
from support.ascend import A2, saved, site
from support.operators import chain_model, parse_model

FORMS = {
    "path": lambda path: path,
    "bytes": lambda path: path.read_bytes(),
    "proto": onnx.load,
    "onnx-ir": ir.load,
    "stages": lambda path: mhc_onnx.split(path, path.with_name("stages"), stages=2) and path.with_name("stages"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_model_is_taken_in_every_form_and_left_unchanged(tmp_path, form):
    path = saved(chain_model(2, np.float16, width=128), tmp_path)
    model = FORMS[form](path)
    before = str(model)
    report = check(model, A2)
    assert (report.passed, len(report.nodes)) == (True, 4)
    assert prepare(model, tmp_path / "atc.onnx", A2) == report
    assert str(model) == before
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 2, 4, 128)).astype(np.float16)}
    np.testing.assert_array_equal(Session(tmp_path / "atc.onnx").run(None, feeds), Session(path).run(None, feeds))


def test_a_file_is_cloned_only_for_shape_inference(tmp_path, monkeypatch):
    model = chain_model(2, np.float16, width=128)
    phi = model.graph.node[0].input[1]
    model.graph.node[0].input[1] = "computed"
    model.graph.node.insert(0, onnx.helper.make_node("Neg", [phi], ["computed"]))
    path = saved(model, tmp_path)
    clones = []
    clone = ir.Model.clone
    monkeypatch.setattr(ir.Model, "clone", lambda self: clones.append(self) or clone(self))
    assert prepare(path, tmp_path / "atc.onnx", A2).passed
    assert len(clones) == 1


@pytest.mark.parametrize(
    ("options", "outcome", "passed"),
    [
        ({}, "no kernel", False),
        ({"cast": "bfloat16"}, "kernel, with casts", True),
        ({"cast": "fp16", "strict": True}, "kernel, with casts", True),
        ({"lower_unsupported": True}, "lowered", True),
        ({"lower_unsupported": True, "strict": True}, "lowered", False),
    ],
)
def test_check_predicts_what_prepare_does(tmp_path, options, outcome, passed):
    report = check(site(dtype=np.float32), A2, **options)
    assert ([node.outcome for node in report.nodes], report.passed) == ([outcome], passed)
    assert prepare(site(dtype=np.float32), tmp_path / "atc.onnx", A2, **options) == report
    assert (tmp_path / "atc.onnx").exists() == passed


def test_strict_fails_a_model_without_mhc_nodes():
    model = parse_model("g (float[1] x) => (float[1] y) { y = Neg (x) }")
    assert check(model, A2).passed
    assert not check(model, A2, strict=True).passed


def test_input_shapes_settle_what_the_file_leaves_open():
    assert not check(site(shaped=False), A2).passed
    assert check(site(shaped=False), A2, input_shapes={"x": [1, "1~8", 4, 128]}).passed


@pytest.mark.parametrize(
    ("soc", "options"),
    [
        (A2, {"cast": "float32"}),
        (A2, {"input_shapes": {"y": [1]}}),
        ("Ascend950PR_9579", {"no_hf32": True}),
        ("Ascend960", {"like": "A100"}),
        ("Ascend960; rm", {"like": A2}),
        (None, {}),
    ],
)
def test_an_error_advises_no_flag(tmp_path, soc, options):
    with pytest.raises(MhcError) as caught:
        prepare(site(), tmp_path / "atc.onnx", soc, **options)
    assert not re.search(r"--[a-z]", str(caught.value))


@pytest.mark.parametrize("soc", [A2, "Ascend910", "Ascend310P3"])
def test_a_remedy_advises_no_flag(soc):
    report = check(site(x_shape=(1, 4, 8), dtype=np.float32), soc)
    assert report.nodes[0].problems
    assert not re.search(r"--[a-z]", str(report))


def test_an_unknown_chip_takes_the_limits_of_a_known_one_on_request():
    report = check(site(), "Ascend960PR", like="Ascend950PR_9579")
    assert (report.passed, report.chip.name, report.chip.memory_bytes) == (True, "Ascend960PR", None)
    assert any("does not know Ascend960PR" in warning for warning in report.warnings)
    assert not check(site(x_shape=(1, 4, 100)), "Ascend960PR", like=A2).passed


def test_a_new_chip_is_one_entry_in_one_table(monkeypatch):
    older = FAMILIES["Atlas A2"]
    kernel = dataclasses.replace(older.pre_sinkhorn, streams=[8])
    family = dataclasses.replace(older, pattern="999X", pre_sinkhorn=kernel, memory={7: "999X"})
    monkeypatch.setitem(FAMILIES, "Atlas A9", family)
    report = check(site(x_shape=(1, 8, 128)), "ascend999x")
    assert (report.passed, report.chip.family, report.chip.memory_bytes) == (True, "Atlas A9", 7 * 2**30)
    assert not check(site(), "ascend999x").passed


def test_strict_fails_a_model_that_is_only_partly_fused():
    model = load(chain_model(2, np.float16, width=128))
    assert check(model, A2, strict=True).passed
    lower_nodes(model, mhc_nodes(model)[2:])
    reports = [check(model, A2, strict=strict) for strict in (False, True)]
    assert [report.passed for report in reports] == [True, False]
    assert "is made of standard operators" in reports[1].obstacles[0]
