"""A model's inputs: read from files where given, and otherwise generated in a state that the model could be in."""

from mhc_graph_ops.runtime.inputs.continuations import continuations
from mhc_graph_ops.runtime.inputs.files import input_files, input_sources, read_inputs
from mhc_graph_ops.runtime.inputs.making import MAX_GENERATED_BYTES, Inputs, make_inputs
from mhc_graph_ops.runtime.inputs.roles import required_inputs
from mhc_graph_ops.runtime.inputs.sizes import DEFAULT_LENGTH, InputShapes, takes_shape

__all__ = [
    "DEFAULT_LENGTH",
    "MAX_GENERATED_BYTES",
    "InputShapes",
    "Inputs",
    "continuations",
    "input_files",
    "input_sources",
    "make_inputs",
    "read_inputs",
    "required_inputs",
    "takes_shape",
]
