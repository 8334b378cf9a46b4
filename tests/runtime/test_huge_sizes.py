"""Sizes past 32 bits. They take 12 GiB of memory, so they run only with MHC_HUGE_TESTS=1."""

import os

import numpy as np
import onnx_ir as ir
import pytest

from mhc_graph_ops.io import save
from mhc_graph_ops.ops.schema import POST, PRE_SINKHORN
from mhc_onnx import Session
from support.accuracy import assert_same_bits
from support.operators import BFLOAT16, WEIGHTS, case_id, parse_model, random_inputs, run_operator

pytestmark = pytest.mark.skipif(not os.environ.get("MHC_HUGE_TESTS"), reason="MHC_HUGE_TESTS is not set")


@pytest.mark.parametrize("operator", [PRE_SINKHORN, POST], ids=case_id)
def test_a_tensor_of_more_than_two_to_the_31_elements(operator):
    tokens = [0, 2**16, 2**17 - 1, 2**17]
    few = random_inputs(operator, (len(tokens), 4, 4096), BFLOAT16)
    many = dict(few)
    for name in set(few) - set(WEIGHTS):
        many[name] = np.zeros((2**17 + 1, *few[name].shape[1:]), few[name].dtype)
        many[name][tokens] = few[name]
    assert many["x"].size > 2**31
    for got, alone in zip(run_operator(operator, many, threads=2), run_operator(operator, few), strict=True):
        assert_same_bits(got[tokens], alone)


@pytest.mark.parametrize("form", ["path", "proto"])
def test_a_bfloat16_model_of_more_than_2_gib(form, tmp_path):
    text = "g (int64[1] row) => (bfloat16[1,1024] y) { a = Gather (left, row) b = Gather (right, row) y = Add (a, b) }"
    model = ir.from_proto(parse_model(text))
    table = np.zeros((2**19 + 1, 1024), BFLOAT16)
    table[-1] = 3
    for node in list(model.graph)[:2]:
        node.inputs[0].const_value = ir.tensor(table, name=node.inputs[0].name)
        model.graph.register_initializer(node.inputs[0])
    if form == "path":
        save(model, tmp_path / "model.onnx")
    session = Session(tmp_path / "model.onnx" if form == "path" else ir.to_proto(model))
    assert (session.run(None, {"row": np.array([2**19])})[0] == 6).all()
