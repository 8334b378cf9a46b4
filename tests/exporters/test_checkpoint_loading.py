"""What mhc-onnx export accepts and refuses, on small checkpoints in DeepSeek's released layout."""

import json
import math
import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

import random_checkpoint
from mhc_exporters.checkpoint.layerwise import exporting
from mhc_exporters.checkpoint.layerwise.check import checking
from mhc_exporters.checkpoint.layerwise.exporting import outline_of
from mhc_exporters.checkpoint.layerwise.weights import Weights
from mhc_exporters.checkpoint.source import open_checkpoint
from mhc_graph_ops.io import resumable, streaming
from mhc_graph_ops.io.resumable import partial_output
from mhc_onnx import Decoder, Session
from support.checkpoints import configure, edit_tensors, export, exported, load_dequantised
from support.tiny_models import REAL_MIX, build_causal_lm, build_hf
from support.torch_cases import assert_near, op_counts

# One kind of layer, so that one trace serves nearly every test.
SIZES = {"compress_ratios": [0, 0, 0], "num_hash_layers": 0, "hidden_size": 128}
CONFIG = random_checkpoint.small_config(3, **SIZES)
INPUT_IDS = np.random.default_rng(0).integers(CONFIG["vocab_size"], size=(1, 24))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return random_checkpoint.write(tmp_path_factory.mktemp("original"), CONFIG)


@pytest.fixture
def checkpoint(original, tmp_path):
    return shutil.copytree(original, tmp_path / "checkpoint")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def shard(folder, number):
    return folder / f"model-{number:05}-of-00005.safetensors"


def assert_refused(folder, *phrases, options=()):
    path = folder.parent / "model.onnx"
    path.write_bytes(b"earlier")
    before = set(folder.parent.iterdir())
    result = export(folder, path, *options)
    assert result.status == 2, result.err
    message = result.err.splitlines()[-1]
    assert message.startswith("mhc-onnx: error:")
    assert all(phrase in message for phrase in phrases), message
    assert path.read_bytes() == b"earlier"
    assert set(folder.parent.iterdir()) == before


@torch.no_grad()
def assert_gives_logits_of(model, path):
    expected = model(torch.from_numpy(INPUT_IDS), use_cache=False, return_dict=True).logits
    assert_near(Decoder(Session(path)).step(INPUT_IDS), expected, 2e-5)


def test_the_layout_has_the_released_count_of_tensors_and_bytes():
    files = random_checkpoint.shards(random_checkpoint.released_config())
    sizes = [math.prod(shape) * random_checkpoint.BYTES[kind] for file in files for kind, shape in file.values()]
    assert (len(sizes), sum(sizes)) == (67_612, 156_015_698_140)


@pytest.mark.parametrize("expert_dtype", ["fp4", "fp8"])
def test_the_released_layout_gives_the_logits_of_transformers(tmp_path, path, expert_dtype):
    checkpoint = random_checkpoint.write(tmp_path / "checkpoint", CONFIG | {"expert_dtype": expert_dtype})
    result = export(checkpoint, path, "--dtype", "float32")
    assert result.status == 0, result.err
    assert all(phase in result.err for phase in ("Writing weights", "Checking against transformers"))
    assert op_counts(path)["QMoE"] == (3 if expert_dtype == "fp4" else 0)
    assert_gives_logits_of(load_dequantised(checkpoint), path)


@pytest.mark.slow
@pytest.mark.parametrize("original_format", [True, False])
def test_a_checkpoint_that_transformers_saved_does_too(checkpoint, tmp_path, path, original_format):
    model = load_dequantised(checkpoint)
    model.save_pretrained(tmp_path / "saved", save_original_format=original_format, max_shard_size="1MB")
    exported(tmp_path / "saved", path)
    assert_gives_logits_of(model, path)


def test_links_into_a_cache_and_return_dict_false_change_nothing(original, checkpoint, tmp_path, path):
    for file in checkpoint.glob("*.safetensors"):
        file.unlink()
        file.symlink_to(original / file.name)
    configure(checkpoint, return_dict=False, _attn_implementation="./absent", attn_implementation="./absent")
    exported(checkpoint, path, "--dtype", "float32")
    assert_gives_logits_of(load_dequantised(original), path)


def test_a_partial_last_block_has_a_scale_of_its_own(checkpoint, tmp_path, path):
    """Blocks of 96 leave a last one of 32. Spreading the scales evenly, as transformers does, would be wrong."""
    model = load_dequantised(checkpoint)
    rng = torch.Generator().manual_seed(0)
    meant = {}

    def requantise(tensors):
        for name in [name for name, tensor in tensors.items() if tensor.dtype == torch.float8_e4m3fn]:
            rows, columns = tensors[name].shape
            scales = (torch.rand(math.ceil(rows / 96), math.ceil(columns / 96), generator=rng) + 0.2) / 800
            tensors[name.replace("weight", "scale")] = scales
            spread = scales[torch.arange(rows) // 96][:, torch.arange(columns) // 96]
            meant[name] = tensors[name].float() * spread

    model.save_pretrained(tmp_path / "plain")
    edit_tensors(checkpoint, requantise)
    configure(checkpoint, quantization_config={"quant_method": "fp8", "weight_block_size": [96, 96]})
    edit_tensors(
        tmp_path / "plain",
        lambda tensors: tensors.update(
            {key: meant[key.removeprefix("model.")] for key in tensors if key.removeprefix("model.") in meant}
        ),
    )
    assert len(meant) == 24
    exported(checkpoint, path, "--dtype", "float32")
    assert_gives_logits_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), path)


@pytest.mark.slow
def test_a_swiglu_limit_of_zero_is_no_limit(checkpoint, path):
    edit_tensors(checkpoint, lambda tensors: tensors["layers.0.ffn_norm.weight"].mul_(20))
    configure(checkpoint, swiglu_limit=1e30)
    unlimited = load_dequantised(checkpoint)
    configure(checkpoint, swiglu_limit=0.0)
    exported(checkpoint, path, "--dtype", "float32")
    assert_gives_logits_of(unlimited, path)


@pytest.mark.slow
def test_another_activation_and_a_tied_head(tmp_path, path):
    model = build_causal_lm("deepseek_v4", hidden_act="gelu", tie_word_embeddings=True, vocab_size=384)
    model.save_pretrained(tmp_path / "checkpoint")
    exported(tmp_path / "checkpoint", path)
    assert_gives_logits_of(model, path)


@pytest.mark.slow
def test_a_large_head_is_written_in_stretches(tmp_path, path):
    checkpoint = random_checkpoint.write(tmp_path / "checkpoint", CONFIG | {"vocab_size": 20_000})
    exported(checkpoint, path, "--dtype", "float32")
    heads = [list(weight.dims) for weight in onnx.load(path).graph.initializer if "lm_head" in weight.name]
    assert heads == [[128, 8192], [128, 8192], [128, 3616]]
    assert_gives_logits_of(load_dequantised(checkpoint), path)


def test_lowering_num_hidden_layers_is_the_only_edit_needed(checkpoint, path):
    edit_tensors(checkpoint, lambda tensors: tensors.update({"mtp.0.e_proj.weight": torch.ones(2, 2)}))
    configure(checkpoint, num_hidden_layers=2)
    report = exported(checkpoint, path, "--dtype", "float32")
    assert report["unused"] == {"layers beyond num_hidden_layers": 45, "multi-token prediction": 1}
    assert_gives_logits_of(load_dequantised(checkpoint), path)


@torch.no_grad()
def test_parts_read_only_their_own_shards_and_make_up_the_whole(original, tmp_path):
    text = {"input_ids": INPUT_IDS, "attention_mask": np.ones_like(INPUT_IDS), "position_ids": np.arange(24)[None]}
    streams = {}
    for index, (layers, shards) in enumerate({":1": [1, 2], "1:2": [3], "2:": [4, 5]}.items()):
        part = shutil.copytree(original, tmp_path / f"checkpoint{index}")
        for number in set(range(1, 6)) - set(shards):
            shard(part, number).unlink()
        exported(part, tmp_path / "part.onnx", "--dtype", "float32", "--layers", layers)
        cache = {f"past_key_values.{index}.key": np.zeros((1, 1, 15, 128), np.float32)}
        name = "logits" if layers == "2:" else "output_streams"
        streams = {"input_streams": Session(tmp_path / "part.onnx").run([name], text | cache | streams)[0]}
    assert_near(streams["input_streams"], load_dequantised(original)(torch.from_numpy(INPUT_IDS)).logits, 2e-5)


@pytest.mark.parametrize("layers", ["2:2", "2:1", "0:4", "3:"])
def test_layers_that_do_not_exist(checkpoint, layers):
    assert_refused(checkpoint, "no layers", "0:3", options=["--layers", layers])


@pytest.mark.parametrize("name", list(REAL_MIX))
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_get_the_types_that_transformers_loads_them_in(tmp_path, name, dtype):
    model = build_causal_lm(name, dtype=getattr(torch, dtype), **REAL_MIX[name])
    model.save_pretrained(tmp_path)
    outline = outline_of(open_checkpoint(str(tmp_path), None, False))
    ours = {key: weight.dtype for module in outline.modules for key, weight in outline.weights_of(module).items()}
    # For float16, transformers keeps the compressors' matrices in float32 but then feeds them float16, and fails.
    compared = [key for key in ours if dtype == "bfloat16" or not (".compressor." in key and "_proj" in key)]
    assert {key: ours[key] for key in compared} == {key: model.state_dict()[key].dtype for key in compared}


@pytest.mark.parametrize(
    ("settings", "phrases"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, ["gptq", "unquantised"]),
        ({"quantization_config": None}, ["scales", "no quantization_config"]),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 32]}}, ["32 by 32", "wq_a"]),
        ({"quantization_config": {"model_quant_type": "W8A8_DYNAMIC"}}, ["msModelSlim"]),
        ({"expert_dtype": "fp8"}, ["INT8", "expert_dtype"]),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, ["dynamic RoPE"]),
        ({"n_routed_experts": 2**30}, ["lacks", "a part of", "experts"]),
        ({"n_routed_experts": 7}, ["experts.7.", "no use for"]),
        ({"model_type": "unheard_of"}, ["unheard_of"]),
        ({"model_type": "deepseek_v41"}, ["deepseek_v41", "cannot be read"]),
        ({"hidden_size": 64}, ["embed.weight", "[384,64]"]),
        ({"num_experts_per_tok": 9}, ["Layer 0 cannot run", "config.json"]),
        ({"num_hidden_layers": 4}, ["not valid", "len(layer_types)"]),
        ({"hc_sinkhorn_iters": 5000}, ["num_iters"]),
        ({"transformers_weights": "adapter_model.bin"}, ["adapter_model.bin", "safetensors"]),
        ({"num_hidden_layers": 4, "compress_ratios": [0] * 4}, ["lacks", "layers.3", "random"]),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_is_refused_by_name(checkpoint, settings, phrases):
    configure(checkpoint, **settings)
    assert_refused(checkpoint, *phrases)


@pytest.mark.parametrize(
    ("name", "tensor", "phrase"),
    [
        ("layers.1.attn.wo_b.scale", None, "not its scales"),
        ("layers.1.ffn.experts.3.w2.scale", None, "not its scales"),
        ("layers.1.ffn.experts.3.w2.scale", torch.ones(128, 2), "1 by 32"),
        ("layers.1.attn.wo_b.weight", torch.ones(128, 256), "not quantised"),
        ("layers.1.attn.wo_b.input_scale", torch.ones(1), "no use for"),
        ("layers.1.attn.lora_A.weight", torch.ones(2, 2), "no use for"),
        ("engram.weight", torch.ones(2, 2), "no use for"),
        ("model.layers.1.self_attn.sinks", torch.ones(4), "twice"),
        ("layers.1.attn.attn_sink", torch.ones(4, dtype=torch.int32), "floats"),
    ],
)
def test_a_tensor_is_refused_by_name(checkpoint, name, tensor, phrase):
    edit_tensors(checkpoint, lambda tensors: tensors.pop(name) if tensor is None else tensors.update({name: tensor}))
    assert_refused(checkpoint, name.removesuffix(".scale"), phrase)


def test_a_tensor_that_the_index_leaves_out_is_refused(checkpoint):
    tensors = {name: tensor.clone() for name, tensor in load_file(shard(checkpoint, 2)).items()}
    save_file(tensors | {"layers.0.attn.lora_A": torch.ones(2)}, shard(checkpoint, 2))
    assert_refused(checkpoint, "lora_A", "does not list")


def test_a_tied_head_is_the_models_own_embedding(checkpoint):
    def tie(tensors):
        tensors["mtp.0.embed.weight"] = tensors.pop("head.weight")

    edit_tensors(checkpoint, tie)
    configure(checkpoint, tie_word_embeddings=True)
    opened = open_checkpoint(str(checkpoint), None, False)
    for layers in (None, (2, 3)):
        assert Weights(opened.shards, outline_of(opened, layers)).names("lm_head.weight") == ["embed.weight"]


def test_what_is_no_checkpoint(checkpoint, tmp_path):
    assert_refused(tmp_path / "absent", "no folder")
    assert_refused(checkpoint / "config.json", "is a file")
    shard(checkpoint, 4).unlink()
    assert_refused(checkpoint, "lacks the file model-00004")
    shard(checkpoint, 3).write_bytes(shard(checkpoint, 3).read_bytes()[:-9])
    assert_refused(checkpoint, "model-00003", "cut off")
    shard(checkpoint, 1).write_bytes(b"version https://git-lfs.github.com/spec/v1")
    assert_refused(checkpoint, "model-00001", "LFS")
    (checkpoint / "quant_model_description.json").write_text("{}")
    assert_refused(checkpoint, "msModelSlim")
    (checkpoint / "config.json").unlink()
    assert_refused(checkpoint, "config.json")


def test_a_file_of_the_checkpoint_is_not_overwritten(checkpoint):
    for file in (shard(checkpoint, 2), checkpoint / "config.json", checkpoint / "model.safetensors"):
        result = export(checkpoint, file)
        cause = "part of the checkpoint" if file.suffix == ".safetensors" else "would overwrite the input"
        assert (result.status, cause in result.err) == (2, True)


def test_models_without_a_head_or_with_other_layers_are_refused_by_name(tmp_path):
    build_hf("glm5_next").save_pretrained(tmp_path / "headless")
    assert_refused(tmp_path / "headless", "glm5_next_text is not a causal language model")
    build_causal_lm("hy_v4").save_pretrained(tmp_path / "hy")
    assert_refused(tmp_path / "hy", "hy_v4's", "layers cannot be exported")
    assert_refused(tmp_path / "hy", "in parts", options=["--layers", "0:1"])


@pytest.mark.parametrize("through_index", [False, True])
def test_pickles_are_never_opened(checkpoint, monkeypatch, through_index):
    weights = load_file(shard(checkpoint, 1))
    torch.save(weights, checkpoint / "pytorch_model.bin")
    index = checkpoint / "model.safetensors.index.json"
    index.unlink()
    if through_index:
        index.write_text(json.dumps({"metadata": {}, "weight_map": dict.fromkeys(weights, "pytorch_model.bin")}))
    monkeypatch.setattr(torch, "load", lambda *args, **kwargs: pytest.fail("unpickled"))
    assert_refused(checkpoint, "pytorch_model.bin", "safetensors")


def with_a_new_argument(monkeypatch):
    select = modeling.select_topk_indices
    monkeypatch.setattr(modeling, "select_topk_indices", lambda scores, budget, floor=0: select(scores, budget))


def with_other_attention(monkeypatch):
    attend = modeling.eager_attention_forward
    monkeypatch.setattr(
        modeling, "eager_attention_forward", lambda *args, **kwargs: attend(*args, **kwargs | {"scaling": 1})
    )


def without_its_renaming(monkeypatch):
    monkeypatch.delattr("transformers.core_model_loading.rename_source_key")


def with_a_renamed_function(monkeypatch):
    monkeypatch.setattr(modeling.DeepseekV4Compressor, "forward", lambda *args, **kwargs: modeling.compress_states())


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (with_a_new_argument, "new argument, floor"),
        (without_its_renaming, "rename_source_key"),
        (with_other_attention, "other results"),
        (with_a_renamed_function, "compress_states"),
    ],
)
def test_a_changed_internal_of_transformers_is_one_error(checkpoint, monkeypatch, change, phrase):
    change(monkeypatch)
    assert_refused(checkpoint, "has changed an internal", phrase, "install transformers", options=["--no-check"])


def test_too_little_disk_is_refused_at_the_start(checkpoint, monkeypatch):
    usage = shutil.disk_usage(checkpoint)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=10**6))
    monkeypatch.setattr(exporting, "assemble", lambda *_: pytest.fail("started"))
    assert_refused(checkpoint, "GiB of disk", options=["--dtype", "float32"])


def interrupted(checkpoint, path, owner, method, is_the_moment):
    """Exports until `method` is called at the given moment. Also returns the arguments of the calls before."""
    calls = []
    function = getattr(owner, method)

    def watched(*args):
        if is_the_moment(*args):
            raise KeyboardInterrupt
        calls.append(args)
        return function(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, watched)
        return export(checkpoint, path, "--dtype", "float32", "--verbose"), calls


def test_an_interrupted_export_resumes_and_the_earlier_output_stays_whole(checkpoint, tmp_path, path, monkeypatch):
    monkeypatch.setattr(resumable, "_MAX_EMBEDDED_BYTES", 0)
    exported(checkpoint, path, "--dtype", "float32", "--layers", ":1")
    earlier = {file: file.read_bytes() for file in tmp_path.glob("model.onnx*")}
    assert len(earlier) == 2

    writing = (checkpoint, path, streaming.StreamedTensor, "tofile")
    assert interrupted(*writing, lambda tensor, _: "layers.1.mlp.experts" in tensor.name)[0].status == 130
    result, written = interrupted(*writing, lambda tensor, _: "lm_head" in tensor.name)
    assert "resuming after 2 of 5" in result.err
    assert "layers.1" in written[0][0].name
    assert interrupted(checkpoint, path, checking._Checker, "layer", lambda _, index: index == 2)[0].status == 130
    assert {file: file.read_bytes() for file in earlier} == earlier

    result, checked = interrupted(checkpoint, path, checking._Checker, "layer", lambda *_: False)
    assert (result.status, [index for _, index in checked], result.out.count(" ok")) == (0, [2], 5)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["checkpoint", "model.onnx", "model.onnx.1.data"]
    assert_gives_logits_of(load_dequantised(checkpoint), path)


def test_the_check_keeps_nothing_of_earlier_layers_but_the_streams(checkpoint, path):
    left = []

    def note(checker, _index):
        left.append([list(run.flow) for run in checker._runs])

    assert interrupted(checkpoint, path, checking._Checker, "layer", note)[0].status == 0
    assert left == [[[], []]] * 3


def test_an_export_starts_again_if_the_checkpoint_has_changed(checkpoint, path):
    interrupted(checkpoint, path, streaming.StreamedTensor, "tofile", lambda tensor, _: "lm_head" in tensor.name)
    random_checkpoint.write(checkpoint, CONFIG, seed=1)
    assert "resuming" not in export(checkpoint, path, "--dtype", "float32", "--no-check").err
    assert_gives_logits_of(load_dequantised(checkpoint), path)


def test_the_unfinished_folder_is_never_shared_or_taken_over(checkpoint, tmp_path, path):
    with partial_output(path):
        assert_refused(checkpoint, "Another process")
    (tmp_path / "model.onnx.partial").mkdir()
    (tmp_path / "model.onnx.partial" / "mine").touch()
    assert_refused(checkpoint, "in the way")
    assert (tmp_path / "model.onnx.partial" / "mine").exists()


def test_holes_stay_holes(tmp_path, path, monkeypatch):
    monkeypatch.setattr(resumable, "_MAX_EMBEDDED_BYTES", 0)
    exported(random_checkpoint.write(tmp_path / "checkpoint", CONFIG, holes=True), path, "--dtype", "float32")
    data = (tmp_path / "model.onnx.data").stat()
    assert data.st_blocks * 512 < data.st_size / 2
