"""Sites are recognised on the assumption that sizes which meet are equal. The result must hold where they are not."""

import onnx
import pytest
import torch

from support import spellings
from support.fusing import assert_same_function, export_legacy, fused, normal, operator_counts, run_plain, site_counts
from support.operators import parse_model

BATCHES = [(1, 3), (3, 1), (3, 3)]

POST = """
    last = Constant <value = int64[1] {-1}> ()
    second_last = Constant <value = int64[1] {-2}> ()
    column = Unsqueeze (gate, last)
    row = Unsqueeze (h, second_last)
    written = Mul (column, row)
    mixed = Einsum <equation = "bsji,bsjd->bsid"> (res, x)
    y = Add (written, mixed)
"""
POST_INPUTS = {"x": (5, 4, 8), "res": (5, 4, 4), "h": (5, 8), "gate": (5, 4)}


def assert_declared_shapes_hold(model, feeds):
    exposed = onnx.load_from_string(model.SerializeToString())
    written = {name for node in model.graph.node for name in node.output}
    exposed.graph.output.extend(value for value in model.graph.value_info if value.name in written)
    arrays = [*(feeds[value.name] for value in exposed.graph.input), *run_plain(exposed, feeds)]
    sizes = {}
    for value, array in zip((*exposed.graph.input, *exposed.graph.output), arrays, strict=True):
        for dim, size in zip(value.type.tensor_type.shape.dim, array.shape, strict=False):
            if dim.dim_param:
                assert sizes.setdefault(dim.dim_param, size) == size, value.name
            elif dim.HasField("dim_value"):
                assert dim.dim_value == size, value.name


@pytest.mark.parametrize("summed", POST_INPUTS)
def test_a_post_whose_input_is_a_sum_of_two_batches(summed):
    shapes = {"a" if name == summed else name: ("p", *shape) for name, shape in POST_INPUTS.items()}
    shapes["b"] = ("q", *POST_INPUTS[summed])
    inputs = ", ".join(f"float[{','.join(map(str, shape))}] {name}" for name, shape in shapes.items())
    model = parse_model(f"post ({inputs}) => (float[?,5,4,8] y) {{ {summed} = Add (a, b) {POST} }}")
    result, _ = fused(model)
    assert site_counts(result) == (0, 1)
    for p, q in BATCHES:
        sizes = {"p": p, "q": q}
        feeds = {name: normal(sizes[shape[0]], *shape[1:], seed=ord(name[0])) for name, shape in shapes.items()}
        assert_same_function(model, result, feeds)
        assert_declared_shapes_hold(result, feeds)


@pytest.mark.parametrize("spelling", ["tile_kernels", "vllm"])
def test_a_whole_site_on_a_sum_of_two_batches(spelling):
    streams = (5, spellings.N, spellings.D)
    model = export_legacy(spellings.build(spelling), torch.from_numpy(normal(2, *streams)), dynamic_axes=(0,))
    del model.graph.input[:]
    for name, batch in (("a", "p"), ("b", "q")):
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (batch, *streams)))
    model.graph.node.insert(0, onnx.helper.make_node("Add", ["a", "b"], ["x"]))
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "larger"
    result, _ = fused(model)
    assert site_counts(result) == (1, 1)
    assert "Expand" not in operator_counts(result)
    for p, q in BATCHES:
        feeds = {"a": normal(p, *streams), "b": normal(q, *streams, seed=1)}
        assert_same_function(model, result, feeds)
        assert_declared_shapes_hold(result, feeds)
