"""`mhc_onnx.ascend.Session` around stand-ins for ATC and pyACL. They check our calls, and say nothing of an NPU."""

import concurrent.futures
import sys
import types

import numpy as np
import pytest
import tokenizers

import mhc_onnx
import mhc_onnx.ascend
from mhc_graph_ops.ops import schema
from mhc_onnx import Decoder, MhcError
from mhc_onnx.ascend import Session
from support.ascend import A2, saved, site
from support.cli import mhc_onnx_command
from support.compiled_models import VOCABULARY, growing_logits, language_model, token_ids
from support.operators import BFLOAT16, expected_outputs, parse_model, random_inputs
from support.stand_in_acl import DEVICE_TO_HOST, HOST_TO_DEVICE

SHAPES = {
    "fixed": {"input_shapes": {"x": [2, 3, 4, 128]}},
    "gears": {"atc_arguments": ["--dynamic_dims=2,5;2,3"]},
    "ranges": {"input_shapes": {"x": ["1~2", "2~5", 4, 128]}},
}
RANGES = {"input_ids": [1, "1~8"], "attention_mask": [1, "1~24"]}


@pytest.fixture
def compiled(stand_in_acl, tmp_path):
    def compile_to_om(model, name="model.om", **options):
        result = mhc_onnx.ascend.compile(model, tmp_path / name, A2, **options)
        assert result.passed, result
        return result.output

    return compile_to_om


def streams(tokens=(2, 3), seed=0):
    return np.random.default_rng(seed).standard_normal((*tokens, 4, 128)).astype(BFLOAT16)


def assert_are_the_sites_outputs(results, x):
    expected = expected_outputs(schema.PRE_SINKHORN, random_inputs(schema.PRE_SINKHORN, (1, 2, 4, 128)) | {"x": x})
    assert [array.dtype for array in results] == [BFLOAT16, np.float32, np.float32]
    for got, wanted in zip(results, expected, strict=True):
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got.astype(float), wanted, rtol=2**-8 if got.dtype == BFLOAT16 else 0, atol=1e-5)


@pytest.mark.parametrize("kind", SHAPES)
def test_each_kind_of_shapes_runs_in_bfloat16(compiled, kind):
    with Session(compiled(site(dtype=BFLOAT16), **SHAPES[kind])) as session:
        assert isinstance(session, mhc_onnx.Runner)
        assert [(value.name, value.type) for value in session.get_inputs()] == [("x", "tensor(bfloat16)")]
        assert [value.name for value in session.get_outputs()] == ["h_in", "h_post", "h_res"]
        for tokens in [(2, 3)] if kind == "fixed" else [(2, 3), (2, 5), (2, 3)]:
            x = np.asfortranarray(streams(tokens))
            assert_are_the_sites_outputs(session.run(None, {"x": x}), x)
        h_res, h_in = session.run(["h_res", "h_in"], {"x": x})
        assert (h_res.shape, h_in.shape) == ((2, 3, 16), (2, 3, 128))


@pytest.mark.parametrize(
    ("kind", "names", "feeds", "reason"),
    [
        ("fixed", None, {}, "missing: x"),
        ("fixed", None, {"x": streams(), "y": streams()}, "no input 'y'"),
        ("fixed", ["y"], {"x": streams()}, "no output 'y'"),
        ("fixed", None, {"x": streams().astype(np.float16)}, r"is float16\[2,3,4,128\].* for bfloat16"),
        ("fixed", None, {"x": streams((3, 2))}, r"compiled for bfloat16\[2,3,4,128\]"),
        ("gears", None, {"x": streams((2, 4))}, r"no gear .* x:\[2,5,4,128\], or x:\[2,3,4,128\]"),
        ("ranges", None, {"x": streams((2, 6))}, "acl.mdl.execute failed with error 100000: .* out of shape range"),
    ],
)
def test_bad_feeds_get_one_error_and_the_session_goes_on(compiled, kind, names, feeds, reason):
    with Session(compiled(site(dtype=BFLOAT16), **SHAPES[kind])) as session:
        with pytest.raises(MhcError, match=reason):
            session.run(names, feeds)
        assert_are_the_sites_outputs(session.run(None, {"x": streams()}), streams())


@pytest.mark.slow
@pytest.mark.parametrize("kind", SHAPES)
def test_whichever_call_fails_it_is_reported_and_all_else_is_freed(compiled, stand_in_acl, kind):
    path = compiled(site(dtype=BFLOAT16), **SHAPES[kind])

    def use():
        stand_in_acl.calls.clear()
        with Session(path) as session:
            session.run(None, {"x": streams()})

    use()
    use()  # without `init`, which happens once
    failed = set()
    for number in range(1, stand_in_acl.calls.total() + 1):
        stand_in_acl.failing_call = number
        stand_in_acl.failed = None
        before = len(stand_in_acl.leaks())
        try:
            use()
        except MhcError as error:
            assert str(error).startswith("acl.")
        else:
            assert stand_in_acl.failed is None  # a function without a return code
        failed.add(stand_in_acl.failed)
        is_freeing = any(word in str(stand_in_acl.failed) for word in ("destroy", "free", "unload", "reset"))
        assert len(stand_in_acl.leaks()) - before <= (4 if stand_in_acl.failed == "mdl_destroy_dataset" else is_freeing)
    assert {"rt_malloc", "rt_memcpy", "mdl_execute", "mdl_load_from_file", "rt_set_context", "rt_free"} <= failed
    stand_in_acl.forget_leaks()


def test_a_closed_or_forgotten_session_frees_the_device(compiled, stand_in_acl):
    path = compiled(site(dtype=BFLOAT16), **SHAPES["fixed"])
    with Session(path) as session:
        (kept,) = session.run_on_device(["h_in"], {"x": streams()})
    assert stand_in_acl.leaks() == []
    for use in (lambda: session.run(None, {"x": streams()}), lambda: np.asarray(kept)):
        with pytest.raises(MhcError, match="closed"):
            use()
    Session(path).run(None, {"x": streams()})
    assert stand_in_acl.leaks() == []


def test_a_session_may_be_collected_in_the_middle_of_anothers_run(compiled, stand_in_acl):
    path = compiled(site(dtype=BFLOAT16), **SHAPES["fixed"])
    forgotten = [Session(path, devices=[1])]
    stand_in_acl.tamper = lambda feeds, results: forgotten.clear() or {}
    with Session(path) as session:
        assert_are_the_sites_outputs(session.run(None, {"x": streams()}), streams())


def test_threads_take_turns(compiled):
    with Session(compiled(site(dtype=BFLOAT16), **SHAPES["gears"])) as session:
        inputs = [streams((2, 3 + 2 * (seed % 2)), seed) for seed in range(12)]
        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            for x, results in zip(inputs, pool.map(lambda x: session.run(None, {"x": x}), inputs), strict=True):
                assert_are_the_sites_outputs(results, x)


def test_another_library_may_have_initialised_pyacl(compiled, stand_in_acl):
    stand_in_acl.init()
    with Session(compiled(site(dtype=BFLOAT16), **SHAPES["fixed"])) as session:
        assert_are_the_sites_outputs(session.run(None, {"x": streams()}), streams())


def test_what_cannot_be_opened_gets_one_error(compiled, stand_in_acl, tmp_path, monkeypatch):
    path = compiled(site(dtype=BFLOAT16), **SHAPES["fixed"])
    (tmp_path / "text.om").write_text("text")
    for model, devices, reason in [
        (tmp_path / "absent.om", None, "There is no file"),
        (saved(site(), tmp_path), None, "neither an .om"),
        (tmp_path / "text.om", None, "load_from_file failed .* compiled for this chip"),
        (path, [2], "numbers below 2"),
        (path, 0, "Give a list of 1"),
    ]:
        with pytest.raises(MhcError, match=reason):
            Session(model, devices=devices)
    for module, reason in [(None, "comes with CANN"), (types.ModuleType("acl"), "not CANN's pyACL")]:
        monkeypatch.setitem(sys.modules, "acl", module)
        result = mhc_onnx_command("run", path)
        assert result.status == 2
        assert reason in result.err


@pytest.mark.parametrize(
    "options", [{"max_length": 24, "chunk_size": 8}, {"input_shapes": RANGES}], ids=["L", "ranges"]
)
def test_decoding_leaves_the_caches_on_the_device(compiled, stand_in_acl, options):
    ids = token_ids(24)
    with Session(compiled(language_model(), **options)) as session:
        decoder = Decoder(session, chunk_size=8)
        logits = [decoder.step(ids[:, :19]), decoder.step(ids[:, 19:20]), decoder.step(ids[:, 20:21])]
        stand_in_acl.copied.clear()
        stand_in_acl.calls.clear()
        held = len(stand_in_acl.leaks())
        logits += [decoder.step(ids[:, [column]]) for column in (21, 22, 23)]
        assert len(stand_in_acl.leaks()) == held
    np.testing.assert_allclose(np.concatenate(logits, 1), growing_logits(language_model(), ids), atol=2e-3)
    assert stand_in_acl.copied[DEVICE_TO_HOST] == 3 * VOCABULARY * 4  # the logits
    assert stand_in_acl.copied[HOST_TO_DEVICE] <= 3 * (1 + 24 + 1) * 8  # the token, the mask and the position
    if "max_length" in options:
        assert decoder.max_length == 24
        assert stand_in_acl.calls["rt_malloc"] == 0


def test_a_step_that_fails_leaves_the_cache_as_it_was(compiled, stand_in_acl):
    def fail_on_single_tokens(feeds, results):
        if feeds["input_ids"].shape[1] == 1:
            raise KeyboardInterrupt
        return {}

    ids = token_ids(14)
    with Session(compiled(language_model(), max_length=16, chunk_size=4)) as session:
        decoder = Decoder(session)
        decoder.step(ids[:, :5])
        stand_in_acl.tamper = fail_on_single_tokens
        with pytest.raises(KeyboardInterrupt):
            decoder.step(token_ids(9))  # after two chunks
        stand_in_acl.tamper = None
        logits = decoder.step(ids[:, 5:])
    np.testing.assert_allclose(logits, growing_logits(language_model(), ids)[:, 5:], atol=2e-3)


@pytest.mark.slow
def test_a_model_with_more_caches_than_a_gear_has_room_for_still_runs(compiled):
    model = language_model(layers=43)  # its inputs have 135 axes
    with Session(compiled(model, max_length=4)) as session:
        assert session.gears == [{"input_ids": (1, size), "position_ids": (1, size)} for size in (2, 1)]


def test_stages_run_one_to_a_device(compiled, stand_in_acl, tmp_path):
    mhc_onnx.split(language_model(), tmp_path / "stages", stages=2)
    folder = compiled(tmp_path / "stages", "npu", max_length=8, chunk_size=4)
    ids = token_ids(5)
    for devices, expected in [(None, [0, 1, 0, 1]), ([1, 1], [1, 1, 1, 1])]:
        stand_in_acl.ran_on.clear()
        with Session(folder, devices=devices) as session:
            np.testing.assert_allclose(Decoder(session).step(ids), growing_logits(language_model(), ids), atol=2e-3)
        assert stand_in_acl.ran_on == expected
    stand_in_acl.devices = 1
    with pytest.raises(MhcError, match="which makes 2, and pyACL sees 1"):
        Session(folder)


@pytest.mark.parametrize("is_staged", [False, True])
def test_generate_finds_the_tokenizer_and_stops_when_the_cache_is_full(compiled, tmp_path, is_staged):
    source = saved(language_model(), tmp_path)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    (tmp_path / "model.onnx.tokenizer").mkdir()
    tokenizer.save(str(tmp_path / "model.onnx.tokenizer/tokenizer.json"))
    expected = mhc_onnx.generate(source, "w3 w1 w4", max_new_tokens=6, sample=True, seed=0)
    if is_staged:
        mhc_onnx.split(source, tmp_path / "stages", stages=2)
    path = compiled(tmp_path / "stages" if is_staged else source, max_length=8)
    result = mhc_onnx_command("generate", path, "--prompt", "w3 w1 w4", "--sample", "--seed", 0)
    assert (result.status, result.out) == (0, f"{expected.text}\n")
    assert "cache is full" in result.err


@pytest.mark.parametrize("kind", SHAPES)
def test_run_generates_inputs_of_a_shape_that_was_compiled(compiled, kind):
    path = compiled(site(dtype=BFLOAT16), **SHAPES[kind])
    report = mhc_onnx.run(path, save_inputs=path.with_name("inputs"))
    assert_are_the_sites_outputs(
        list(report.arrays.values()), np.load(path.with_name("inputs") / "x.npy").view(BFLOAT16)
    )
    with pytest.raises(MhcError, match="Leave out `threads`"):
        mhc_onnx.run(path, threads=2)


def when(tokens, change):
    return lambda feeds, results: change(results) if feeds["input_ids"].shape[1] in tokens else {}


FAULTS = {
    "none": None,
    "in a chunk": when(range(2, 99), lambda results: {"logits": results["logits"] * 1.05}),
    "in decoding": when([1], lambda results: {"logits": results["logits"] * 1.05}),
    "in a cache": when([1], lambda results: {"present.1.key": np.roll(results["present.1.key"], 1, axis=1)}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"max_length": 24, "chunk_size": 8}, {"input_shapes": RANGES}], ids=["L", "ranges"]
)
def test_compare_judges_a_prefill_and_decoding(compiled, stand_in_acl, tmp_path, options):
    source = saved(language_model(), tmp_path)
    path = compiled(source, **options)
    for name, stand_in_acl.tamper in FAULTS.items():
        result = mhc_onnx_command("compare", source, path, "--json")
        assert result.status == (name != "none"), name
        assert result.json()["untried"] == []


@pytest.mark.parametrize("kind", SHAPES)
def test_compare_takes_each_kind_of_shapes_on_either_side(compiled, stand_in_acl, kind):
    model = site(dtype=BFLOAT16)
    path = compiled(model, **SHAPES[kind])
    assert mhc_onnx.compare(model, path).passed
    assert mhc_onnx.compare(path, model, inputs={"x": streams()}).passed
    stand_in_acl.tamper = lambda feeds, results: {"h_post": results["h_post"][..., ::-1]}
    assert not mhc_onnx.compare(model, path).passed


@pytest.mark.slow
def test_selftest_compiles_and_compares_each_node(stand_in_acl, tmp_path):
    result = mhc_onnx_command("ascend", "selftest", "--soc", A2)
    assert result.status == 0, result
    assert len(result.out.splitlines()) < 20
    assert [line.split()[:4] for line in result.out.splitlines() if line.startswith("Mhc")] == [
        [name, dtype, "yes", "yes"] for name in schema.OPERATORS for dtype in ("bfloat16", "float16")
    ]


@pytest.mark.slow
def test_selftest_names_the_node_that_is_wrong_and_the_one_that_does_not_compile(stand_in_atc, stand_in_acl):
    stand_in_atc(error="E10501: IR for Op [node] is not registered", only_with="MhcPost")
    stand_in_acl.tamper = lambda feeds, results: {"h_res": results["h_res"] + 3e-4} if "premix" in feeds else {}
    report = mhc_onnx.ascend.selftest(A2)
    assert not report.passed
    outcomes = {(trial.operator, trial.compiled, trial.agrees) for trial in report.trials}
    assert outcomes == {
        ("MhcPreSinkhorn", True, True),
        ("MhcPreSinkhornPremix", True, False),
        ("MhcPre", True, True),
        ("MhcPost", False, None),
    }
    assert "E10501" in report.trials[-1].problem


def test_selftest_without_an_npu_says_that_nothing_ran(stand_in_atc, monkeypatch):
    monkeypatch.setattr(schema, "OPERATORS", {schema.POST.name: schema.POST})
    result = mhc_onnx_command("ascend", "selftest", "--soc", A2)
    assert result.status == 0
    assert "Nothing was run: pyACL cannot be imported" in result.out
    assert result.out.endswith("Passed, as far as compiling.\n")


@pytest.mark.parametrize("options", [{"input_shapes": {"x": [2]}}, {"atc_arguments": ["--dynamic_dims=2;3"]}])
def test_an_output_that_is_always_empty_is_given_an_address(compiled, options):
    """Given none, libascendcl would allocate 0 bytes for it after the run, and fail."""
    model = parse_model("g (float[n] x) => (float[0] y) <int64[1] zero = {0}> { y = Slice (x, zero, zero) }")
    with Session(compiled(model, **options)) as session:
        assert session.run(None, {"x": np.ones(2, np.float32)})[0].shape == (0,)
