"""`--test-data`: a state that the model could be in, no stale results, and a command only if ais_bench takes it."""

import shutil

import numpy as np
import onnx
import pytest

import mhc_onnx
import mhc_onnx.ascend
from mhc_graph_ops.ops import schema
from support.ascend import A2, ascend, saved, site
from support.cli import mhc_onnx_command
from support.compiled_models import language_model, names_in
from support.operators import BFLOAT16, chain_model, expected_outputs, parse_model, random_inputs

pytestmark = pytest.mark.usefixtures("no_cann")


def write(model, folder, output="out.om", **options):
    result = mhc_onnx.ascend.compile(model, folder / output, A2, dry_run=True, test_data=folder / "data", **options)
    return result.test_data


def inputs_in(folder):
    return {file.stem: np.load(file) for file in (folder / "data/inputs").glob("*.npy")}


@pytest.mark.parametrize(
    ("options", "tokens", "mode"),
    [
        ({"input_shapes": {"x": [2, 3, 4, 128]}}, (2, 3), None),
        ({"input_shapes": {"x": [-1, "2~5", 4, 128]}}, (1, 5), "--dymShape"),
        ({"atc_arguments": ["--dynamic_dims=3,7;4,8"]}, (3, 7), "--dymDims"),
    ],
)
def test_it_is_raw_and_fits_the_compiled_shapes(tmp_path, options, tokens, mode):
    data = write(site(), tmp_path, **options)
    x = np.fromfile(data.inputs[0], np.float16).reshape(*tokens, 4, 128)
    expected = expected_outputs(schema.PRE_SINKHORN, random_inputs(schema.PRE_SINKHORN, (1, 2, 4, 128)) | {"x": x})
    for file, dtype, wanted in zip(data.expected, (np.float16, np.float32, np.float32), expected, strict=True):
        got = np.fromfile(file, dtype).astype(np.float64).reshape(wanted.shape)
        np.testing.assert_allclose(got, wanted, rtol=2**-10 if dtype == np.float16 else 0, atol=1e-5)
    command = dict(zip(data.ais_bench[1::2], data.ais_bench[2::2], strict=True))
    assert command["--input"] == str(data.inputs[0])
    assert {key: value for key, value in command.items() if key.startswith("--dym")} == (
        {mode: f"x:{tokens[0]},{tokens[1]},4,128"} if mode else {}
    )
    # ais_bench refuses an output folder that others can read, and an input that others can write.
    assert command["--output"] == str(tmp_path / "data/npu")
    assert names_in(tmp_path / "data") == ["expected", "inputs"]
    assert data.inputs[0].stat().st_mode & 0o022 == 0


@pytest.mark.parametrize(
    ("new", "total", "past"),
    [("1~512", "1~1024", "0~1024"), ("1~512", "1~10", None), (4, "1~64", "0~3"), ("1~8", 40, "36~38"), (1, 9, None)],
)
def test_a_language_model_gets_a_filled_cache_and_a_mask_that_covers_it(tmp_path, new, total, past):
    shapes = {"input_ids": [1, new], "attention_mask": [1, total]}
    write(language_model(), tmp_path, input_shapes=shapes | ({"past_key_values.0.key": [1, past, 128]} if past else {}))
    inputs = inputs_in(tmp_path)
    sizes = [inputs[name].shape[1] for name in ("input_ids", "attention_mask", "past_key_values.1.key")]
    assert sizes[1] == sizes[0] + sizes[2]
    for size, allowed in zip(sizes, (new, total, past or "1~99"), strict=True):
        low, _, high = str(allowed).partition("~")
        assert max(int(low), 1) <= size <= int(high or low)
    assert_first_cache_holds_embedded_tokens(inputs)


def assert_first_cache_holds_embedded_tokens(inputs):
    """Layer 0 caches h_in, which depends on the token alone. So noise or zeros are none of these."""
    weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in language_model().graph.initializer}
    site_inputs = {"x": weights["embedding"]} | {name: weights[f"{name}0"] for name in ("phi", "alpha", "bias")}
    possible = expected_outputs(schema.PRE_SINKHORN, site_inputs)[0]
    past = inputs["attention_mask"].sum() - inputs["input_ids"].shape[1]
    assert past > 0
    assert inputs["position_ids"][0, 0] == past
    for entry in inputs["past_key_values.0.key"][0, -past:]:
        assert np.abs(possible - entry).max(1).min() < 1e-2


def test_a_fixed_length_gets_a_filled_cache_too(tmp_path):
    data = write(language_model(), tmp_path, max_length=300, chunk_size=100)
    inputs = inputs_in(tmp_path)
    assert inputs["attention_mask"].tolist() == [[1] * 300]
    assert_first_cache_holds_embedded_tokens(inputs)
    assert data.ais_bench[-2:] == ["--dymDims", "input_ids:1,100;position_ids:1,100"]


def many_inputs(count):
    names = [f"{'n' * 90}{index}" for index in range(count)]
    return parse_model(
        f"g ({', '.join(f'float[n] {name}' for name in names)}) => (float[n] y) {{ y = Sum({', '.join(names)}) }}"
    )


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (lambda: site(dtype=BFLOAT16), {}, "bfloat16 output, such as 'h_in'"),
        (language_model, {"input_shapes": {"input_ids": [1, 4], "attention_mask": [1, 4]}}, "empty tensor"),
        (lambda: many_inputs(45), {}, "shapes over 4,096 characters"),
        (site, {"output": "my model.om"}, "path with other characters"),
        (lambda: parse_model('g (float[n] "x:0") => (float[n] y) { y = Neg("x:0") }'), {}, "input name with"),
        (lambda: parse_model("g (float[n] x, float s) => (float[n] y) { y = Mul(x, s) }"), {}, "scalar"),
    ],
)
def test_where_ais_bench_would_refuse_there_is_a_reason_and_no_command(tmp_path, model, options, reason):
    data = write(model(), tmp_path, **options)
    assert data.ais_bench is None
    assert reason in data.why_no_ais_bench
    assert all(file.exists() for file in data.inputs + data.expected)


def test_an_earlier_npu_run_does_not_pass_for_a_new_model_and_is_not_lost(tmp_path):
    model = saved(chain_model(1, BFLOAT16, width=128), tmp_path)
    data = tmp_path / "data"
    compile_it = ("compile", model, tmp_path / "out", "--dry-run", "--test-data", data)
    compare_it = ("compare", model, "--inputs", data / "inputs", "--against", data / "npu", "--atol", 0, "--rtol", 0)
    assert ascend(*compile_it).status == 0
    shutil.copytree(data / "expected", data / "npu/2026_12_31-20_00_00")
    (data / "inputs/mine.txt").write_text("notes")
    assert mhc_onnx_command(*compare_it).status == 0
    for number in (1, 2):
        assert f"are now in '{data}/earlier-{number}'" in ascend(*compile_it).out
    assert mhc_onnx_command(*compare_it).status == 2
    assert (data / "earlier-1/inputs/mine.txt").read_text() == "notes"
    assert names_in(data / "earlier-1/npu/2026_12_31-20_00_00") == ["y.bin"]


def test_a_model_inside_the_folder_is_not_moved(tmp_path):
    (tmp_path / "data/inputs").mkdir(parents=True)
    model = saved(site(), tmp_path / "data/inputs")
    with pytest.raises(mhc_onnx.MhcError, match="would overwrite the input"):
        write(model, tmp_path)
    assert model.exists()


@pytest.mark.parametrize("name", ["inputs", "expected", "npu"])
def test_the_compiled_model_is_not_moved_aside_with_earlier_results(stand_in_atc, tmp_path, name):
    (tmp_path / name).mkdir()
    result = ascend("compile", saved(site(), tmp_path), tmp_path / name / "model.om", "--test-data", tmp_path)
    assert (result.status, names_in(tmp_path)) == (2, sorted([name, "model.onnx"]))
    assert "Name another output" in result.err


def test_a_folder_that_cannot_be_made_is_refused_before_compiling(stand_in_atc, tmp_path):
    model = saved(site(), tmp_path)
    assert "Cannot write test data" in ascend("compile", model, tmp_path / "out", "--test-data", model / "data").err
    assert names_in(tmp_path) == ["model.onnx"]
    assert ascend("compile", model, tmp_path / "out", "--test-data", tmp_path / "new/data").status == 0


def test_a_compile_that_fails_leaves_the_earlier_data_in_place(stand_in_atc, tmp_path):
    write(site(), tmp_path)
    stand_in_atc(error="E40021: no")
    assert ascend("compile", saved(site(), tmp_path), tmp_path / "out", "--test-data", tmp_path / "data").status == 2
    assert names_in(tmp_path / "data") == ["expected", "inputs"]
