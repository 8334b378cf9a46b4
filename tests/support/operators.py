"""Random inputs for our operators, models made of them, and their float64 results. Imports no torch."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from mhc_graph_ops.ops import reference, schema
from mhc_onnx import Session, get_library_path

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
STREAM_DTYPES = [np.dtype(np.float32), np.dtype(np.float16), BFLOAT16]
OPERATORS = [schema.PRE_SINKHORN, schema.PRE_SINKHORN_PREMIX, schema.PRE, schema.POST]
WEIGHTS = ("phi", "alpha", "bias")


def case_id(value):
    """For pytest's `ids`: operators and types by name, shapes as 2x4x8."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else getattr(value, "name", None)


def random_inputs(operator, x_shape=(2, 3, 4, 8), dtype=np.float32, seed=0, scale=1.0):
    """One array per input port, by name. Logits are of order 1, gates are not stochastic, streams have size `scale`."""
    rng = np.random.default_rng(seed)
    inputs = {}
    for port in operator.inputs:
        shape = port.shape(x_shape)
        if port.has_stream_type:
            inputs[port.name] = (rng.standard_normal(shape, np.float32) * np.float32(scale)).astype(dtype)
        elif port.name == "phi":
            inputs[port.name] = rng.standard_normal(shape, np.float32) / np.float32(max(shape[1], 1) ** 0.5)
        elif port.name == "bias":
            inputs[port.name] = rng.standard_normal(shape, np.float32) / 2
        else:
            inputs[port.name] = rng.uniform(0.2, 1.2, shape).astype(np.float32)
    return inputs


def expected_outputs(operator, inputs, **attributes):
    """The float64 results, as a list in port order."""
    return list(reference.evaluate(operator, [inputs[port.name] for port in operator.inputs], attributes))


def make_model(nodes, inputs, outputs, initializers=(), opset=18):
    """A model that the oldest supported onnxruntime loads. It has no function bodies."""
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(schema.DOMAIN, schema.VERSION)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def parse_model(graph, opset=18):
    """Likewise, from a graph (and any functions after it, in the domain `local`) in ONNX text syntax."""
    imports = f'["": {opset}, "{schema.DOMAIN}": {schema.VERSION}, "local": 1]'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}>\n{graph}")


def _value(name, dtype, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def _node(operator, name, inputs, outputs, streams, **attributes):
    if "hc_mult" in operator.defaults:
        attributes = {"hc_mult": streams} | attributes
    attributes = {**operator.defaults, **attributes}
    return helper.make_node(operator.name, inputs, outputs, name, domain=schema.DOMAIN, **attributes)


def one_node_model(operator, inputs, constants=WEIGHTS, shaped=True, **attributes):
    """A node named `site` whose values are named after its ports.

    The `constants` among `inputs` become initializers. Token axes are dynamic; without `shaped`, even ranks are.
    """
    x = inputs["x"]
    x_shape = [*(["tokens"] if x.ndim == 3 else ["batch", "sequence"]), *x.shape[-2:]]

    def declare(port, dtype):
        return _value(port.name, dtype, port.shape(x_shape) if shaped else None)

    names = ([port.name for port in ports] for ports in (operator.inputs, operator.outputs))
    return make_model(
        [_node(operator, "site", *names, x.shape[-2], **attributes)],
        [declare(port, inputs[port.name].dtype) for port in operator.inputs if port.name not in constants],
        [declare(port, x.dtype if port.has_stream_type else np.float32) for port in operator.outputs],
        [numpy_helper.from_array(array, name) for name, array in inputs.items() if name in constants],
    )


def feeds_for(model, inputs):
    """Those of `inputs` that the model takes."""
    return {value.name: inputs[value.name] for value in model.graph.input}


def plain_session(model):
    """onnxruntime with our library, and none of Session's checks or edits."""
    options = ort.SessionOptions()
    options.register_custom_ops_library(get_library_path())
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options)


def run_operator(operator, inputs, constants=WEIGHTS, threads=1, **attributes):
    """The outputs of our kernel for one node."""
    model = one_node_model(operator, inputs, constants, **attributes)
    return Session(model, threads=threads).run(None, feeds_for(model, inputs))


def chain_model(sites=2, dtype=np.float32, streams=4, width=32):
    """x [batch,sequence,N,D] to y through `sites` pairs of nodes, each around the sublayer tanh(h_in @ w).

    Site 3 has the nodes `site3.pre` and `site3.post` and the weights `site3.phi`, `.alpha`, `.bias` and `.w`. Each type
    has the same weights.
    """
    nodes, weights = [], {"square": np.array([0, 0, streams, streams])}
    x = "x"
    for index in range(sites):
        at = f"site{index}."
        inputs = random_inputs(schema.PRE_SINKHORN, (1, streams, width), seed=index)
        weights |= {at + name: inputs[name] for name in WEIGHTS}
        w = np.random.default_rng(index).standard_normal((width, width)) / (4 * width**0.5)
        weights[at + "w"] = w.astype(dtype)
        y = "y" if index == sites - 1 else at + "y"
        pre_inputs, pre_outputs = [x, *(at + name for name in WEIGHTS)], [at + "h_in", at + "h_post", at + "flat"]
        nodes += [
            _node(schema.PRE_SINKHORN, at + "pre", pre_inputs, pre_outputs, streams),
            helper.make_node("Reshape", [at + "flat", "square"], [at + "h_res"]),
            helper.make_node("MatMul", [at + "h_in", at + "w"], [at + "hidden"]),
            helper.make_node("Tanh", [at + "hidden"], [at + "h_out"]),
            _node(schema.POST, at + "post", [x, at + "h_res", at + "h_out", at + "h_post"], [y], streams),
        ]
        x = y
    shape = ["batch", "sequence", streams, width]
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    return make_model(nodes, [_value("x", dtype, shape)], [_value("y", dtype, shape)], initializers)
