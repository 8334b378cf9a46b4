"""Writing a model's weights to one new data file, so that it points at no earlier one."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from mhc_graph_ops.graph.traversal import all_graphs, all_nodes
from mhc_graph_ops.io.protos import external_tensors
from mhc_graph_ops.io.serializing import to_proto
from mhc_graph_ops.io.streaming import streamed
from mhc_graph_ops.progress import progress

__all__ = ["ALIGNMENT", "MIN_EXTERNAL_BYTES", "embed_remaining_weights", "write_weights"]

# Shape inference reads small tensors, and only finds them inside the .onnx.
MIN_EXTERNAL_BYTES = 1024
# Lets runtimes map large weights instead of copying them.
ALIGNMENT = 4096


def write_weights(model: ir.Model, data_file: Path, size: int) -> onnx.ModelProto:
    """Returns the model as a proto that points at `data_file`."""
    with progress("Writing weights", size) as advance, _restoring_tensors(model):
        for graph in model.graphs():
            for value in graph.initializers.values():
                if isinstance(value.const_value, ir.ExternalTensor):
                    value.const_value = streamed(value.const_value)  # which keeps its holes
        ir.external_data.unload_from_model(
            model,
            data_file.parent,
            data_file.name,
            size_threshold_bytes=MIN_EXTERNAL_BYTES,
            convert_attributes=True,
            alignment=ALIGNMENT,
            callback=lambda tensor, _: advance(tensor.nbytes),
        )
        return to_proto(model)


@contextlib.contextmanager
def _restoring_tensors(model: ir.Model) -> Iterator[None]:
    weights = {value: value.const_value for graph in all_graphs(model) for value in graph.initializers.values()}
    attributes = {node: dict(node.attributes) for node in all_nodes(model)}
    try:
        yield
    finally:
        for value, tensor in weights.items():
            value.const_value = tensor
        for node, by_name in attributes.items():
            node.attributes.update(by_name)


def embed_remaining_weights(proto: onnx.ModelProto) -> None:
    """onnx-ir does not move the tensors of functions or of training, so these still point at the input's data file."""
    for tensor in external_tensors(proto):
        external = ir.serde.deserialize_tensor(tensor)
        if isinstance(external, ir.ExternalTensor) and Path(external.location).is_absolute():
            tensor.raw_data = external.tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
