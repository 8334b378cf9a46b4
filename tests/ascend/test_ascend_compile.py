"""`ascend compile` around a stand-in for ATC, which checks how it is called and compiles nothing."""

import shlex
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import mhc_onnx
import mhc_onnx.ascend
from mhc_ascend.toolchain.plugin import SEARCH_PATH
from mhc_graph_ops.ops import schema
from support.ascend import ascend, saved, site
from support.cli import mhc_onnx_command
from support.compiled_models import language_model, names_in, record_of
from support.operators import BFLOAT16, chain_model, parse_model

pytestmark = pytest.mark.usefixtures("no_cann")


@pytest.fixture
def model(tmp_path):
    return saved(chain_model(1, BFLOAT16, width=128), tmp_path)


def dry_run(model, *options):
    result = ascend("compile", model, model.with_name("out"), "--json", "--dry-run", *options)
    assert result.status == 0, result
    return result.json()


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
        (["ids:[1,0~0]", "mask:[1,0]"], "ids:1,0~0;mask:1,0~0;scale:"),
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
        (["--input-shapes", "ids:[x,2]"], "not a size"),
        (["--input-shapes", "ids:[8~1,2]"], "a range such as"),
        (["--atc-args", "--output=elsewhere"], "--output is set for you"),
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
def test_an_input_name_stays_text(stand_in_atc, tmp_path, monkeypatch, name, carried):
    monkeypatch.chdir(tmp_path)
    proto = site(schema.POST)
    proto.graph.input[0].name = proto.graph.node[0].input[0] = name
    path, shapes = saved(proto, tmp_path), ["--input-shapes", f"{name}:[1,2,4,128]"]
    option = f"--input_shape={carried}:1,2,4,128;h_res:1,2,4,4;h_out:1,2,128;h_post:1,2,4"
    assert shlex.split(dry_run(path, *shapes)["steps"][-1])[-1] == option
    assert ascend("compile", path, "out", *shapes).status == 0
    assert record_of("out.om")["arguments"][-1] == option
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
def test_the_plugin_command_refuses_what_cannot_work(stand_in_atc, tmp_path, monkeypatch, folder, reason):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (tmp_path / "script.py").touch()
    result = mhc_onnx_command("ascend", "plugin", tmp_path / folder)
    assert result.status == 2
    assert reason in result.err


@pytest.mark.parametrize(("shape", "host"), [("1,8", None), ("1,1~8", "linux_aarch64")])
def test_the_output_is_found_under_either_name(stand_in_atc, model, tmp_path, monkeypatch, shape, host):
    monkeypatch.setenv(SEARCH_PATH, "/vendor")
    options = ["--json", "--input-shapes", f"x:[{shape},4,128]", "--atc-args", "--log=info"]
    report = ascend("compile", model, tmp_path / "out.om", *options).json()
    assert (report["passed"], report["host"]) == (True, host)
    assert report["fused_operators"] == {"MhcPost": 1, "MhcPreSinkhorn": 1}
    record = record_of(tmp_path / "out.om")
    assert record["arguments"] == [*report["command"][1:-1], "--log=info"]
    assert (record["plugins"], record["others"]) == (["empty.so"], ["/vendor"])
    assert names_in(tmp_path) == ["model.onnx", "out.om"]


@pytest.mark.parametrize("output", ["my folder/模型 1", "v1.omni/out", "模型/a.omega"])
def test_paths_that_atc_cannot_take_still_work(stand_in_atc, model, tmp_path, output):
    target = tmp_path / f"{output}.om"
    target.parent.mkdir()
    assert ascend("compile", model, tmp_path / output, "--atc-args", "--external_weight=2").status == 0
    assert names_in(target.parent) == sorted([target.name, "weight"])
    assert [file.read_text() for file in (target.parent / "weight").iterdir()] == ["weights"]


def test_with_no_usable_folder_it_names_the_remedy(stand_in_atc, model, tmp_path, monkeypatch):
    (tmp_path / "a b").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "a b"))
    assert "Set TMPDIR" in ascend("compile", model, tmp_path / "a b/out").err


def test_a_failed_check_stops_before_atc(stand_in_atc, tmp_path):
    assert ascend("compile", saved(site(dtype=np.float32), tmp_path), tmp_path / "out").status == 1
    assert names_in(tmp_path) == ["model.onnx"]


def test_a_model_without_the_fused_operators_fails_and_replaces_nothing(stand_in_atc, model, tmp_path):
    stand_in_atc(loses=["MhcPreSinkhorn"])
    (tmp_path / "out.om").write_text("earlier")
    result = ascend("compile", model, tmp_path / "out", "--atc-args", "--external_weight=2")
    assert result.status == 1
    assert "0 MhcPreSinkhorn" in result.out
    assert (tmp_path / "out.om").read_text() == "earlier"
    assert names_in(tmp_path) == ["model.onnx", "out.om", "out.unconfirmed"]
    assert names_in(tmp_path / "out.unconfirmed") == ["out.atc.log", "out.om", "weight"]


# As ErrorManager::AssembleInnerErrorMessage in the vendor's runtime lays it out.
INNER_ERROR = """E19999: Internal error!
E19999[PID: 7] 2026-08-21-15:14:44.123.456 (E19999):  op dtype is not same[FUNC:Verify][FILE:a.cc][LINE:9]
TraceBack (most recent call last):
       Verifying Equal_3 failed."""


@pytest.mark.parametrize(
    ("behaviour", "explanation"),
    [
        ({"error": "E13010: No parser is registered for Op [a]"}, "ASCEND_SLOG_PRINT_TO_STDOUT"),
        ({"error": "E19010: No parser is registered for Op [a]"}, "ASCEND_SLOG_PRINT_TO_STDOUT"),
        ({"error": "E19999: Inner Error\n  E10501: IR for Op [a] is not registered"}, "Install the package"),
        ({"error": "mhc-onnx plugin: node 'a': no premix.\nE11010: Failed to parse"}, "no premix"),
        ({"error": "[PID: 7] Unsupported_Operator(EZ3003): No supported Ops kernel"}, "no kernel for this chip"),
        ({"error": INNER_ERROR}, "It said: [E19999 (E19999): op dtype is not same / Verifying Equal_3 failed.]"),
        ({"error": "EZ9999: Inner Error!\nEZ9999: [PID: 7] 2026-01-01-10:00:00.1.2 D is 130"}, "[EZ9999: D is 130]"),
        ({"error": "E16005: The model has [2] domain_version fields"}, "opset imports"),
        ({"error": "E40021: something new"}, "E40021: something new"),
        ({"error": "\x1b[2JSegmentation fault"}, "\\x1b[2JSegmentation fault"),
        ({"writes": False}, "wrote no .om"),
    ],
)
def test_atcs_errors_become_cause_and_remedy(stand_in_atc, model, tmp_path, behaviour, explanation):
    stand_in_atc(**behaviour)
    (tmp_path / "out.om").write_text("earlier")
    result = ascend("compile", model, tmp_path / "out")
    assert result.status == 2
    assert explanation in result.err
    assert behaviour.get("error", "success") in (tmp_path / "out.atc.log").read_text()
    assert (tmp_path / "out.om").read_text() == "earlier"
    assert names_in(tmp_path) == ["model.onnx", "out.atc.log", "out.om"]


def test_atcs_temporary_files_stay_out_of_the_current_folder(stand_in_atc, model, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert ascend("compile", model, tmp_path / "out").status == 0
    assert names_in(tmp_path / "here") == []
    assert names_in(tmp_path) == ["here", "model.onnx", "out.om"]


@pytest.mark.parametrize(("gears", "copies"), [([], 1), (["--atc-args", "--dynamic_dims=1,8;1,1"], 2)])
def test_every_fused_operator_must_be_in_the_output(stand_in_atc, tmp_path, gears, copies):
    path = saved(chain_model(5, BFLOAT16, width=128), tmp_path)
    whole = ascend("compile", path, tmp_path / "out", "--json", *gears).json()
    assert whole["passed"]
    assert whole["fused_operators"] == {"MhcPost": 5 * copies, "MhcPreSinkhorn": 5 * copies}
    stand_in_atc(loses=["MhcPost"])
    result = ascend("compile", path, tmp_path / "out", *gears)
    assert result.status == 1
    assert f"holds {4 * copies} MhcPost" in result.out
    assert f"should hold {5 * copies} MhcPost" in result.out


def test_python_takes_a_model_in_memory_and_its_errors_name_parameters(stand_in_atc, tmp_path):
    proto = chain_model(1, width=128)
    shapes = {"x": [1, "1~8", 4, 128]}
    result = mhc_onnx.ascend.compile(proto, tmp_path / "out.om", "910b3", cast="bfloat16", input_shapes=shapes)
    assert isinstance(result, mhc_onnx.ascend.Compilation)
    assert (result.passed, result.output) == (True, tmp_path / "out.om")
    assert proto == chain_model(1, width=128)
    with pytest.raises(mhc_onnx.MhcError, match="Remove it from `atc_arguments`"):
        mhc_onnx.ascend.compile(proto, tmp_path / "out.om", "910b3", cast="bfloat16", atc_arguments=["--mode=3"])


def test_an_unknown_chip_goes_to_atc_on_request_with_a_warning(stand_in_atc, model, tmp_path):
    refused = ascend("compile", model, tmp_path / "out", soc="Ascend960DT_9671")
    assert refused.status == 2
    assert "npu-smi info -t board" in refused.err
    assert "--like" in refused.err
    result = ascend("compile", model, tmp_path / "out", "--like", "Ascend950PR_9579", soc="Ascend960DT_9671")
    assert result.status == 0
    assert "assumes the limits of Ascend950PR_9579" in result.out
    assert record_of(tmp_path / "out.om")["soc"] == "Ascend960DT_9671"


@pytest.fixture
def stages(tmp_path):
    mhc_onnx.split(saved(language_model(), tmp_path), tmp_path / "stages", stages=2)
    return tmp_path / "stages"


def test_stages_compile_to_one_file_each(stand_in_atc, stages, tmp_path):
    for length in (16, 32):  # the second replaces the first
        result = ascend("compile", stages, tmp_path / "npu", "--json", "--max-length", length).json()
    assert result["fused_operators"] == {"MhcPost": 4, "MhcPreSinkhorn": 4}
    assert names_in(tmp_path / "npu") == ["stage-0.om", "stage-1.om", "stages.json"]
    assert record_of(tmp_path / "npu/stage-1.om")["shapes"]["past_key_values.1.key"] == ["1", "32", "128"]


def test_a_stage_is_not_confirmed_by_the_listing_of_another(stand_in_atc, stages, tmp_path):
    stand_in_atc(never_lists="stage-1")
    result = ascend("compile", stages, tmp_path / "npu", "--json", "--max-length", 16)
    assert (result.status, result.json()["fused_operators"]) == (1, {"MhcPost": 2, "MhcPreSinkhorn": 2})


@pytest.mark.parametrize(
    "options",
    [
        {"input_shapes": {"x": 5}},
        {"input_shapes": {"x": "1848"}},
        {"input_shapes": [1, 8, 4, 128]},
        {"atc_arguments": "--log=info"},
        {"atc_arguments": ["--op_debug_level", 1]},
    ],
    ids=str,
)
def test_an_option_of_the_wrong_type_gets_one_error(model, options):
    with pytest.raises(mhc_onnx.MhcError, match=f"`{next(iter(options))}` is .*, such as"):
        mhc_onnx.ascend.compile(model, model.with_name("out"), "Ascend910B3", dry_run=True, **options)


def test_the_steps_for_stages_give_each_its_own_shapes(stages):
    steps = dry_run(stages, "--input-shapes", "input_ids:[1,4]", "attention_mask:[1,9]")["steps"]
    plugin, _, _, prepare, atc = map(shlex.split, steps)
    Path(plugin[-1]).mkdir(parents=True)
    assert mhc_onnx_command(*prepare[1:]).status == 0
    copy = onnx.load(atc[3].removeprefix("--model="))
    shapes = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in copy.graph.input}
    assert (shapes["x1"], shapes["past_key_values.1.key"]) == ([1, 4, 4, 128], [1, 5, 128])


def test_a_stage_that_fails_leaves_the_earlier_folder_whole(stand_in_atc, stages, tmp_path):
    ascend("compile", stages, tmp_path / "npu", "--max-length", 16)
    stand_in_atc(error="E40021: no", only_for="stage-1")
    assert "E40021" in ascend("compile", stages, tmp_path / "npu", "--max-length", 32).err
    assert record_of(tmp_path / "npu/stage-0.om")["shapes"]["attention_mask"] == ["1", "16"]


@pytest.mark.parametrize("output", ["stages", "other", "."])
def test_compiled_stages_replace_no_onnx_file(stand_in_atc, stages, tmp_path, output):
    mhc_onnx.split(stages, tmp_path / "other", stages=1)
    before = sorted(tmp_path.rglob("*"))
    assert ascend("compile", stages, tmp_path / output, "--max-length", 16).status == 2
    assert sorted(tmp_path.rglob("*")) == before
