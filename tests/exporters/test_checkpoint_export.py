"""mhc-onnx export, on tiny checkpoints with every kind of layer."""

import functools
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from mhc_exporters.checkpoint.whole.checking import check_export
from mhc_onnx import Decoder, MhcError, Session
from support.cli import mhc_onnx_command
from support.tiny_models import REAL_MIX, build_causal_lm, example_ids
from support.torch_cases import assert_near, op_counts

EXAMPLES = Path(__file__).parents[2] / "examples"
MODELS = list(REAL_MIX)

# Dynamo takes seconds a layer. A compressed layer does all that a sliding one does, so two layers have every operator.
# An indexer that keeps 3 of a dozen entries would turn rounding into chaos, in PyTorch too, so here it keeps all.
NARROW_MIX = {
    "deepseek_v4": {
        "layers": 2,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "hidden_size": 128,
        "initializer_range": 0.05,
    },
    "glm5_next": {"layers": 2, "layer_types": ["linear_attention", "indexed_attention"]},
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(name, dtype):
        folder = tmp_path_factory.mktemp("检查点 1")
        options = (REAL_MIX if dtype == "float32" else NARROW_MIX)[name] | {"eos_token_id": None}
        model, path = build_causal_lm(name, **options), folder / "model.onnx"
        model.save_pretrained(folder / "checkpoint")
        result = mhc_onnx_command("export", folder / "checkpoint", path, "--dtype", dtype, "--json")
        assert result.status == 0, result.err + result.out
        return SimpleNamespace(model=model, options=options, path=path, report=result.json())

    return export


@pytest.mark.parametrize("name", MODELS)
def test_every_site_is_fused_and_the_check_ran(exported, name):
    export = exported(name, "float32")
    counts = op_counts(export.path)
    assert (counts["MhcPreSinkhorn"], counts["MhcPost"]) == (6, 6)
    assert [site["verdict"] for site in export.report["sites"]] == ["fused"] * 12
    assert [check["passed"] for check in export.report["checks"]] == [True] * 4
    assert sorted(file.name for file in export.path.parent.iterdir()) == ["checkpoint", "model.onnx"]


def test_inputs_and_outputs_have_the_usual_names(exported):
    session = onnxruntime.InferenceSession(exported("deepseek_v4", "float32").path)
    inputs = {value.name: value.shape for value in session.get_inputs()}
    assert inputs == {
        "input_ids": ["batch_size", "sequence_length"],
        "attention_mask": ["batch_size", "total_sequence_length"],
        "position_ids": ["batch_size", "sequence_length"],
        **{f"past_key_values.{layer}.key": ["batch_size", 1, 7, 16] for layer in range(3)},
        "past_key_values.1.compressor_tail": ["batch_size", 8, 64],
        "past_key_values.1.compressor_key": ["batch_size", "past_groups_of_4", 16],
        "past_key_values.1.indexer_tail": ["batch_size", 8, 32],
        "past_key_values.1.indexer_key": ["batch_size", "past_groups_of_4", 8],
        "past_key_values.2.compressor_tail": ["batch_size", 8, 32],
        "past_key_values.2.compressor_key": ["batch_size", "past_groups_of_8", 16],
    }
    states = [name.replace("past_key_values", "present") for name in list(inputs)[3:]]
    assert [value.name for value in session.get_outputs()] == ["logits", *states]


@pytest.mark.parametrize("name", MODELS)
def test_the_example_generates_the_tokens_of_transformers(exported, name, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    generate = runpy.run_path(str(EXAMPLES / "generate.py"))["generate"]
    sys.modules.pop("demo")
    export, prompt = exported(name, "float32"), example_ids(2, 6)
    expected = export.model.generate(prompt, max_new_tokens=32, do_sample=False)[:, 6:]
    assert len(expected.unique()) > 8, "a model that repeats itself would prove little"
    np.testing.assert_array_equal(generate(Session(export.path), prompt.numpy()), expected)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_the_cache_is_right_however_the_text_is_cut_and_padded(exported, name, seed):
    export, rng = exported(name, "float32"), np.random.default_rng(seed)
    lengths = rng.permutation([1, 1, 1, 2, 3, 4, 7, 8, 9, 16, 17, 70])
    input_ids = example_ids(4, lengths.sum(), seed)
    mask = torch.arange(lengths.sum()) >= torch.tensor([[0], [1], [6], [37]])
    if name == "deepseek_v4":  # padding in the middle, as the second turn of a batched chat has
        mask[0, 20:23] = False
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = export.model(input_ids, attention_mask=mask.long(), position_ids=positions, use_cache=False).logits

    decoder = Decoder(Session(export.path), batch_size=4)
    pieces = zip(input_ids.split(lengths.tolist(), 1), mask.split(lengths.tolist(), 1), strict=True)
    logits = np.concatenate([decoder.step(ids.numpy(), real.numpy()) for ids, real in pieces], 1)
    assert_near(logits[mask], expected[mask], 2e-5)


@pytest.mark.parametrize("name", MODELS)
def test_the_routers_epsilon_survives(exported, name):
    graph = onnx.load(exported(name, "float32").path).graph
    tiny = {weight.name for weight in graph.initializer if weight.raw_data == np.float32(1e-20).tobytes()}
    additions = sum(node.op_type == "Add" and bool(tiny & set(node.input)) for node in graph.node)
    assert additions == {"deepseek_v4": 3, "glm5_next": 1}[name]


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_bfloat16_is_valid_and_as_close_to_float32_as_eager_bfloat16(exported, name):
    export, input_ids = exported(name, "bfloat16"), example_ids(8, 40, seed=3)
    onnx.checker.check_model(export.path, full_check=True)
    assert op_counts(export.path)["MhcPost"] == op_counts(export.path)["MhcPreSinkhorn"] == 4

    exact = export.model(input_ids).logits.numpy()
    eager = build_causal_lm(name, dtype=torch.bfloat16, **export.options)(input_ids).logits.float().numpy()
    decoder = Decoder(Session(export.path), batch_size=8)
    ours = np.concatenate([decoder.step(ids.numpy()) for ids in input_ids.split([30] + [1] * 10, 1)], 1)
    assert ours.dtype.name == "bfloat16"
    assert np.abs(ours.astype(np.float32) - exact).mean() <= 2 * np.abs(eager - exact).mean()


def test_bfloat16_deepseek_passes_ascend_prepare(exported, tmp_path):
    path = exported("deepseek_v4", "bfloat16").path
    result = mhc_onnx_command("ascend", "prepare", path, tmp_path / "atc.onnx", "--soc", "Ascend910B4")
    assert result.status == 0, result.err + result.out
    assert (tmp_path / "atc.onnx").exists()


def test_the_decoder_names_a_wrong_shape(exported):
    with pytest.raises(MhcError, match=r"shape \[3\].*must be \[1,S\]"):
        Decoder(Session(exported("glm5_next", "float32").path)).step([1, 2, 3])


def test_run_generates_inputs_that_fit(exported):
    for name in MODELS:
        result = mhc_onnx_command("run", exported(name, "float32").path)
        assert result.status == 0, result.err


@pytest.mark.parametrize(
    ("dtype", "state"), [("float32", "2.compressor_tail"), ("float32", "1.indexer_key"), ("bfloat16", "0.key")]
)
def test_the_check_notices_a_cache_that_forgets(exported, tmp_path, dtype, state):
    export = exported("deepseek_v4", dtype)
    proto = onnx.load(export.path)
    for node in proto.graph.node:
        for names in (node.input, node.output):
            names[:] = ["kept" if name == f"present.{state}" else name for name in names]
    proto.graph.node.append(onnx.helper.make_node("Sub", ["kept", "kept"], [f"present.{state}"]))
    onnx.save(proto, tmp_path / "forgetful.onnx")

    model = build_causal_lm("deepseek_v4", dtype=getattr(torch, dtype), **export.options)
    passed = {check.name: check.passed for check in check_export(model, tmp_path / "forgetful.onnx")}
    assert passed["prefill, padded"]
    assert not passed["decode"]
