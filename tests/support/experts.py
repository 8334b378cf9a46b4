"""Random experts in each stored type, a model around them, and their result in float64.

The values are decoded here from the formats' definitions, with nothing from the package.
"""

import dataclasses
import math
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.graph.traversal import all_nodes
from mhc_graph_ops.io import load, save
from mhc_graph_ops.io.stored import StoredTensor
from mhc_graph_ops.io.streaming import FileRange
from mhc_graph_ops.passes.experts import ExpertWeights, write_experts

TYPES = ir.DataType
OLD_RUNTIME = tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32)
FORMS = ["fp4", "float", "bfloat16", "fp8:48x40:float"]  # a kind of matrix for each form
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp4_values(packed):
    codes = np.stack([packed % 16, packed // 16], axis=-1)
    return FP4_VALUES[codes].reshape(*packed.shape[:-1], -1)


def fp8_values(codes):
    exponent = (codes.astype(int) >> 3) & 15
    fraction = (codes & 7) / 8
    size = np.where(exponent == 0, fraction * 2.0**-6, (1 + fraction) * 2.0 ** (exponent - 7))
    return np.where(codes & 127 == 127, np.nan, np.where(codes < 128, size, -size))


def store(path, array, dtype, shape=None):
    """Appends the array's bytes to the file."""
    with path.open("ab") as file:
        offset = file.tell()
        file.write(array.tobytes())
    return StoredTensor(FileRange(path, offset, array.nbytes), dtype, shape or array.shape)


def random_matrix(path, kind, shape, random):
    """A stored matrix and its values. `kind` is a type's name, or is like fp4, fp8:16x32 or fp4:1x32:float."""
    name, *options = kind.split(":")
    if name not in ("fp4", "fp8"):
        dtype = TYPES[name.upper()]
        values = (random.standard_normal(shape) / math.sqrt(shape[1])).astype(dtype.numpy())
        return store(path, values, dtype), values.astype(np.float64)
    if name == "fp4":
        codes = random.integers(0, 256, (shape[0], shape[1] // 2), np.uint8)
        matrix = store(path, codes, TYPES.FLOAT4E2M1, shape)
        values = fp4_values(codes)
    else:
        codes = random.integers(0, 127, shape, np.uint8) + 128 * random.integers(0, 2, shape, np.uint8)
        matrix = store(path, codes, TYPES.FLOAT8E4M3FN)
        values = fp8_values(codes)
    block = tuple(map(int, options[0].split("x"))) if options else (1, 32)
    grid = (math.ceil(shape[0] / block[0]), math.ceil(shape[1] / block[1]))
    exponents = random.integers(-1, 2, grid) - round(math.log2(values.std() * math.sqrt(shape[1])))
    factors = 2.0**exponents
    if "float" in options:
        factors = (factors * random.uniform(0.7, 1.4, grid)).astype(np.float32)
        scales = store(path, factors, TYPES.FLOAT)
    else:
        scales = store(path, (exponents + 127).astype(np.uint8), TYPES.FLOAT8E8M0)
    rows, columns = np.indices(shape, sparse=True)
    values = values * factors[rows // block[0], columns // block[1]]
    return dataclasses.replace(matrix, scales=scales, block=block), values


@dataclasses.dataclass
class Experts:
    weights: ExpertWeights
    gate: np.ndarray
    up: np.ndarray
    down: np.ndarray

    def expected(self, feeds):
        limit = self.weights.limit
        result = np.zeros(feeds["x"].shape)
        for token, x in enumerate(feeds["x"].astype(np.float64)):
            for expert, share in zip(feeds["indices"][token], feeds["shares"][token], strict=True):
                gate = np.minimum(self.gate[expert] @ x, limit)
                up = np.clip(self.up[expert] @ x, -limit, limit)
                result[token] += share * (self.down[expert] @ (gate * (1 + np.tanh(gate / 2)) / 2 * up))
        return result


def random_experts(folder: Path, kinds, *, count=5, hidden=64, inner=96, limit=1.0):
    """`kinds` is one kind of matrix, or several joined by +, which the matrices take in turn."""
    random = np.random.default_rng(0)
    kinds = kinds.split("+")
    shapes = [(inner, hidden)] * (2 * count) + [(hidden, inner)] * count
    made = [random_matrix(folder / "shard", kinds[i % len(kinds)], shape, random) for i, shape in enumerate(shapes)]
    groups = [made[start : start + count] for start in range(0, 3 * count, count)]
    stored = [[matrix for matrix, _ in group] for group in groups]
    values = [np.stack([matrix for _, matrix in group]) for group in groups]
    return Experts(ExpertWeights("layer.experts", *stored, limit), *values)


def empty_experts(folder, kind, *, count, size):
    """Square experts that lie in a hole, so they may be of any size."""
    path = folder / "shard"
    with path.open("wb") as file:
        file.truncate(4 * size * size)

    def tensor(dtype, shape, *quantisation):
        return StoredTensor(FileRange(path, 0, math.prod(shape) * dtype.bitwidth // 8), dtype, shape, *quantisation)

    if kind in ("fp4", "fp8"):
        dtype, block = (TYPES.FLOAT4E2M1, (1, 32)) if kind == "fp4" else (TYPES.FLOAT8E4M3FN, (128, 128))
        matrix = tensor(dtype, (size, size), tensor(TYPES.FLOAT8E8M0, (size // block[0], size // block[1])), block)
    else:
        matrix = tensor(TYPES[kind.upper()], (size, size))
    return ExpertWeights("layer.experts", [matrix] * count, [matrix] * count, [matrix] * count, 10.0)


def relative_error(result, expected):
    return np.abs(result.astype(np.float64) - expected).max() / np.abs(expected).max()


def experts_model(weights, dtype=TYPES.FLOAT, *, top_k=3, tokens="tokens"):
    hidden = weights.gate[0].shape[1]
    inputs = [
        ir.val("x", dtype, [tokens, hidden]),
        ir.val("indices", TYPES.INT64, [tokens, top_k]),
        ir.val("shares", TYPES.FLOAT, [tokens, top_k]),
    ]
    output = ir.val("y", dtype, [tokens, hidden])
    placeholder = ir.node("Placeholder", inputs, outputs=[output], name="experts")
    graph = ir.Graph(inputs, [output], nodes=[placeholder], opset_imports={"": 18}, name="experts")
    model = ir.Model(graph, ir_version=10)
    write_experts(model, placeholder, weights, Names(model))
    return model


def save_experts(folder, weights, dtype=TYPES.FLOAT, **sizes):
    path = folder / "experts.onnx"
    save(experts_model(weights, dtype, **sizes), path, external_data=True)
    return path


def runnable(path):
    """Skips the test on the oldest supported onnxruntime, which has the Loop forms but neither QMoE's FP4 nor MoE."""
    if OLD_RUNTIME and any(node.op_type in ("QMoE", "MoE") for node in all_nodes(load(path))):
        pytest.skip("needs onnxruntime 1.32")
    return path


def random_feeds(weights, tokens, dtype=TYPES.FLOAT, *, top_k=3):
    """Some tokens name an expert twice, and the shares are of either sign and do not sum to one."""
    random = np.random.default_rng(tokens)
    return {
        "x": random.standard_normal((tokens, weights.gate[0].shape[1])).astype(dtype.numpy()),
        "indices": random.integers(0, len(weights.gate), (tokens, top_k)),
        "shares": random.uniform(-0.5, 1.5, (tokens, top_k)).astype(np.float32),
    }
