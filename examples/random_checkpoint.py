"""Writes a checkpoint with random weights, and the tensor names, types and shards of the released DeepSeek-V4-Flash.

write(folder, small_config())                 # a few MB; transformers loads it
write(folder, released_config(5))             # five full-size layers, 19 GiB
write(folder, released_config(), holes=True)  # all 43 layers; the large weights are zeros that take no disk
"""

import json
import math
from pathlib import Path

import ml_dtypes
import numpy as np

BYTES = {"I64": 8, "F32": 4, "BF16": 2, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1}

_QUANTISED = ("I8", "F8_E4M3", "F8_E8M0")
_FP8_BLOCK = 128
_FP4_BLOCK = 32
_VALUES_AT_ONCE = 2**22
_MOST_VALUES_OUTSIDE_A_HOLE = 2**21


def released_config(layers=43, **overrides):
    """DeepSeek-V4-Flash's sizes, under the keys that its release uses. The rest are transformers' defaults."""
    yarn = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1}
    return {
        "model_type": "deepseek_v4",
        "torch_dtype": "bfloat16",
        "num_hidden_layers": layers,
        "num_hash_layers": 3,
        "compress_ratios": [0 if index < 2 else (4, 128)[index % 2] for index in range(layers)],
        "vocab_size": 129280,
        "hidden_size": 4096,
        "hc_mult": 4,
        "num_attention_heads": 64,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "n_routed_experts": 256,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 2048,
        "rope_scaling": yarn,
        "expert_dtype": "fp4",
        "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [_FP8_BLOCK] * 2},
    } | overrides


def small_config(layers=5, **overrides):
    """Five layers have all four kinds. The widths still hold whole quantisation blocks."""
    sizes = {
        "vocab_size": 384,
        "hidden_size": 256,
        "num_attention_heads": 4,
        "head_dim": 128,
        "q_lora_rank": 128,
        "o_groups": 2,
        "o_lora_rank": 128,
        "index_n_heads": 16,
        "index_topk": 16,
        "sliding_window": 16,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
    }
    return released_config(layers, **sizes | overrides)


def shards(config):
    """For each file, {name: (type, shape)}: the embedding, one layer to a file, then the head."""
    hidden = config["hidden_size"]
    streams = config["hc_mult"]
    table = ("BF16", [config["vocab_size"], hidden])
    head = {
        "head.weight": table,
        "norm.weight": ("BF16", [hidden]),
        "hc_head_fn": ("F32", [streams, streams * hidden]),
        "hc_head_base": ("F32", [streams]),
        "hc_head_scale": ("F32", [1]),
    }
    layers = [_layer(config, index) for index in range(config["num_hidden_layers"])]
    return [{"embed.weight": table}, *layers, head]


def write(folder, config, seed=0, holes=False):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    files = shards(config)
    weight_map = {}
    for number, tensors in enumerate(files, 1):
        path = folder / f"model-{number:05}-of-{len(files):05}.safetensors"
        _write_shard(path, tensors, config, rng, holes)
        weight_map |= dict.fromkeys(tensors, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def _fp8(name, rows, columns):
    blocks = [math.ceil(rows / _FP8_BLOCK), math.ceil(columns / _FP8_BLOCK)]
    return {f"{name}.weight": ("F8_E4M3", [rows, columns]), f"{name}.scale": ("F8_E8M0", blocks)}


def _fp4(name, rows, columns):
    return {f"{name}.weight": ("I8", [rows, columns // 2]), f"{name}.scale": ("F8_E8M0", [rows, columns // _FP4_BLOCK])}


def _compressor(name, ratio, width, hidden):
    rows = 2 * width if ratio == 4 else width
    return {
        f"{name}.ape": ("F32", [ratio, rows]),
        f"{name}.norm.weight": ("BF16", [width]),
        f"{name}.wkv.weight": ("BF16", [rows, hidden]),
        f"{name}.wgate.weight": ("BF16", [rows, hidden]),
    }


def _attention(config, ratio):
    hidden = config["hidden_size"]
    heads = config["num_attention_heads"]
    width = config["head_dim"]
    rank = config["q_lora_rank"]
    grouped = config["o_groups"] * config["o_lora_rank"]
    tensors = {
        "attn.attn_sink": ("F32", [heads]),
        "attn.q_norm.weight": ("BF16", [rank]),
        "attn.kv_norm.weight": ("BF16", [width]),
        **_fp8("attn.wq_a", rank, hidden),
        **_fp8("attn.wq_b", heads * width, rank),
        **_fp8("attn.wkv", width, hidden),
        **_fp8("attn.wo_a", grouped, heads * width // config["o_groups"]),
        **_fp8("attn.wo_b", hidden, grouped),
    }
    if ratio:
        tensors |= _compressor("attn.compressor", ratio, width, hidden)
    if ratio == 4:
        tensors |= _compressor("attn.indexer.compressor", ratio, config["index_head_dim"], hidden)
        tensors |= _fp8("attn.indexer.wq_b", config["index_n_heads"] * config["index_head_dim"], rank)
        tensors["attn.indexer.weights_proj.weight"] = ("BF16", [config["index_n_heads"], hidden])
    return tensors


def _experts(config, is_hashed):
    hidden = config["hidden_size"]
    inner = config["moe_intermediate_size"]
    count = config["n_routed_experts"]
    tensors = {"ffn.gate.weight": ("BF16", [count, hidden])}
    if is_hashed:
        tensors["ffn.gate.tid2eid"] = ("I64", [config["vocab_size"], config["num_experts_per_tok"]])
    else:
        tensors["ffn.gate.bias"] = ("F32", [count])
    routed = _fp4 if config.get("expert_dtype") == "fp4" else _fp8
    for name, shape in {"w1": (inner, hidden), "w2": (hidden, inner), "w3": (inner, hidden)}.items():
        tensors |= _fp8(f"ffn.shared_experts.{name}", *shape)
        for expert in range(count):
            tensors |= routed(f"ffn.experts.{expert}.{name}", *shape)
    return tensors


def _layer(config, index):
    hidden = config["hidden_size"]
    streams = config["hc_mult"]
    gates = streams * (streams + 2)
    tensors = _attention(config, config["compress_ratios"][index]) | _experts(config, index < config["num_hash_layers"])
    for site in ("attn", "ffn"):
        tensors[f"{site}_norm.weight"] = ("BF16", [hidden])
        tensors[f"hc_{site}_fn"] = ("F32", [gates, streams * hidden])
        tensors[f"hc_{site}_base"] = ("F32", [gates])
        tensors[f"hc_{site}_scale"] = ("F32", [3])
    return {f"layers.{index}.{name}": tensor for name, tensor in tensors.items()}


def _write_shard(path, tensors, config, rng, holes):
    header = {}
    end = 0
    for name, (kind, shape) in sorted(tensors.items(), key=lambda item: -BYTES[item[1][0]]):
        start = end
        end += math.prod(shape) * BYTES[kind]
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, entry in header.items():
            count = math.prod(entry["shape"])
            if holes and (entry["dtype"] in _QUANTISED or count > _MOST_VALUES_OUTSIDE_A_HOLE):
                continue
            file.seek(8 + len(text) + entry["data_offsets"][0])
            for done in range(0, count, _VALUES_AT_ONCE):
                file.write(_values(rng, config, name, min(_VALUES_AT_ONCE, count - done), tensors).tobytes())
        file.truncate(8 + len(text) + end)


def _values(rng, config, name, count, tensors):
    """`count` values, sized so that every sublayer's output is of order 1."""
    kind, shape = tensors[name]
    if kind == "I64":  # each token's experts differ
        experts = config["n_routed_experts"]
        return (rng.integers(experts, size=(count // shape[1], 1)) + np.arange(shape[1])) % experts
    if kind == "I8":
        return rng.integers(256, size=count, dtype=np.uint8)
    if kind == "F8_E8M0":
        code_kind, (_, columns) = tensors[name.removesuffix("scale") + "weight"]
        norm = 2.9 * math.sqrt(2 * columns) if code_kind == "I8" else 64 * math.sqrt(columns)  # of a row of codes
        return (127 - round(math.log2(norm)) + rng.integers(-1, 2, count)).astype(np.uint8)
    values = rng.standard_normal(count, np.float32)
    if kind == "F8_E4M3":
        return (values * 64).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    if name.endswith(("norm.weight", "_scale")):
        values = 1 + 0.2 * values
    elif len(shape) == 2 and not name.endswith(("embed.weight", "ape")):
        values *= shape[1] ** -0.5
    return values.astype(ml_dtypes.bfloat16 if kind == "BF16" else np.float32)
