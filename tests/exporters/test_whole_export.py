"""Models that are exported whole, against each row run alone in transformers."""

import numpy as np
import onnx
import pytest
import torch

import mhc_onnx
from mhc_exporters.checkpoint.whole.padding import Padding, Reordering, padding_of
from support.whole_models import configure, export, save_model

WINDOW = {"sliding_window": 4}
# Three steps. Padding lies on the left, on the right, in the middle, and fills a whole step.
MASKS = ["1111111111 111111 1", "0000011111 000111 1", "1110000000 111000 1", "1100000011 000000 1"]


def run_steps(session, ids, masks, **feeds):
    """The logits of each step. Not through Decoder, which closes gaps itself for some files."""
    past = [value for value in session.get_inputs() if value.name.startswith("past_key_values")]
    cache = {value.name: np.zeros((len(ids), value.shape[1], 0, value.shape[3]), np.float32) for value in past}
    mask = np.zeros((len(ids), 0), np.int64)
    for step in zip(*map(str.split, masks), strict=True):
        start = mask.shape[1]
        mask = np.concatenate([mask, [list(map(int, row)) for row in step]], 1)
        feeds["input_ids"] = ids[:, start : mask.shape[1]]
        feeds["position_ids"] = np.maximum(mask.cumsum(1) - 1, 0)[:, start:]
        logits, *present = session.run(None, feeds | cache | {"attention_mask": mask})
        for before, after in zip(cache.values(), present, strict=True):
            np.testing.assert_array_equal(after[:, :, :start], before)
        cache = dict(zip(cache, present, strict=True))
        yield logits


@torch.no_grad()
def assert_each_row_gets_its_own_logits(model, path):
    mask = np.array([[slot == "1" for slot in row.replace(" ", "")] for row in MASKS])
    ids = np.random.default_rng(0).integers(3, 64, mask.shape)
    session = mhc_onnx.Session(path)
    assert session.get_modelmeta().custom_metadata_map["mhc.padding"] == "anywhere"
    steps = list(run_steps(session, ids, MASKS))
    for logits, row_ids, is_token in zip(np.concatenate(steps, 1), ids, mask, strict=True):
        expected = model(torch.from_numpy(row_ids[is_token])[None], use_cache=False).logits[0]
        np.testing.assert_allclose(logits[is_token], expected, atol=2e-5)
    for last, logits in zip(run_steps(session, ids, MASKS, logits_to_keep=np.array([2])), steps, strict=True):
        np.testing.assert_allclose(last, logits[:, -2:], atol=2e-5)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    model = save_model(folder, "mistral", **WINDOW)
    configure(folder, return_dict=False)
    return model, folder / "model.onnx", export(folder, folder / "model.onnx")


def test_a_sliding_window_does_not_count_padding(mistral):
    model, path, report = mistral
    assert [check.name for check in report.checks] == ["embedding", "layer 0", "head"]
    assert_each_row_gets_its_own_logits(model, path)


def test_the_last_positions_are_taken_before_the_head(mistral):
    graph = onnx.load(mistral[1]).graph
    assert [value.name for value in graph.output] == ["logits", "present.0.key", "present.0.value"]
    assert {node.domain for node in graph.node} == {""}
    producers = {name: node for node in graph.node for name in node.output}
    head = producers["logits"]
    assert (head.op_type, producers[head.input[0]].op_type) == ("MatMul", "Slice")


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "settings"), [("gpt2", {}), ("gemma2", WINDOW), ("mpt", {})])
def test_other_families(tmp_path, model_type, settings):
    model = save_model(tmp_path, model_type, **settings)
    model.set_attn_implementation("eager")  # the others leave out Gemma's cap on the scores
    report = export(tmp_path, tmp_path / "model.onnx")
    assert [check.name for check in report.checks] == ["embedding", "layer 0", "head"]
    assert_each_row_gets_its_own_logits(model, tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("model_type", "settings", "expected"),
    [
        ("llama", {}, Padding.MASKED),
        ("qwen2", {}, Padding.MASKED),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 0}, Padding.REORDERED),
        ("mistral", {"sliding_window": None}, Padding.MASKED),
        ("gpt_neo", {"attention_types": [[["local"], 1]], "num_layers": 1}, Padding.REORDERED),
        ("bart", {"decoder_layers": 1, "decoder_ffn_dim": 8}, Padding.UNSUPPORTED),
    ],
)
def test_only_models_that_need_it_are_reordered(tmp_path, model_type, settings, expected):
    assert padding_of(save_model(tmp_path, model_type, **settings)) is expected


def test_reordering_closes_the_gaps_and_is_undone():
    given = torch.tensor([[1, 0, 2, 0, 0, 3, 0, 4]])
    order = Reordering((given > 0).long(), past_length=4, new_length=4)
    past = given[:, None, :4, None]
    run = torch.cat([order.past_state(past), order.new_tokens(given[:, 4:])[:, None, :, None]], 2)
    assert run.flatten().tolist() == [0, 0, 1, 2, 3, 4, 0, 0]
    assert order.attention_mask.tolist() == [[0, 0, 1, 1, 1, 1, 0, 0]]
    assert order.present_state(past, run).flatten().equal(given[0])
    assert order.restore_tokens(run[:, 0, 4:]).flatten().equal(given[0, 4:])
