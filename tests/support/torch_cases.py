"""Shared by the tests of the PyTorch side: sample tensors, small mHC models, and looking into exported files."""

import collections

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import nn

from mhc_graph_ops.ops import schema
from mhc_onnx import Session
from mhc_onnx.torch import HyperConnection, mhc_post, mhc_pre, mhc_pre_sinkhorn, mhc_pre_sinkhorn_premix
from support.operators import random_inputs

FUNCTIONS = {
    schema.PRE_SINKHORN: mhc_pre_sinkhorn,
    schema.PRE_SINKHORN_PREMIX: mhc_pre_sinkhorn_premix,
    schema.PRE: mhc_pre,
    schema.POST: mhc_post,
}


def to_numpy(tensor):
    return ir.tensor(tensor.detach().contiguous()).numpy()


def random_tensors(operator, x_shape=(2, 3, 4, 8), dtype=torch.float32, **options):
    """The operator's inputs in port order, with the streams in `dtype`."""
    arrays = random_inputs(operator, x_shape, **options)
    return [
        torch.from_numpy(arrays[port.name]).to(dtype if port.has_stream_type else torch.float32)
        for port in operator.inputs
    ]


def as_list(results):
    return list(results) if isinstance(results, tuple) else [results]


def random_block(width=8, **attributes):
    """Pre, Linear, Post, with weights that are far from their initial symmetry."""
    torch.manual_seed(0)
    block = HyperConnection(nn.Linear(width, width), width, **attributes)
    nn.init.normal_(block.bias)
    nn.init.uniform_(block.alpha, 0.5, 1.5)
    return block.eval()


def dynamic_tokens(dynamo, token_axes=2):
    """torch.onnx.export's options for one input, `x`, whose token axes are dynamic."""
    axes = dict(enumerate(["batch", "sequence"] if token_axes == 2 else ["tokens"]))
    dynamic = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
    return {"dynamo": dynamo, "input_names": ["x"], "verbose": False, **dynamic}


def op_counts(path):
    return collections.Counter(node.op_type for node in onnx.load(path).graph.node)


def run_file(path, *tensors):
    session = Session(path, threads=1)
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, map(to_numpy, tensors), strict=True)))


def assert_near(got, expected, tolerance=1e-5):
    """Within `tolerance` of the largest value of the tensor `expected`."""
    expected = expected.detach().float().numpy()
    assert got.shape == expected.shape
    atol = tolerance * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(got.astype(np.float32), expected, rtol=0, atol=atol, equal_nan=False)
