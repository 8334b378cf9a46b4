"""Whatever a ModelProto can hold is still there after a command has loaded and saved it."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from google.protobuf.message import Message
from onnx import TensorProto, helper, numpy_helper

import mhc_onnx
from mhc_graph_ops.io import load, save
from mhc_graph_ops.io.protos import external_tensors, tensors
from mhc_graph_ops.ops import schema
from support.cli import mhc_onnx_command
from support.operators import chain_model, one_node_model, parse_model, random_inputs

# Fields that the model below leaves empty, and why.
NOT_KEPT_AS_THEY_ARE = {
    "GraphProto.sparse_initializer": "made dense",
    "AttributeProto.sparse_tensor": "made dense",
    "AttributeProto.sparse_tensors": "no operator has one",
    "TensorProto.segment": "no runtime reads one",
    "TensorProto.external_data": "the file is written anew",
    "TensorProto.data_location": "the file is written anew",
}

TEXT = """
<ir_version: 11, opset_import: ["": 18, "local": 1, "vendor": 3], producer_name: "maker", producer_version: "2",
 domain: "org.example", model_version: 7, doc_string: "model", metadata_props: ["licence": "MIT"]>
main (float[N,300] x, bool go) => (float[N,300] y, float[300] w) <float[300] w, float[N,300] called> {
    called = local.Scale:fast <factor = 2.0> (x)
    y = If (go) <
        then_branch = yes () => (float[N,300] a) { a = Add (called, w) },
        else_branch = no () => (float[N,300] b) { b = Neg (called) }
    >
}
<domain: "local", overload: "fast", opset_import: ["": 18], doc_string: "function">
Scale <factor, table: tensor = float[1] {1}> (float[N,300] v) => (r) <float f> {
    f = Constant <value_float: float = @factor> ()
    t = Constant <value: tensor = @table> ()
    c = Constant <value = float[1] {1}> ()
    scaled = Mul (v, f)
    r = Sum (scaled, t, c)
}
"""


def weight(name, seed):
    tensor = numpy_helper.from_array(np.random.default_rng(seed).standard_normal(300, np.float32), name)
    return described(tensor)


def described(part):
    part.doc_string = "what it is for"
    if hasattr(part, "metadata_props"):
        part.metadata_props.add(key="note", value="kept")
    return part


def add_training(model, trained):
    info = model.training_info.add()
    info.initialization.CopyFrom(onnx.parser.parse_graph("start () => (float[300] first) { first = Neg (seed) }"))
    info.initialization.initializer.append(weight("seed", 9))
    info.algorithm.CopyFrom(onnx.parser.parse_graph(f'step () => (float[300] next) {{ next = Neg ("{trained}") }}'))
    info.initialization_binding.add(key=trained, value="first")
    info.update_binding.add(key=trained, value="next")


def every_type():
    tensor = helper.make_tensor_type_proto(TensorProto.FLOAT, [2, "n", None], ["DATA_BATCH", "", ""])
    tensor.denotation = "IMAGE"
    mapping = helper.make_map_type_proto(TensorProto.STRING, tensor)
    return [
        tensor,
        mapping,
        helper.make_sequence_type_proto(mapping),
        helper.make_optional_type_proto(helper.make_sequence_type_proto(tensor)),
        helper.make_sparse_tensor_type_proto(TensorProto.FLOAT, [3]),
        onnx.TypeProto(opaque_type=onnx.TypeProto.Opaque(domain="vendor", name="handle")),
    ]


def vendor_node(model):
    """Has an attribute of every kind, and runs on two devices."""
    kinds = [TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.DOUBLE, TensorProto.UINT64]
    typed = [helper.make_tensor(f"t{kind}", kind, [1], [1]) for kind in kinds]
    typed.append(helper.make_tensor("words", TensorProto.STRING, [2], [b"a" * 2000, b"b"]))
    branch = model.graph.node[1].attribute[0].g
    attributes = {"i": 1, "s": "text", "fs": [0.5], "ints": [1], "ss": ["a"], "ts": typed, "gs": [branch]}
    attributes |= {"tp": every_type()[1], "tps": every_type(), "t": weight("held", 3)}
    node = described(helper.make_node("Anything", ["x"], ["z"], "named", domain="vendor", **attributes))
    described(node.attribute[0])
    model.configuration.add(name="pair", num_devices=2, device=["npu0", "npu1"])
    placement = node.device_configurations.add(configuration_id="pair", pipeline_stage=1)
    sharding = placement.sharding_spec.add(tensor_name="x", device=[-1])
    sharding.index_to_device_group_map.add(key=-1, value=[0, 1])
    sharding.sharded_dim.add(axis=1).simple_sharding.add(dim_value=300, num_shards=2)
    sharding.sharded_dim.add(axis=0).simple_sharding.add(dim_param="N", num_shards=1)
    return node


def runnable_model():
    """With weights in each place that can hold one."""
    model = onnx.parser.parse_model(TEXT)
    model.graph.initializer.append(weight("w", 0))
    function = model.functions[0]
    function.attribute_proto[0].t.CopyFrom(weight("default", 1))
    function.node[2].attribute[0].t.CopyFrom(weight("constant", 2))
    add_training(model, "w")
    return model


def full_model():
    model = runnable_model()
    graph = model.graph
    graph.node.append(vendor_node(model))
    graph.input.extend(helper.make_value_info(f"in{i}", kind) for i, kind in enumerate(every_type()))
    graph.quantization_annotation.add(tensor_name="w").quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="w")
    for part in (graph, graph.input[0], graph.value_info[1], model.functions[0]):
        described(part)
    return model


def fields_set(message):
    """Each scalar in it, with the path that leads there. onnx-ir does not tell an empty field from an unset one."""
    for field, content in message.ListFields():
        for index, item in enumerate(content if field.is_repeated else [content]):
            step = (f"{message.DESCRIPTOR.full_name.removeprefix('onnx.')}.{field.name}", index)
            if isinstance(item, Message):
                yield from (((step, *path), value) for path, value in fields_set(item))
            elif item or field.is_repeated:
                yield (step,), item


def save_with_every_tensor_external(model, path):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    with path.with_name("weights").open("wb") as file:
        for tensor in (tensor for tensor in tensors(model) if tensor.raw_data):
            onnx.external_data_helper.set_external_data(tensor, "weights", file.tell(), len(tensor.raw_data))
            file.write(tensor.raw_data)
            tensor.ClearField("raw_data")
    path.write_bytes(model.SerializeToString())


def read_whole(path):
    model = onnx.load(path, load_external_data=False)
    for tensor in external_tensors(model):
        onnx.external_data_helper.load_external_data_for_tensor(tensor, str(path.parent))
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model


def test_the_model_here_uses_every_field_that_onnx_has():
    used = {name for path, _ in fields_set(full_model()) for name, _ in path}
    pending = [onnx.ModelProto.DESCRIPTOR]
    for message in pending:
        for field in message.fields:
            name = f"{message.full_name.removeprefix('onnx.')}.{field.name}"
            assert name in used or name in NOT_KEPT_AS_THEY_ARE
            if name in used and field.message_type not in (None, *pending):
                pending.append(field.message_type)


@pytest.mark.parametrize("external", [False, True])
def test_every_field_survives(tmp_path, external):
    path = tmp_path / "model.onnx"
    (save_with_every_tensor_external if external else onnx.save)(full_model(), path)
    save(load(path), path, check=False)
    (tmp_path / "weights").unlink(missing_ok=True)
    assert dict(fields_set(read_whole(path))) == dict(fields_set(full_model()))


@pytest.mark.parametrize("command", ["fuse", "lower"])
def test_external_tensors_in_a_function_come_along(tmp_path, command):
    feeds = {"x": np.ones((1, 300), np.float32), "go": np.array(True)}
    expected = 2 + sum(numpy_helper.to_array(weight("", seed)) for seed in range(3))
    model = runnable_model()
    model.ir_version = 10  # the newest that the oldest supported onnxruntime reads
    save_with_every_tensor_external(model, tmp_path / "in.onnx")
    getattr(mhc_onnx, command)(tmp_path / "in.onnx", tmp_path / "out.onnx")
    (tmp_path / "weights").unlink()
    np.testing.assert_allclose(mhc_onnx.Session(tmp_path / "out.onnx").run(None, feeds)[0][0], expected, atol=1e-6)


@pytest.mark.parametrize("command", ["fuse", "lower"])
def test_a_classifier_that_returns_maps(tmp_path, command):
    model = parse_model("""g (float[1,2] x) => (seq(map(int64, float)) y) {
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 7]> (x)
    }""")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    feeds = {"x": np.array([[0.25, 0.75]], np.float32)}
    getattr(mhc_onnx, command)(model, tmp_path / "out.onnx")
    for session in (ort.InferenceSession(tmp_path / "out.onnx"), mhc_onnx.Session(load(model))):
        assert session.run(None, feeds) == [[{4: 0.25, 7: 0.75}]]
    assert mhc_onnx_command("run", tmp_path / "out.onnx").status == 0


@pytest.mark.parametrize("command", ["fuse", "lower"])
def test_training_info_is_kept_in_place(tmp_path, command):
    model = chain_model()
    add_training(model, "site0.w")
    onnx.save(model, tmp_path / "model.onnx")
    getattr(mhc_onnx, command)(tmp_path / "model.onnx", tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx").training_info == model.training_info


def test_training_info_is_never_left_pointing_at_a_value_that_is_gone(tmp_path):
    path = tmp_path / "model.onnx"
    mhc_onnx.lower(one_node_model(schema.PRE_SINKHORN, random_inputs(schema.PRE_SINKHORN)), path)
    model = onnx.load(path)
    add_training(model, next(node for node in model.graph.node if node.op_type == "Sqrt").output[0])
    onnx.save(model, path)
    with pytest.raises(mhc_onnx.MhcError, match="Name another output, so that the input keeps its training_info"):
        mhc_onnx.fuse(path, path)
    assert onnx.load(path) == model
    result = mhc_onnx_command("fuse", path, tmp_path / "out.onnx")
    assert not onnx.load(tmp_path / "out.onnx").training_info
    assert "only the input has the training_info" in result.err
