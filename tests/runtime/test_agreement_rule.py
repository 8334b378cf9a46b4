"""The rule for "agrees", measured: no planted fault may pass, and no correct pair may fail."""

import dataclasses
import functools
import itertools

import numpy as np
import onnx
import pytest

from mhc_onnx import Session, compare, fuse, lower, split
from support.operators import BFLOAT16
from support.planted import WIDTH, language_model, weights_for

TYPES = ["float32", "bfloat16"]


@dataclasses.dataclass
class Fault:
    edits: tuple = ()
    change: object = None  # edits the weights in place
    shows_in_outputs: bool = True  # even in bfloat16, with no site to look at


def text(*pieces, **options):
    return Fault(tuple(zip(pieces[::2], pieces[1::2], strict=True)), **options)


def attribute(site, old, new):
    tail = f"norm_eps = 1e-6> (x{site},"
    line = f"num_iters = 20, hc_eps = 1e-6, {tail}"
    return text(line, line.replace(old, new), shows_in_outputs=False)


def swap(a, b):
    return Fault(change=lambda weights: weights.update({a: weights[b], b: weights[a]}))


def scale(name, factor, index=..., **options):
    def change(weights):
        weights[name][index] *= factor

    return Fault(change=change, **options)


def reorder(name, order, axis=0):
    return Fault(change=lambda weights: weights.update({name: weights[name].take(order, axis)}))


def only_where(condition, value, wrong):
    """`wrong` replaces a sublayer's output in some tokens."""
    return text(
        f", {value}, post",
        ", mixed, post",
        f"x{int(value[-1]) + 1} = ",
        f"wrong = {wrong} mixed = Where ({condition}, wrong, {value}) x{int(value[-1]) + 1} = ",
    )


def transposed(site):
    return text(
        f"res{site} = Reshape (flat{site}, square)",
        f"rows = Reshape (flat{site}, square) res{site} = Transpose <perm = [0, 1, 3, 2]> (rows)",
        shows_in_outputs=False,
    )


FAULTS = {
    "h_res transposed": transposed(1),
    "h_res transposed at the last site, where the head's mean hides it": transposed(3),
    "norm_eps of 1e-5": attribute(1, "norm_eps = 1e-6", "norm_eps = 1e-5"),
    "norm_eps of 1e-20": attribute(2, "norm_eps = 1e-6", "norm_eps = 1e-20"),
    "hc_eps of 1e-5": attribute(0, "hc_eps = 1e-6", "hc_eps = 1e-5"),
    "hc_eps of 1e-3": attribute(3, "hc_eps = 1e-6", "hc_eps = 1e-3"),
    "one iteration": attribute(2, "num_iters = 20", "num_iters = 1"),
    "ten iterations": attribute(1, "num_iters = 20", "num_iters = 10"),
    "two sites' phi swapped": swap("phi1", "phi2"),
    "two sites' bias swapped": swap("bias0", "bias3"),
    "alpha reversed": reorder("alpha1", [2, 1, 0]),
    "read and write gates swapped": reorder("phi2", [4, 5, 6, 7, 0, 1, 2, 3, *range(8, 24)]),
    "phi's columns in the other layout": reorder("phi0", np.arange(4 * WIDTH).reshape(WIDTH, 4).T.ravel(), 1),
    "one bias off by 3%": scale("bias2", 1.03, slice(4, 8), shows_in_outputs=False),
    "one site's h_post at another": text("out2, post2)", "out2, post1)"),
    "streams from before the last site": text("MhcPost (x2,", "MhcPost (x1,"),
    "query and key swapped": swap("wq2", "wk2"),
    "two norms swapped": swap("gain0", "gain1"),
    "output projection transposed": Fault(change=lambda weights: weights.update(wo0=weights["wo0"].T)),
    "attention not scaled": scale("attention_scale", WIDTH**0.5),
    "one channel of the value lost": scale("wv0", 0, (slice(None), 7)),
    "one sublayer 10% too large": scale("wo2", 1.1, shows_in_outputs=False),
    "two experts swapped": reorder("down1", [1, 0, *range(2, 16)]),
    "router's columns reversed": reorder("router3", range(15, -1, -1), 1),
    "the worst experts chosen": text("TopK (scores1", "TopK <largest = 0> (scores1"),
    "experts not weighted": text("Mul (results3, shares3)", "Identity (results3)", shows_in_outputs=False),
    "another activation": text("Tanh (hidden1)", "Relu (hidden1)"),
    "one word of the head lost": scale("head", 0, (slice(None), 40)),
    "the head reads one stream's maximum": text("merged = ReduceMean", "merged = ReduceMax"),
    "not causal": text("And (is_earlier, is_real_key)", "Or (is_real_key, is_real_key)"),
    "wrong in the fifth token only": only_where("is_fifth", "out0", "Neg (out0)"),
    "experts skipped in the fifth token only": only_where("is_fifth", "out3", "Sub (out3, out3)"),
    "wrong in decoding only": only_where("is_decoding", "out2", "Add (out2, out2)"),
    "rows mixed in a batch": text(
        "final = LayerNormalization (merged,",
        "rows = ReduceMean (merged, axis0) mean = Max (merged, rows) final = LayerNormalization (mean,",
    ),
    "the mask ignored": text("And (is_earlier, is_real_key)", "Identity (is_earlier)"),
    "the positions ignored": text("(place_table, position_ids)", "(place_table, queries_at)"),
    "the cached keys ignored": text(
        "present_key2 = Concat <axis = 1> (past_key2,",
        "none = Sub (past_key2, past_key2) present_key2 = Concat <axis = 1> (none,",
    ),
    "the cache in the wrong order": text("(past_value0, v0)", "(v0, past_value0)"),
    "one layer's cache in another": text("(past_key2, k2)", "(past_key0, k2)"),
}


@functools.cache
def correct(dtype, seed=0):
    return language_model(dtype, weights_for(seed))


def faulty(name, dtype):
    fault = FAULTS[name]
    weights = weights_for(0)
    if fault.change:
        fault.change(weights)
    return language_model(dtype, weights, fault.edits)


@pytest.fixture
def lowered(tmp_path):
    def write(model):
        lower(model, tmp_path / "lowered.onnx")
        return tmp_path / "lowered.onnx"

    return write


def mostly_slow(*lists):
    """Every combination, of which each seventh is a quick test."""
    cases = enumerate(itertools.product(*lists))
    return [pytest.param(*case, marks=[pytest.mark.slow] * bool(index % 7)) for index, case in cases]


def assert_fails(report):
    """For a difference that was measured, and not because the faulty model could not run."""
    assert not report.passed
    assert all(output.compared for output in report.outputs)


@pytest.mark.parametrize(("name", "dtype"), mostly_slow(FAULTS, TYPES))
def test_a_fault_fails(name, dtype):
    assert_fails(compare(correct(dtype), faulty(name, dtype), threads=1))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_in_a_model_without_our_nodes(name, dtype, lowered):
    assert_fails(compare(correct(dtype), lowered(faulty(name, dtype)), threads=1))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_bfloat16_fails_against_float32(name):
    assert_fails(compare(correct("float32"), faulty(name, "bfloat16"), threads=1))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if fault.shows_in_outputs])
def test_a_fault_fails_where_only_the_outputs_can_be_seen(name, dtype):
    assert_fails(compare(correct(dtype), Session(faulty(name, dtype), threads=1)))


def with_rounded_sites(seed):
    """As when a checkpoint is loaded in bfloat16."""
    return language_model("bfloat16", {name: w.astype(BFLOAT16) for name, w in weights_for(seed).items()})


def with_hidden_reordered(dtype, seed):
    weights = weights_for(seed)
    order = np.random.default_rng(seed).permutation(16)
    weights |= {"up1": weights["up1"][..., order], "down1": weights["down1"][:, order]}
    return language_model(dtype, weights)


def fused_again(path):
    fuse(path, path)
    return path


def staged(model, path):
    split(model, path.with_name("stages"), stages=2)
    return path.with_name("stages")


# Each takes a seed, and a function that lowers a model into a file.
PAIRS = {
    "float32 and its lowered copy": lambda seed, low: (correct("float32", seed), low(correct("float32", seed))),
    "bfloat16 and its lowered copy": lambda seed, low: (correct("bfloat16", seed), low(correct("bfloat16", seed))),
    "float16 and its lowered copy": lambda seed, low: (correct("float16", seed), low(correct("float16", seed))),
    "a lowered copy as the reference": lambda seed, low: (low(correct("bfloat16", seed)), correct("bfloat16", seed)),
    "float32 and bfloat16": lambda seed, _: (correct("float32", seed), correct("bfloat16", seed)),
    "bfloat16 and float32": lambda seed, _: (correct("bfloat16", seed), correct("float32", seed)),
    "float32 and float16": lambda seed, _: (correct("float32", seed), correct("float16", seed)),
    "float32 and lowered bfloat16": lambda seed, low: (correct("float32", seed), low(with_rounded_sites(seed))),
    "weights rounded on loading": lambda seed, _: (correct("float32", seed), with_rounded_sites(seed)),
    "float32 summed in another order": lambda seed, _: (
        correct("float32", seed),
        with_hidden_reordered("float32", seed),
    ),
    "bfloat16 summed in another order": lambda seed, _: (
        correct("bfloat16", seed),
        with_hidden_reordered("bfloat16", seed),
    ),
    "lowered and fused again": lambda seed, low: (correct("float32", seed), fused_again(low(correct("float32", seed)))),
    "in stages": lambda seed, low: (
        correct("float32", seed),
        staged(correct("bfloat16", seed), low(correct("float32", seed))),
    ),
    "with value_info": lambda seed, _: (
        correct("float32", seed),
        onnx.shape_inference.infer_shapes(correct("bfloat16", seed)),
    ),
    "bfloat16, by its outputs alone": lambda seed, _: (
        correct("float32", seed),
        Session(correct("bfloat16", seed), threads=1),
    ),
    "an open session as the reference": lambda seed, _: (
        Session(correct("float32", seed), threads=1),
        correct("bfloat16", seed),
    ),
    "lowered, by its outputs alone": lambda seed, low: (
        correct("bfloat16", seed),
        Session(low(correct("bfloat16", seed)), threads=1),
    ),
}


@pytest.mark.parametrize(("name", "seed"), mostly_slow(PAIRS, range(4)))
def test_a_correct_pair_passes(name, seed, lowered):
    report = compare(*PAIRS[name](seed, lowered), input_shapes={"input_ids": (2, 48)}, seed=seed)
    assert (report.passed, report.divergence, report.untried) == (True, None, [])
    assert report.steps == ["the first inputs", "decoding one token", "continuing with several tokens"]


def test_tokens_that_changed_expert_are_counted():
    ids = np.random.default_rng(0).integers(0, 64, (4, 256))
    models = [correct("float32"), correct("bfloat16")]
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.indices(ids.shape)[1]}
    feeds |= {value.name: np.zeros((4, 0, WIDTH), np.float32) for value in models[0].graph.input[3:]}
    chosen = []
    for model, dtype in zip(models, (np.float32, BFLOAT16), strict=True):
        watched = onnx.ModelProto.FromString(model.SerializeToString())
        watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("chosen1", "chosen3"))
        typed = {name: array.astype(dtype) if "past" in name else array for name, array in feeds.items()}
        chosen.append(np.sort(Session(watched).run(["chosen1", "chosen3"], typed)))
    changed = (chosen[0] != chosen[1]).any(-1).sum()
    report = compare(*models, inputs=feeds)
    assert report.passed
    assert report.near_ties == changed > 0
    assert report.untried == [value.name for value in models[0].graph.input[3:]]


@pytest.mark.parametrize(
    ("name", "step", "site", "cause"),
    [
        ("wrong in decoding only", "decoding one token", 2, "sublayer"),
        ("the worst experts chosen", "the first inputs", 1, "sublayer"),
        ("h_res transposed at the last site, where the head's mean hides it", "the first inputs", 3, "site"),
    ],
)
def test_a_fault_is_located(name, step, site, cause):
    report = compare(correct("float32"), faulty(name, "bfloat16"))
    assert (report.step, report.divergence.index, report.divergence.cause) == (step, site, cause)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("large", "channels"), [(-1e9, 1), (-1e9, 60), (300, 1), (20000, 4)])
def test_large_values_do_not_stretch_the_tolerance(dtype, large, channels):
    def with_large_values(seed):
        weights = weights_for(0) | {
            "head": weights_for(seed)["head"],
            "large": np.where(np.arange(64) < channels, large, 0),
        }
        edit = ("logits = MatMul (final, head)", "plain = MatMul (final, head) logits = Add (plain, large)")
        return language_model(dtype, weights, [edit])

    assert [compare(with_large_values(0), with_large_values(seed)).passed for seed in (0, 1)] == [True, False]


def test_an_offset_in_a_router_s_scores_does_not_make_every_choice_a_near_tie():
    def with_selection_bias(spread):
        bias = 4 + spread * np.random.default_rng(0).standard_normal(16)
        biased = "biased = Add (scores1, bias_of_router) unused, chosen1 = TopK (biased, axis2) "
        edit = (
            "best1, chosen1 = TopK (scores1, axis2)",
            biased + "best1 = GatherElements <axis = 2> (scores1, chosen1)",
        )
        return language_model("bfloat16", weights_for(0) | {"bias_of_router": bias}, [edit])

    report = compare(with_selection_bias(0.03), with_selection_bias(0))
    assert (report.passed, report.divergence.index, len(report.wrong_choices)) == (False, 1, 1)
