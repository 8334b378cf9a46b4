"""Real compiles, for anyone who has CANN: `pytest -m ascend`. MHC_ASCEND_SOC names the chip. No NPU is needed."""

import os
import shutil

import numpy as np
import pytest

from support.ascend import A2, ascend, saved
from support.operators import BFLOAT16, chain_model

pytestmark = [pytest.mark.ascend, pytest.mark.skipif(shutil.which("atc") is None, reason="needs CANN's atc")]


@pytest.mark.parametrize("tokens", ["1,8", "1,1~64"], ids=["static", "dynamic"])
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16], ids=["float16", "bfloat16"])
def test_atc_compiles_the_fused_operators(tmp_path, dtype, tokens):
    model, shapes = saved(chain_model(2, dtype, width=4096), tmp_path), f"x:[{tokens},4,4096]"
    soc = os.environ.get("MHC_ASCEND_SOC", A2)
    result = ascend("compile", model, tmp_path / "model.om", "--json", "--input-shapes", shapes, soc=soc)
    assert result.status == 0, result.out + result.err
    assert min(result.json()["fused_operators"][name] for name in ("MhcPreSinkhorn", "MhcPost")) >= 2
    assert (tmp_path / "model.om").stat().st_size > 0


def test_the_selftest_passes():
    """With an NPU, this also runs each node and compares it with the CPU."""
    result = ascend("selftest", soc=os.environ.get("MHC_ASCEND_SOC", A2))
    assert result.status == 0, result.out + result.err
