"""What the commands print for a deep model on a small screen, and when --strict fails."""

import argparse
import logging
import re

import numpy as np
import onnx
import pytest

import mhc_onnx
from mhc_onnx.cli import build_parser
from mhc_onnx.cli.grouping import Note, Row, print_notes, print_rows
from mhc_onnx.cli.options import add_type_option, with_flags
from mhc_onnx.cli.output import print_line, print_table
from support.cli import mhc_onnx_command
from support.operators import chain_model, parse_model

SITES = 86
COLUMNS = 80
LINES = 24


@pytest.fixture(autouse=True)
def small_screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", str(COLUMNS))


def assert_one_screen(text):
    lines = text.splitlines()
    assert len(lines) < LINES, text
    assert max(map(len, lines)) <= COLUMNS, text


def long_name(site, op_type):
    return f"/model/layers.{site // 2}/{('attention', 'mlp')[site % 2]}_hyper_connection/{op_type}"


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Each site's h_in is an output too, as a layer's cache would be. Site 60 has its own epsilon."""
    model = chain_model(SITES, width=4)
    for node in model.graph.node:
        if node.name:
            site = int(re.search(r"\d+", node.name)[0])
            node.name = long_name(site, node.op_type)
    (odd,) = (node for node in model.graph.node if node.name == long_name(60, "MhcPreSinkhorn"))
    next(attribute for attribute in odd.attribute if attribute.name == "hc_eps").f = 0.5
    shape = ["batch", "sequence", 4]
    model.graph.output.extend(onnx.helper.make_tensor_value_info(f"site{n}.h_in", 1, shape) for n in range(SITES))
    path = tmp_path_factory.mktemp("deep") / "model.onnx"
    onnx.save(model, path)
    return path


def test_inspect_groups_equal_sites_and_shows_the_odd_one(deep):
    out = mhc_onnx_command("inspect", deep).out
    assert_one_screen(out)
    text = " ".join(out.split())
    assert f"'{long_name(0, 'MhcPreSinkhorn')}' and 84 more:" in text
    assert f"'{long_name(0, 'MhcPost')}' and 85 more:" in text
    assert re.search(rf"'{long_name(60, 'MhcPreSinkhorn')}': [^']* hc_eps=0.5", text)
    assert out.count("float32[batch,sequence,4,4]") == 3  # inferred, as the file has no value_info


def test_verbose_names_every_node_whole(deep):
    words = mhc_onnx_command("inspect", deep, "--verbose").out.split()
    assert {long_name(site, "MhcPost") for site in range(SITES)} <= set(words)


def test_run_gives_the_range_of_a_whole_group(deep):
    out = mhc_onnx_command("run", deep).out
    assert_one_screen(out)
    arrays = np.stack([array for name, array in mhc_onnx.run(deep).arrays.items() if name != "y"])
    assert re.search(rf"site0.h_in and 85 more .* {arrays.min():.4g} +{arrays.max():.4g}\n", out)
    assert "arrays" not in mhc_onnx_command("run", deep, "--json").json()


def test_run_puts_an_output_that_is_not_finite_first(tmp_path):
    model = parse_model("g (float[16] x) => (float[16] y0, float[16] y1) { y0 = Abs(x) y1 = Log(x) }")
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", np.arange(-3, 13, dtype=np.float32))
    lines = mhc_onnx_command("run", tmp_path / "model.onnx", "--inputs", tmp_path / "x.npy").out.splitlines()
    assert [(line.split()[0], line.split()[-1]) for line in lines[2:4]] == [("y1", "4"), ("y0", "0")]


def test_split_counts_the_stages_that_do_not_fit(deep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = mhc_onnx_command("split", deep, "stages", "--stages", 20).out
    assert_one_screen(out)
    assert f"... and {20 - out.count('.onnx')} more." in out


@pytest.mark.parametrize("fails", [False, True])
def test_export_shows_the_layer_that_came_nearest_to_failing(fails, monkeypatch, tmp_path):
    from mhc_exporters.checkpoint import exporting
    from mhc_onnx.torch import Check, CheckFailedError, ExportReport

    value = "h_res of the attention site, when decoding"
    checks = [Check(f"layer {index}", value, 99, (index + 1) * 1e-6, 1e-4, True) for index in range(SITES // 2)]
    checks[30] = Check("layer 30", value, 99, 2e-4 if fails else 9e-5, 1e-4, not fails)
    sites = [mhc_onnx.Finding("MhcPost", "fused", f"post {site}") for site in range(SITES)]
    sites += [mhc_onnx.Finding("MhcPre", "left", long_name(site, "Clip"), "It clamps.") for site in range(SITES)]
    unused = {"multi-token prediction": 1575}
    report = ExportReport("deepseek_v4", "bfloat16", 284 * 10**9, True, 20_000, sites, checks, unused, {})

    def export_checkpoint(*args, **options):
        if fails:
            raise CheckFailedError(report, tmp_path)
        return report

    monkeypatch.setattr(exporting, "export_checkpoint", export_checkpoint)
    result = mhc_onnx_command("export", "checkpoint", "model.onnx")
    assert_one_screen(result.out)
    assert (result.status, re.search(r"layer \d+ ", result.out)[0]) == (int(fails), "layer 30 ")
    assert ("FAILED" in result.out, "and 85 more: It clamps." in " ".join(result.out.split())) == (fails, True)


def test_problems_come_first_and_the_rest_is_counted(capsys):
    rows = [Row(f"n{index}", [index], is_problem=index >= 70) for index in range(SITES)]
    print_rows(["node", "error"], rows, verbose=False, max_lines=4)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[2:5]] == ["n70", "n71", "n72"]
    assert lines[5] == "... and 83 more, 13 with a problem. --verbose shows them all."


def test_notes_are_equal_but_for_their_names_and_not_but_for_their_numbers(capsys):
    notes = [Note("At", f"n{n}", f"The site's input 'x {n}' has {4 + n // 85} streams.") for n in range(SITES)]
    print_notes(notes, verbose=False)
    assert capsys.readouterr().out.splitlines() == [
        "At 'n0' and 84 more: The site's input 'x 0' has 4 streams.",
        "At 'n85': The site's input 'x 85' has 5 streams.",
    ]


@pytest.mark.parametrize("length", [10, 60, 78, 200])
@pytest.mark.parametrize("letter", ["a", "层"])
def test_no_name_is_broken_or_read_as_markup(letter, length, capsys):
    name = "[red]" + letter * length + "-/x"
    print_table(["node", "type", "why"], [[name, "float32[batch,sequence,4,4096]", "some words " * 9]])
    print_line(f"{'some words ' * 6}'{name} and a space' {'and more ' * 9}")
    out = capsys.readouterr().out
    assert (out.count(name), out.count("words")) == (2, 15)
    assert f"'{name} and a space'" in out
    assert all(len(line) <= COLUMNS for line in out.splitlines() if name not in line)


def test_piped_text_is_not_folded(capsys, monkeypatch):
    monkeypatch.delenv("COLUMNS")
    print_line("word " * 99)
    assert capsys.readouterr().out.count("\n") == 1


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `check=False`.", "Pass --no-check."),
        ("Pass `check=True`.", "Pass `check=True`."),
        ('Pass `dtype="float32"`, or leave out `layers`.', "Pass --dtype float32, or leave out --layers."),
        ("Use `mhc-onnx fuse` on 'dtype', or `other=1`.", "Use `mhc-onnx fuse` on 'dtype', or `other=1`."),
    ],
)
def test_a_parameter_is_spelled_as_the_command_s_flag(message, expected):
    assert with_flags(message, build_parser().parse_args(["export", "a", "b"])) == expected


def test_the_library_s_warning_is_shown_as_text_with_its_flag(monkeypatch):
    def inspect(*args, **options):
        logging.getLogger("mhc_graph_ops.fusion").warning("Try `approximate=True` on %s.", "\x1b[2J")
        return mhc_onnx.Inspection([], [])

    monkeypatch.setattr("mhc_onnx._api.inspect", inspect)
    assert mhc_onnx_command("inspect", "model.onnx").err == "mhc-onnx: warning: Try --approximate on \\x1b[2J.\n"


def test_a_type_has_one_name_however_it_was_spelled():
    parser = argparse.ArgumentParser()
    add_type_option(parser, "--cast", ("bfloat16", "float16"), "")
    spellings = ["bf16", "bfloat16", "fp16", "float16"]
    assert [parser.parse_args(["--cast", name]).cast for name in spellings] == ["bfloat16"] * 2 + ["float16"] * 2


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    onnx.save(chain_model(1, width=4), folder / "fused.onnx")
    onnx.save(parse_model("g (float[2] x) => (float[2] y) { y = Relu(x) }"), folder / "no_site.onnx")
    mhc_onnx.lower(folder / "fused.onnx", folder / "unfused.onnx")
    near = onnx.load(folder / "unfused.onnx")
    read_gate = next(node for node in near.graph.node if node.op_type == "Sigmoid").output[0]
    add_epsilon = next(node for node in near.graph.node if read_gate in node.input)
    add_epsilon.input[1] = "another_epsilon"
    near.graph.initializer.append(onnx.numpy_helper.from_array(np.array(1e-4, np.float32), "another_epsilon"))
    onnx.save(near, folder / "two_epsilons.onnx")
    return folder


@pytest.mark.parametrize(
    ("model", "options", "status", "text"),
    [
        ("fused", [], 0, "There is nothing more to fuse."),
        ("unfused", [], 0, "1 MhcPreSinkhorn and 1 MhcPost."),
        ("no_site", [], 1, "No mHC site was found."),
        ("two_epsilons", [], 1, "--approximate"),
        ("two_epsilons", ["--approximate"], 0, "Approximated:"),
    ],
)
def test_strict_fails_unless_all_is_fused_and_inspect_predicts_it(model, options, status, text, models, monkeypatch):
    monkeypatch.chdir(models)
    for command in (["inspect", f"{model}.onnx"], ["fuse", f"{model}.onnx", "out.onnx"]):
        result = mhc_onnx_command(*command, *options, "--strict")
        assert (result.status, text in result.out, "FAILED" in result.err) == (status, True, bool(status))
        assert_one_screen(result.out)


def test_only_strict_fails_and_json_stays_json(models):
    assert mhc_onnx_command("fuse", models / "no_site.onnx", models / "out.onnx").status == 0
    result = mhc_onnx_command("inspect", models / "no_site.onnx", "--strict", "--json")
    assert (result.status, result.json()["findings"]) == (1, [])
