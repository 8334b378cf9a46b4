"""The estimate of an NPU's memory. The large weights lie in holes of sparse files, and are never read."""

import numpy as np
import onnx
import pytest

import mhc_onnx
import mhc_onnx.ascend
from mhc_graph_ops.passes.splitting import load_whole, split_model
from support.ascend import A2, ascend, saved
from support.compiled_models import language_model
from support.experts import TYPES, empty_experts, save_experts
from support.operators import chain_model

pytestmark = pytest.mark.usefixtures("no_cann")

GIB = 2**30
SMALL_CHIP = "Ascend910B4"  # 32 GiB


def model_with_stacks(folder, sites, gib):
    """Each site gathers its matrix from a stack of `gib` GiB."""
    model = chain_model(sites, np.float16, width=128)
    with (folder / "stacks").open("wb") as file:
        file.truncate(sites * gib * GIB)
    model.graph.input.append(onnx.helper.make_tensor_value_info("expert", onnx.TensorProto.INT64, []))
    for index, tensor in enumerate(tensor for tensor in model.graph.initializer if tensor.name.endswith(".w")):
        model.graph.node.insert(0, onnx.helper.make_node("Gather", [f"stack{index}", "expert"], [tensor.name]))
        tensor.name = f"stack{index}"
        tensor.dims[:] = [gib * GIB // (128 * 128 * 2), 128, 128]
        onnx.external_data_helper.set_external_data(tensor, "stacks", index * gib * GIB, gib * GIB)
        tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_a_model_that_is_too_large_is_told_which_split_fits(tmp_path):
    """27 GiB of weights and 18 of copies. That leaves room for four of the nine sites on a device."""
    path = model_with_stacks(tmp_path, sites=9, gib=3)
    result = ascend("compile", path, tmp_path / "out", "--dry-run", soc=SMALL_CHIP)
    assert result.status == 0
    assert "needs about 45.0 GiB, and one NPU has 32.0 GiB" in result.err
    assert "into 3 stages" in result.err
    for count, fits in ((2, False), (3, True)):
        stages = split_model(load_whole(path), count=count)
        results = [mhc_onnx.ascend.compile(stage.model, tmp_path / "out", SMALL_CHIP, dry_run=True) for stage in stages]
        assert all(result.memory[0].fits for result in results) == fits
    assert ascend("compile", path, tmp_path / "out", "--dry-run", soc=A2).err == ""


def test_a_site_that_is_too_large_alone_gets_no_split(tmp_path):
    path = model_with_stacks(tmp_path, sites=2, gib=5)
    assert "No split makes it fit" in ascend("compile", path, tmp_path / "out", "--dry-run", soc=SMALL_CHIP).err


def test_experts_count_at_their_expanded_size(tmp_path):
    path = save_experts(tmp_path, empty_experts(tmp_path, "fp4", count=4, size=1024), TYPES.BFLOAT16)
    (estimate,) = mhc_onnx.ascend.compile(path, tmp_path / "out", A2, dry_run=True).memory
    layer = 3 * 4 * 1024 * 1024 * 2
    assert (estimate.weights, estimate.expert_copies) == (pytest.approx(layer, rel=1e-3), 2 * layer)


def test_caches_count_as_inputs_and_as_outputs(tmp_path):
    path = saved(language_model(layers=3), tmp_path)
    (estimate,) = mhc_onnx.ascend.compile(
        path, tmp_path / "out", A2, max_length=1000, batch_size=5, dry_run=True
    ).memory
    assert estimate.caches == 2 * 3 * (5 * 1000 * 128 * 2)
