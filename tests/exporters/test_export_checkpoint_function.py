"""export_checkpoint's own options: a model in memory, and threads."""

import numpy as np
import onnxruntime
import pytest
import torch

import mhc_onnx
from mhc_onnx import MhcError
from mhc_onnx.torch import export_checkpoint
from support.cli import mhc_onnx_command
from support.whole_models import save_model


@pytest.mark.slow
def test_a_model_in_memory_is_exported_as_it_is_now_on_the_threads_given(tmp_path, monkeypatch):
    model = save_model(tmp_path / "earlier")
    model.model.norm.weight.data *= 3
    input_ids = torch.tensor([[1, 5, 9]])
    expected = model(input_ids, output_hidden_states=True).logits.detach().numpy()
    threads_before = torch.get_num_threads()
    seen = set()
    real_session = onnxruntime.InferenceSession

    def noting_threads(model, options, *args, **kwargs):
        seen.add((options.intra_op_num_threads, torch.get_num_threads()))
        return real_session(model, options, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(onnxruntime, "InferenceSession", noting_threads)
        export_checkpoint(model, tmp_path / "model.onnx", threads=3)
    assert (seen, torch.get_num_threads()) == ({(3, 3)}, threads_before)
    assert {file.name for file in tmp_path.iterdir()} == {"earlier", "model.onnx"}
    logits = mhc_onnx.Decoder(mhc_onnx.Session(tmp_path / "model.onnx")).step(input_ids)
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: setattr(mlp, "act_fn", torch.nn.Tanh()),
        lambda mlp: setattr(mlp.act_fn, "forward", torch.tanh),
        lambda mlp: mlp.act_fn.register_forward_hook(lambda module, inputs, output: 2 * output),
    ],
    ids=["module", "forward", "hook"],
)
def test_a_change_that_a_checkpoint_would_lose_is_refused(change, tmp_path):
    model = save_model(tmp_path / "earlier")
    change(model.model.layers[0].mlp)
    with pytest.raises(MhcError, match=r"'model\.layers\.0\.mlp\.act_fn' is not the module"):
        export_checkpoint(model, tmp_path / "model.onnx")
    assert [file.name for file in tmp_path.iterdir()] == ["earlier"]


def test_another_module_is_refused(tmp_path):
    with pytest.raises(MhcError, match="The source is a Linear"):
        export_checkpoint(torch.nn.Linear(2, 2), tmp_path / "model.onnx")


def test_the_command_passes_its_threads_on(tmp_path):
    result = mhc_onnx_command("export", tmp_path, tmp_path / "model.onnx", "--threads", 0, "--dtype", "bf16")
    assert (result.status, "--threads is 0; it must be from 1" in result.err) == (2, True)
