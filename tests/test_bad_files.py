"""Every command meets a bad file with status 2 and one line that has the cause and a remedy, and writes nothing."""

import itertools
import pickle
import random
import resource
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

import mhc_onnx
from support.cli import mhc_onnx_command
from support.operators import chain_model, parse_model

COMMANDS = {
    "inspect": lambda model, out: ["inspect", model],
    "fuse": lambda model, out: ["fuse", model, out],
    "lower": lambda model, out: ["lower", model, out],
    "run": lambda model, out: ["run", model],
    "compare": lambda model, out: ["compare", model, model],
    "check": lambda model, out: ["ascend", "check", model, "--soc", "Ascend910B3"],
    "prepare": lambda model, out: ["ascend", "prepare", model, out, "--soc", "Ascend910B3", "--lower-unsupported"],
    "compile": lambda model, out: ["ascend", "compile", model, out, "--soc", "Ascend910B3", "--dry-run"],
}
SIGNATURE = "main (float[2] x) => (float[2] y)"


def from_text(text):
    return lambda path: onnx.save(parse_model(text), path)


def edited(change):
    def write(path):
        model = chain_model()
        change(model)
        onnx.save(model, path)

    return write


def with_data(change):
    def write(path):
        onnx.save(chain_model(), path, save_as_external_data=True, location="weights")
        change(path, path.with_name("weights"))

    return write


def relocated(location):
    def change(path, data):
        model = onnx.load(path, load_external_data=False)
        data.rename(path.parent.parent / "outside")
        for entry in itertools.chain.from_iterable(tensor.external_data for tensor in model.graph.initializer):
            entry.value = location(path) if entry.key == "location" else entry.value
        path.write_bytes(model.SerializeToString())

    return with_data(change)


def link_outside(path, data):
    data.symlink_to(data.rename(path.parent.parent / "outside"))


def checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))


def calls(depth, fan_out):
    def function(level):
        callee = f"local.F{level + 1}" if level < depth else "Neg"
        body = " ".join(f"v{i + 1} = {callee} (v{i})" for i in range(fan_out))
        return f'<domain: "local", opset_import: ["": 18, "local": 1]> F{level} (v0) => (v{fan_out}) {{ {body} }}'

    return from_text(f"{SIGNATURE} {{ y = local.F0 (x) }} " + " ".join(map(function, range(depth + 1))))


BAD_FILES = {
    "missing": (lambda path: None, "No such file"),
    "empty": (lambda path: path.write_bytes(b""), "is empty"),
    "folder": (lambda path: path.mkdir(), "is a folder"),
    "cut off": (lambda path: path.write_bytes(chain_model().SerializeToString()[:5000]), "cut off"),
    "text": (lambda path: path.write_text("<html>Not found</html>"), "not an ONNX model"),
    "LFS pointer": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "checkpoint": (checkpoint, "PyTorch checkpoint"),
    "pickle": (lambda path: path.write_bytes(pickle.dumps({}, 2)), "PyTorch checkpoint"),
    "safetensors": (lambda path: path.write_bytes(b"\x10" + bytes(7) + b'{"a":{}}'), "safetensors"),
    "missing data": (with_data(lambda path, data: data.unlink()), "is missing"),
    "cut-off data": (with_data(lambda path, data: data.write_bytes(b"short")), "cut off"),
    "data above the folder": (relocated(lambda path: "../outside"), "leaves the model's folder"),
    "data at an absolute path": (relocated(lambda path: str(path.parent.parent / "outside")), "leaves the model's"),
    "data behind a link": (with_data(link_outside), "leaves the model's folder"),
    "newer version": (edited(lambda model: setattr(model.opset_import[1], "version", 2)), "Upgrade mhc-onnx"),
    "unknown operator": (edited(lambda model: setattr(model.graph.node[0], "op_type", "MhcNew")), "upgrade mhc-onnx"),
    "missing input": (edited(lambda model: model.graph.node[0].input.pop()), "needs exactly 4"),
    "short weight": (edited(lambda model: setattr(model.graph.initializer[0], "raw_data", b"1234")), "fit its shape"),
    "cycle": (from_text(f"{SIGNATURE} {{ a = Add (x, y)  y = Neg (a) }}"), "cycle"),
    "undefined value": (from_text(f"{SIGNATURE} {{ y = Neg (nothing) }}"), "nothing writes"),
    "recursion": (
        from_text(
            f'{SIGNATURE} {{ y = local.F (x) }} <domain: "local", opset_import: ["local": 1]> '
            "F (a) => (b) { b = local.F (a) }"
        ),
        "calls itself",
    ),
    "deep nesting": (calls(depth=30, fan_out=1), "the limit is 24"),
    "exponential functions": (calls(depth=20, fan_out=4), "the limit is 2,000,000"),
}


def assert_one_clear_error(result, cause=""):
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1), result
    assert result.err.startswith("mhc-onnx: error: ")
    assert cause in result.err


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_file(name, tmp_path):
    write, cause = BAD_FILES[name]
    model, out = tmp_path / "a folder" / "模型.onnx", tmp_path / "out.onnx"
    model.parent.mkdir()
    write(model)
    out.write_text("earlier")
    for arguments in COMMANDS.values():
        assert_one_clear_error(mhc_onnx_command(*arguments(model, out)), cause)
    assert out.read_text() == "earlier"


@pytest.mark.parametrize("command", ["fuse", "lower", "prepare"])
@pytest.mark.parametrize("out", ["absent/out.onnx", ".", "model.onnx/out.onnx", "x" * 300])
def test_unwritable_output(command, out, tmp_path):
    onnx.save(chain_model(), tmp_path / "model.onnx")
    assert_one_clear_error(mhc_onnx_command(*COMMANDS[command](tmp_path / "model.onnx", tmp_path / out)), "Cannot ")
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


def test_an_output_that_names_a_folder_does_not_become_a_file(tmp_path):
    onnx.save(chain_model(), tmp_path / "model.onnx")
    assert_one_clear_error(mhc_onnx_command("fuse", tmp_path / "model.onnx", f"{tmp_path}/new/"), "Name an output file")
    assert_one_clear_error(mhc_onnx_command("run", tmp_path / "model.onnx", "-o", tmp_path / "y.npy"), "Name an .npz")


@pytest.mark.parametrize("command", ["inspect", "compare", "check"])
def test_names_are_printed_as_text(command, tmp_path):
    model = chain_model()
    model.graph.node[0].name = "[bold red]层 1[/] :smile: \x1b[2J\r\n"
    onnx.save(model, tmp_path / "a 模型.onnx")
    result = mhc_onnx_command(*COMMANDS[command](tmp_path / "a 模型.onnx", None), "--verbose")
    assert r"[bold red]层 1[/] :smile: \x1b[2J\r\n" in result.out + result.err
    assert not {"\x1b", "\r"} & set(result.out + result.err)


def corrupted(data, rng):
    damaged = bytearray(data)
    for _ in range(rng.choice([1, 1, 3])):
        damaged[rng.randrange(len(damaged))] = rng.choice([0, 1, 2, 7, 0x7F, 0xFF, rng.randrange(256)])
    return damaged


@pytest.mark.parametrize("seed", range(8))
def test_corrupted_bytes_never_give_a_traceback(seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "model.onnx"
    (mhc_onnx.lower if seed % 2 else mhc_onnx.fuse)(chain_model(sites=1, streams=2, width=2), path)
    original = path.read_bytes()
    for arguments in COMMANDS.values():
        for _ in range(3):
            path.write_bytes(corrupted(original, rng))
            result = mhc_onnx_command(*arguments(path, tmp_path / "out.onnx"))
            assert result.status in (0, 1) or result.err.startswith("mhc-onnx: error: ")


def under_memory_cap(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))

    program = "import sys; from mhc_onnx.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, preexec_fn=cap)


@pytest.mark.parametrize("blow_up", ["Tile (phi, huge)", "Expand (phi, huge)", "ConstantOfShape (huge)"])
def test_constant_folding_cannot_exhaust_memory(blow_up, tmp_path):
    model = parse_model(f"""
        main (float[t,2,1] x) => (float[t,1] h_in) <float[1,1] phi = {{1}}, int64[2] huge = {{100000, 100000}}> {{
            large = {blow_up}
            doubled = Add (large, large)
            starts = Constant <value = int64[2] {{0, 0}}> ()
            ends = Constant <value = int64[2] {{8, 2}}> ()
            corner = Slice (doubled, starts, ends)
            alpha = Constant <value = float[3] {{1, 1, 1}}> ()
            bias = Constant <value = float[8] {{0, 0, 0, 0, 0, 0, 0, 0}}> ()
            h_in, h_post, h_res = ai.mhc.MhcPre (x, corner, alpha, bias)
        }}""")
    onnx.save(model, tmp_path / "in.onnx")
    for command in ("fuse", "prepare"):
        result = under_memory_cap(*COMMANDS[command](tmp_path / "in.onnx", tmp_path / "out.onnx"))
        assert (result.returncode, result.stderr) == (0, "")
        assert (tmp_path / "out.onnx").stat().st_size < 1e6


def test_huge_generated_inputs_are_refused(tmp_path):
    onnx.save(parse_model("main (float[99999,99999] x) => (float[99999,99999] y) { y = Neg (x) }"), tmp_path / "m.onnx")
    result = under_memory_cap("run", tmp_path / "m.onnx")
    assert (result.returncode, result.stderr.count("\n"), "limit" in result.stderr) == (2, 1, True), result.stderr


def test_a_pickled_input_is_not_opened(tmp_path):
    onnx.save(chain_model(), tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", x=np.array([{}]))
    assert_one_clear_error(mhc_onnx_command("run", tmp_path / "model.onnx", "--inputs", tmp_path / "inputs.npz"))
