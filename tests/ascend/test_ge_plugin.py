"""The plugin, compiled against GE's real graph/operator.h and run against a stand-in for the rest of CANN."""

import dataclasses
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from mhc_ascend.chips.limits import GE_TYPES
from mhc_ascend.toolchain.plugin import SOURCES, compile_command
from mhc_ascend.toolchain.toolkit import Toolkit
from mhc_graph_ops.ops import schema
from support.ascend import STAND_IN, atc_copy, lay_out_stand_in_toolkit, parser_keys, site, torch_npu_package
from support.cli import mhc_onnx_command
from support.operators import OPERATORS, case_id
from support.toolchain import output_of, with_fixed_addresses

pytestmark = pytest.mark.toolchain

WARNINGS = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]
FLOAT, INT, STRING, FLOATS = 1, 2, 3, 6

# Required inputs, outputs and attribute defaults of the vendor's prototypes.
SINKHORN = ["hc_mult=4", "num_iters=20", "hc_eps=1.0e-6", "norm_eps=1.0e-6", "need_backward=true"]
FIRST_REVISION = ["1", "3", *SINKHORN]
SECOND_REVISION = ["4", "8", *SINKHORN]
# What the ATC copy has in the place of MhcPre.
TRAINING = dataclasses.replace(
    schema.PRE_SINKHORN, name="MhcPreSinkhornTraining", outputs=schema.PRE_SINKHORN.outputs * 2
)
NEWEST = {
    schema.PRE_SINKHORN: [*SECOND_REVISION, "enable_hf32=true"],
    schema.PRE_SINKHORN_PREMIX: [*SECOND_REVISION, "enable_hf32=true"],
    TRAINING: [*SECOND_REVISION, "enable_hf32=true"],
    schema.POST: ["4", "1"],
}


@pytest.fixture(scope="module")
def toolkit(tmp_path_factory):
    home = lay_out_stand_in_toolkit(tmp_path_factory.mktemp("stand-in toolkit"))
    (home / "include/graph").symlink_to(torch_npu_package() / "include/third_party/acl/inc/graph")
    flags = ["-std=c++17", "-D_GLIBCXX_USE_CXX11_ABI=0", "-isystem", home / "include", "-shared", "-fPIC"]
    output_of("c++", *flags, STAND_IN / "stand_in_ge.cc", "-ldl", "-o", home / "lib64/libregister.so")
    # main() is in the library.
    output_of("c++", "-L", home / "lib64", "-lregister", f"-Wl,-rpath,{home}/lib64", "-o", home / "bin/parse_node")
    return Toolkit(home)


@pytest.fixture(scope="module")
def plugins(toolkit):
    libraries = {abi: toolkit.home / f"abi{abi}.so" for abi in (0, 1)}
    for abi, library in libraries.items():
        output_of(*compile_command(toolkit, library, [f"-D_GLIBCXX_USE_CXX11_ABI={abi}", *WARNINGS]))
    return libraries


@pytest.fixture(params=[0, 1], ids=["old-abi", "cxx11-abi"])
def parse(request, toolkit, plugins):
    """Gives the GE operator's type and attributes, or the text of the refusal."""

    def parse(attributes=(), operator=schema.PRE_SINKHORN, prototype=None, key=None, inputs=None, outputs=None):
        text = json.dumps({"attribute": attributes}, indent=4, sort_keys=True) if attributes else ""
        command = [
            toolkit.home / "bin/parse_node",
            plugins[request.param],
            key or f"{'ai.mhc.atc' if operator is TRAINING else 'ai.mhc'}::1::{operator.name}",
            inputs or "x," * len(operator.inputs),
            outputs or "y," * len(operator.outputs),
            attributes if isinstance(attributes, str) else text,
            *(prototype or NEWEST[operator]),
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode in (0, 1), result.stderr
        return result.stderr if result.returncode else json.loads(result.stdout)

    return parse


def test_it_asks_the_same_of_ge_under_both_abis(plugins):
    def imports(library):
        return {line.split("U ")[-1] for line in output_of("nm", "-DCu", library).splitlines() if "ge::" in line}

    assert imports(plugins[0]) == imports(plugins[1]) != set()
    assert not any("string" in name or "protobuf" in name for name in imports(plugins[0]))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"type": FLOAT, "f": "1e-05"}, 1e-5),
        ({"type": FLOAT, "f": "1e-20"}, 1e-20),
        ({"type": FLOAT, "f": "1e-45"}, 1e-45),
        ({"type": FLOAT, "f": "0.125"}, 0.125),
        ({"type": FLOAT, "f": "1,5e-06"}, 1.5e-6),
        ({"type": FLOAT, "f": 2**-23}, 2**-23),
        ({"type": FLOAT}, 0),
        ({"type": FLOATS, "floats": [float(np.float32(1.2000001e-6))]}, 1.2000001e-6),
        ({"type": FLOATS, "floats": [0.0]}, 0),
        ({"type": STRING, "s": "0.12345678"}, 0.12345678),
        ({"type": FLOAT, "f": "0.5", "doc_string": '"f": "9"}], \\ 流'}, 0.5),
    ],
)
def test_an_epsilon_arrives_exactly_in_every_form(parse, fields, expected):
    for operator in (schema.PRE_SINKHORN, TRAINING):
        for name, other in (("hc_eps", "norm_eps"), ("norm_eps", "hc_eps")):
            op = parse([{"name": name, **fields}], operator)
            assert (op[name], op[other]) == (float(np.float32(expected)), float(np.float32(1e-6)))


@pytest.mark.parametrize("operator", NEWEST, ids=case_id)
def test_an_absent_attribute_gets_the_schemas_default(parse, operator):
    shifted = [setting.replace("=4", "=5").replace("=20", "=21").replace("e-6", "e-3") for setting in NEWEST[operator]]
    op = parse(operator=operator, prototype=shifted)
    assert op["type"] == operator.name.removesuffix("Premix").removesuffix("Training")
    assert {name: op[name] for name in operator.defaults} == {
        name: type(value)(np.float32(value)) for name, value in operator.defaults.items()
    }


def test_integers_and_flags_keep_their_types(parse):
    op = parse([{"name": "hc_mult", "type": INT, "i": 8}, {"name": "num_iters", "type": INT, "i": 1000}])
    assert (op["hc_mult"], op["num_iters"]) == (8, 1000)
    assert op["need_backward"] is False
    assert op["enable_hf32"] is True
    op = parse([{"name": "need_backward", "type": INT, "i": 1}, {"name": "enable_hf32", "type": INT}])
    assert op["need_backward"] is True
    assert op["enable_hf32"] is False


def test_the_second_revision_gets_no_attribute_that_it_lacks(parse):
    assert "enable_hf32" not in parse(prototype=SECOND_REVISION).keys()  # noqa: SIM118 (a refusal is a str)
    assert "has no attribute enable_hf32" in parse([{"name": "enable_hf32", "type": INT}], prototype=SECOND_REVISION)


@pytest.mark.parametrize(
    ("operator", "prototype", "reason"),
    [
        (schema.PRE_SINKHORN, FIRST_REVISION, "has 1 inputs and 3 outputs"),
        (schema.PRE_SINKHORN, ["4", "8", *SINKHORN[1:]], "has no attribute hc_mult"),
        (schema.PRE_SINKHORN, ["4", "8", *SINKHORN[:-1], "need_backward=1"], "has no attribute need_backward"),
        (schema.PRE_SINKHORN_PREMIX, SECOND_REVISION, "has no premix input"),
        (TRAINING, ["4", "3"], "has 4 inputs and 3 outputs"),
        (schema.POST, ["3", "1"], "has 3 inputs and 1 outputs"),
    ],
    ids=case_id,
)
def test_an_unknown_prototype_is_refused(parse, operator, prototype, reason):
    refusal = parse(operator=operator, prototype=prototype)
    assert refusal.startswith("mhc-onnx plugin: node 'site'")
    assert reason in refusal
    assert "Upgrade" in refusal


@pytest.mark.parametrize(
    "ports", [{"inputs": "a,b,c,"}, {"inputs": "a,b,c,d,e,"}, {"inputs": "a,,c,d,"}, {"outputs": "a,"}]
)
def test_a_node_with_the_wrong_ports_is_refused(parse, ports):
    assert "needs exactly 4 inputs and 3 outputs" in parse(**ports)


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ([{"name": "num_iters", "type": INT}], "must be 1 or more"),
        ([{"name": "num_iters", "type": INT, "i": 2**63}], "no valid number"),
        ([{"name": "num_iters", "type": FLOAT, "f": "20"}], "must be an integer"),
        ([{"name": "hc_eps", "type": INT, "i": 1}], "must be one float"),
        ([{"name": "hc_eps", "type": FLOATS, "floats": [1.0, 2.0]}], "must be one float"),
        ([{"name": "hc_eps", "type": FLOAT, "f": "-1e-06"}], "not negative"),
        ([{"name": "hc_eps", "type": FLOAT, "f": "nan"}], "no valid number"),
        ([{"name": "hc_eps", "type": FLOAT, "f": "1e-06x"}], "no valid number"),
        ([{"name": "hc_eps", "type": FLOAT, "ref_attr_name": "eps"}], "refers to a function"),
        ([{"name": "hc_eps", "type": FLOAT}] * 2, "given twice"),
        ([{"name": "eps", "type": FLOAT}], "not one of this operator's"),
        ('{"attribute": [{"name": "hc_eps"', "JSON"),
        ("[" * 50_000, "JSON"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_read_exactly_is_refused(parse, attributes, reason):
    assert reason in parse(attributes)


@pytest.mark.parametrize("operator", OPERATORS, ids=case_id)
def test_every_key_that_we_write_is_registered(parse, operator, tmp_path):
    (key,) = (key for key in parser_keys(atc_copy(site(operator), tmp_path)) if "Mhc" in key)
    written = TRAINING if operator is schema.PRE else operator
    for known in (key, f"ai.onnx::11::{written.name}", f"ai.onnx::18::{written.name}"):
        assert parse(operator=written, key=known)["type"] == GE_TYPES[operator.name]
    assert "no such key" in parse(operator=written, key=key.replace("::1::", "::2::"))


def test_the_node_for_mhc_pre_has_its_training_outputs_filled(parse):
    assert parse(operator=TRAINING)["need_backward"] is True


def test_the_command_builds_it_where_atc_looks(toolkit, tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(toolkit.home))
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", "/earlier")
    folder = tmp_path / "插件 folder"
    report = mhc_onnx_command("ascend", "plugin", folder, "--json").json()
    assert report["environment"] == {"ASCEND_CUSTOM_OPP_PATH": f"{folder}:/earlier"}
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert files == [folder / "framework/onnx/libmhc_onnx_plugin.so"] == [Path(report["library"])]


def test_a_plugin_that_does_not_load_replaces_nothing(toolkit, tmp_path, monkeypatch):
    home = lay_out_stand_in_toolkit(tmp_path / "toolkit")
    (home / "include/graph").symlink_to(toolkit.include / "graph")
    output_of("c++", "-shared", "-x", "c++", os.devnull, "-o", home / "lib64/libregister.so")
    earlier = tmp_path / "plugin/framework/onnx/libmhc_onnx_plugin.so"
    earlier.parent.mkdir(parents=True)
    earlier.write_text("earlier")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(home))
    result = mhc_onnx_command("ascend", "plugin", tmp_path / "plugin")
    assert result.status == 2
    assert "does not load" in result.err
    assert "undefined symbol" in result.err
    assert earlier.read_text() == "earlier"


def test_the_attribute_reader_survives_fuzzing(tmp_path):
    sources = [Path(__file__).with_name("fuzz_attributes.cc"), SOURCES / "attributes.cc", SOURCES / "json.cc"]
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    output_of("c++", "-std=c++17", *WARNINGS, *sanitizers, "-I", SOURCES, *sources, "-o", tmp_path / "fuzz")
    assert output_of(*with_fixed_addresses(tmp_path / "fuzz", 5000, 0)).startswith("5000 cases passed")
