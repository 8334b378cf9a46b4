"""`max_length`: caches of a fixed size give the logits of caches that grow. And given shapes settle the others."""

import numpy as np
import onnx_ir as ir
import pytest

import mhc_onnx
import mhc_onnx.ascend
import random_checkpoint
from mhc_ascend.shapes.fixing import length_pass
from mhc_ascend.shapes.settling import settle_shapes
from mhc_graph_ops.io import load
from mhc_onnx import Decoder, MhcError, Session
from support.ascend import A2, ascend, saved
from support.compiled_models import growing_logits, language_model, token_ids
from support.operators import chain_model
from support.text_models import summing_model

pytestmark = pytest.mark.usefixtures("no_cann")

TABLE = np.random.default_rng(0).standard_normal((24, 5))
EXPORTED_NAMES = {"B": "batch_size", "S": "sequence_length", "P": "past_sequence_length", "T": "total_sequence_length"}


def summing(**options):
    model = summing_model(TABLE, slope=0.25, padding="anywhere", **options)
    for value in (*model.graph.input, *model.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in EXPORTED_NAMES:
                dim.dim_param = EXPORTED_NAMES[dim.dim_param]
    return model


def sums(ids, mask):
    return (TABLE[ids] * (1 + 0.25 * (mask.cumsum(1) - 1))[..., None] * mask[..., None]).cumsum(1)


class Watched(Session):
    """Notes the shapes of each run."""

    def __init__(self, model):
        super().__init__(model, threads=1)
        self.runs = []

    def run(self, output_names, feeds):
        self.runs.append({name: np.shape(array) for name, array in feeds.items()})
        return super().run(output_names, feeds)


def fixed(model, max_length, chunk_size=None, batch_size=None):
    return Watched(length_pass(max_length, chunk_size, batch_size)(load(model)).model)


@pytest.mark.parametrize(
    ("turns", "chunk_size", "runs"),
    [
        ([10, 1, 10], 4, [4, 4, 4, 1, 4, 4, 1, 1]),
        ([1, 20], 20, [1, 20]),
        ([21], 20, [1, 20]),
        ([3, 18], 8, [8, 8, 8, 1, 1]),
        ([20, 1], 1, [1] * 21),
    ],
)
def test_a_text_runs_in_two_shapes_and_fills_the_cache_to_its_last_slot(turns, chunk_size, runs):
    ids = token_ids(21)
    session = fixed(summing(), 21, chunk_size)
    decoder = Decoder(session)
    logits = [decoder.step(part) for part in np.split(ids, np.cumsum(turns)[:-1], axis=1)]
    np.testing.assert_allclose(np.concatenate(logits, 1), sums(ids, np.ones_like(ids)), atol=1e-4)
    assert [shapes["input_ids"][1] for shapes in session.runs] == runs
    assert {(shapes["attention_mask"], shapes["past_key_values.0.key"]) for shapes in session.runs} == {
        ((1, 21), (1, 1, 21, 5))
    }


@pytest.mark.parametrize("takes_keep", [False, True])
def test_a_batch_takes_padding_anywhere(takes_keep):
    ids = token_ids(14, rows=2)
    mask = np.array([[0, 0, 1, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0, 0, 1, 1, 1, 1, 1, 0, 0]])
    decoder = Decoder(fixed(summing(takes_keep=takes_keep), 16, 4, batch_size=2), batch_size=2)
    for part in (slice(0, 7), slice(7, 14)):
        logits = decoder.next_logits(ids[:, part], mask[:, part])
        np.testing.assert_allclose(logits, sums(ids, mask)[:, part.stop - 1], atol=1e-4)


def test_a_full_cache_is_refused_and_the_decoder_goes_on():
    ids = token_ids(8)
    decoder = Decoder(fixed(summing(), 8))
    decoder.step(ids[:, :6])
    with pytest.raises(MhcError, match=r"The cache is full: it holds 8 tokens.* would have 9"):
        decoder.step(token_ids(3))
    np.testing.assert_allclose(decoder.step(ids[:, 6:]), sums(ids, np.ones_like(ids))[:, 6:], atol=1e-4)
    assert (decoder.length, decoder.max_length) == (8, 8)
    with pytest.raises(MhcError, match="fixed for a batch of 1"):
        Decoder(fixed(summing(), 8), batch_size=2)


def test_the_atc_copy_has_the_fixed_length_and_no_size_of_0(tmp_path):
    model = saved(language_model(), tmp_path)
    assert ascend("prepare", model, tmp_path / "atc.onnx", "--max-length", 12, "--chunk-size", 11).status == 0
    ids = token_ids(12)
    session = Session(tmp_path / "atc.onnx")
    assert [value.shape for value in session.get_inputs()[1::2]] == [[1, 12], [1, 12, 128]]
    np.testing.assert_allclose(Decoder(session).step(ids), growing_logits(model, ids), atol=2e-3)


def test_compare_gives_the_growing_model_the_length_of_its_copy(tmp_path):
    model = saved(language_model(), tmp_path)
    assert mhc_onnx.ascend.prepare(model, tmp_path / "atc.onnx", A2, max_length=12, batch_size=2).passed
    report = mhc_onnx.compare(model, tmp_path / "atc.onnx")
    assert (report.passed, report.steps, report.untried) == (True, ["a chunk of 6 tokens", "decoding one token"], [])
    broken = load(tmp_path / "atc.onnx")
    (drop,) = broken.graph.inputs[-2].consumers()
    drop.replace_input_with(0, broken.graph.inputs[-1])  # layer 0 reads the cache of layer 1
    assert not mhc_onnx.compare(broken, model).passed


def test_run_gives_a_copy_of_fixed_length_a_real_state(tmp_path):
    assert mhc_onnx.ascend.prepare(language_model(), tmp_path / "atc.onnx", A2, max_length=300, chunk_size=8).passed
    mhc_onnx.run(tmp_path / "atc.onnx", save_inputs=tmp_path / "inputs.npz", output=tmp_path / "outputs")
    inputs = np.load(tmp_path / "inputs.npz")
    assert (inputs["input_ids"].shape, inputs["attention_mask"].sum()) == ((1, 8), 255 + 8)
    assert mhc_onnx.compare(tmp_path / "atc.onnx", against=tmp_path / "outputs").passed


def test_atc_gets_two_gears_and_only_the_inputs_that_vary(tmp_path):
    result = mhc_onnx.ascend.compile(language_model(), tmp_path / "out", A2, max_length=4096, dry_run=True)
    assert result.command[6:] == [
        "--input_shape=input_ids:1,-1;position_ids:1,-1",
        "--input_format=ND",
        "--dynamic_dims=128,128;1,1",
    ]
    single = mhc_onnx.ascend.compile(language_model(), tmp_path / "out", A2, max_length=9, chunk_size=1, dry_run=True)
    assert single.command[6:] == []


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (language_model, ["--max-length", 1], "--max-length is 1"),
        (language_model, ["--max-length", 8, "--chunk-size", 8], "less than --max-length"),
        (language_model, ["--max-length", 8, "--batch-size", 0], "--batch-size is 0"),
        (language_model, ["--chunk-size", 8], "without --max-length"),
        (language_model, ["--max-length", 8, "--input-shapes", "input_ids:[1,4]"], "Leave out --input-shapes"),
        (language_model, ["--max-length", 8, "--atc-args", "--dynamic_dims=1,1;2,2"], "any gears"),
        (language_model, ["--atc-args", "--dynamic_dims=1,1;2,2"], "must be 9 numbers"),
        (lambda: chain_model(1, width=128), ["--max-length", 8], "needs a language model"),
        (lambda: summing_model(TABLE), ["--max-length", 8], "Export the checkpoint again"),
    ],
)
def test_what_cannot_be_fixed_is_refused(tmp_path, model, options, reason):
    result = ascend("compile", saved(model(), tmp_path), tmp_path / "out", "--dry-run", *options)
    assert result.status == 2
    assert reason in result.err


def settled(**given):
    axes = {
        "ids": "sequence_length",
        "mask": "total_sequence_length",
        "keys": "past_sequence_length",
        "groups": "past_groups_of_4",
    }
    inputs = {name: ir.val(name, ir.DataType.FLOAT, ["batch_size", axis]) for name, axis in axes.items()}
    shapes = settle_shapes(inputs, {name: [1, size] for name, size in given.items()})
    assert {str(shape[0]) for shape in shapes.values()} == {"1"}
    return " ".join(str(shape[1]) for shape in shapes.values())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"ids": 8, "mask": 25}, "8 25 17 5"),
        ({"ids": 8, "mask": 8}, "8 8 0~0 0~0"),
        ({"ids": 1, "keys": 16}, "1 17 16 4"),
        ({"ids": 2, "groups": 3}, "2 14 12 3"),
        ({"ids": 8, "keys": "0~0"}, "8 8 0~0 0~0"),
        ({"ids": "1~512", "mask": "1~1024"}, "1~512 1~1024 0~1023 0~256"),
        ({"ids": "1~8", "keys": "0~100"}, "1~8 1~108 0~100 0~25"),
        ({"mask": 10}, "-1 10 0~9 0~3"),
        ({"ids": 4}, "4 -1 -1 -1"),
        ({"ids": 1, "mask": 9, "groups": 64}, "1 9 8 64"),
    ],
)
def test_given_shapes_settle_the_others(given, expected):
    assert settled(**given) == expected


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"ids": 16, "mask": 16, "keys": 16}, "do not add up"),
        ({"ids": "1~4", "mask": "1~8", "keys": "8~9"}, "do not add up"),
        ({"ids": 8, "mask": 4}, "make it longer"),
        ({"ids": 1, "mask": 18, "groups": 4}, "17 past tokens need 5"),
        ({"ids": 0}, "need a token"),
    ],
)
def test_shapes_that_contradict_each_other_are_refused(given, reason):
    with pytest.raises(MhcError, match=reason):
        settled(**given)


@pytest.mark.slow
def test_deepseek_v4_decodes_the_same_whole_and_in_compiled_stages(stand_in_acl, tmp_path):
    """The text passes the window, the indexer's budget and two groups of the coarsest cache."""
    from support.checkpoints import exported

    random_checkpoint.write(tmp_path / "checkpoint", random_checkpoint.small_config(4))
    exported(tmp_path / "checkpoint", tmp_path / "model.onnx", "--no-check", "--dtype", "float32")
    ids = np.random.default_rng(0).integers(0, 384, (1, 270))
    expected = growing_logits(tmp_path / "model.onnx", ids)

    def decode(session):
        decoder = Decoder(session)
        return np.concatenate([decoder.step(part) for part in np.split(ids, [70, 71, 140], axis=1)], 1)

    np.testing.assert_allclose(decode(fixed(tmp_path / "model.onnx", 270, 32)), expected, atol=1e-4)
    mhc_onnx.split(tmp_path / "model.onnx", tmp_path / "stages", stages=2)
    options = {"max_length": 270, "chunk_size": 32, "lower_unsupported": True}
    assert mhc_onnx.ascend.compile(tmp_path / "stages", tmp_path / "npu", A2, **options).passed
    with mhc_onnx.ascend.Session(tmp_path / "npu") as session:
        np.testing.assert_allclose(decode(session), expected, atol=1e-4)
    assert mhc_onnx.compare(tmp_path / "model.onnx", tmp_path / "npu").passed
