"""Hypothesis strategies for one-node models: valid ones of every kind, and ones with a fault."""

import dataclasses

import numpy as np
from hypothesis import strategies as st

from mhc_graph_ops.ops import schema
from mhc_onnx import available_instruction_sets
from support.operators import OPERATORS, STREAM_DTYPES, WEIGHTS, one_node_model, random_inputs

_ATTRIBUTES = {
    "num_iters": st.sampled_from([1, 2, 7, 20, 64]),
    "hc_eps": st.sampled_from([1e-6, 0.0, 1e-20, 1e-2]),
    "norm_eps": st.sampled_from([1e-6, 1e-20, 1e-5, 1.0]),
}
_BAD_ATTRIBUTES = st.sampled_from([None, -1, 0, 17, 1001, 2**40, -1.0, np.inf, np.nan, 4.0, "4", [4], [1e-6]])


@dataclasses.dataclass
class NodeCase:
    operator: schema.Operator
    isa: str
    attributes: dict
    constants: set
    named_outputs: set
    inputs: dict = dataclasses.field(repr=False)
    shaped: bool = True

    def model(self):
        model = one_node_model(self.operator, self.inputs, self.constants, self.shaped, **self.attributes)
        for index, port in reversed(list(enumerate(self.operator.outputs))):
            if port.name not in self.named_outputs:
                model.graph.node[0].output[index] = ""
                del model.graph.output[index]
        return model


@st.composite
def valid_nodes(draw):
    operator = draw(st.sampled_from(OPERATORS))
    tokens = draw(st.tuples(st.integers(0, 40)) | st.tuples(st.integers(0, 3), st.integers(1, 12)))
    streams = draw(st.just(4) | st.integers(1, schema.MAX_STREAMS))
    shape = (*tokens, streams, draw(st.integers(1, 70) | st.integers(120, 300)))
    attributes = {name: draw(values) for name, values in _ATTRIBUTES.items() if name in operator.defaults}
    if "hc_mult" in operator.defaults:
        attributes["hc_mult"] = streams
    return NodeCase(
        operator,
        draw(st.sampled_from(available_instruction_sets())),
        attributes,
        constants=draw(st.just(set(WEIGHTS)) | st.sets(st.sampled_from([port.name for port in operator.inputs[1:]]))),
        named_outputs=draw(st.sets(st.sampled_from([port.name for port in operator.outputs]), min_size=1)),
        inputs=random_inputs(operator, shape, draw(st.sampled_from(STREAM_DTYPES)), draw(st.integers(0, 99))),
        shaped=draw(st.booleans()),
    )


@st.composite
def mutated_nodes(draw):
    """One shape, type or attribute is redrawn, which nearly always makes the node invalid."""
    case = draw(valid_nodes())
    case.shaped = False
    name = draw(st.sampled_from(list(case.inputs)))
    array = case.inputs[name]
    fault = draw(st.sampled_from(["size", "size", "rank", "type", "attribute"]))
    if fault == "attribute" and case.attributes:
        case.attributes[draw(st.sampled_from(list(case.attributes)))] = draw(_BAD_ATTRIBUTES)
    elif fault == "type":
        case.inputs[name] = array.astype(draw(st.sampled_from([*STREAM_DTYPES, np.float64, np.int8])))
    elif fault == "rank":
        rank = draw(st.integers(1 if name == "x" else 0, 10))
        case.inputs[name] = np.ones(((1,) * 10 + array.shape)[10 + array.ndim - rank :], array.dtype)
    else:
        shape = list(array.shape)
        axis = draw(st.integers(0, array.ndim - 1))
        shape[axis] = max(0, shape[axis] + draw(st.sampled_from([-1000, -1, 1, 16])))
        case.inputs[name] = np.ones(shape, array.dtype)
    if case.inputs["x"].ndim < 2:  # the model builder reads N from x
        case.inputs["x"] = case.inputs["x"][None]
    return case
