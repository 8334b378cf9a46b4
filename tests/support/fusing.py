"""Exporting small modules, fusing them in memory, and comparing the two graphs on onnxruntime's own operators."""

import collections
import io
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch

from mhc_graph_ops.fusion import fuse_model
from mhc_graph_ops.graph.traversal import all_nodes
from mhc_graph_ops.io import load
from mhc_graph_ops.ops import schema
from mhc_graph_ops.passes.functions import attach_functions


def export_legacy(module, x, dynamic_axes=(0, 1), opset=18):
    file, axes = io.BytesIO(), {"x": {axis: f"size{axis}" for axis in dynamic_axes}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), file, dynamo=False, input_names=["x"], dynamic_axes=axes, opset_version=opset)
    return onnx.load_from_string(file.getvalue())


def export_dynamo(module, x, dynamic_axes=(0, 1), opset=18):
    """The graph before and after the exporter's optimiser."""
    shapes = (dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC),)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module, (x,), input_names=["x"], dynamic_shapes=shapes, opset_version=opset, optimize=False, verbose=False
        )
    unoptimised = program.model_proto
    program.optimize()
    return unoptimised, program.model_proto


def fused(proto, **options):
    """The fused model, which passes the checker, and the findings."""
    model = load(proto)
    findings = fuse_model(model, **options)
    attach_functions(model)
    result = ir.to_proto(model)
    onnx.checker.check_model(result, full_check=True)
    return result, findings


def operator_counts(proto):
    model = ir.from_proto(proto)
    model.functions.clear()
    return collections.Counter(node.op_type for node in all_nodes(model))


def site_counts(proto):
    counts = operator_counts(proto)
    return counts[schema.PRE_SINKHORN.name] + counts[schema.PRE_SINKHORN_PREMIX.name], counts[schema.POST.name]


def reasons(findings):
    return " ".join(f"{finding.node}: {finding.reason}" for finding in findings if finding.verdict == "left")


def run_plain(proto, feeds):
    """With no optimiser and without our library, so our nodes run as their functions."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def assert_same_function(original, changed, feeds, tolerance=2e-5):
    for expected, got in zip(run_plain(original, feeds), run_plain(changed, feeds), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        finite = np.isfinite(expected)
        scale = np.abs(expected[finite]).max(initial=0)
        np.testing.assert_allclose(got[finite], expected[finite], rtol=0, atol=tolerance * scale)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
