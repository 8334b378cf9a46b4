"""One Python function for each command, each taking a model in every form that Session does."""

import io
import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import tokenizers

import mhc_onnx
from mhc_graph_ops.ops import reference, schema
from mhc_onnx import MhcError, Session
from support.cli import mhc_onnx_command
from support.operators import chain_model, parse_model
from support.text_models import reciting_model
from support.toolchain import ROOT

CHIP = "Ascend910B3"
WORDS = ["one", "two", "three", "four"]
X = np.random.default_rng(0).standard_normal((1, 3, 4, 8), np.float32)


def reciting_model_with_sites():
    """Counts from one to four, and beside that takes x to y through two sites."""
    model = reciting_model([0, 1, 2, 3], size=4)
    chain = chain_model(2, width=8)
    for name in ("node", "input", "output", "initializer"):
        getattr(model.graph, name).extend(getattr(chain.graph, name))
    model.graph.input.pop()
    model.graph.initializer.append(onnx.numpy_helper.from_array(X, "streams"))
    model.graph.node.insert(0, onnx.parser.parse_node("x = Identity(streams)"))
    model.opset_import.append(onnx.helper.make_opsetid(schema.DOMAIN, schema.VERSION))
    return model


def expected_y():
    """In float64, from the formulas."""
    weights = {w.name: onnx.numpy_helper.to_array(w) for w in chain_model(2, width=8).graph.initializer}
    x = X
    for site in ("site0.", "site1."):
        inputs = [x, *(weights[site + name] for name in ("phi", "alpha", "bias"))]
        h_in, h_post, h_res = reference.evaluate(schema.PRE_SINKHORN, inputs, {})
        h_out = np.tanh(h_in @ weights[site + "w"])
        (x,) = reference.evaluate(schema.POST, [x, h_res.reshape(1, 3, 4, 4), h_out, h_post], {})
    return x


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forms")
    for name, model in (("chain", chain_model(2, width=8)), ("text", reciting_model_with_sites())):
        onnx.save(model, folder / f"{name}.onnx")
        ir.save(ir.from_proto(model), folder / f"{name}.external.onnx", external_data=f"{name}.data")
        mhc_onnx.split(model, folder / name, stages=2 if name == "chain" else 1)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


FORMS = {
    "str": lambda stem: f"{stem}.onnx",
    "Path": lambda stem: Path(f"{stem}.onnx"),
    "bytes": lambda stem: Path(f"{stem}.onnx").read_bytes(),
    "proto": lambda stem: onnx.load(f"{stem}.onnx"),
    "onnx_ir": lambda stem: ir.load(f"{stem}.external.onnx"),
    "stages": lambda stem: stem,
}


def assert_computes_y(model):
    np.testing.assert_allclose(Session(model, threads=1).run(["y"], {"x": X})[0], expected_y(), atol=1e-5)


def check_session(model, folder, out):
    assert_computes_y(model)


def check_inspect(model, folder, out):
    assert [node.name for node in mhc_onnx.inspect(model).nodes] == [
        "site0.pre",
        "site0.post",
        "site1.pre",
        "site1.post",
    ]


def check_run(model, folder, out):
    report = mhc_onnx.run(model, inputs={"x": X}, output=out)
    np.testing.assert_allclose(report.arrays["y"], expected_y(), atol=1e-5)
    np.testing.assert_array_equal(np.load(report.files["y"]), report.arrays["y"])


def check_fuse(model, folder, out):
    assert mhc_onnx.fuse(model, out).fully_fused
    assert_computes_y(out)


def check_lower(model, folder, out):
    assert "MhcPost" not in mhc_onnx.lower(model, out).after.operators
    assert_computes_y(out)


def check_split(model, folder, out):
    assert len(mhc_onnx.split(model, out, stages=2).stages) == 2
    assert_computes_y(out)


def check_generate(model, folder, out):
    assert mhc_onnx.generate(model, "one", tokenizer=folder, max_new_tokens=3).text.split() == WORDS[1:]


def check_compare(model, folder, out):
    assert mhc_onnx.compare(model, model).passed
    other = chain_model(2, width=8)
    other.graph.node[3].op_type = "Sigmoid"
    assert not mhc_onnx.compare(model, other).passed


def check_ascend_check(model, folder, out):
    report = mhc_onnx.ascend.check(model, CHIP, lower_unsupported=True)
    assert (report.passed, len(report.nodes)) == (True, 4)


def check_ascend_prepare(model, folder, out):
    assert mhc_onnx.ascend.prepare(model, out, CHIP, lower_unsupported=True).passed
    assert_computes_y(out)


def check_ascend_compile(model, folder, out):
    result = mhc_onnx.ascend.compile(model, out, CHIP, lower_unsupported=True, dry_run=True)
    assert (result.passed, len(result.check.nodes)) == (True, 4)


CHECKS = [check_session, check_inspect, check_run, check_fuse, check_lower, check_split, check_generate, check_compare]
CHECKS += [check_ascend_check, check_ascend_prepare, check_ascend_compile]


def snapshot(model):
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else model
    return proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else proto


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
def test_every_function_takes_every_form_and_leaves_it_unchanged(check, form, folder, tmp_path, capfd):
    model = FORMS[form](folder / ("text" if check is check_generate else "chain"))
    before = snapshot(model)
    check(model, folder, tmp_path / "out")
    assert snapshot(model) == before
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__.removeprefix("check_"))
def test_what_is_no_model_is_refused(check, folder, tmp_path):
    with pytest.raises(MhcError, match="The model is a BytesIO"):
        check(io.BytesIO(), folder, tmp_path / "out")


def test_run_and_generate_take_an_open_session(folder, tmp_path):
    check_run(Session(folder / "chain"), folder, tmp_path)
    # This one has no rank, no broadcast and no instruction set.
    foreign = onnxruntime.InferenceSession(reciting_model([0, 1, 2, 3], size=4).SerializeToString())
    check_generate(foreign, folder, tmp_path)
    report = mhc_onnx.run(foreign, input_shapes={"input_ids": (2, 1), "attention_mask": (2, 6)})
    assert report.instruction_set is None
    assert report.arrays["present.0.key"].shape == (2, 1, 6, 4)
    assert "logits_to_keep" not in report.generated
    with pytest.raises(MhcError, match="open already"):
        mhc_onnx.run(foreign, threads=2)
    with pytest.raises(MhcError, match="tokenizer cannot be found"):
        mhc_onnx.generate(foreign, "one")


def test_an_open_session_with_a_sequence_input_gets_one_error():
    model = parse_model("g (seq(float[2]) items) => (int64 count) { count = SequenceLength(items) }")
    with pytest.raises(MhcError, match="'items' is not a numeric tensor"):
        mhc_onnx.run(Session(model))


def test_run_takes_one_file_of_inputs(folder, tmp_path):
    np.savez(tmp_path / "inputs.npz", x=X)
    report = mhc_onnx.run(folder / "chain.onnx", inputs=tmp_path / "inputs.npz")
    np.testing.assert_allclose(report.arrays["y"], expected_y(), atol=1e-5)


@pytest.mark.parametrize("function", [mhc_onnx.fuse, mhc_onnx.lower])
@pytest.mark.parametrize("file", ["stage-0.onnx", "stages.json"])
def test_the_whole_model_does_not_replace_a_file_of_its_stages(function, file, folder):
    with pytest.raises(MhcError, match="would overwrite"):
        function(folder / "chain", folder / "chain" / file)
    assert_computes_y(folder / "chain")


def test_progress_is_logged_by_the_library_and_not_by_the_command_line(folder):
    log = io.StringIO()
    handler = logging.StreamHandler(log)
    logger = logging.getLogger("mhc_onnx")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        mhc_onnx_command("run", folder / "chain.onnx")
        assert log.getvalue() == ""
        mhc_onnx.run(folder / "chain.onnx")
        assert "Loading the model" in log.getvalue()
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)


def test_only_the_listed_names_are_there():
    assert set(dir(mhc_onnx)) == {*mhc_onnx.__all__, "__version__"}
    assert all(hasattr(mhc_onnx, name) for name in dir(mhc_onnx))
    assert not hasattr(mhc_onnx, "load")


@pytest.mark.slow
def test_a_type_checker_sees_through_the_lazy_import(tmp_path):
    pytest.importorskip("mypy")
    program = "import mhc_onnx\nreveal_type(mhc_onnx.inspect('m').fully_fused)\nmhc_onnx.fsue\n"
    (tmp_path / "program.py").write_text(program)
    # With the project's own files and cache, so that after `make lint` only the program is new.
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py", "mhc_onnx", *ROOT.glob("[aeg]*/mhc_*")]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert 'Revealed type is "bool"' in output
    assert 'no attribute "fsue"' in output
