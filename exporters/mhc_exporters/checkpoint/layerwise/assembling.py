"""Puts the model together from copies of the templates. Its weights point into the checkpoint, and none is read."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
import torch

from mhc_exporters.checkpoint.last_logits import add_logits_to_keep, keep_last_node
from mhc_exporters.checkpoint.layerwise.outline import Outline
from mhc_exporters.checkpoint.layerwise.template import Template, WeightUse
from mhc_exporters.checkpoint.layerwise.tracing import EXPERTS_DOMAIN, Templates
from mhc_exporters.checkpoint.layerwise.weights import Weights
from mhc_exporters.export.exporting import DEFAULT_OPSET
from mhc_graph_ops.graph.names import Names
from mhc_graph_ops.io.stored import StoredTensor
from mhc_graph_ops.io.streaming import Piece, StreamedTensor
from mhc_graph_ops.passes.experts import ExpertWeights, write_experts
from mhc_graph_ops.passes.functions import attach_functions

__all__ = ["INPUT_STREAMS", "Assembly", "assemble"]

INPUT_STREAMS = "input_streams"

_OUTPUT_STREAMS = "output_streams"
_TEXT_INPUTS = ("input_ids", "attention_mask", "position_ids")


@dataclasses.dataclass(frozen=True)
class Assembly:
    model: ir.Model
    parts: list[list[ir.Value]]  # the weights of the embedding, of each layer and of the head


def assemble(outline: Outline, templates: Templates, weights: Weights) -> Assembly:
    assembler = _Assembler(outline, templates, weights)
    flow = assembler.add_start()
    for index in outline.layers:
        flow = assembler.add_layer(index, flow)
    assembler.add_end(flow["streams"])
    attach_functions(assembler.model)
    return Assembly(assembler.model, assembler.parts)


class _Assembler:
    def __init__(self, outline: Outline, templates: Templates, weights: Weights) -> None:
        self._outline = outline
        self._templates = templates
        self._weights = weights
        self._first_layer = self._template_of(outline.layers.start)
        self._text = {name: _like(self._first_layer.inputs[name], name) for name in _TEXT_INPUTS}
        self._constants: dict[ir.Value, ir.Value] = {}
        self._graph = ir.Graph(
            list(self._text.values()), [], nodes=[], opset_imports={"": DEFAULT_OPSET}, name="main_graph"
        )
        self.model = ir.Model(self._graph, ir_version=self._first_layer.model.ir_version, producer_name="mhc-onnx")
        self.model.producer_version = importlib.metadata.version("mhc-onnx")
        self.model.metadata_props["mhc.padding"] = "anywhere"
        self.parts: list[list[ir.Value]] = []
        # Every copy has a prefix of its own, so only names that are made up later can clash.
        self._names = Names(self.model)

    def add_start(self) -> dict[str, ir.Value]:
        if self._templates.embedding is None:
            self._graph.inputs.append(_like(self._first_layer.inputs["streams"], INPUT_STREAMS))
            return {"streams": self._graph.inputs[-1]}
        module = self._outline.name_of(self._outline.decoder.embed_tokens)
        return self._add(self._templates.embedding, module, self._text, {"embed_tokens": module})

    def add_layer(self, index: int, flow: Mapping[str, ir.Value]) -> dict[str, ir.Value]:
        """`flow` holds what the layer before passes on. Returns what this one does."""
        template = self._template_of(index)
        past = {
            name: _like(value, name.replace("past.", f"past_key_values.{index}."))
            for name, value in template.inputs.items()
            if name.startswith("past.")
        }
        self._graph.inputs.extend(past.values())
        module = self._outline.name_of(self._outline.decoder.layers[index])
        outputs = self._add(template, module, {**self._text, **flow, **past}, {"layer": module})
        for name, state in past.items():
            present = outputs.pop(name.replace("past.", "present."))
            present.name = name.replace("past.", f"present.{index}.")
            present.shape = ir.Shape(_grown(size) for size in state.shape or ())
            self._graph.outputs.append(present)
        return outputs

    def add_end(self, streams: ir.Value) -> None:
        if self._templates.head is None:
            streams.name = _OUTPUT_STREAMS
            streams.shape = self._first_layer.inputs["streams"].shape
            self._graph.outputs.insert(0, streams)
            return
        modules = {name: self._outline.name_of(module) for name, module in self._outline.head_modules.items()}
        logits = self._add(self._templates.head, "head", {"streams": keep_last_node(self.model, streams)}, modules)[
            "logits"
        ]
        logits.name = "logits"
        self._graph.outputs.insert(0, logits)
        add_logits_to_keep(self.model)

    def _template_of(self, index: int) -> Template:
        return self._templates.layers[self._outline.family.kind(self._outline.config, index)]

    def _add(
        self, template: Template, prefix: str, inputs: Mapping[str, ir.Value], modules: Mapping[str, str]
    ) -> dict[str, ir.Value]:
        """Appends a copy of `template`. `modules` has the name in the whole model of each module that was traced."""
        known = len(self._graph.initializers)
        source = template.model.graph
        copy = source.clone()
        twins = dict(
            zip(
                [*source.inputs, *source.initializers.values()],
                [*copy.inputs, *copy.initializers.values()],
                strict=True,
            )
        )
        replacements = {value: inputs[name] for name, value in template.inputs.items() if value.uses()}
        replacements |= {value: self._constant(value, prefix) for value in source.initializers.values() if value.uses()}
        replacements |= {value: self._weight(value, use, modules) for value, use in template.weights.items()}
        for value, replacement in replacements.items():
            twins[value].replace_all_uses_with(replacement)
        outputs = dict(zip(template.outputs, copy.outputs, strict=True))
        _prefix_names(copy, prefix)
        nodes = list(copy)
        copy.outputs.clear()
        copy.remove(nodes)
        self._graph.extend(nodes)
        for node in nodes:
            if node.domain == EXPERTS_DOMAIN:
                write_experts(self.model, node, self._experts(f"{prefix}.mlp.experts"), self._names)
        self.parts.append(list(self._graph.initializers.values())[known:])
        return outputs

    def _constant(self, value: ir.Value, prefix: str) -> ir.Value:
        """All copies of a template share its constants."""
        if value not in self._constants:
            assert value.const_value is not None
            self._constants[value] = self._register(
                value, f"{prefix}/{value.name}", ir.tensor(value.const_value.numpy())
            )
        return self._constants[value]

    def _weight(self, value: ir.Value, use: WeightUse, modules: Mapping[str, str]) -> ir.Value:
        module, _, rest = use.name.partition(".")
        name = f"{modules[module]}.{rest}"
        assert value.dtype is not None and value.shape is not None
        stored = self._weights.matrices(name) if ".experts." in name else self._weights.stored(name)
        if math.prod(use.shape) < sum(math.prod(tensor.shape) for tensor in stored):
            (whole,) = stored
            stored = [whole.rows(use.first_row, use.first_row + use.shape[0])]
        if use.edits:
            nbytes = math.prod(use.shape) * value.dtype.bitwidth // 8
            sources = [source for tensor in stored for source in tensor.sources]
            pieces = [Piece.computed(nbytes, functools.partial(_edited, stored, use), sources)]
        else:
            pieces = [piece for tensor in stored for piece in tensor.pieces(use.dtype)]
        return self._register(value, name, StreamedTensor(pieces, value.dtype, value.shape.numpy()))

    def _register(self, like: ir.Value, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        value = _like(like, self._names.fresh(name))
        tensor.name = value.name
        value.const_value = tensor
        self._graph.register_initializer(value)
        return value

    def _experts(self, name: str) -> ExpertWeights:
        gate_up = self._weights.matrices(f"{name}.gate_up_proj")
        down = self._weights.matrices(f"{name}.down_proj")
        return ExpertWeights(name, gate_up[0::2], gate_up[1::2], down, float(self._outline.config.swiglu_limit))


def _like(value: ir.Value, name: str) -> ir.Value:
    return ir.val(name, shape=value.shape, type=value.type)


def _grown(size: int | ir.SymbolicDim) -> int | str:
    return size if isinstance(size, int) else str(size).replace("past_", "total_")


def _prefix_names(graph: ir.Graph, prefix: str) -> None:
    """The tracer's notes go too, as they name the layer that was traced."""
    inner = [value for subgraph in graph.subgraphs() for value in subgraph.inputs]
    for node in graph.all_nodes():
        node.name = f"{prefix}/{(node.name or node.op_type).removeprefix('layer.')}"
        node.metadata_props.clear()
        inner += node.outputs
    for value in inner:
        value.name = value.name and f"{prefix}/{value.name}"
        value.metadata_props.clear()


def _edited(stored: Sequence[StoredTensor], use: WeightUse) -> np.ndarray:
    arrays = [tensor.read(use.dtype) for tensor in stored]
    array = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
    array = array.reshape(use.shape)
    for op_type, argument in use.edits:
        array = _EDITS[op_type](array, argument)
    return array


def _transposed(array: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Through torch, which transposes in blocks. NumPy takes several times as long at these sizes."""
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.permute(axes).contiguous().numpy().view(array.dtype)


_EDITS: dict[str, Callable[[np.ndarray, tuple[int, ...]], np.ndarray]] = {
    "Cast": lambda array, to: array.astype(ir.DataType(to[0]).numpy()),
    "Reshape": np.reshape,
    "Transpose": _transposed,
}
