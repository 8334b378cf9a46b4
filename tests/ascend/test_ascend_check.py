import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from mhc_ascend.chips.names import find_chip
from mhc_graph_ops.ops import schema
from support.ascend import A2, ascend, saved, site
from support.operators import BFLOAT16, OPERATORS, case_id, chain_model, one_node_model, parse_model, random_inputs

A3, ASCEND_950 = "Ascend910_9382", "Ascend950PR_9579"
PRE_SINKHORN, PREMIX, PRE, POST = OPERATORS


@pytest.fixture
def check(tmp_path):
    def check(model, soc=A2):
        result = ascend("check", saved(model, tmp_path), "--json", soc=soc)
        assert result.status == (0 if result.json()["passed"] else 1)
        return result.json()

    return check


def problems(report):
    return [(problem["what"], problem["value"]) for node in report["nodes"] for problem in node["problems"]]


@pytest.mark.parametrize(
    ("typed", "name", "family"),
    [
        ("ascend910b3", "Ascend910B3", "Atlas A2"),
        ("910b2c", "Ascend910B2C", "Atlas A2"),
        ("ASCEND910B4-1", "Ascend910B4-1", "Atlas A2"),
        ("ascend910_9362", "Ascend910_9362", "Atlas A3"),
        ("ASCEND950PR_957B", "Ascend950PR_957b", "Ascend 950"),
        ("ascend950dt_95a1", "Ascend950DT_95A1", "Ascend 950"),
        ("Ascend910_9591", "Ascend910_9591", "Ascend 950"),
        ("ascend910premiuma", "Ascend910PremiumA", "first-generation Ascend 910"),
        ("ascend310p3", "Ascend310P3", "Ascend 310"),
    ],
)
def test_chip_names_match_in_any_case(typed, name, family):
    chip = find_chip(typed)
    assert (chip.name, chip.family) == (name, family)


@pytest.mark.parametrize("soc", ["A100", "Ascend950", "Ascend910B3; rm", ""])
def test_an_unknown_chip_is_bad_usage(tmp_path, soc):
    result = ascend("check", saved(site(), tmp_path), soc=soc)
    assert result.status == 2
    assert "npu-smi" in result.err


def test_plain_ascend910b_is_explained(tmp_path):
    result = ascend("check", saved(site(), tmp_path), soc="ascend910b")
    assert result.status == 1
    assert "first-generation" in result.out
    assert "Ascend910B3" in result.out


@pytest.mark.parametrize("soc", [A2, A3, ASCEND_950])
@pytest.mark.parametrize("operator", OPERATORS, ids=case_id)
def test_every_family_takes_the_usual_node(check, operator, soc):
    report = check(site(operator, (1, 1, 4, 4096), BFLOAT16), soc)
    assert [node["outcome"] for node in report["nodes"]] == ["kernel"]


@pytest.mark.parametrize(
    ("operator", "soc", "streams", "width", "expected"),
    [
        (PRE_SINKHORN, A2, 4, 3584, []),
        (PRE_SINKHORN, A2, 4, 3600, [("hidden size (D)", 3600)]),
        (PRE_SINKHORN, A3, 8, 128, [("streams (N)", 8)]),
        (PRE_SINKHORN, ASCEND_950, 8, 16, [("streams (N)", 8), ("hidden size (D)", 16)]),
        (PREMIX, A2, 2, 128, [("streams (N)", 2)]),
        (PRE, A2, 8, 128, [("streams (N)", 8)]),
        (PRE, ASCEND_950, 6, 48, [("streams (N)", 6), ("hidden size (D)", 48)]),
        (PRE, ASCEND_950, 4, 16400, [("hidden size (D)", 16400)]),
        (POST, A2, 4, 99968, []),
        (POST, A2, 4, 100096, [("hidden size (D)", 100096)]),
        (POST, A2, 6, 2048, [("streams (N)", 6)]),
        (POST, ASCEND_950, 7, 5121, []),
        (POST, "Ascend310P3", 4, 128, [("chip", "Ascend310P3")]),
    ],
    ids=case_id,
)
def test_limits_differ_by_operator_and_chip(check, operator, soc, streams, width, expected):
    assert problems(check(site(operator, (1, 1, streams, width)), soc)) == expected


def test_a_refusal_gives_the_value_the_limit_its_release_and_the_remedy(tmp_path):
    result = ascend("check", saved(site(x_shape=(1, 4, 3600), dtype=np.float32, num_iters=10), tmp_path), "--verbose")
    assert result.status == 1
    for text in (
        "type of x is float32; allowed: bfloat16 or float16",
        "hidden size (D) is 3600; allowed: multiples of 128 up to 99968",
        "num_iters is 10; allowed: 20",
        "CANN 9.1.0",
        "--cast",
        "--lower-unsupported",
    ):
        assert text in result.out


@pytest.mark.parametrize("tokens", [(0,), (2, 0)])
def test_the_kernels_refuse_empty_tensors(check, tokens):
    model = site(x_shape=(*tokens, 4, 128))
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, tokens, strict=False):
        dim.dim_value = size
    (problem,) = check(model)["nodes"][0]["problems"]
    assert "refuse empty tensors" in problem["remedy"]


def test_sizes_that_x_leaves_open_come_from_phi(check):
    model = site(PRE, (1, 1, 8, 48))
    for value in (model.graph.input[0], *model.graph.output):
        for index, dim in enumerate(value.type.tensor_type.shape.dim):
            dim.dim_param = f"axis{index}"
    assert problems(check(model)) == [("streams (N)", 8), ("hidden size (D)", 48)]


def test_what_cannot_be_told_does_not_pass(check):
    assert problems(check(site(shaped=False))) == [("rank of x", "unknown")]


def test_a_phi_of_the_wrong_height_is_caught_where_x_hides_n(tmp_path):
    inputs = random_inputs(PRE_SINKHORN, (1, 1, 4, 128), np.float16)
    model = one_node_model(PRE_SINKHORN, inputs | {"phi": inputs["phi"][:20], "bias": inputs["bias"][:20]})
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "n"
    result = ascend("check", saved(model, tmp_path))
    assert result.status == 2
    assert "phi has shape [20,512]" in result.err


@pytest.mark.parametrize(
    ("model", "soc", "warning"),
    [
        (site(hc_eps=0.0), A2, "NaN"),
        (site(PREMIX), A2, "newest MhcPreSinkhorn"),
        (site(PRE), A2, "MhcPreSinkhorn serves, in training mode"),
        (site(dtype=BFLOAT16), A2, "input is bfloat16"),
        (site(), ASCEND_950, "take only 4096 or 7168"),
        (site(), ASCEND_950, "phi within"),
        (site(norm_eps=1e-5), ASCEND_950, "epsilons of 1e-6"),
        (parse_model("g (float[1] x) => (float[1] y) { y = Neg (x) }"), A2, "mhc-onnx fuse"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_warning_is_not_a_failure(check, model, soc, warning):
    report = check(model, soc)
    assert report["passed"]
    assert sum(warning in text for text in report["warnings"]) == 1


def test_the_vendors_own_ranges_draw_no_warning(check):
    inputs = random_inputs(PRE_SINKHORN, (1, 1, 4, 4096), np.float16)
    model = one_node_model(PRE_SINKHORN, inputs | {"phi": inputs["phi"].clip(-1 / 128, 1 / 128)})
    assert check(model, ASCEND_950)["warnings"] == check(chain_model(2, np.float16, width=128))["warnings"] == []


def test_operators_without_a_known_plugin_are_listed(check):
    graph = """g (float[2,2] x) => (float[?,?] y) {
        a = ReduceL2 (x)  b = local.Mystery (a)  c = local.Mystery (b)  d = Add (c, x)  y = DFT (d)
    }"""
    report = check(parse_model(graph))
    assert report["passed"]
    assert report["without_plugin"] == {"DFT": 1, "local::Mystery": 2}


def test_nodes_in_functions_are_checked_with_their_callers_attributes(check):
    model = parse_model(f"""
        g (float16[1,2,4,128] x) => (float16[1,2,128] a, float16[1,2,128] b) {{
            a = local.Block <n = 20> (x, phi, alpha, bias)
            b = local.Block <n = 10> (x, phi, alpha, bias)
        }}
        <domain: "local", opset_import: ["": 18, "{schema.DOMAIN}": 1]>
        Block <n> (x, phi, alpha, bias) => (h_in) {{
            h_in, h_post, h_res = ai.mhc.MhcPreSinkhorn <num_iters: int = @n> (x, phi, alpha, bias)
        }}
    """)
    model.graph.initializer.extend(site().graph.initializer)
    assert problems(check(model)) == [("num_iters", 10)]


def test_external_weights_are_never_read(tmp_path):
    model = chain_model(1, np.float16, width=128)
    model.opset_import[0].version = 20
    table = onnx.TensorProto(name="table", data_type=onnx.TensorProto.FLOAT, dims=[2**18, 2**20], data_location=1)
    table.external_data.add(key="location", value="table.data")
    with (tmp_path / "table.data").open("wb") as file:
        file.truncate(2**40)
    model.graph.initializer.extend([table, numpy_helper.from_array(np.array([0]), "row")])
    model.graph.node.append(onnx.helper.make_node("Gather", ["table", "row"], ["looked_up"]))
    model.graph.output.append(onnx.helper.make_tensor_value_info("looked_up", onnx.TensorProto.FLOAT, [1, 2**20]))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert ascend("check", tmp_path / "model.onnx", "--json").json()["opset"] == 18


def test_names_are_printed_as_text(tmp_path):
    model = site(num_iters=3)
    model.graph.node[0].name = "[bold]层 1\x1b[2J"
    assert "[bold]层 1\\x1b[2J" in ascend("check", saved(model, tmp_path)).out
