"""A small language model with mHC, a cache and experts, written by hand so that faults are easy to plant in it."""

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

WIDTH = 32
EXPERTS = 16
LAYERS = 2

_HEADER = """
<ir_version: 10, opset_import: ["": 18, "ai.mhc": 1]>
g (int64[B,S] input_ids, int64[B,total] attention_mask, int64[B,S] position_ids, {pasts})
  => ({type}[B,S,64] logits, {presents}) {{
    words = Gather (word_table, input_ids)
    places = Gather (place_table, position_ids)
    embedded = Add (words, places)
    one_stream = Unsqueeze (embedded, axis2)
    x0 = Mul (one_stream, stream_scales)

    all = Shape <start = 1> (attention_mask)
    new = Shape <start = 1> (input_ids)
    total = Squeeze (all)
    first = Sub (all, new)
    keys_at = Range (zero, total, one)
    queries_at = Slice (keys_at, first, all)
    query_column = Unsqueeze (queries_at, axis1)
    is_earlier = LessOrEqual (keys_at, query_column)
    is_real = Cast <to = 9> (attention_mask)
    is_real_key = Unsqueeze (is_real, axis1)
    is_seen = And (is_earlier, is_real_key)
    is_decoding = Equal (new, axis1)
    is_fifth = Equal (query_column, five)
"""
_SITE = """
    in{s}, post{s}, flat{s} = ai.mhc.MhcPreSinkhorn <hc_mult = 4, num_iters = 20, hc_eps = 1e-6, norm_eps = 1e-6> (x{s}, phi{s}, alpha{s}, bias{s})
    res{s} = Reshape (flat{s}, square)
    normed{s} = LayerNormalization <epsilon = 1e-5> (in{s}, gain{s})
    {sublayer}
    x{next} = ai.mhc.MhcPost (x{s}, res{s}, out{s}, post{s})
"""  # noqa: E501
_ATTENTION = """
    q{s} = MatMul (normed{s}, wq{s})
    k{s} = MatMul (normed{s}, wk{s})
    v{s} = MatMul (normed{s}, wv{s})
    present_key{s} = Concat <axis = 1> (past_key{s}, k{s})
    present_value{s} = Concat <axis = 1> (past_value{s}, v{s})
    turned{s} = Transpose <perm = [0, 2, 1]> (present_key{s})
    products{s} = MatMul (q{s}, turned{s})
    scaled{s} = Mul (products{s}, attention_scale)
    masked{s} = Where (is_seen, scaled{s}, lowest)
    attention{s} = Softmax (masked{s})
    gathered{s} = MatMul (attention{s}, present_value{s})
    out{s} = MatMul (gathered{s}, wo{s})
"""
_EXPERTS = """
    routing{s} = MatMul (normed{s}, router{s})
    wide{s} = Cast <to = 1> (routing{s})
    scores{s} = Sigmoid (wide{s})
    best{s}, chosen{s} = TopK (scores{s}, axis2)
    ups{s} = Gather (up{s}, chosen{s})
    downs{s} = Gather (down{s}, chosen{s})
    row{s} = Unsqueeze (normed{s}, axes23)
    hidden{s} = MatMul (row{s}, ups{s})
    active{s} = Tanh (hidden{s})
    results{s} = MatMul (active{s}, downs{s})
    narrow{s} = CastLike (best{s}, results{s})
    shares{s} = Unsqueeze (narrow{s}, axes34)
    weighted{s} = Mul (results{s}, shares{s})
    out{s} = ReduceSum <keepdims = 0> (weighted{s}, axes23)
"""
_FOOTER = """
    merged = ReduceMean <keepdims = 0> (x{sites}, axis2)
    final = LayerNormalization (merged, final_gain)
    logits = MatMul (final, head)
}}"""


def weights_for(seed):
    """In float64. Those of the sites stay float32 in a model of any type."""
    rng = np.random.default_rng(seed)

    def matrix(*shape):
        return rng.standard_normal(shape) / shape[-2] ** 0.5

    weights = {
        "word_table": rng.standard_normal((64, WIDTH)),
        "place_table": rng.standard_normal((512, WIDTH)) / 2,
        "stream_scales": rng.uniform(-1.5, 1.5, (4, WIDTH)),
        "attention_scale": np.array(WIDTH**-0.5),
        "lowest": np.array(-1e4),
        "final_gain": rng.uniform(0.5, 1.5, WIDTH),
        "head": matrix(WIDTH, 64),
    }
    for s in range(2 * LAYERS):
        weights[f"phi{s}"] = matrix(4 * WIDTH, 24).T
        weights[f"alpha{s}"] = rng.uniform(0.8, 1.2, 3) * [0.6, 1, 1.4]
        weights[f"bias{s}"] = rng.standard_normal(24)
        weights[f"gain{s}"] = rng.uniform(0.5, 1.5, WIDTH)
        if s % 2:
            weights[f"router{s}"] = matrix(WIDTH, EXPERTS)
            weights[f"up{s}"] = matrix(EXPERTS, WIDTH, 16)
            weights[f"down{s}"] = matrix(EXPERTS, 16, WIDTH)
        else:
            weights |= {f"{name}{s}": matrix(WIDTH, WIDTH) for name in ("wq", "wk", "wv", "wo")}
    return weights


def language_model(dtype, weights, edits=()):
    """`edits` are pairs: a piece of the model's text, and what replaces its first occurrence."""
    type_name = {"float32": "float"}.get(dtype, dtype)
    states = [f"{kind}{s}" for s in range(0, 2 * LAYERS, 2) for kind in ("key", "value")]
    text = _HEADER.format(
        type=type_name,
        pasts=", ".join(f"{type_name}[B,past,{WIDTH}] past_{state}" for state in states),
        presents=", ".join(f"{type_name}[B,total,{WIDTH}] present_{state}" for state in states),
    )
    for s in range(2 * LAYERS):
        text += _SITE.format(s=s, next=s + 1, sublayer=(_EXPERTS if s % 2 else _ATTENTION).format(s=s))
    text += _FOOTER.format(sites=2 * LAYERS)
    for old, new in edits:
        assert old in text, old
        text = text.replace(old, new, 1)
    model = onnx.parser.parse_model(text)

    integers = {"zero": 0, "one": 1, "five": 5, "axis0": [0], "axis1": [1], "axis2": [2], "square": [0, 0, 4, 4]}
    integers |= {"axes23": [2, 3], "axes34": [3, 4]}
    narrow = ml_dtypes.bfloat16 if dtype == "bfloat16" else np.dtype(dtype)
    arrays = {name: np.array(value, np.int64) for name, value in integers.items()}
    for name, array in weights.items():
        arrays[name] = array.astype(np.float32 if name.startswith(("phi", "alpha", "bias")) else narrow)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    return model
