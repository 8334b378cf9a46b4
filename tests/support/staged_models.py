"""A small language model with everything that can cross a cut, and its logits in float64. Imports no torch."""

import numpy as np
import onnx
from onnx import numpy_helper

from mhc_graph_ops.ops import schema
from support.operators import WEIGHTS, expected_outputs, parse_model, random_inputs

VOCABULARY = 96
WIDTH = 32
STREAMS = 4
LAYERS = 4

# The mask is sized by layer 0's cache and by the embedded tokens. The embedding is also the head.
_START = """
    zero = Constant <value = int64 {0}> ()
    one = Constant <value = int64 {1}> ()
    axis0 = Constant <value = int64[1] {0}> ()
    axis1 = Constant <value = int64[1] {1}> ()
    axis2 = Constant <value = int64[1] {2}> ()
    copies = Constant <value = int64[4] {1, 1, 4, 1}> ()
    square = Constant <value = int64[4] {0, 0, 4, 4}> ()
    far = Constant <value = int64[1] {1000000}> ()
    open = Constant <value = float {0}> ()
    shut = Constant <value = float {-10000}> ()
    embedded = Gather (embedding, input_ids)
    single = Unsqueeze (embedded, axis2)
    y0 = Expand (single, copies)
    cache_shape = Shape ("past_key_values.0.key")
    embedded_shape = Shape (embedded)
    past = Gather (cache_shape, one)
    new = Gather (embedded_shape, one)
    total = Add (past, new)
    key_places = Range (zero, total, one)
    query_places = Range (past, total, one)
    query_column = Unsqueeze (query_places, axis1)
    causal = LessOrEqual (key_places, query_column)
    real = Cast <to = 9> (attention_mask)
    real_row = Unsqueeze (real, axis1)
    visible = And (causal, real_row)
    wide_mask = Where (visible, open, shut)
    mask = Cast <to = CODE> (wide_mask)
    places = Cast <to = 1> (position_ids)
    place_column = Unsqueeze (places, axis2)
    wide_wave = Sin (place_column)
    wave = Cast <to = CODE> (wide_wave)
    any_tokens = Greater (new, zero)
"""
_LAYER = """
    h#, post#, flat# = ai.mhc.MhcPreSinkhorn (y#, phi#, alpha#, bias#)
    res# = Reshape (flat#, square)
    query# = Add (h#, wave)
    "present.#.key" = Concat <axis = 1> ("past_key_values.#.key", query#)
    keys# = Transpose <perm = [0, 2, 1]> ("present.#.key")
    scores# = MatMul (query#, keys#)
    masked# = Add (scores#, mask)
    shares# = Softmax <axis = -1> (masked#)
    context# = MatMul (shares#, "present.#.key")
    SUBLAYER
    yNEXT = ai.mhc.MhcPost (y#, res#, out#, post#)
"""
# Layer 1 chooses indices that layer 3 uses again. Layer 2 reads its weight, and layer 0's result, inside a branch.
_SUBLAYERS = [
    "out0 = local.dense (context0, w0)",
    """dense1 = local.dense (context1, w1)
       chosen = ArgMax <axis = -1> (post1)
       picked1 = GatherElements <axis = -1> (dense1, chosen)
       out1 = Add (dense1, picked1)""",
    """out2 = If (any_tokens) <
           then_branch = some () => (TYPE[batch, sequence, 32] sum) {
               dense2 = MatMul (context2, w2)
               sum = Add (dense2, out0)
           },
           else_branch = none () => (TYPE[batch, sequence, 32] same) { same = Identity (context2) }>""",
    """dense3 = local.dense (context3, w3)
       picked3 = GatherElements <axis = -1> (dense3, chosen)
       out3 = Add (dense3, picked3)""",
]
_END = """
    start = Neg (logits_to_keep)
    kept = Slice (y4, start, far, axis1)
    merged = ReduceSum <keepdims = 0> (kept, axis2)
    head = Transpose (embedding)
    logits = MatMul (merged, head)
"""
_FUNCTION = """
    <domain: "local", opset_import: ["": 18]>
    dense (x, w) => (y) {
        product = MatMul (x, w)
        y = Tanh (product)
    }
"""


def _weights(dtype):
    rng = np.random.default_rng(0)
    weights = {"embedding": (rng.standard_normal((VOCABULARY, WIDTH)) / 4).astype(dtype)}
    for layer in range(LAYERS):
        site = random_inputs(schema.PRE_SINKHORN, (1, STREAMS, WIDTH), seed=layer)
        weights |= {f"{name}{layer}": site[name] for name in WEIGHTS}
        weights[f"w{layer}"] = (rng.standard_normal((WIDTH, WIDTH)) / (4 * WIDTH**0.5)).astype(dtype)
    return weights


def language_model(dtype=np.float32):
    """Has the inputs and outputs of an export, one site in each layer, and no value_info."""
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    pasts = ", ".join(f'TYPE[batch, past, {WIDTH}] "past_key_values.{layer}.key"' for layer in range(LAYERS))
    presents = ", ".join(f'TYPE[batch, total, {WIDTH}] "present.{layer}.key"' for layer in range(LAYERS))
    layers = "".join(
        _LAYER.replace("#", str(layer)).replace("NEXT", str(layer + 1)).replace("SUBLAYER", sublayer)
        for layer, sublayer in enumerate(_SUBLAYERS)
    )
    text = f"""
        model (
            int64[batch, sequence] input_ids, int64[batch, total] attention_mask, int64[batch, sequence] position_ids,
            {pasts}, int64[1] logits_to_keep = {{0}}
        ) => (TYPE[batch, rows, {VOCABULARY}] logits, {presents}) {{ {_START} {layers} {_END} }} {_FUNCTION}
    """
    model = parse_model(text.replace("TYPE", onnx.TensorProto.DataType.Name(code).lower()).replace("CODE", str(code)))
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in _weights(dtype).items())
    onnx.helper.set_model_props(model, {"mhc.padding": "anywhere"})
    return model


def token_ids(seed=0, shape=(2, 7)):
    return np.random.default_rng(seed).integers(0, VOCABULARY, shape)


def first_feeds(input_ids, dtype=np.float32):
    """All the inputs for a text with no padding and an empty cache."""
    batch, length = input_ids.shape
    feeds = {
        "input_ids": input_ids,
        "attention_mask": np.ones_like(input_ids),
        "position_ids": np.tile(np.arange(length), (batch, 1)),
    }
    return feeds | {f"past_key_values.{layer}.key": np.zeros((batch, 0, WIDTH), dtype) for layer in range(LAYERS)}


def expected_logits(input_ids):
    """What the float32 model gives for `first_feeds`."""
    weights = {name: array.astype(np.float64) for name, array in _weights(np.float32).items()}
    batch, length = input_ids.shape
    x = weights["embedding"][input_ids][:, :, None].repeat(STREAMS, 2)
    outs = []
    gates = []
    for layer in range(LAYERS):
        site = {name: weights[f"{name}{layer}"] for name in WEIGHTS}
        h_in, h_post, h_res = expected_outputs(schema.PRE_SINKHORN, site | {"x": x})
        gates.append(h_post)
        query = h_in + np.sin(np.arange(length))[:, None]
        scores = np.where(np.tri(length, dtype=bool), query @ query.swapaxes(1, 2), -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        product = shares / shares.sum(-1, keepdims=True) @ query @ weights[f"w{layer}"]
        out = product + outs[0] if layer == 2 else np.tanh(product)
        if layer in (1, 3):
            out = out + np.take_along_axis(out, gates[1].argmax(-1, keepdims=True), -1)
        outs.append(out)
        h_res = h_res.reshape(batch, length, STREAMS, STREAMS)
        (x,) = expected_outputs(schema.POST, {"x": x, "h_res": h_res, "h_out": out, "h_post": h_post})
    return x.sum(2) @ weights["embedding"].T


def decode(decoder):
    """The logits of a prompt of four tokens, and then of three single ones."""
    return np.concatenate([decoder.step(part) for part in np.split(token_ids(), [4, 5, 6], axis=1)], axis=1)
