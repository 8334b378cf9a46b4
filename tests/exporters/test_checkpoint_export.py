"""The graph that mhc-onnx export writes, for tiny checkpoints with every kind of layer."""

import functools
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from mhc_onnx import Decoder, Session, split
from support.checkpoints import export, exported, logits_of_each_row
from support.cli import mhc_onnx_command
from support.tiny_models import REAL_MIX, VOCAB, build_causal_lm, example_ids
from support.torch_cases import assert_near, op_counts

MODELS = list(REAL_MIX)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp("检查点 1")
        model = build_causal_lm(name, **REAL_MIX[name], eos_token_id=None)
        model.save_pretrained(folder / "checkpoint")
        report = exported(folder / "checkpoint", folder / "model.onnx")
        return SimpleNamespace(model=model, checkpoint=folder / "checkpoint", path=folder / "model.onnx", report=report)

    return make


@pytest.mark.parametrize("name", MODELS)
def test_every_site_is_fused_and_every_layer_is_checked(tiny, name):
    case = tiny(name)
    counts = op_counts(case.path)
    assert (counts["MhcPreSinkhorn"], counts["MhcPost"]) == (6, 6)
    assert [site["verdict"] for site in case.report["sites"]] == ["fused"] * 12
    checked = [check["name"] for check in case.report["checks"] if check["passed"]]
    assert checked == ["embedding", "layer 0", "layer 1", "layer 2", "head"]
    assert set(case.report["unused"]) == ({"vision tower"} if name == "glm5_next" else set())
    assert sorted(file.name for file in case.path.parent.iterdir()) == ["checkpoint", "model.onnx"]


def test_inputs_and_outputs_have_the_usual_names(tiny):
    session = onnxruntime.InferenceSession(tiny("deepseek_v4").path)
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
    assert [value.name for value in session.get_overridable_initializers()] == ["logits_to_keep"]


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_are_those_of_transformers(tiny, name):
    case = tiny(name)
    prompt = example_ids(2, 6)
    expected = case.model.generate(prompt, max_new_tokens=32, do_sample=False)[:, 6:]
    assert len(expected.unique()) > 8, "a model that repeats itself would prove little"
    decoder = Decoder(Session(case.path), batch_size=2)
    tokens = [prompt.numpy()]
    for _ in range(32):
        tokens.append(decoder.next_logits(tokens[-1]).argmax(-1)[:, None])
    np.testing.assert_array_equal(np.concatenate(tokens[1:], 1), expected)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("seed", range(3))
def test_each_row_gets_the_logits_of_its_own_text_however_it_is_cut_and_padded(tiny, name, seed):
    case = tiny(name)
    rng = np.random.default_rng(seed)
    lengths = rng.permutation([1, 1, 1, 2, 3, 4, 7, 8, 9, 16, 17, 32, 33, 70])
    input_ids = example_ids(5, lengths.sum(), seed).numpy()
    mask = np.ones_like(input_ids)
    mask[1, :37] = 0
    mask[2, 20:95] = 0
    mask[3, -50:] = 0
    mask[4] = rng.random(lengths.sum()) < 0.6

    decoder = Decoder(Session(case.path), batch_size=5)
    cuts = lengths.cumsum()[:-1]
    steps = zip(np.split(input_ids, cuts, 1), np.split(mask, cuts, 1), strict=True)
    logits = np.concatenate([decoder.step(ids, real) for ids, real in steps], 1)
    assert_near(logits[mask > 0], logits_of_each_row(case.model, input_ids, mask), 2e-5)


def first_feeds(session, input_ids):
    batch, length = input_ids.shape
    feeds = {
        value.name: np.zeros([batch, *(size if isinstance(size, int) else 0 for size in value.shape[1:])], np.float32)
        for value in session.get_inputs()
    }
    positions = np.tile(np.arange(length), (batch, 1))
    return feeds | {"input_ids": input_ids, "attention_mask": np.ones_like(input_ids), "position_ids": positions}


@pytest.mark.parametrize("name", MODELS)
def test_stock_onnxruntime_gives_all_logits_or_the_last_ones(tiny, name):
    case = tiny(name)
    session = onnxruntime.InferenceSession(case.path)
    input_ids = example_ids(2, 40)
    expected = case.model(input_ids, use_cache=False).logits.detach()
    feeds = first_feeds(session, input_ids.numpy())
    assert_near(session.run(["logits"], feeds)[0], expected, 2e-5)
    assert_near(session.run(["logits"], feeds | {"logits_to_keep": np.array([3])})[0], expected[:, -3:], 2e-5)


def test_no_value_of_a_sliding_layer_grows_faster_than_the_prompt(tiny, tmp_path):
    exported(tiny("deepseek_v4").checkpoint, tmp_path / "first.onnx", "--layers", ":1")
    proto = onnx.load(tmp_path / "first.onnx")
    proto.graph.output.extend(proto.graph.value_info)
    session = Session(proto)
    short, long = (session.run(None, first_feeds(session, example_ids(1, size).numpy())) for size in (512, 2048))
    assert len(short) > 100
    assert max(after.size / before.size for before, after in zip(short, long, strict=True) if before.size) < 4.01


@pytest.mark.parametrize("name", MODELS)
def test_the_routers_epsilon_survives(tiny, name):
    graph = onnx.load(tiny(name).path).graph
    small = {weight.name for weight in graph.initializer if weight.raw_data == np.float32(1e-20).tobytes()}
    additions = sum(node.op_type == "Add" and bool(small & set(node.input)) for node in graph.node)
    assert additions == {"deepseek_v4": 3, "glm5_next": 1}[name]


@pytest.mark.parametrize("name", MODELS)
def test_run_generates_inputs_that_fit(tiny, name):
    result = mhc_onnx_command("run", tiny(name).path)
    assert result.status == 0, result.err


@pytest.mark.parametrize("name", MODELS)
def test_stages_cut_at_every_site_give_the_logits_of_the_file_and_of_transformers(tiny, name, tmp_path):
    case = tiny(name)
    split(case.path, tmp_path / "stages", stages=6)

    ids = np.random.default_rng(0).integers(0, VOCAB, (2, 24))
    logits = []
    for path in (case.path, tmp_path / "stages"):
        decoder = Decoder(Session(path), batch_size=2)
        logits.append(np.concatenate([decoder.step(part) for part in np.split(ids, [19, 20], axis=1)], axis=1))
    np.testing.assert_array_equal(logits[1], logits[0])
    with torch.no_grad():
        expected = case.model(torch.from_numpy(ids)).logits.numpy()
    np.testing.assert_allclose(logits[1], expected, rtol=0, atol=1e-4 * np.abs(expected).max())

    # Each layer's caches are with its attention, which is its first site.
    for site, stage in enumerate(sorted((tmp_path / "stages").glob("*.onnx"))):
        session = Session(stage)
        ports = [value.name.split(".") for value in session.get_inputs() + session.get_outputs()]
        layers = {int(port[1]) for port in ports if port[0] in ("past_key_values", "present")}
        assert layers == (set() if site % 2 else {site // 2})


def test_a_part_cannot_start_at_a_layer_that_shares_an_indexer(tiny, tmp_path):
    result = export(tiny("glm5_next").checkpoint, tmp_path / "part.onnx", "--layers", "2:")
    assert (result.status, "Layer 2 shares the indexer" in result.err) == (2, True)


@pytest.mark.slow
@torch.no_grad()
def test_bfloat16_glm_is_as_close_to_float32_as_eager_bfloat16(tmp_path):
    options = {"layers": 2, "layer_types": ["linear_attention", "indexed_attention"]}
    model = build_causal_lm("glm5_next", **options)
    model.save_pretrained(tmp_path / "checkpoint")
    exported(tmp_path / "checkpoint", tmp_path / "model.onnx", "--dtype", "bfloat16")
    input_ids = example_ids(8, 40, seed=3)
    exact = model(input_ids).logits.numpy()
    eager = build_causal_lm("glm5_next", dtype=torch.bfloat16, **options)(input_ids).logits.float().numpy()
    decoder = Decoder(Session(tmp_path / "model.onnx"), batch_size=8)
    ours = np.concatenate([decoder.step(ids.numpy()) for ids in input_ids.split([30] + [1] * 10, 1)], 1)
    assert ours.dtype.name == "bfloat16"
    assert np.abs(ours.astype(np.float32) - exact).mean() <= 2 * np.abs(eager - exact).mean()
