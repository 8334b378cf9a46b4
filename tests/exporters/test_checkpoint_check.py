"""The export's check must fail for each fault that is planted in a correct bfloat16 export of the released layout."""

import shutil
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
import torch

import random_checkpoint
from mhc_exporters.checkpoint.layerwise.check.checking import check_layers
from mhc_exporters.checkpoint.layerwise.exporting import outline_of
from mhc_exporters.checkpoint.layerwise.weights import Weights
from mhc_exporters.checkpoint.source import open_checkpoint
from mhc_graph_ops.io import stored
from mhc_onnx import Decoder, Session
from support.checkpoints import edit_tensors, export, exported, load_dequantised
from support.cli import mhc_onnx_command
from support.tiny_models import build_causal_lm
from support.torch_cases import op_counts

CONFIG = random_checkpoint.small_config(2, compress_ratios=[128, 4], num_hash_layers=1)
INPUT_IDS = np.random.default_rng(0).integers(CONFIG["vocab_size"], size=(4, 40))


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    checkpoint = random_checkpoint.write(folder / "checkpoint", CONFIG)
    report = exported(checkpoint, folder / "model.onnx")
    return SimpleNamespace(checkpoint=checkpoint, path=folder / "model.onnx", report=report)


def logits_of(path):
    decoder = Decoder(Session(path), batch_size=len(INPUT_IDS))
    return np.concatenate([decoder.step(ids) for ids in np.split(INPUT_IDS, [36, 38, 39], 1)], 1)


def test_a_correct_export_passes_although_tokens_change_expert(released):
    assert [check["passed"] for check in released.report["checks"]] == [True] * 4
    assert released.report["checks"][2]["near_ties"] > 0
    assert op_counts(released.path)["QMoE"] == 2


@pytest.mark.parametrize("command", [None, "lower"])
@torch.no_grad()
def test_it_is_as_close_to_float32_as_eager_bfloat16(released, tmp_path, command):
    path = released.path
    if command:
        path = tmp_path / "lowered.onnx"
        assert mhc_onnx_command(command, released.path, path).status == 0
    exact, eager = (
        load_dequantised(released.checkpoint, dtype)(torch.from_numpy(INPUT_IDS)).logits.float().numpy()
        for dtype in (torch.float32, torch.bfloat16)
    )
    ours = logits_of(path)
    assert ours.dtype.name == "bfloat16"
    assert np.abs(ours.astype(np.float32) - exact).mean() <= 2 * np.abs(eager - exact).mean()


def test_it_passes_ascend_prepare(released, tmp_path):
    arguments = ("ascend", "prepare", released.path, tmp_path / "atc.onnx", "--soc", "Ascend910B4", "--json")
    result = mhc_onnx_command(*arguments)
    assert result.status == 0, result.err + result.out
    assert result.json()["without_plugin"] == {}


def nodes(model, op_type, layer=""):
    return [node for node in model.graph if node.op_type == op_type and f"layers.{layer}" in node.name]


def insert_before_input(node, index, op_type, *more, **attributes):
    new = ir.node(op_type, [node.inputs[index], *more], attributes, name="fault")
    new.outputs[0].name = "faulty"
    node.graph.insert_before(node, new)
    node.replace_input_with(index, new.outputs[0])


def set_weight(value, array):
    value.const_value = ir.tensor(np.asarray(array, value.dtype.numpy()), name=value.name)


def weight(model, name):
    (value,) = (value for key, value in model.graph.initializers.items() if key.endswith(name))
    return value


def transposed_h_res(site):
    return lambda model: insert_before_input(nodes(model, "MhcPost")[site], 1, "Transpose", perm=[0, 1, 3, 2])


def attribute(site, name, value):
    return lambda model: nodes(model, "MhcPreSinkhorn")[site].attributes.add(
        ir.convenience.convert_attribute(name, value)
    )


def norm_epsilon(scope, number):
    def plant(model):
        additions = [node for node in model.graph if node.op_type == "Add" and node.name.startswith(scope)]
        norms = [node for node in additions if getattr(node.inputs[0].producer(), "op_type", "") == "ReduceMean"]
        epsilon = ir.val("epsilon", const_value=ir.tensor(np.float32(1e-3)))
        model.graph.register_initializer(epsilon)
        norms[number].replace_input_with(1, epsilon)

    return plant


def forgotten(state):
    def plant(model):
        index, kept = next(
            (i, value) for i, value in enumerate(model.graph.outputs) if value.name == f"present.{state}"
        )
        zeros = ir.node("Sub", [kept, kept], outputs=[ir.val(kept.name, kept.dtype, kept.shape)], name="fault")
        kept.name = "kept"
        model.graph.append(zeros)
        model.graph.outputs[index] = zeros.outputs[0]

    return plant


def changed_weight(name, change):
    return lambda model: set_weight(weight(model, name), change(weight(model, name).const_value.numpy()))


def other_angles(model):
    """Of the compressed entries only, which the first tokens of a text do not see."""
    cosines = nodes(model, "Cos", 0)
    insert_before_input(cosines[-1], 0, "Sin")


def two_experts_swapped(model):
    down = nodes(model, "QMoE", 0)[0].inputs[5]
    set_weight(down, down.const_value.numpy()[[1, 0, *range(2, CONFIG["n_routed_experts"])]])


def all_logits_kept(model):
    (negation,) = (node for node in model.graph if node.name == "keep_last/Neg")
    insert_before_input(negation, 0, "Sub", negation.inputs[0])


FAULTS = {
    "h_res transposed at the first site": (transposed_h_res(0), "layer 0", "h_res (attention"),
    "h_res transposed at the last site": (transposed_h_res(3), "layer 1", "h_res (MLP"),
    "2 iterations": (attribute(2, "num_iters", 2), "layer 1", "h_res (attention"),
    "a site's norm_eps": (attribute(3, "norm_eps", 1e-3), "layer 1", "h_post (MLP"),
    "a site's hc_eps": (attribute(1, "hc_eps", 1e-3), "layer 0", "h_res (MLP"),
    "the attention norm's epsilon": (norm_epsilon("model.layers.0", 0), "layer 0", "h_out (attention"),
    "the key norm's epsilon": (norm_epsilon("model.layers.0", 3), "layer 0", "h_out (attention"),
    "the MLP norm's epsilon": (norm_epsilon("model.layers.0", -1), "layer 0", "h_out (MLP"),
    "the last norm's epsilon": (norm_epsilon("head", -1), "head", "the logits"),
    "a window that forgets": (forgotten("0.key"), "layer 0", "h_out (attention"),
    "a compressor that forgets": (forgotten("0.compressor_tail"), "layer 0", "h_out (attention"),
    "compressed entries rotated wrongly": (other_angles, "layer 0", "h_out (attention"),
    "an indexer that forgets": (forgotten("1.indexer_key"), "layer 1", "a top-k choice (attention"),
    "an indexer that picks the worst": (
        changed_weight("weights_proj.weight", np.negative),
        "layer 1",
        "a top-k choice (attention",
    ),
    "a router without its bias": (changed_weight("correction_bias", np.zeros_like), "layer 1", "a top-k choice (MLP"),
    "another hash table": (changed_weight("tid2eid", lambda table: table[::-1]), "layer 0", "h_out (MLP"),
    "two experts swapped": (two_experts_swapped, "layer 0", "h_out (MLP"),
    "embeddings shifted": (changed_weight("embed_tokens.weight", lambda w: np.roll(w, 1, 0)), "embedding", "the"),
    "logits_to_keep ignored": (all_logits_kept, "head", "the last logits"),
}


@pytest.mark.parametrize(("plant", "part", "value"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_found_and_named(released, tmp_path, plant, part, value):
    model = ir.load(released.path)
    plant(model)
    ir.save(model, tmp_path / "faulty.onnx")
    checkpoint = open_checkpoint(str(released.checkpoint), None, False)
    outline = outline_of(checkpoint)
    *earlier, last = check_layers(tmp_path / "faulty.onnx", outline, Weights(checkpoint.shards, outline))
    assert all(check.passed for check in earlier)
    assert (last.passed, last.name, last.value[: len(value)]) == (False, part, value)


def test_a_fault_in_the_dequantiser_fails_the_export_which_is_kept_aside(released, tmp_path, monkeypatch):
    path = shutil.copy(released.path, tmp_path / "model.onnx")
    scale = stored.StoredTensor._scale
    monkeypatch.setattr(stored.StoredTensor, "_scale", lambda self, values, scales: scale(self, values, scales[::-1]))
    result = export(released.checkpoint, path)
    assert (result.status, "FAILED" in result.out, "model.failed.onnx" in result.err) == (1, True, True)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.failed.onnx", "model.onnx"]
    assert path.read_bytes() == released.path.read_bytes()
    assert mhc_onnx_command("compare", path, tmp_path / "model.failed.onnx").status == 1


def test_sharp_gates_and_a_massive_channel_pass(released, tmp_path):
    def sharpen(tensors):
        tensors["embed.weight"][0, 3] = 4e4
        for name, tensor in tensors.items():
            if name.endswith(("attn_base", "ffn_base", "attn_fn", "ffn_fn", "attn.kv_norm.weight")):
                tensor *= 6

    checkpoint = shutil.copytree(released.checkpoint, tmp_path / "checkpoint")
    edit_tensors(checkpoint, sharpen)
    assert all(check["passed"] for check in exported(checkpoint, tmp_path / "model.onnx")["checks"])


@torch.no_grad()
def test_float16_passes_until_it_overflows_on_bos(tmp_path):
    model = build_causal_lm("deepseek_v4", vocab_size=32000)
    model.save_pretrained(tmp_path / "checkpoint")
    exported(tmp_path / "checkpoint", tmp_path / "model.onnx", "--dtype", "float16")
    model.model.embed_tokens.weight[model.config.bos_token_id, 3] = 6e4
    model.save_pretrained(tmp_path / "checkpoint")
    result = export(tmp_path / "checkpoint", tmp_path / "model.onnx", "--dtype", "float16", "--json")
    assert (result.status, result.json()["checks"][-1]["name"]) == (1, "layer 0")
    logits = Decoder(Session(tmp_path / "model.failed.onnx")).step([[model.config.bos_token_id, 5]])
    assert np.isnan(logits).any()
