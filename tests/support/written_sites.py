"""One site written in ONNX text, any line of which a test can replace. Imports no torch."""

import numpy as np
from onnx import numpy_helper

from support.operators import parse_model

N, D = 4, 8

# Each value of the site, and how it is computed.
LINES = {
    "packed": "Reshape (x, packed_shape)",
    "squares": "Mul (packed, packed)",
    "mean": "ReduceMean (squares, last)",
    "padded": "Add (mean, eps)",
    "rms": "Sqrt (padded)",
    "projected": "MatMul (packed, phi)",
    "normed": "Div (projected, rms)",
    "z": "Add (normed, bias)",
    "z_read, z_write, z_mix": "Split <axis = -1> (z, sizes)",
    "read_sigmoid": "Sigmoid (z_read)",
    "read": "Add (read_sigmoid, eps)",
    "write_sigmoid": "Sigmoid (z_write)",
    "write": "Mul (write_sigmoid, two)",
    "square": "Reshape (z_mix, square_shape)",
    "rows": "Softmax (square)",
    "start": "Add (rows, eps)",
    "sums": "ReduceSum (start, second_last)",
    "divisor": "Add (sums, eps)",
    "first": "Div (start, divisor)",
    "row_sums": "ReduceSum (first, last)",
    "row_divisor": "Add (row_sums, eps)",
    "second": "Div (first, row_divisor)",
    "column_sums": "ReduceSum (second, second_last)",
    "column_divisor": "Add (column_sums, eps)",
    "mix": "Div (second, column_divisor)",
    "read_column": "Unsqueeze (read, last)",
    "weighted": "Mul (read_column, x)",
    "h_in": "ReduceSum <keepdims = 0> (weighted, second_last)",
    "h_out": "Sin (h_in)",
    "write_column": "Unsqueeze (write, last)",
    "h_row": "Unsqueeze (h_out, second_last)",
    "written": "Mul (write_column, h_row)",
    "mixed": "MatMul (mix, x)",
    "y": "Add (written, mixed)",
}
INTEGERS = {
    "last": [-1],
    "second_last": [-2],
    "sizes": [N, N, N * N],
    "packed_shape": [0, 0, N * D],
    "square_shape": [0, 0, N, N],
}


def written_site(changes=None, constants=None, inputs="", outputs=""):
    """`changes` maps a value to its new text, which may go on with further lines, or to None to leave it out.

    `inputs` and `outputs` are text for more of those, each with a comma in front.
    """
    lines = "\n".join(f"{name} = {text}" for name, text in (LINES | (changes or {})).items() if text)
    model = parse_model(f"site (float[b,s,{N},{D}] x{inputs}) => (float[b,s,{N},{D}] y{outputs}) {{ {lines} }}")
    rng = np.random.default_rng(0)
    floats = {"eps": 1e-6, "two": 2, "phi": rng.normal(size=(N * D, 24)) / 5, "bias": rng.normal(size=24)}
    used = set(lines.translate(str.maketrans("(),", "   ")).split())
    for name, value in (INTEGERS | floats | (constants or {})).items():
        array = np.asarray(value)
        if name in used:
            is_float = array.dtype == np.float64 or name in floats
            model.graph.initializer.append(numpy_helper.from_array(array.astype("f") if is_float else array, name))
    return model
