"""Hand-built language models whose logits can be worked out in a line, and tiny tokenizers."""

import itertools

import numpy as np
import onnx
import tokenizers
import transformers

BOS, EOS, USER = "<s>", "</s>", "<|user|>"
CHAT_TEMPLATE = "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}\n{% endfor %}reply:"
_CORPUS = ["the cat sat on the mat", "a dog and a cat reply to the user"]

_GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
summing (
    int64[B,S] input_ids, int64[B,T] attention_mask, int64[B,S] position_ids,
    float[B,1,P,{size}] "past_key_values.0.key", float[B,1,P,{size}] "past_key_values.0.{state}" {keep_input}
) => (float[B,K,{size}] logits, float[B,1,T,{size}] "present.0.key", float[B,1,T,{size}] "present.0.{state}")
<int64 zero = {{0}}, int64 one = {{1}}, int64 window = {{{window}}}, float slope = {{{slope}}}, float unit = {{1}},
 int64[1] logits_to_keep = {{0}}, int64[1] axis1 = {{1}}, int64[1] axis2 = {{2}}, int64[1] end = {{99999}}>
{{
    rows = Gather(table, input_ids)
    positions = Cast<to=1>(position_ids)
    rise = Mul(positions, slope)
    gains = Add(rise, unit)
    gain = Unsqueeze(gains, axis2)
    scaled = Mul(rows, gain)
    new = Unsqueeze(scaled, axis1)
    "present.0.key" = Concat<axis=2>("past_key_values.0.key", new)
    "present.0.{state}" = Concat<axis=2>("past_key_values.0.{state}", new)

    mask_shape = Shape(attention_mask)
    ids_shape = Shape(input_ids)
    total = Gather(mask_shape, one)
    count = Gather(ids_shape, one)
    first = Sub(total, count)
    slots = Range(zero, total, one)
    new_slots = Range(first, total, one)
    queries = Unsqueeze(new_slots, axis1)
    behind = Sub(queries, slots)
    is_past = GreaterOrEqual(behind, zero)
    is_near = Less(behind, window)
    is_visible = And(is_past, is_near)
    visible = Cast<to=1>(is_visible)
    real = Cast<to=1>(attention_mask)
    real_keys = Unsqueeze(real, axis1)
    weights = Mul(visible, real_keys)

    both = Mean("present.0.key", "present.0.{state}")
    entries = Squeeze(both, axis1)
    sums = MatMul(weights, entries)
    start = Neg(logits_to_keep)
    logits = Slice(sums, start, end, axis1)
}}
"""


def summing_model(table, *, window=9999, slope=0.0, takes_keep=True, state="value", padding=None):
    """A token's logits are the sum of table[id] * (1 + slope * position) over the real tokens up to it.

    The `window` counts the cache's slots, padding included, as in transformers' Mistral.
    """
    keep_input = ", int64[1] logits_to_keep" if takes_keep else ""
    text = _GRAPH.format(size=table.shape[1], window=window, slope=slope, state=state, keep_input=keep_input)
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table.astype(np.float32), "table"))
    if padding:
        onnx.helper.set_model_props(model, {"mhc.padding": padding})
    return model


def reciting_model(tokens, size):
    """Follows each of `tokens` with the next one, so none but the last may come twice."""
    assert len(set(tokens[:-1])) == len(tokens) - 1
    table = np.zeros((size, size))
    for token, following in itertools.pairwise(tokens):
        table[token, following] = 1
    return summing_model(table, window=1)


def byte_tokenizer(*, adds_bos=False, **settings):
    """Byte-level BPE, as DeepSeek's is. Any character outside ASCII takes several tokens."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(_CORPUS, 280, min_frequency=1, special_tokens=[BOS, EOS, USER], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    if adds_bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 0)])
    return transformers.TokenizersBackend(tokenizer_object=backend, bos_token=BOS, eos_token=EOS, **settings)


def piece_tokenizer():
    """As Llama 2's is: a word's token holds the space before it, and unknown characters fall back to bytes."""
    pieces = ["<unk>", BOS, EOS, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"acthe", "▁a", "▁c"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a"), ("▁", "c")])
