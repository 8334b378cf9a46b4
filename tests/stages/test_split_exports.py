"""Real exports of tiny checkpoints, cut at every site."""

import numpy as np
import pytest
import torch

import mhc_onnx
from mhc_onnx import Decoder, Session
from support.cli import mhc_onnx_command
from support.tiny_models import REAL_MIX, VOCAB, build_causal_lm


@pytest.mark.slow
@pytest.mark.parametrize("name", list(REAL_MIX))
def test_stages_give_the_logits_of_the_file_and_of_transformers(name, tmp_path):
    model = build_causal_lm(name, **REAL_MIX[name])
    model.save_pretrained(tmp_path / "checkpoint")
    file = tmp_path / "model.onnx"
    assert mhc_onnx_command("export", tmp_path / "checkpoint", file, "--dtype", "float32", "--no-check").status == 0
    mhc_onnx.split(file, tmp_path / "stages", stages=6)

    ids = np.random.default_rng(0).integers(0, VOCAB, (2, 24))
    logits = []
    for path in (file, tmp_path / "stages"):
        decoder = Decoder(Session(path), batch_size=2)
        logits.append(np.concatenate([decoder.step(part) for part in np.split(ids, [19, 20], axis=1)], axis=1))
    np.testing.assert_array_equal(logits[1], logits[0])
    with torch.no_grad():
        expected = model(torch.from_numpy(ids)).logits.numpy()
    np.testing.assert_allclose(logits[1], expected, rtol=0, atol=1e-4 * np.abs(expected).max())

    # Each layer's caches are with its attention, which is its first site.
    for site, stage in enumerate(sorted((tmp_path / "stages").glob("*.onnx"))):
        session = Session(stage)
        ports = [value.name.split(".") for value in session.get_inputs() + session.get_outputs()]
        layers = {int(port[1]) for port in ports if port[0] in ("past_key_values", "present")}
        assert layers == (set() if site % 2 else {site // 2})
