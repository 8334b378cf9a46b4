import numpy as np
import pytest

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io import load
from mhc_graph_ops.runtime.inputs import make_inputs
from support.operators import BFLOAT16, parse_model


def language_model(total="total"):
    model = parse_model("""
        g (bfloat16[batch,2,past,8] "past_key_values.0.key", int64[batch,total] attention_mask,
           int64[batch,sequence] position_ids, int64[batch,sequence] input_ids) => (float[?,?,1] y)
        <float[5,1] table = {1, 2, 3, 4, 5}> {
            ids = Cast <to = 6> (input_ids)
            y = Gather (table, ids)
        }""")
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = total
    return load(model)


def shapes_of(inputs):
    return [array.shape for array in inputs.arrays.values()]


def test_a_language_model_gets_a_valid_prompt_and_an_empty_cache():
    inputs = make_inputs(language_model())
    cache, mask, positions, ids = inputs.arrays.values()
    assert inputs.axes == {"batch": 1, "sequence": 16, "past": 0, "total": 16}
    assert (cache.dtype, cache.shape) == (BFLOAT16, (1, 2, 0, 8))
    assert (mask.tolist(), positions.tolist()) == ([[1] * 16], [list(range(16))])
    assert set(ids.flat) == set(range(5))


@pytest.mark.parametrize("total", ["total", "past + sequence", "(not an expression"])
@pytest.mark.parametrize(
    "shape", [{"past_key_values.0.key": (3, 2, 7, 8)}, {"attention_mask": (3, 9)}], ids=["cache", "mask"]
)
def test_the_mask_and_positions_follow_the_cache(total, shape):
    inputs = make_inputs(language_model(total), shapes={"input_ids": (3, 2), **shape})
    assert shapes_of(inputs) == [(3, 2, 7, 8), (3, 9), (3, 2), (3, 2)]
    assert inputs.arrays["attention_mask"].tolist() == [[0] + [1] * 8, [1] * 9, [0] + [1] * 8]
    assert inputs.arrays["position_ids"].tolist() == [[6, 7], [7, 8], [6, 7]]


@pytest.mark.parametrize(
    ("shapes", "past", "groups"),
    [
        ({}, 0, 0),
        ({"attention_mask": (1, 10)}, 9, 3),
        ({"past_key": (1, 9)}, 9, 3),
        ({"past_compressed": (1, 2)}, 8, 2),
    ],
)
def test_compressed_caches_and_fixed_states_fit_the_past(shapes, past, groups):
    model = parse_model("""
        g (int64[B,S] input_ids, int64[B,total] attention_mask, float[B,past] past_key,
           float[B,past_groups_of_4] past_compressed, float[B,5] past_state) => (int64[B,S] y) {
            y = Identity (input_ids)
        }""")
    inputs = make_inputs(load(model), shapes={"input_ids": (1, 1), **shapes})
    assert shapes_of(inputs)[1:4] == [(1, past + 1), (1, past), (1, groups)]
    assert inputs.arrays["past_state"].any()  # no output feeds it, so zeros would leave it untried for ever


def summing_model():
    """Its cache keeps each token's id, with 0 for padding, and their running sum."""
    return load(
        parse_model("""
        g (int64[B,S] input_ids, int64[B,total] attention_mask, int64[B,past] past_ids, int64[B,1] past_sum)
          => (int64[B,?] present_ids, int64[B,1] present_sum)
          <int64[1] one = {1}, float[9] table = {0,0,0,0,0,0,0,0,0}> {
            unused = Gather (table, input_ids)
            all = Concat <axis = 1> (past_ids, input_ids)
            present_ids = Mul (all, attention_mask)
            present_sum = ReduceSum (present_ids, one)
        }""")
    )


@pytest.mark.parametrize("past", [0, 20, 600])
def test_a_cache_is_one_that_the_model_filled(past):
    arrays = make_inputs(summing_model(), shapes={"input_ids": (2, 1), "attention_mask": (2, past + 1)}).arrays
    assert arrays["past_ids"].shape == (2, past)
    assert not arrays["past_ids"][0, :3].any()
    assert arrays["past_sum"].tolist() == arrays["past_ids"].sum(1, keepdims=True).tolist()
    assert arrays["past_sum"].all() == (past > 0)


@pytest.mark.parametrize(
    "declared",
    [
        "float[2,?] past_values",
        "float[3] cache_scale",
        "bool flag",
        "int64 offset",
        "bool[1] cached",
        "float[1,1,4,4] attention_mask",
    ],
)
def test_no_input_is_left_empty_or_all_zeros(declared):
    model = load(parse_model(f"g ({declared}) => (int64 y) {{ y = Size ({declared.split()[1]}) }}"))
    for seed in range(8):
        (array,) = make_inputs(model, seed=seed).arrays.values()
        assert array.any()


def test_without_a_cache_the_mask_has_padding_and_the_positions_do_not_just_count():
    model = parse_model(
        "g (int64[1,8] attention_mask, int64[1,8] position_ids) => (int64 y) { y = Size (position_ids) }"
    )
    mask, positions = make_inputs(load(model)).arrays.values()
    assert (mask.tolist(), positions.tolist()) == ([[1, 1, 1, 1, 1, 1, 0, 0]], [[0, 1, 2, 3, 4, 5, 5, 5]])


def test_a_mask_alone_sets_the_prompts_length():
    assert shapes_of(make_inputs(language_model(), shapes={"attention_mask": (2, 5)})) == [(2, 2, 0, 8), *[(2, 5)] * 3]


def test_given_arrays_set_the_axes_and_take_the_models_types():
    inputs = make_inputs(language_model(), {"input_ids": np.array([[1, 2, 3]] * 2, np.int32)})
    assert shapes_of(inputs) == [(2, 2, 0, 8), (2, 3), (2, 3), (2, 3)]
    assert inputs.arrays["input_ids"].dtype == np.int64
    assert "input_ids" not in inputs.generated


def test_the_seed_decides_the_values():
    first, again, other = (make_inputs(language_model(), seed=seed).arrays["input_ids"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_unnamed_axes_are_reported_and_scalars_are_arrays():
    inputs = make_inputs(load(parse_model("g (float[?,2] x, float s, int64 k) => (float[?,2] y) { y = Mul (x, s) }")))
    assert (inputs.axes, shapes_of(inputs)) == ({"x[0]": 16}, [(16, 2), (), ()])


@pytest.mark.parametrize(
    ("given", "shapes", "expected"),
    [
        ({}, {"ids": (1, 2)}, "no input 'ids'. Its inputs are: past_key_values.0.key, attention_mask"),
        ({}, {"input_ids": (2,)}, r"it must be \[batch,sequence\]"),
        ({}, {"past_key_values.0.key": (1, 3, 0, 8)}, r"it must be \[batch,2,past,8\]"),
        ({}, {"input_ids": (1, 2), "position_ids": (1, 3)}, "Axis 'sequence' is 3 in input 'position_ids' and 2"),
        ({}, {"input_ids": (2**20, 2**20)}, "limited to 4 GiB"),
        ({}, {"input_ids": (0, 10**30)}, "limited to 4 GiB"),
        ({"input_ids": np.ones((1, 2))}, {"input_ids": (1, 3)}, "Leave out one"),
        ({"input_ids": np.array([[0.5]])}, {}, "float64 values that do not fit int64"),
        ({"input_ids": np.array([["1"]])}, {}, "do not fit int64"),
        ({"past_key_values.0.key": np.full((1, 2, 1, 8), 1e300)}, {}, "do not fit bfloat16"),
    ],
)
def test_what_cannot_be_fed_is_refused(given, shapes, expected):
    with pytest.raises(MhcError, match=expected):
        make_inputs(language_model(), given, shapes)


@pytest.mark.parametrize(
    ("declared", "expected"),
    [("float[]", "no declared shape"), ("string[1]", "not a numeric"), ("float[999999,999999]", "limited to 4 GiB")],
)
def test_what_cannot_be_generated_is_refused(declared, expected):
    with pytest.raises(MhcError, match=expected):
        make_inputs(load(parse_model(f"g ({declared} x) => ({declared} y) {{ y = Identity (x) }}")))


def test_a_part_of_a_model_takes_its_length_from_its_streams():
    model = parse_model("""
        g (int64[batch,total] attention_mask, float[batch,past,8] "past_key_values.3.key",
           float[batch,sequence,4,8] input_streams, int64[1] logits_to_keep = {0}) => (float[?,?,4,8] y) {
            y = Identity (input_streams)
        }""")
    inputs = make_inputs(load(model), shapes={"input_streams": (2, 5, 4, 8), "past_key_values.3.key": (2, 6, 8)})
    assert shapes_of(inputs) == [(2, 11), (2, 6, 8), (2, 5, 4, 8)]
