"""Where a model is cut, and what each stage then holds."""

import itertools

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

import mhc_onnx
from mhc_graph_ops.ops import schema
from mhc_graph_ops.passes.splitting.balancing import balance, fewest_stages
from mhc_onnx import MhcError, Session
from support.operators import STREAM_DTYPES, case_id, chain_model, parse_model, random_inputs
from support.staged_models import LAYERS, expected_logits, first_feeds, language_model, token_ids

X = np.random.default_rng(0).standard_normal((2, 3, 4, 32), np.float32)


def stage_protos(folder):
    return [onnx.load(file) for file in sorted(folder.glob("*.onnx"))]


def names(values):
    return [value.name for value in values]


def assert_same_outputs(model, folder, feeds):
    for whole, staged in zip(Session(model).run(None, feeds), Session(folder).run(None, feeds), strict=True):
        np.testing.assert_array_equal(staged, whole, strict=True)


def two_sites(before="", first="", second="", after="", inputs="", outputs="", functions=""):
    """x to y. `first` and `second` compute out0 and out1 from h0 and h1; by default they pass them on."""
    model = parse_model(f"""
        model (float[B, S, 4, 32] x {inputs}) => (float[B, S, 4, 32] y {outputs}) {{
            {before}
            h0, post0, res0 = ai.mhc.MhcPre (x, phi, alpha, bias)
            {first or "out0 = Identity (h0)"}
            middle = ai.mhc.MhcPost (x, res0, out0, post0)
            h1, post1, res1 = ai.mhc.MhcPre (middle, phi, alpha, bias)
            {second or "out1 = Identity (h1)"}
            y = ai.mhc.MhcPost (middle, res1, out1, post1)
            {after}
        }} {functions}""")
    weights = random_inputs(schema.PRE, X.shape)
    model.graph.initializer.extend(numpy_helper.from_array(weights[name], name) for name in ("phi", "alpha", "bias"))
    return model


@pytest.fixture(scope="module")
def four_stages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four") / "stages"
    return folder, mhc_onnx.split(language_model(), folder, stages=LAYERS)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_stages_give_the_float64_logits(count, tmp_path):
    report = mhc_onnx.split(language_model(), tmp_path / "stages", stages=count)
    assert len(report.stages) == count
    (logits,) = Session(tmp_path / "stages").run(["logits"], first_feeds(token_ids()))
    expected = expected_logits(token_ids())
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", STREAM_DTYPES, ids=case_id)
def test_stages_give_the_same_bits_as_the_whole(dtype, tmp_path):
    mhc_onnx.split(language_model(dtype), tmp_path / "stages", stages=LAYERS)
    assert_same_outputs(language_model(dtype), tmp_path / "stages", first_feeds(token_ids(), dtype))


def test_each_stage_passes_the_checker_and_runs_on_stock_onnxruntime(four_stages):
    values = first_feeds(token_ids())
    for file in sorted(four_stages[0].glob("*.onnx")):
        onnx.checker.check_model(file, full_check=True)
        session = ort.InferenceSession(file)
        results = session.run(None, {name: values[name] for name in names(session.get_inputs())})
        values |= zip(names(session.get_outputs()), results, strict=True)
    expected = expected_logits(token_ids())
    np.testing.assert_allclose(values["logits"], expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def test_masks_are_recomputed_and_only_activations_and_shapes_are_sent(four_stages):
    shapes = {"cache_shape", "embedded_shape"}
    received = [set(stage.received) for stage in four_stages[1].stages]
    assert received == [set(), shapes | {"y1"}, shapes | {"y2", "out0"}, shapes | {"y3", "chosen"}]


def test_each_stage_has_its_own_caches_weights_and_functions(four_stages):
    for layer, stage in enumerate(stage_protos(four_stages[0])):
        ports = names([*stage.graph.input, *stage.graph.output])
        assert [name for name in ports if name.endswith(".key")] == [
            f"past_key_values.{layer}.key",
            f"present.{layer}.key",
        ]
        shared = {0: {"embedding"}, 3: {"embedding", "logits_to_keep"}}.get(layer, set())
        assert set(names(stage.graph.initializer)) == shared | {f"{w}{layer}" for w in ("phi", "alpha", "bias", "w")}
        assert ("dense" in names(stage.functions)) == (layer != 2)
        assert {entry.key: entry.value for entry in stage.metadata_props} == {"mhc.padding": "anywhere"}


def test_a_cache_whose_shape_only_a_later_layer_needs_stays_with_its_layer(tmp_path):
    model = two_sites(
        inputs=', float[B, P, 32] "past_key_values.0.k"',
        outputs=', float[B, T, 32] "present.0.k"',
        first='"present.0.k" = Concat <axis = 1> ("past_key_values.0.k", h0)\n out0 = Identity (h0)',
        second='size = Size ("past_key_values.0.k")\n scale = Cast <to = 1> (size)\n out1 = Mul (h1, scale)',
    )
    mhc_onnx.split(model, tmp_path / "stages", stages=2)
    first, second = stage_protos(tmp_path / "stages")
    assert names(first.graph.input) == ["x", "past_key_values.0.k"]
    assert set(names(second.graph.input)) == {"middle", "size"}
    assert_same_outputs(model, tmp_path / "stages", {"x": X, "past_key_values.0.k": X[:, :, 0]})


def test_a_cache_that_no_stream_feeds_stays_with_the_layer_that_reads_it(tmp_path):
    model = two_sites(
        inputs=', float[1] "past_key_values.1.n", float[1] step',
        outputs=', float[1] "present.1.n"',
        before='"present.1.n" = Add ("past_key_values.1.n", step)',
        second='out1 = Mul (h1, "past_key_values.1.n")',
    )
    mhc_onnx.split(model, tmp_path / "stages", stages=2)
    first, second = stage_protos(tmp_path / "stages")
    assert names(first.graph.input) == ["x"]
    assert "present.1.n" in names(second.graph.output)


def test_a_cache_that_an_earlier_stage_computes_is_returned_once(tmp_path):
    model = two_sites(
        inputs=', float[1] "past_key_values.1.n"',
        outputs=', float[B, S, 32] "present.1.n"',
        first='"present.1.n" = Neg (h0)\n out0 = Neg ("present.1.n")',
        second='out1 = Mul (h1, "past_key_values.1.n")',
    )
    mhc_onnx.split(model, tmp_path / "stages", stages=2)
    assert_same_outputs(model, tmp_path / "stages", {"x": X, "past_key_values.1.n": np.float32([3])})


def test_random_numbers_are_drawn_once(tmp_path):
    model = two_sites(
        before="noise = RandomNormal <shape = [32]> ()", first="out0 = Add (h0, noise)", second="out1 = Sub (h1, noise)"
    )
    assert "noise" in mhc_onnx.split(model, tmp_path / "stages", stages=2).stages[1].received


def test_odd_inputs_and_outputs_are_kept(tmp_path):
    model = two_sites(
        inputs=", float[1] unread, float[1] echoed, float[1] gain = {2}",
        outputs=", float[1] echoed, float[3] alpha, float[B, S, 4, 32] middle, float[1] negated",
        before="negated = Neg (gain)\n dead = Neg (x)",
        first="out0 = Mul (h0, negated)",
        second="out1 = Mul (h1, negated)",
    )
    mhc_onnx.split(model, tmp_path / "stages", stages=2)
    feeds = {"x": X, "unread": np.float32([0]), "echoed": np.float32([5])}
    assert_same_outputs(model, tmp_path / "stages", feeds)
    assert_same_outputs(model, tmp_path / "stages", feeds | {"gain": np.float32([-1])})
    assert mhc_onnx.compare(model, tmp_path / "stages").passed


def test_sites_inside_functions_are_reached(tmp_path):
    model = two_sites()
    layered = parse_model("""
        model (float[B, S, 4, 32] x) => (float[B, S, 4, 32] y) {
            middle = local.layer (x, phi, alpha, bias)
            y = local.layer (middle, phi, alpha, bias)
        }
        <domain: "local", opset_import: ["": 18, "ai.mhc": 1]>
        layer (x, phi, alpha, bias) => (y) {
            h, post, res = ai.mhc.MhcPre (x, phi, alpha, bias)
            y = ai.mhc.MhcPost (x, res, h, post)
        }""")
    layered.graph.initializer.extend(model.graph.initializer)
    assert len(mhc_onnx.split(layered, tmp_path / "stages", stages=2).stages) == 2
    assert_same_outputs(model, tmp_path / "stages", {"x": X})


def test_shapes_from_before_the_inputs_became_dynamic_are_not_enforced(tmp_path):
    model = two_sites()
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("middle", onnx.TensorProto.FLOAT, [1, 9, 4, 32]))
    mhc_onnx.split(model, tmp_path / "stages", stages=2)
    assert_same_outputs(two_sites(), tmp_path / "stages", {"x": X})


def test_no_cut_is_made_across_a_sequence(tmp_path):
    model = two_sites(
        before="index = Constant <value = int64 {0}> ()",
        first="both = SequenceConstruct (h0, h0)\n out0 = SequenceAt (both, index)",
        second="again = SequenceAt (both, index)\n out1 = Add (h1, again)",
    )
    with pytest.raises(MhcError, match=r"at most 1.*'both' is not"):
        mhc_onnx.split(model, tmp_path / "stages", stages=2)


def test_stages_are_balanced_by_weight_and_not_by_sites(tmp_path):
    model = chain_model(6)
    # A weight that only the first site reads, and that outweighs four others.
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((600, 32), np.float32), "table"))
    tanh = next(node for node in model.graph.node if node.op_type == "Tanh")
    model.graph.node.append(onnx.helper.make_node("ReduceSum", ["table"], ["sum"], keepdims=0))
    model.graph.node.append(onnx.helper.make_node("Add", [tanh.input[0], "sum"], ["shifted"]))
    tanh.input[0] = "shifted"
    report = mhc_onnx.split(model, tmp_path / "stages", stages=2)
    assert [(stage.first_site, stage.last_site) for stage in report.stages] == [(0, 0), (1, 5)]


def test_max_size_gives_the_fewest_stages_that_fit_to_the_byte(tmp_path):
    def sizes(**amount):
        return [stage.weight_bytes for stage in mhc_onnx.split(chain_model(6), tmp_path / "stages", **amount).stages]

    pair = max(sizes(stages=3))
    assert sizes(max_size=pair) == [pair] * 3
    singles = sizes(max_size=pair - 1)
    assert len(singles) == 6
    with pytest.raises(MhcError, match=f"cannot have less than {singles[0]:,} bytes"):
        sizes(max_size=singles[0] - 1)


@given(st.lists(st.sets(st.integers(0, 9)), min_size=1, max_size=7), st.data())
def test_no_other_cuts_give_a_smaller_largest_stage(keys, data):
    parts = [{key: key**2 for key in part} for part in keys]
    count = data.draw(st.integers(1, len(parts)))

    def largest(starts):
        stages = (set().union(*keys[a:b]) for a, b in itertools.pairwise([*starts, len(parts)]))
        return max(sum(key**2 for key in stage) for stage in stages)

    starts = balance(parts, count)
    choices = [[0, *cuts] for cuts in itertools.combinations(range(1, len(parts)), count - 1)]
    assert starts in choices
    assert largest(starts) == min(map(largest, choices))
    assert fewest_stages(parts, largest(starts)) <= count
