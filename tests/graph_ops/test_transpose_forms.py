"""A Transpose that moves the first axis inwards, then a Cast and a MatMul, crashes onnxruntime as it loads."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from mhc_onnx import fuse
from support.operators import parse_model

PROGRAM = """
import sys, mhc_onnx, numpy as np, onnxruntime
x = np.arange(64, dtype=np.float16).reshape(4, 4, 4)
sessions = [mhc_onnx.Session("model.onnx"), onnxruntime.InferenceSession("written.onnx")]
np.save("y.npy", [session.run(None, {"x": x, "w": np.eye(4, dtype=np.float16)})[0] for session in sessions])
"""


@pytest.mark.parametrize("order", [[1, 0, 2], [1, 2, 0]], ids=str)
def test_our_session_and_our_files_survive_it(order, tmp_path):
    model = parse_model(f"""g (float16[a,b,4] x, float16[4,4] w) => (float16[?,?,4] y) <float16[?,?,?] moved> {{
        moved = Transpose <perm = {order}> (x)
        y = MatMul (moved, w)
    }}""")
    onnx.save(model, tmp_path / "model.onnx")
    fuse(model, tmp_path / "written.onnx")
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, check=True)
    assert (np.load(tmp_path / "y.npy") == np.arange(64).reshape(4, 4, 4).transpose(order)).all()
