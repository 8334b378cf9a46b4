"""For the tests of compiling and running: the stand-ins as fixtures, and a language model that `max_length` takes."""

import json
import sys
import zipfile

import numpy as np
import onnx
import pytest

import mhc_onnx
from mhc_ascend import compile as compiling
from mhc_ascend import selftest
from mhc_ascend.toolchain.plugin import SEARCH_PATH, Plugin
from mhc_ascend.toolchain.toolkit import prepend
from mhc_graph_ops.ops import schema
from support.ascend import lay_out_stand_in_toolkit
from support.operators import parse_model, random_inputs
from support.stand_in_acl import StandInAcl

VOCABULARY = 24
WIDTH = 128

_START = """
g (
    int64[batch_size,sequence_length] input_ids, int64[batch_size,total_sequence_length] attention_mask,
    int64[batch_size,sequence_length] position_ids, {pasts}
) => (float[batch_size,sequence_length,{vocabulary}] logits, {presents})
<int64 one = {{1}}, int64[1] axis1 = {{1}}, int64[1] axis2 = {{2}}, int64[4] square = {{0,0,4,4}}, float unit = {{1}}>
{{
    is_real = Cast<to=1>(attention_mask)
    key_is_real = Unsqueeze(is_real, axis1)
    counts = CumSum(is_real, one)
    key_counts = Unsqueeze(counts, axis1)
    before = Cast<to=1>(position_ids)
    seen = Add(before, unit)
    query_counts = Unsqueeze(seen, axis2)
    is_seen = LessOrEqual(key_counts, query_counts)
    seen_flags = Cast<to=1>(is_seen)
    visible = Mul(seen_flags, key_is_real)
    shares = Div(visible, query_counts)
    x0 = Gather(embedding, input_ids)
"""
# Each token's sublayer gives the mean of h_in over the real tokens up to it.
_LAYER = """
    h_in#, h_post#, flat# = ai.mhc.MhcPreSinkhorn<hc_mult=4, num_iters=20>(x#, phi#, alpha#, bias#)
    "present.#.key" = Concat<axis=1>("past_key_values.#.key", h_in#)
    keys# = Cast<to=1>("present.#.key")
    mean# = MatMul(shares, keys#)
    h_out# = Cast<to=10>(mean#)
    h_res# = Reshape(flat#, square)
    xNEXT = ai.mhc.MhcPost(x#, h_res#, h_out#, h_post#)
"""
_END = """
    wide = Cast<to=1>(x{layers})
    merged = ReduceMean<keepdims=0>(wide, axis2)
    logits = MatMul(merged, head)
}}
"""


def language_model(layers=2):
    """In float16, with the names and the metadata of an export."""
    cache = f'float16[batch_size,{{}}_sequence_length,{WIDTH}] "{{}}.{{}}.key"'
    text = _START.format(
        pasts=", ".join(cache.format("past", "past_key_values", layer) for layer in range(layers)),
        presents=", ".join(cache.format("total", "present", layer) for layer in range(layers)),
        vocabulary=VOCABULARY,
    )
    text += "".join(_LAYER.replace("NEXT", str(layer + 1)).replace("#", str(layer)) for layer in range(layers))
    model = parse_model(text + _END.format(layers=layers))
    random = np.random.default_rng(0)
    weights = {
        "embedding": random.standard_normal((VOCABULARY, 4, WIDTH)).astype(np.float16),
        "head": (random.standard_normal((WIDTH, VOCABULARY)) / WIDTH**0.5).astype(np.float32),
    }
    for layer in range(layers):
        site = random_inputs(schema.PRE_SINKHORN, (1, 4, WIDTH), seed=layer)
        weights |= {f"{name}{layer}": site[name] for name in ("phi", "alpha", "bias")}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.helper.set_model_props(model, {"mhc.padding": "anywhere"})
    return model


def token_ids(length, rows=1):
    return np.random.default_rng(length).integers(0, VOCABULARY, (rows, length))


def growing_logits(model, ids, mask=None):
    return mhc_onnx.Decoder(mhc_onnx.Session(model, threads=1), len(ids)).step(ids, mask)


def record_of(compiled):
    """How the stand-in atc was called."""
    with zipfile.ZipFile(compiled) as archive:
        return json.loads(archive.read("record.json"))


def names_in(folder):
    return sorted(file.name for file in folder.iterdir())


def _place_empty_plugin(folder):
    """test_ge_plugin.py builds the real one."""
    (folder / "framework").mkdir(parents=True)
    (folder / "framework/empty.so").touch()
    return Plugin(folder / "framework/empty.so", prepend(SEARCH_PATH, folder))


@pytest.fixture
def no_cann(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "acl", None)
    for name in ("ASCEND_HOME_PATH", SEARCH_PATH):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def stand_in_atc(monkeypatch, tmp_path_factory, no_cann):
    """Installs it, and gives a function that makes it misbehave."""
    monkeypatch.setenv("ASCEND_HOME_PATH", str(lay_out_stand_in_toolkit(tmp_path_factory.mktemp("stand-in"))))
    monkeypatch.setattr(compiling, "build_plugin", _place_empty_plugin)
    monkeypatch.setattr(selftest, "build_plugin", _place_empty_plugin)
    return lambda **behaviour: monkeypatch.setenv("STAND_IN_ATC", json.dumps(behaviour))


@pytest.fixture
def stand_in_acl(monkeypatch, stand_in_atc):
    """Two devices. A test that leaves anything unfreed fails."""
    acl = StandInAcl(devices=2)
    monkeypatch.setitem(sys.modules, "acl", acl)
    yield acl
    acl.failing_call = None
    assert acl.leaks() == []
