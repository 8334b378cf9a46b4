"""The node builder, and the running of passes."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from mhc_graph_ops.analysis import infer_node
from mhc_graph_ops.commands.convert import LOWERING_PASSES
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.builder import Builder
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.passes.annotation import add_missing_shapes
from mhc_graph_ops.passes.functions import attach_functions
from mhc_graph_ops.passes.lowering import lower_all_nodes
from mhc_graph_ops.passes.running import run_passes
from support.operators import chain_model, parse_model, plain_session

X = np.float32([[1, 2], [3, 4]])
NEGATE = "g (float[p,2] x) => (float[p,2] y) { y = Neg (x) }"
CALL = """g (float[p,2] x) => (float[p,2] y) { y = local.Negate (x) }
<domain: "local", opset_import: ["": 18]> Negate (a) => (b) { b = Neg (a) }"""


def output_of(model):
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    return plain_session(proto).run(["y"], {"x": X})[0]


def test_new_nodes_get_names_types_and_the_anchor_s_place():
    model = ir.from_proto(parse_model(NEGATE))
    build = Builder(model.graph[0], Names(model), infer=infer_node)
    doubled = build.add("Add", model.graph.inputs[0], model.graph.inputs[0])
    build.replace_anchor([build.add("Add", doubled, build.scalar(1, ir.DataType.FLOAT))])
    assert (doubled.dtype, doubled.shape) == (ir.DataType.FLOAT, ir.Shape(["p", 2]))
    assert [node.name for node in model.graph] == ["Neg/Add", "Neg/Constant", "Neg/Add_1"]
    np.testing.assert_array_equal(output_of(model), 2 * X + 1)


def test_discarded_work_leaves_no_trace():
    model = ir.from_proto(parse_model(NEGATE))
    before = ir.to_proto(model)
    (x,) = model.graph.inputs
    build = Builder(model.graph[0], Names(model), deferred=True)
    build.add("Mul", x, build.initializer(np.float32([2, 3]), "scale"))
    build.discard()
    assert ir.to_proto(model) == before
    assert list(x.consumers()) == [model.graph[0]]


@pytest.mark.parametrize("in_function", [False, True])
def test_committed_weights_suit_the_graph_that_gets_them(in_function):
    model = ir.from_proto(parse_model(CALL if in_function else NEGATE))
    (anchor,) = model.functions["local", "Negate", ""] if in_function else model.graph
    build = Builder(anchor, Names(model), deferred=True)
    scaled = build.add("Mul", anchor.inputs[0], build.initializer(np.float32([2, 3]), "scale"))
    build.commit(in_function=in_function)
    build.replace_anchor([scaled])
    assert len(model.graph.initializers) == (not in_function)
    np.testing.assert_array_equal(output_of(model), X * [2, 3])


def test_passes_say_whether_they_changed_the_model():
    model = ir.from_proto(chain_model())
    passes = [*LOWERING_PASSES, add_missing_shapes]
    assert lower_all_nodes in run_passes(model, passes)
    assert run_passes(model, passes) == []


def test_an_error_for_the_user_comes_out_of_a_pass_as_it_is():
    model = ir.from_proto(chain_model())
    model.opset_imports[""] = 11
    with pytest.raises(MhcError, match="opset 11"):
        run_passes(model, [attach_functions])
