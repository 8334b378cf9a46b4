"""The check of a whole export passes a right graph, and fails each fault that is planted in it."""

import dataclasses
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers

from mhc_exporters.checkpoint.measures import measure_choice, measure_output
from mhc_exporters.checkpoint.source import open_checkpoint
from mhc_exporters.checkpoint.whole.check.checking import check_export
from mhc_exporters.checkpoint.whole.padding import Padding
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from support.whole_models import BOS, edit_weights, export, save_mhc_llama, save_model


@dataclasses.dataclass
class Exported:
    folder: Path
    dtype: str

    def __post_init__(self):
        self.report = export(self.folder, self.folder / "model.onnx", self.dtype, trust=True)

    def check_with(self, fault):
        model = ir.load(self.folder / "model.onnx")
        fault(model)
        ir.save(model, self.folder / "faulty.onnx")
        checkpoint = open_checkpoint(str(self.folder), self.dtype, True)
        return check_export(checkpoint, self.folder / "faulty.onnx", Padding.MASKED)

    def failures_with(self, fault):
        return {check.name: check.value for check in self.check_with(fault) if not check.passed}


@pytest.fixture(scope="module", autouse=True)
def _own_module_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        yield


@pytest.fixture(scope="module")
def with_calls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    save_mhc_llama(folder, experts=16)
    return Exported(folder, "bfloat16")


@pytest.fixture(scope="module")
def with_plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    save_mhc_llama(folder, plain_mhc=True)
    return Exported(folder, "bfloat16")


@pytest.fixture(params=["with_calls", pytest.param("with_plain", marks=pytest.mark.slow)])
def exported(request):
    return request.getfixturevalue(request.param)


def nodes(model, op_type):
    return [node for node in model.graph if node.op_type == op_type]


def change_input(model, node, index, op_type, *constants, **attributes):
    build = Builder(node, Names(model))
    value = node.inputs[index]
    operands = [build.add("Constant", value=ir.tensor(np.asarray(item, value.dtype.numpy()))) for item in constants]
    node.replace_input_with(index, build.add(op_type, value, *operands, **attributes))


def test_a_right_export_passes(exported):
    assert [check.name for check in exported.report.checks if check.passed] == ["embedding", "layer 0", "head"]
    assert sorted(site.op_type for site in exported.report.sites) == ["MhcPost"] * 2 + ["MhcPreSinkhorn"] * 2


@pytest.mark.parametrize("site", [0, 1])
def test_a_transposed_h_res_fails(exported, site):
    failures = exported.failures_with(
        lambda model: change_input(model, nodes(model, "MhcPost")[site], 1, "Transpose", perm=[0, 1, 3, 2])
    )
    assert list(failures) == ["layer 0"]
    assert failures["layer 0"].startswith("h_res into")


@pytest.mark.parametrize(
    ("site", "attribute"),
    [(0, ir.AttrInt64("num_iters", 2)), (1, ir.AttrInt64("num_iters", 2)), (0, ir.AttrFloat32("norm_eps", 1e-3))],
)
def test_a_wrong_attribute_at_one_site_fails(exported, site, attribute):
    failures = exported.failures_with(lambda model: nodes(model, "MhcPreSinkhorn")[site].attributes.add(attribute))
    assert list(failures) == ["layer 0"]
    assert failures["layer 0"].startswith("h_")


def test_a_wrong_epsilon_fails_even_where_the_streams_are_large(with_calls):
    epsilon = ir.AttrFloat32("norm_eps", 1e-3)
    failures = with_calls.failures_with(lambda model: nodes(model, "MhcPreSinkhorn")[1].attributes.add(epsilon))
    assert "on faint streams" in failures["layer 0"]


def test_a_cache_that_forgets_fails(with_calls):
    def forget(model):
        (past,) = (value for value in model.graph.inputs if value.name == "past_key_values.0.value")
        (use,) = (use for use in past.uses() if use.node.op_type == "Concat")
        change_input(model, use.node, use.idx, "Mul", 0)

    failures = with_calls.failures_with(forget)
    assert list(failures) == ["layer 0"]
    assert "in the prefill" not in failures["layer 0"]


def test_near_ties_are_allowed_and_other_choices_are_not(with_calls):
    assert with_calls.report.checks[1].near_ties > 0
    favour_the_first = [0.2] + [0] * 15
    failures = with_calls.failures_with(
        lambda model: change_input(model, nodes(model, "TopK")[0], 0, "Add", favour_the_first)
    )
    assert list(failures) == ["layer 0"]


def test_a_choice_is_judged_by_its_shortfall():
    scores = torch.tensor([[[[0.5, 0.2, 0.199, 0.1]]]]).repeat(1, 4, 1, 1)
    chosen = torch.tensor([[[[1, 0]], [[0, 2]], [[0, 3]], [[0, 0]]]])
    measure = measure_choice(chosen, scores, [scores.bfloat16().float()], torch.bfloat16)
    assert (measure.errors <= measure.tolerances).tolist() == [[True, True, False, False]]


def test_a_massive_channel_does_not_hide_a_layer_that_adds_nothing():
    torch.manual_seed(0)
    layer_input = torch.randn(1, 8, 64)
    layer_input[..., 3] = 20000
    exact = layer_input + torch.randn(1, 8, 64) / 10
    rounded = exact.bfloat16().float()
    for actual, passes in ((rounded, True), (layer_input, False)):
        measure = measure_output("output", actual, exact, [rounded], torch.bfloat16, layer_input)
        assert ((measure.errors <= measure.tolerances) == passes).all()


@pytest.mark.slow
def test_a_float16_overflow_on_bos_fails(tmp_path):
    """The vocabulary is too large for random tokens to meet BOS."""
    save_model(tmp_path, vocab_size=32000)
    edit_weights(tmp_path, lambda weights: weights["model.embed_tokens.weight"][BOS, 3].fill_(4e4))
    exported = Exported(tmp_path, "float16")

    def overflow(model):
        """Doubles and halves the residual, which changes only what is over half of float16's largest number."""
        residual_sum = ir.convenience.create_value_mapping(model.graph)["layer.0.output"].producer()
        change_input(model, residual_sum, 0, "Mul", 2)
        residual_sum.inputs[0].dtype = ir.DataType.FLOAT16
        change_input(model, residual_sum, 0, "Mul", 0.5)

    embedding, layer, _ = exported.check_with(overflow)
    assert embedding.passed
    assert (layer.passed, layer.error) == (False, np.inf)
