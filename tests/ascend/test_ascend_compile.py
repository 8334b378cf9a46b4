"""`ascend compile` around a stand-in for ATC, which checks how it is called and compiles nothing."""

import json
import shlex
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from mhc_ascend import compile as compiling
from mhc_ascend.toolchain.plugin import SEARCH_PATH, Plugin
from mhc_ascend.toolchain.toolkit import prepend
from mhc_graph_ops.ops import schema
from support.ascend import ascend, lay_out_stand_in_toolkit, saved, site
from support.cli import mhc_onnx_command
from support.operators import BFLOAT16, chain_model, expected_outputs, parse_model, random_inputs


@pytest.fixture(autouse=True)
def no_cann(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("ASCEND_HOME_PATH", SEARCH_PATH):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def stand_in(monkeypatch, tmp_path_factory, no_cann):
    """Installs the stand-in, and gives a function that makes it misbehave. test_ge_plugin.py builds the plugin."""

    def place_empty_plugin(folder):
        (folder / "framework").mkdir(parents=True)
        (folder / "framework/empty.so").touch()
        return Plugin(folder / "framework/empty.so", prepend(SEARCH_PATH, folder))

    monkeypatch.setenv("ASCEND_HOME_PATH", str(lay_out_stand_in_toolkit(tmp_path_factory.mktemp("stand-in"))))
    monkeypatch.setattr(compiling, "build_plugin", place_empty_plugin)
    return lambda **behaviour: monkeypatch.setenv("STAND_IN_ATC", json.dumps(behaviour))


@pytest.fixture
def model(tmp_path):
    return saved(chain_model(1, BFLOAT16, width=128), tmp_path)


def dry_run(model, *options):
    result = ascend("compile", model, model.with_name("out"), "--json", "--dry-run", *options)
    assert result.status == 0, result
    return result.json()


def names_in(folder):
    return sorted(file.name for file in folder.iterdir())


def test_a_dry_run_keeps_the_precision_and_writes_nothing(model, tmp_path):
    command = dry_run(model, "--input-shapes", "x:[1,8,4,128]")["command"]
    assert command == [
        "atc",
        "--framework=5",
        f"--model={tmp_path}/out-atc/model.onnx",
        f"--output={tmp_path}/out-atc/out",
        "--soc_version=Ascend910B3",
        "--precision_mode_v2=origin",
        "--input_shape=x:1,8,4,128",
    ]
    assert names_in(tmp_path) == ["model.onnx"]


def test_the_printed_steps_prepare_the_same_copy(tmp_path):
    report = dry_run(saved(site(dtype=np.float32), tmp_path, "my model.onnx"), "--cast", "fp16", "--no-hf32")
    plugin, prepare, atc = map(shlex.split, report["steps"])
    assert atc == [f"{SEARCH_PATH}={plugin[-1]}", *report["command"]]
    Path(plugin[-1]).mkdir(parents=True)
    assert mhc_onnx_command(*prepare[1:]).status == 0
    assert b"enable_hf32" in Path(atc[3].removeprefix("--model=")).read_bytes()


TWO_INPUTS = """g (float[b,s] ids, float[b,t] mask, float scale) => (float[?,?] y) {
    joined = Concat <axis = 1> (ids, mask)  y = Mul (joined, scale)
}"""


@pytest.mark.parametrize(
    ("given", "option"),
    [
        ([], "ids:-1,-1;mask:-1,-1;scale:"),
        (["ids:[2, 1~64]"], "ids:2,1~64;mask:2,-1;scale:"),
        (["mask:[1,9]", "ids:[1,8]", "scale:[]"], "ids:1,8;mask:1,9;scale:"),
    ],
)
def test_every_dynamic_input_gets_a_shape(tmp_path, given, option):
    options = ["--input-shapes", *given] if given else []
    assert dry_run(saved(parse_model(TWO_INPUTS), tmp_path), *options)["command"][-1] == f"--input_shape={option}"


def test_a_model_with_fixed_shapes_needs_none(tmp_path):
    path = saved(parse_model("g (float[2] x) => (float[2] y) { y = Neg (x) }"), tmp_path)
    assert not any("input_shape" in argument for argument in dry_run(path)["command"])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--input-shapes", "nope:[1]"], "no input 'nope'"),
        (["--input-shapes", "ids:[1]"], "it must be [b,s]"),
        (["--input-shapes", "ids:[1,2]", "mask:[2,2]"], "and 1 in another"),
        (["--input-shapes", "ids:[0,2]"], "1 or more"),
        (["--input-shapes", "ids:[8~1,2]"], "a range such as"),
        (["--atc-args", "--output=elsewhere"], "--output is set by"),
        (["--atc-args", "--input_shape", "ids:1,1"], "with --input-shapes"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, reason):
    result = ascend("compile", saved(parse_model(TWO_INPUTS), tmp_path), tmp_path / "out", "--dry-run", *options)
    assert result.status == 2
    assert reason in result.err


def test_the_users_precision_replaces_ours_and_gears_get_their_format(model):
    extra = ["--precision_mode", "allow_fp32_to_fp16", "--dynamic_dims=1,8;2,16"]
    report = dry_run(model, "--atc-args", *extra)
    assert report["command"][5:] == ["--input_shape=x:-1,-1,4,128", "--input_format=ND", *extra]
    assert any("float16" in warning and "precision" in warning for warning in report["check"]["warnings"])


@pytest.mark.parametrize(
    ("name", "carried"),
    [
        ("$(touch hit) `x` 'q' \"输入\":0", "$(touch hit) `x` 'q' \"输入\":0"),
        ("a;b:1", "a_b:1"),
        (" a~b\n", "a_b_"),
    ],
)
def test_an_input_name_stays_text(stand_in, tmp_path, monkeypatch, name, carried):
    monkeypatch.chdir(tmp_path)
    proto = site(schema.POST)
    proto.graph.input[0].name = proto.graph.node[0].input[0] = name
    path, shapes = saved(proto, tmp_path), ["--input-shapes", f"{name}:[1,2,4,128]"]
    option = f"--input_shape={carried}:1,2,4,128;h_res:1,2,4,4;h_out:1,2,128;h_post:1,2,4"
    assert shlex.split(dry_run(path, *shapes)["steps"][-1])[-1] == option
    assert ascend("compile", path, "out", *shapes).status == 0
    assert json.loads(Path("out.om").read_text())["arguments"][-1] == option
    assert names_in(tmp_path) == ["model.onnx", "out.om"]
    assert ascend("prepare", path, "atc.onnx").status == 0
    assert onnx.load("atc.onnx").graph.input[0].name == carried


@pytest.mark.parametrize("command", ["compile", "plugin"])
def test_without_cann_it_says_what_to_install(model, tmp_path, command):
    arguments = [model, tmp_path / "out", "--soc", "910B3"] if command == "compile" else [tmp_path / "plugin"]
    result = mhc_onnx_command("ascend", command, *arguments)
    assert result.status == 2
    assert "Install the CANN toolkit" in result.err
    assert names_in(tmp_path) == ["model.onnx"]


def test_a_runtime_is_not_a_toolkit(model, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert "lacks 'bin/atc'" in ascend("compile", model, tmp_path / "out").err


@pytest.mark.parametrize(("folder", "reason"), [("a:b", "colon"), (".", "ATC would run"), ("empty", "set CXX")])
def test_the_plugin_command_refuses_what_cannot_work(stand_in, tmp_path, monkeypatch, folder, reason):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (tmp_path / "script.py").touch()
    result = mhc_onnx_command("ascend", "plugin", tmp_path / folder)
    assert result.status == 2
    assert reason in result.err


@pytest.mark.parametrize(("shape", "host"), [("1,8", None), ("1,1~8", "linux_aarch64")])
def test_the_output_is_found_under_either_name(stand_in, model, tmp_path, monkeypatch, shape, host):
    monkeypatch.setenv(SEARCH_PATH, "/vendor")
    options = ["--json", "--input-shapes", f"x:[{shape},4,128]", "--atc-args", "--log=info"]
    report = ascend("compile", model, tmp_path / "out.om", *options).json()
    assert (report["passed"], report["host"]) == (True, host)
    assert report["fused_operators"] == {"MhcPost": 1, "MhcPreSinkhorn": 1}
    assert json.loads((tmp_path / "out.om").read_text()) == {
        "arguments": [*report["command"][1:-1], "--log=info"],
        "plugins": ["empty.so"],
        "others": ["/vendor"],
    }
    assert names_in(tmp_path) == ["model.onnx", "out.om"]


@pytest.mark.parametrize("output", ["my folder/模型 1", "v1.omni/out", "模型/a.omega"])
def test_paths_that_atc_cannot_take_still_work(stand_in, model, tmp_path, output):
    target = tmp_path / f"{output}.om"
    target.parent.mkdir()
    assert ascend("compile", model, tmp_path / output, "--atc-args", "--external_weight=2").status == 0
    assert names_in(target.parent) == sorted([target.name, "weight"])
    assert [file.read_text() for file in (target.parent / "weight").iterdir()] == ["weights"]


def test_with_no_usable_folder_it_names_the_remedy(stand_in, model, tmp_path, monkeypatch):
    (tmp_path / "a b").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "a b"))
    assert "Set TMPDIR" in ascend("compile", model, tmp_path / "a b/out").err


def test_a_failed_check_stops_before_atc(stand_in, tmp_path):
    assert ascend("compile", saved(site(dtype=np.float32), tmp_path), tmp_path / "out").status == 1
    assert names_in(tmp_path) == ["model.onnx"]


def test_a_model_without_the_fused_operators_fails_and_replaces_nothing(stand_in, model, tmp_path):
    stand_in(holds=["MhcPost", "MatMulV2"])
    (tmp_path / "out.om").write_text("earlier")
    result = ascend("compile", model, tmp_path / "out", "--atc-args", "--external_weight=2")
    assert result.status == 1
    assert "0 MhcPreSinkhorn" in result.out
    assert (tmp_path / "out.om").read_text() == "earlier"
    assert names_in(tmp_path) == ["model.onnx", "out.om", "out.unconfirmed"]
    assert names_in(tmp_path / "out.unconfirmed") == ["out.atc.log", "out.om", "weight"]


@pytest.mark.parametrize(
    ("behaviour", "explanation"),
    [
        ({"error": "E13010: No parser is registered for Op [a]"}, "ASCEND_SLOG_PRINT_TO_STDOUT"),
        ({"error": "E19010: No parser is registered for Op [a]"}, "ASCEND_SLOG_PRINT_TO_STDOUT"),
        ({"error": "E19999: Inner Error\n  E10501: IR for Op [a] is not registered"}, "Install the package"),
        ({"error": "mhc-onnx plugin: node 'a': no premix.\nE11010: Failed to parse"}, "no premix"),
        ({"error": "[PID: 7] Unsupported_Operator(EZ3003): No supported Ops kernel"}, "no kernel for this chip"),
        ({"error": "E16005: The model has [2] domain_version fields"}, "opset imports"),
        ({"error": "E40021: something new"}, "E40021: something new"),
        ({"error": "\x1b[2JSegmentation fault"}, "\\x1b[2JSegmentation fault"),
        ({"writes": False}, "wrote no .om"),
    ],
)
def test_atcs_errors_become_cause_and_remedy(stand_in, model, tmp_path, behaviour, explanation):
    stand_in(**behaviour)
    (tmp_path / "out.om").write_text("earlier")
    result = ascend("compile", model, tmp_path / "out")
    assert result.status == 2
    assert explanation in result.err
    assert behaviour.get("error", "success") in (tmp_path / "out.atc.log").read_text()
    assert (tmp_path / "out.om").read_text() == "earlier"
    assert names_in(tmp_path) == ["model.onnx", "out.atc.log", "out.om"]


@pytest.mark.parametrize(
    ("options", "tokens", "mode"),
    [
        (["--input-shapes", "x:[2,3,4,128]"], (2, 3), None),
        (["--input-shapes", "x:[-1,2~5,4,128]"], (1, 5), "--dymShape"),
        (["--atc-args", "--dynamic_dims=3,7;4,8"], (3, 7), "--dymDims"),
    ],
)
def test_test_data_is_raw_and_fits_the_compiled_shapes(tmp_path, options, tokens, mode):
    data = dry_run(saved(site(dtype=BFLOAT16), tmp_path), "--test-data", tmp_path / "data", *options)["test_data"]
    x = np.fromfile(data["inputs"][0], BFLOAT16).reshape(*tokens, 4, 128)
    expected = expected_outputs(schema.PRE_SINKHORN, random_inputs(schema.PRE_SINKHORN, (1, 2, 4, 128)) | {"x": x})
    for file, dtype, wanted in zip(data["expected"], (BFLOAT16, np.float32, np.float32), expected, strict=True):
        got = np.fromfile(file, dtype).astype(np.float64).reshape(wanted.shape)
        np.testing.assert_allclose(got, wanted, rtol=2**-8 if dtype == BFLOAT16 else 0, atol=1e-5)
    command = dict(zip(data["ais_bench"][1::2], data["ais_bench"][2::2], strict=True))
    assert command["--input"] == data["inputs"][0]
    assert {key: value for key, value in command.items() if key.startswith("--dym")} == (
        {mode: f"x:{tokens[0]},{tokens[1]},4,128"} if mode else {}
    )


def test_compare_reads_the_test_data(model, tmp_path):
    dry_run(model, "--test-data", tmp_path / "data")
    folders = ["--inputs", tmp_path / "data/inputs", "--against", tmp_path / "data/expected"]
    assert mhc_onnx_command("compare", model, *folders, "--atol", 0, "--rtol", 0).status == 0
