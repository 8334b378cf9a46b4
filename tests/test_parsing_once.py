"""A command parses each model file once. onnxruntime and onnx.checker, in C++, read their own copies besides."""

import shutil

import onnx
import onnx_ir as ir
import pytest

import mhc_onnx
from support.cli import mhc_onnx_command
from support.operators import chain_model

SOC = "--soc Ascend910B3"


@pytest.fixture
def parses(tmp_path, monkeypatch):
    """Gets an entry each time that bytes become a proto ("proto"), and a proto becomes onnx-ir's model ("ir")."""
    monkeypatch.chdir(tmp_path)
    onnx.save(chain_model(), "a.onnx", save_as_external_data=True, location="weights")
    shutil.copy("a.onnx", "b.onnx")
    mhc_onnx.split("a.onnx", "stages", stages=2)
    calls = []

    def record(module, name, entry):
        function = getattr(module, name)

        def recorded(*args, **options):
            calls.append(entry)
            return function(*args, **options)

        monkeypatch.setattr(module, name, recorded)

    record(onnx, "load_model_from_string", "proto")
    record(onnx, "load", "proto")
    record(ir.serde, "deserialize_model", "ir")
    return calls


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("inspect a.onnx", 1),
        ("inspect stages", 2),
        ("fuse a.onnx out.onnx", 1),
        ("lower a.onnx out.onnx", 1),
        ("split a.onnx new --stages 2", 1),
        ("split stages new --stages 1", 2),
        ("run a.onnx", 1),
        ("run stages", 2),
        ("compare a.onnx b.onnx", 2),
        ("compare a.onnx stages", 3),
        (f"ascend check a.onnx {SOC}", 1),
        (f"ascend prepare a.onnx out.onnx {SOC} --lower-unsupported", 1),
        (f"ascend compile a.onnx out.om {SOC} --lower-unsupported --dry-run --input-shapes x:[1,3,4,32]", 1),
    ],
)
def test_a_command(parses, command, files):
    result = mhc_onnx_command(*command.split())
    assert result.status < 2, result.err
    assert parses == ["proto", "ir"] * files


@pytest.mark.parametrize(("model", "files"), [("a.onnx", 1), ("stages", 2)])
def test_a_session(parses, model, files):
    mhc_onnx.Session(model)
    assert parses == ["proto", "ir"] * files
