"""One small model for each form of a standard operator that GE mishandles, with inputs that show the difference."""

import dataclasses

import numpy as np
import onnx

from support.operators import BFLOAT16, parse_model

_TYPE_NAMES = {"float32": "float", "float64": "double"}


@dataclasses.dataclass
class Case:
    """`body` computes `outputs` from the `feeds`, which are the model's inputs, and from `constants`."""

    name: str
    outputs: str
    body: str
    feeds: dict
    constants: str = ""
    opset: int = 18

    def model(self, open_sizes=False):
        inputs = []
        for name, array in self.feeds.items():
            is_open = open_sizes and name == "x"
            sizes = [f"n{axis}" if is_open else str(size) for axis, size in enumerate(array.shape)]
            dtype = _TYPE_NAMES.get(array.dtype.name, array.dtype.name)
            inputs.append(f"{dtype}[{','.join(sizes)}] {name}" if sizes else f"{dtype} {name}")
        constants = f"<{self.constants}>" if self.constants else ""
        model = parse_model(f"g ({', '.join(inputs)}) => ({self.outputs}) {constants} {{ {self.body} }}", self.opset)
        del model.opset_import[1:]
        for value in model.graph.output:  # only the type is given
            value.type.tensor_type.ClearField("shape")
        return onnx.shape_inference.infer_shapes(model)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape).astype(dtype)


def ints(*rows, dtype=np.int64):
    return np.array(rows, dtype)


X = {"x": normal(3, 4)}
CUBE = {"x": normal(2, 3, 4)}
TIES = {"x": np.array([[1, 5, 5, 1], [2, 2, 0, 0], [7, 7, 7, 7]], np.float32)}
SIGNS = {"x": ints(-5, 5, -5, 5, -8, 0, 7), "d": ints(4, 4, -4, -4, 4, -3, 1)}
SCATTER = {**CUBE, "i": ints([0, -1], [-1, 0], [0, 2]), "u": normal(3, 4)}
K = "int64[1] k = {2}"
ROWS = "int64[1] a = {1}"

_SCAN = """s, y = Scan <num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
    scan_output_axes = [1], scan_output_directions = [1],
    body = b (float[3] old, float[3] p, float[3] q) => (float[3] new, float[3] out) <float[3] w = {1, 2, 3}> {
        mixed = Mul (old, p)  new = Add (mixed, q)  scaled = Mul (new, w)  out = Add (scaled, first)
    }> (first, x, z)"""
_LOOP = """s, y = Loop <body = b (int64 i, bool go, float[?,4] old) => (bool on, float[?,4] new, float[4] out) {
        on = Identity (go)  out = Gather (x, i)  twice = Add (x, out)  new = Concat <axis = 0> (old, twice)
    }> (n, "", x)"""
_NESTED = """y = Loop <body = b (int64 i, bool go, float[3,4] old) => (bool on, float[3,4] new) {
        on = Constant <value = bool {1}> ()  count = Add (i, n)
        new = Loop <body = c (int64 j, bool go2, float[3,4] a) => (bool on2, float[3,4] sum) {
            on2 = Identity (go2)  sum = Add (a, x)
        }> (count, "", old)
    }> (n, "", x)"""

CASES = [
    Case("topk", "bool y, int64 i", "v, i = TopK (x, k)  y = Equal (i, k)", X, K),
    Case("argmin", "int64 y", "i = ArgMin <axis = 1> (x)  y = Add (i, k)", X, K),
    Case("argmax last", "int64 y", "y = ArgMax <axis = -1, select_last_index = 1> (x)", TIES),
    Case("argmin last", "int64 y", "y = ArgMin <keepdims = 0, select_last_index = 1> (x)", TIES),
    Case("mod", "int64 y", "y = Mod (x, d)", SIGNS),
    Case("mod int32", "int32 y", "y = Mod (x, d)", {name: a.astype(np.int32) for name, a in SIGNS.items()}),
    Case("gemm", "float y", "y = Gemm <alpha = 0.25, transB = 1> (x, x)", X),
    Case("pad", "float y", 'y = Pad (x, p, "", a)', CUBE, "int64[4] p = {1, 2, 0, 3}, int64[2] a = {-1, 0}"),
    Case("gather_nd", "float y", "y = GatherND (x, i)", {**CUBE, "i": ints([0, -1], [-2, 1])}),
    Case("gather_nd batch", "float y", "y = GatherND <batch_dims = 1> (x, i)", {**CUBE, "i": ints([2], [-3])}),
    Case(
        "gather_nd batches",
        "float y",
        "y = GatherND <batch_dims = 2> (x, i)",
        {**CUBE, "i": ints([[3], [0], [-1]], [[1], [2], [1]])},
    ),
    Case(
        "gather_elements",
        "float y",
        "y = GatherElements <axis = -1> (x, i)",
        {**X, "i": ints([-1], [0], [-3], dtype=np.int32)},
    ),
    Case("scatter_nd", "float y", "y = ScatterND (x, i, u)", SCATTER | {"i": ints([0, -1], [-1, 0], [0, 1])}),
    Case("scatter_nd add", "float y", 'y = ScatterND <reduction = "add"> (x, i, u)', SCATTER),
    Case("scatter_nd mul", "float y", 'y = ScatterND <reduction = "mul"> (x, i, u)', SCATTER),
    Case(
        "scatter_elements bool",
        "bool y",
        "y = ScatterElements <axis = 1> (x, i, u)",
        {"x": normal(2, 4) > 0, "i": ints([-1, 0], [1, -2]), "u": normal(2, 2) > 0},
    ),
    Case(
        "one_hot",
        "float y",
        "y = OneHot <axis = 1> (x, n, v)",
        {"x": ints([0, -1, 3], [5, -3, -4])},
        "float n = {3}, float[2] v = {-1, 2}",
    ),
    Case("eye", "int32 y", "y = EyeLike <k = -1> (x)", {"x": np.ones((4, 3), np.int32)}),
    Case("clip", "float y", "y = Clip (x)", X),
    Case("expand", "float y", "y = Expand (x, s)", {"x": normal(2, 3, 1)}, "int64[1] s = {5}"),
    Case("expand by a shape", "float y", "s = Shape (z)  y = Expand (x, s)", {"x": normal(2, 1, 1), "z": normal(3, 4)}),
    Case("transpose", "float y", "y = Transpose (x)", CUBE),
    Case("split", "float y, float z", "y, z = Split <num_outputs = 2> (x)", X),
    Case("split empty", "float y, float z", "y, e, z = Split (x, s)", X, "int64[3] s = {1, 0, 2}"),
    Case("shape", "float y", "s = Shape <start = 1> (x)  c = Cast <to = 1> (s)  y = Mul (x, c)", X),
    Case("constant", "float y", "c = Constant <value_float = 0.5> ()  y = Mul (x, c)", X),
    Case("fill", "bool y", "s = Shape (x)  f = ConstantOfShape <value = bool[1] {1}> (s)  y = Not (f)", X),
    Case("cast_like", "float y", "c = CastLike (k, x)  y = Mul (x, c)", X, K),
    Case("depth_to_space", "float y", "y = DepthToSpace <blocksize = 1> (x)", {"x": normal(1, 2, 3, 4)}),
    Case("matmul vector", "float y", "y = MatMul (x, v)", {**CUBE, "v": normal(4)}),
    Case("matmul vectors", "float y", "y = MatMul (x, x)", {"x": normal(4)}),
    Case("vector matmul", "float y", "y = MatMul (v, x)", {**CUBE, "v": normal(3)}),
    Case("pow", "float y", "y = Pow (x, k)", X, K),
    Case("pow float16", "float16 y", "y = Pow (x, e)", {"x": normal(3, dtype=np.float16)}, "float e = {2}"),
    Case("pow int", "int32 y", "y = Pow (x, e)", {"x": ints(3, -4, 4097, dtype=np.int32)}, "float e = {2}"),
    Case("sum", "float y", "y = Sum (x, v, x)", {**X, "v": normal(4)}),
    Case("mean", "float y", "y = Mean (x, v, x)", {**X, "v": normal(4)}),
    Case("sum_square", "float y", "y = ReduceSumSquare <keepdims = 0> (x, a)", CUBE, ROWS),
    Case("l1", "float y", "y = ReduceL1 (x, a)", CUBE, ROWS),
    Case("l2", "float16 y", "y = ReduceL2 (x)", {"x": np.array([300, -400], np.float16)}),
    Case("is_inf", "bool y", "y = IsInf <detect_positive = 0> (x)", {"x": np.array([np.inf, -np.inf, -1], "f")}),
    Case("selu", "float y", "y = Selu <alpha = 2.0, gamma = 3.0> (x)", X),
    Case("prelu", "float y", "y = PRelu (x, v)", {**CUBE, "v": normal(4)}),
    Case(
        "layer_norm",
        "float16 y",
        "y = LayerNormalization (x, w)",
        {"x": normal(3, 4, dtype=np.float16), "w": normal(4, dtype=np.float16)},
    ),
    Case("loss", "float y", "y = SoftmaxCrossEntropyLoss (x, i)", {**X, "i": ints(0, 2, 0)}),
    Case("dropout", "float y", "y = Dropout (x)", X),
    Case("conv", "float y", "y = Conv (x, w)", {**CUBE, "w": normal(5, 3, 2)}),
    Case("global_max_pool", "float y", "y = GlobalMaxPool (x)", {"x": normal(1, 2, 3, 4, 5)}),
    Case("einsum", "bfloat16 y", 'y = Einsum <equation = "ij,kj->ik"> (x, x)', {"x": normal(3, 4, dtype=BFLOAT16)}),
    Case("neg int16", "int32 y", "s = Cast <to = 5> (x)  n = Neg (s)  y = Cast <to = 6> (n)", {"x": ints(1, -2)}),
    Case("old softmax", "float y, float z", "y = Softmax (x)  z = LogSoftmax (x)", CUBE, opset=11),
    Case("old hardmax", "float y", "y = Hardmax <axis = 0> (x)", CUBE, opset=12),
    Case(
        "old axes",
        "float y, float z",
        "a = Unsqueeze <axes = [0, -1]> (x)  b = ReduceSum <axes = [1]> (a)  c = Squeeze <axes = [0]> (b)  "
        "d = Dropout <ratio = 0.5> (c)  y, z = Split <axis = 1, split = [1, 3]> (d)",
        X,
        opset=11,
    ),
]

# These need their sizes fixed.
LOOP_CASES = [
    Case("scan", "float s, float y", _SCAN, {**X, "z": normal(4, 3), "first": normal(3)}),
    Case("loop", "float s, float y", _LOOP, X, "int64 n = {3}"),
    Case("nested loops", "float y", _NESTED, X, "int64 n = {2}"),
]
