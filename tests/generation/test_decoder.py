import itertools

import numpy as np
import onnx
import pytest

from mhc_onnx import Decoder, MhcError, Session
from support.text_models import summing_model

VOCABULARY = 7
SLOPE = 0.25
# Whole numbers and quarters, so that every sum is exact.
TABLE = np.random.default_rng(0).integers(-9, 9, (VOCABULARY, VOCABULARY))


class WatchedSession(Session):
    """Notes how many positions go into each run, and how many come out."""

    def __init__(self, **options):
        super().__init__(summing_model(TABLE, slope=SLOPE, **options), threads=1)
        self.sizes = []

    def run(self, output_names, feeds):
        outputs = super().run(output_names, feeds)
        self.sizes.append((feeds["input_ids"].shape[1], outputs[0].shape[1]))
        return outputs


def logits_of(text, window=9999):
    """[len(text), vocabulary], for a text without padding."""
    terms = TABLE[text] * (1 + SLOPE * np.arange(len(text)))[:, None]
    return np.array([terms[max(0, end - window) : end].sum(0) for end in range(1, len(text) + 1)])


def random_batch(seed, length=23):
    random = np.random.default_rng(seed)
    mask = random.random((4, length)) < [[1], [0.8], [0.5], [0.3]]
    mask[:, 2] = True
    return random.integers(VOCABULARY, size=mask.shape), mask


MODELS = {
    "marked": {"padding": "anywhere", "state": "recurrent_state"},
    "keys and values": {"takes_keep": False},
    "keys and values under a window": {"window": 4},
}
TURNS = [slice(*ends) for ends in itertools.pairwise([0, 9, 10, 11, 22, 23])]


@pytest.mark.parametrize("chunk_size", [1, 4, 256])
@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_each_row_gets_the_logits_of_its_own_text(options, chunk_size):
    session = WatchedSession(**options)
    for seed in range(5):
        ids, mask = random_batch(seed)
        expected = [logits_of(text[real], options.get("window", 9999)) for text, real in zip(ids, mask, strict=True)]
        stepping = Decoder(session, 4, chunk_size=chunk_size)
        logits = np.concatenate([stepping.step(ids[:, turn], mask[:, turn]) for turn in TURNS], 1)
        np.testing.assert_array_equal(logits[mask], np.concatenate(expected))

        decoder = Decoder(session, 4, chunk_size=chunk_size)
        for turn in TURNS:
            counts = mask[:, : turn.stop].sum(1)
            latest = [rows[count - 1] for rows, count in zip(expected, counts, strict=True)]
            np.testing.assert_array_equal(decoder.next_logits(ids[:, turn], mask[:, turn]), latest)
        assert decoder.length == stepping.length == 23
    assert max(fed for fed, _ in session.sizes) == min(chunk_size, 11)


def test_a_row_that_rests_keeps_the_logits_from_an_earlier_step():
    decoder = Decoder(WatchedSession(), 2)
    decoder.step([[1, 2], [3, 4]])[:] = 0  # the caller may reuse what it gets
    logits = decoder.next_logits([[5], [0]], [[1], [0]])
    np.testing.assert_array_equal(logits, [logits_of([1, 2, 5])[-1], logits_of([3, 4])[-1]])


def test_a_long_prompt_goes_in_chunks_of_256_with_one_position_of_logits():
    session = WatchedSession()
    Decoder(session).next_logits(np.ones((1, 600), int))
    assert session.sizes == [(256, 1), (256, 1), (88, 1)]


def test_no_more_logits_are_computed_than_the_padding_needs():
    session = WatchedSession()
    mask = np.arange(15) < [[4], [13], [15]]
    Decoder(session, 3, chunk_size=5).next_logits(np.ones((3, 15), int), mask)
    assert session.sizes == [(5, 2), (5, 1), (5, 3)]


def test_a_bfloat16_model_takes_logits_to_keep():
    model = summing_model(TABLE)
    model.graph.node[-1].output[0] = "wide_logits"
    model.graph.node.append(onnx.helper.make_node("Cast", ["wide_logits"], ["logits"], to=onnx.TensorProto.BFLOAT16))
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.BFLOAT16
    logits = Decoder(Session(model)).next_logits([[1, 2, 3]])
    assert logits.dtype.name == "bfloat16"
    np.testing.assert_array_equal(logits[0].astype(int), TABLE[[1, 2, 3]].sum(0))


@pytest.mark.parametrize("method", ["step", "next_logits"])
def test_a_failure_in_a_later_chunk_changes_nothing(method):
    decoder = Decoder(WatchedSession(), chunk_size=2)
    decoder.step([[1, 2, 3]])
    with pytest.raises(MhcError, match="failed to run"):
        getattr(decoder, method)([[4, 5, 6, VOCABULARY]])
    assert decoder.length == 3
    np.testing.assert_array_equal(decoder.next_logits([[0]], [[0]])[0], logits_of([1, 2, 3])[-1])
    np.testing.assert_array_equal(decoder.step([[6]])[0, 0], logits_of([1, 2, 3, 6])[-1])


@pytest.mark.parametrize("masks", [[[1, 0, 1]], [[1, 1, 0], [1]], [[1], [0, 1]], [[0, 1], [0], [0, 0, 1]]], ids=str)
def test_an_unmarked_model_with_other_states_refuses_padding_inside_a_text(masks):
    decoder = Decoder(WatchedSession(state="recurrent_state"))
    *accepted, refused = masks
    for mask in accepted:
        decoder.step([[1] * len(mask)], [mask])
    with pytest.raises(MhcError, match="Export the checkpoint again"):
        decoder.step([[1] * len(refused)], [refused])
    assert decoder.length == sum(map(len, accepted))


def test_an_unmarked_model_with_a_cache_of_fixed_size_refuses_it_too():
    model = summing_model(TABLE)
    for state in model.graph.input[3:5]:
        state.type.tensor_type.shape.dim[2].dim_value = 3
    with pytest.raises(MhcError, match="Export the checkpoint again"):
        Decoder(Session(model)).step([[1, 1, 1]], [[1, 0, 1]])


def test_an_unmarked_model_takes_padding_before_and_after_a_text():
    decoder = Decoder(WatchedSession(state="recurrent_state", window=2))
    decoder.step([[0, 0]], [[0, 0]])
    logits = decoder.next_logits([[0, 3, 4, 5, 0]], [[0, 1, 1, 1, 0]])
    np.testing.assert_array_equal(logits[0], logits_of([3, 4, 5], window=2)[-1])


@pytest.mark.parametrize(
    ("ids", "mask", "message"),
    [
        ([[1, 2], [3]], None, "differ in length"),
        ([[1.5]], None, "other than token ids"),
        ([[-1]], None, "other than token ids"),
        (np.array([[2**64 - 1]], np.uint64), None, "other than token ids"),
        ([[]], None, "empty"),
        ([1, 2], None, r"must be \[1,S\]"),
        ([[1, 2]], [[1, 1, 1]], "for the new tokens only"),
        ([[1, 2]], [[0, -np.inf]], "other than 0 and 1"),
        ([[1, 2]], [[0, 0]], "Row 0 has only padding"),
    ],
)
def test_bad_tokens_are_named(ids, mask, message):
    with pytest.raises(MhcError, match=message):
        Decoder(WatchedSession()).next_logits(ids, mask)


@pytest.mark.parametrize("options", [{"batch_size": 0}, {"chunk_size": 0}, {"chunk_size": 1.5}])
def test_bad_sizes_are_named(options):
    with pytest.raises(MhcError, match=next(iter(options))):
        Decoder(WatchedSession(), **options)


@pytest.mark.parametrize(
    ("inputs", "output", "message"),
    [
        (["x"], "y", "not a language model.*no input input_ids"),
        (["input_ids", "attention_mask", "position_ids"], "hidden", "no output logits"),
        (["input_ids", "attention_mask", "position_ids"], "logits", "no cache"),
        (["input_ids", "attention_mask", "position_ids"], "output_streams", "only some of a checkpoint's layers"),
        (["input_streams", "attention_mask", "position_ids"], "logits", "only some of a checkpoint's layers"),
    ],
)
def test_other_models_are_refused(inputs, output, message):
    ports = ", ".join(f"float[B,S] {name}" for name in inputs)
    text = f'<ir_version: 9, opset_import: ["": 18]> g ({ports}) => (float[B,S] {output})'
    model = onnx.parser.parse_model(f"{text} {{ {output} = Identity({inputs[0]}) }}")
    with pytest.raises(MhcError, match=message):
        Decoder(Session(model))
