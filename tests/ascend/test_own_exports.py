"""What `mhc-onnx export` writes passes the check, and its ATC copy gives the same logits."""

import numpy as np
import pytest
import torch

from mhc_ascend.prepare import check, prepare
from mhc_onnx import Decoder, Session
from support.ascend import A2
from support.checkpoints import exported
from support.tiny_models import build_causal_lm

pytestmark = pytest.mark.slow

LAYERS = {
    "deepseek_v4": {"layers": 1, "layer_types": ["compressed_sparse_attention"], "index_topk": 3, "index_n_heads": 32},
    "glm5_next": {"layers": 2, "layer_types": ["linear_attention", "indexed_attention"], "index_topk": 12},
}


@pytest.mark.parametrize("family", LAYERS)
def test_an_export_stays_on_the_ai_core_and_has_no_loop(tmp_path, family):
    build_causal_lm(family, dtype=torch.float16, hidden_size=128, **LAYERS[family]).save_pretrained(tmp_path / "hub")
    path = tmp_path / "model.onnx"
    exported(tmp_path / "hub", path, "--no-check")

    in_chunks = check(path, A2, max_length=16, chunk_size=4)
    assert ["Scan" in obstacle for obstacle in in_chunks.obstacles] == [True] * (family == "glm5_next")

    report = prepare(path, tmp_path / "atc.onnx", A2, max_length=16, chunk_size=1, strict=True)
    assert (report.passed, report.warnings, report.without_plugin) == (True, [], {})
    tokens = np.arange(2, 15)[None]
    expected = Decoder(Session(path)).step(tokens).astype(np.float32)
    got = Decoder(Session(tmp_path / "atc.onnx")).step(tokens).astype(np.float32)
    assert np.linalg.norm(got - expected) < 2**-7 * np.linalg.norm(expected)  # eight float16 roundings
