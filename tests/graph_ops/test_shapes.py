"""What shape inference claims is compared with the shapes that a real run gives."""

import itertools
import logging.handlers
import warnings

import numpy as np
import onnx
import onnx_ir as ir
import onnx_shape_inference
import onnxruntime as ort
import pytest
from onnx.backend.test.case import node as node_cases

import mhc_onnx
from mhc_graph_ops.analysis import Shapes
from mhc_graph_ops.analysis.binding import bind_axes
from mhc_graph_ops.analysis.inference import require_working_library
from mhc_graph_ops.errors import MhcError
from support.operators import parse_model

END = 2**63 - 1
CONSTANTS = {"zero": 0, "one": 1, "two": 2, "minus": -1, "sixteen": 16, "end": END, "start": -END}
COUNTS = "rows = Shape <end = 1> (a)  others = Shape <end = 1> (b) "
FLAG = "total = ReduceSum <keepdims = 0> (a)  limit = Constant <value = float {8}> ()  flag = Greater (total, limit) "

# Each writes `z` from a [p,8] and b [q,8], and is followed by the shape that can be proved for it.
CASES = {
    "a sum": ("z = Add (a, b)", [None, 8]),
    "a sum of equal sizes": ("n = Neg (a)  z = Add (a, n)", ["p", 8]),
    "a comparison": ("z = Less (a, b)", [None, 8]),
    "a choice": ("c = IsNaN (b)  z = Where (c, a, a)", [None, 8]),
    "integers": ("i = Cast <to = 7> (a)  j = Cast <to = 7> (b)  z = Max (i, j)", [None, 8]),
    "Einsum": ('z = Einsum <equation = "ij,ij->ij"> (a, b)', [None, 8]),
    "Einsum over an axis of 1": ('m = ReduceSum (a, zero)  z = Einsum <equation = "ij,ij->ji"> (m, b)', [8, "q"]),
    "MatMul": ("r = Unsqueeze (a, one)  c = Unsqueeze (b, two)  z = MatMul (r, c)", [None, 1, 1]),
    "Expand": ("s = Shape (b)  z = Expand (a, s)", [None, 8]),
    "a size that only cancels if two are equal": (
        COUNTS + "s = Add (a, b)  t = Concat <axis = 0> (rows, minus)  z = Reshape (s, t)",
        ["p", None],
    ),
    "a slice that may be cut short": ("z = Slice (a, zero, sixteen, zero)", [None, 8]),
    "a slice of the other axis": ("z = Slice (a, one, end, one)", ["p", 7]),
    "a slice up to a size": (COUNTS + "c = Concat <axis = 0> (a, b)  z = Slice (c, zero, rows, zero)", ["p", 8]),
    "a slice up to minus a size": (COUNTS + "n = Neg (others)  z = Slice (a, zero, n, one)", ["p", None]),
    "a reversed axis": ("z = Slice (a, minus, start, zero, minus)", ["p", 8]),
    "a reversed shape": ("s = Shape (a)  r = Slice (s, minus, start, zero, minus)  z = ConstantOfShape (r)", [8, "p"]),
    "Squeeze without axes": ("z = Squeeze (a)", None),
    "an uneven split": (
        COUNTS + "c = Concat <axis = 0> (a, b)  s = Concat <axis = 0> (rows, others)  w, z = Split (c, s)",
        ["q", 8],
    ),
    "a size cast to bool": (
        COUNTS + "t = Cast <to = 9> (rows)  i = Cast <to = 7> (t)  z = ConstantOfShape (i)",
        [None],
    ),
    "a row of a matrix of sizes": (
        """s = Shape (a)  t = Shape (b)  c = Concat <axis = 0> (s, t)  square = Concat <axis = 0> (two, two)
        m = Reshape (c, square)  row = Gather (m, one)  flat = Reshape (row, two)  z = ConstantOfShape (flat)""",
        [None, None],
    ),
    "expand(-1, 8) from the legacy exporter": (
        COUNTS
        + """target = Concat <axis = 0> (others, minus)  ones = ConstantOfShape <value = int64[1] {1}> (two)
        keeps = Equal (target, minus)  s = Where (keeps, ones, target)  m = ReduceSum (a, zero)  z = Expand (m, s)""",
        ["q", 8],
    ),
    "half of the elements": ("s = Shape (a)  n = ReduceProd (s)  h = Div (n, two)  z = ConstantOfShape (h)", ["4*p"]),
    "a branch of unknown rank": (
        FLAG
        + """z = If (flag) <then_branch = yes () => (float[?,8] t) { t = Neg (a) },
        else_branch = no () => (float[] e) { e = Squeeze (a) }>""",
        None,
    ),
    "a scan whose body declares no sizes": (
        """m = ReduceSum <keepdims = 0> (a, one)
        w, z = Scan <num_scan_inputs = 1, scan_input_axes = [-1], body = step (float[?] s, float[?] column) =>
            (float[?] next, float[?] out) { next = Add (s, column)  out = Neg (next) }> (m, a)""",
        [8, "p"],
    ),
    "a loop that may not start": (
        FLAG
        + """count = Constant <value = int64 {3}> ()
        w, z = Loop (count, flag, a) <body = step (int64 i, bool go, float[?,8] s) =>
            (bool on, float[?,8] next, int64 out) { on = Identity (go)  next = Neg (b)  out = Identity (i) }>""",
        [None],
    ),
}


def model_of(body):
    constants = "".join(f"{name} = Constant <value = int64[1] {{{n}}}> () " for name, n in CONSTANTS.items())
    return parse_model(f"g (float[p,8] a, float[q,8] b) => (int64 y) {{ {constants} {body}  y = Size (z) }}")


def contradictions(shapes, arrays):
    """The values whose claimed type or shape does not fit their array. A symbol must have one size throughout."""
    sizes = {}
    for value, array in arrays.items():
        for size, real in zip(shapes.of(value) or (), array.shape, strict=False):
            if getattr(size, "is_Symbol", False):
                sizes.setdefault(size, real)
    wrong = []
    for value, array in arrays.items():
        claim = shapes.of(value)
        if claim is not None:
            found = [size if isinstance(size, int) else size.subs(sizes) for size in claim]
            is_open = [not isinstance(size, int) and not size.is_number for size in found]
            fits = all(free or size == real for size, real, free in zip(found, array.shape, is_open, strict=False))
            if len(claim) != array.ndim or not fits:
                wrong.append(f"{value.name} is {array.shape}, not {claim}")
        if shapes.dtype(value) not in (None, ir.tensor(array).dtype):
            wrong.append(f"{value.name} is {array.dtype}, not {shapes.dtype(value)}")
    return wrong


def real_runs(proto):
    """Every value of the graph by name, for each choice of p and q with which it runs."""
    exposed = onnx.load_from_string(proto.SerializeToString())
    names = [name for node in exposed.graph.node for name in node.output if name != "y"]
    exposed.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.enable_mem_reuse = False
    session = ort.InferenceSession(exposed.SerializeToString(), options)
    for p, q in [(1, 3), (3, 1), (3, 3), (20, 1)]:
        feeds = {"a": np.ones((p, 8), np.float32), "b": np.ones((q, 8), np.float32)}
        yield feeds | dict(zip(names, session.run(names, feeds), strict=True))


@pytest.mark.parametrize("case", CASES)
def test_proved_shapes_hold_on_every_run_and_only_they_are_written(case):
    body, expected = CASES[case]
    proto = model_of(body)
    model = ir.from_proto(proto)
    values = ir.convenience.create_value_mapping(model.graph)
    shapes = Shapes(model)
    for arrays in real_runs(proto):
        assert contradictions(shapes, {values[name]: array for name, array in arrays.items()}) == []
    shapes.annotate(values["z"])
    assert values["z"].shape == (None if expected is None else ir.Shape(expected))


def test_the_assumed_shape_takes_sizes_that_meet_to_be_equal():
    model = ir.from_proto(model_of("s = Add (a, b)  z = Mul (b, s)"))
    values = ir.convenience.create_value_mapping(model.graph)
    shapes = Shapes(model)
    a, b, s, z = (values[name] for name in "absz")
    assert shapes.assumed(z) == shapes.of(a)
    assert shapes.of(z) == shapes.of(s) not in (shapes.of(a), shapes.of(b))


@pytest.mark.parametrize(
    ("declared", "expected"), [(["q", 8], ["q", 8]), (["unk__1", 8], [None, 8]), ([3, 8], [None, 8])]
)
def test_a_file_may_say_which_side_of_a_broadcast_wins_but_not_fix_its_size(declared, expected):
    model = ir.from_proto(model_of("z = Add (a, b)"))
    z = model.graph[-1].inputs[0]
    z.shape = ir.Shape(declared)
    Shapes(model).annotate(z)
    assert z.shape == ir.Shape(expected)


def test_inference_leaves_the_model_as_it_was():
    model = ir.from_proto(model_of("z = Add (a, b)"))
    z = model.graph[-1].inputs[0]
    z.dtype = ir.DataType.DOUBLE  # stale
    assert Shapes(model).dtype(z) == ir.DataType.FLOAT
    assert (z.dtype, z.shape) == (ir.DataType.DOUBLE, None)


def backend_cases():
    with warnings.catch_warnings(action="ignore"):  # the expected outputs overflow on purpose
        cases = node_cases.collect_testcases(None)
    return [case for case in cases if len(case.model.graph.node) <= 30]


def is_array(item):
    return isinstance(item, np.ndarray) and item.dtype != object


@pytest.mark.slow
def test_no_claim_contradicts_onnx_s_own_examples():
    """They give axes, sizes and scales as graph inputs, so a guess at one of them shows."""
    wrong = []
    for case, is_dynamic in itertools.product(backend_cases(), (False, True)):
        model = ir.from_proto(case.model)
        inputs, outputs = case.data_sets[0]
        for value in model.graph.outputs:
            value.shape = value.type = None
        for value in model.graph.inputs if is_dynamic else ():
            value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
        pairs = zip((*model.graph.inputs, *model.graph.outputs), (*inputs, *outputs), strict=True)
        arrays = {
            value: array for value, array in pairs if is_array(array) and not isinstance(value.type, ir.OptionalType)
        }
        shapes = Shapes(model)
        wrong += [f"{case.name}: {claim}" for claim in contradictions(shapes, arrays)]
        wrong += [f"{case.name}: {value.name} has no type" for value in arrays if shapes.dtype(value) is None]
    assert not wrong, "\n".join(wrong)


@pytest.fixture
def logged_warnings():
    handler = logging.handlers.BufferingHandler(100)
    handler.setLevel(logging.WARNING)
    logging.getLogger().addHandler(handler)
    yield handler.buffer
    logging.getLogger().removeHandler(handler)


@pytest.fixture
def replace_rule(monkeypatch):
    """Stands for an upgrade of the library, in a new process."""
    registry = onnx_shape_inference.registry
    original = registry.get

    def replace(op_type, rule):
        def get(domain, name, version):
            return rule if name == op_type else original(domain, name, version)

        monkeypatch.setattr(registry, "get", get)
        require_working_library.cache_clear()

    return replace


def wrong_shape(context, node):
    context.set_shape_and_dtype(node.outputs[0], node.inputs[0].shape, node.inputs[0].dtype)


@pytest.mark.parametrize("rule", [None, lambda node: None, wrong_shape], ids=["gone", "other arguments", "wrong"])
def test_an_upgrade_that_breaks_the_library_stops_fuse(rule, replace_rule, tmp_path):
    replace_rule("Reshape", rule)
    with pytest.raises(MhcError, match=r"onnx-shape-inference .* does not work .*pip install"):
        mhc_onnx.fuse(model_of("z = Neg (a)"), tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_a_failure_on_a_rarer_operator_is_reported_once(replace_rule, logged_warnings, tmp_path):
    replace_rule("Tanh", lambda node: None)
    mhc_onnx.fuse(model_of("t = Tanh (a)  z = Tanh (t)"), tmp_path / "out.onnx")
    (record,) = logged_warnings
    assert "the Tanh node that writes 't' (TypeError" in record.getMessage()
    assert "nodes in all: 2" in record.getMessage()


@pytest.mark.parametrize(
    ("odd", "warning_count"),
    [("local.Unknown (a)", 0), ("Concat <axis = 5> (a, b)", 0), ("Where (a)", 0), ("MatMul (a, a, a)", 1)],
)
def test_an_odd_node_costs_only_its_own_shape(odd, warning_count, logged_warnings):
    model = ir.from_proto(model_of(f"odd = {odd}  after = Neg (odd)  z = Transpose (b)"))
    z = model.graph[-1].inputs[0]
    Shapes(model).annotate(z)
    assert z.shape == ir.Shape([8, "q"])
    assert len(logged_warnings) == warning_count


def test_binding_names_every_dynamic_axis():
    axes = {}
    bind_axes(ir.val("x", shape=["batch", None, 8]), [2, 5, 8], axes)
    bind_axes(ir.val("mask", shape=["batch", "past + 1"]), [2, 9], axes)
    assert axes == {"batch": 2, "x[1]": 5, "past + 1": 9}


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([2, 2], r"it must be \[n,n,8\]"),
        ([2, 2, 9], r"it must be \[n,n,8\]"),
        ([-2, -2, 8], r"it must be \[n,n,8\]"),
        (["2", "2", "1~8"], r"it must be \[n,n,8\]"),
        ([2, 3, 8], "Axis 'n' is 3 in input 'x' and 2"),
        (["1~4", "2", "8"], "Axis 'n' is 2 in input 'x' and 1~4"),
    ],
)
def test_binding_refuses_a_contradiction(shape, message):
    with pytest.raises(MhcError, match=message):
        bind_axes(ir.val("x", shape=["n", "n", 8]), shape, {})
