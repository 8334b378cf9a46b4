"""The written model, cut after the embedding and after each MhcPost, so that one section can run at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir

from mhc_exporters.checkpoint.layerwise.check.texts import Text
from mhc_graph_ops.graph.traversal import read_by
from mhc_graph_ops.ops import schema
from mhc_graph_ops.runtime.decoder import empty_cache
from mhc_graph_ops.runtime.session import Session

__all__ = ["Flow", "Observed", "Section", "Sections", "run_section"]

# What the sections so far have left for later ones, by value name: an array for each step of a text.
Flow = dict[str, list[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Section:
    model: ir.Model
    streams: str | None  # the input that holds the streams
    watched: dict[str, str]  # the names of the values that the check judges, by their roles
    choices: list[str]  # the indices that each TopK picks
    passed_on: list[str]  # the values that later sections read
    used_up: list[str]  # the inputs that no later section reads


@dataclasses.dataclass(frozen=True)
class Observed:
    """A section's values over a whole text, each [B,S,...]."""

    values: dict[str, np.ndarray]
    choices: list[np.ndarray]


class Sections:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        ours = [node for node in model.graph if node.domain == schema.DOMAIN]
        self._sites = list(zip(ours[0::2], ours[1::2], strict=True))
        self._owners: dict[ir.Node, int] = {}
        self._nodes: dict[int, list[ir.Node]] = {}
        # The embedding is section -1, site k is section k, and the head comes last.
        self._claim(-1, [self._sites[0][0].inputs[0]])
        states = [value for value in model.graph.outputs if str(value.name).startswith("present.")]
        layers = list(dict.fromkeys(str(state.name).split(".")[1] for state in states))
        for number, (_, post) in enumerate(self._sites):
            own = [state for state in states if str(state.name).split(".")[1] == layers[number // 2]]
            self._claim(number, [*post.outputs, *own])
        self._claim(len(self._sites), model.graph.outputs)
        for node in model.graph:
            if node in self._owners:
                self._nodes.setdefault(self._owners[node], []).append(node)

    def embedding(self) -> Section:
        return self._section(-1, None, {"y": self._sites[0][0].inputs[0]})

    def site(self, number: int) -> Section:
        """The gates are taken where MhcPost reads them, so that nothing between the two nodes goes unseen."""
        pre, post = self._sites[number]
        _, h_res, h_out, h_post = post.inputs
        watched = {"h_post": h_post, "h_res": h_res, "h_in": pre.outputs[0], "h_out": h_out, "y": post.outputs[0]}
        return self._section(number, self._sites[number - 1][1].outputs[0] if number else pre.inputs[0], watched)

    def head(self) -> Section:
        return self._section(len(self._sites), self._sites[-1][1].outputs[0], {"logits": self._model.graph.outputs[0]})

    def _claim(self, number: int, values: Iterable[ir.Value | None]) -> None:
        pending = list(values)
        while pending:
            value = pending.pop()
            node = None if value is None else value.producer()
            if node is not None and node.graph is self._model.graph and node not in self._owners:
                self._owners[node] = number
                pending += read_by(node)

    def _section(self, number: int, streams: ir.Value | None, watched: Mapping[str, ir.Value | None]) -> Section:
        nodes = self._nodes[number]
        made = [value for node in nodes for value in node.outputs]
        read = dict.fromkeys(value for node in nodes for value in read_by(node) if value.graph is self._model.graph)
        inputs = [
            value
            for value in read
            if value.is_graph_input() or (not value.is_initializer() and self._owners[value.producer()] != number)  # type: ignore[index]
        ]
        passed_on = [value for value in made if self._is_read_after(value, number)]
        choices = [node.outputs[1] for node in nodes if node.op_type == "TopK"]
        outputs = [
            *filter(None, watched.values()),
            *choices,
            *passed_on,
            *(value for value in made if value.is_graph_output()),
        ]
        graph = ir.GraphView(
            inputs,
            list(dict.fromkeys(outputs)),
            nodes=nodes,
            initializers=[value for value in read if value.is_initializer()],
            opset_imports=self._model.opset_imports,
            name="section",
        ).clone()
        functions = [function.clone() for function in self._model.functions.values()]
        return Section(
            ir.Model(graph, ir_version=self._model.ir_version, functions=functions),
            None if streams is None else streams.name,
            {role: str(value and value.name) for role, value in watched.items()},
            [str(value.name) for value in choices],
            [str(value.name) for value in passed_on],
            [str(value.name) for value in inputs if not self._is_read_after(value, number)],
        )

    def _is_read_after(self, value: ir.Value, number: int) -> bool:
        return any(self._owners.get(reader, number) > number for reader in value.consumers())


def run_section(section: Section, session: Session, text: Text, flow: Flow) -> Observed:
    """Runs the text step by step from an empty cache, and adds to `flow` what later sections need."""
    batch = len(text.ids)
    cache = empty_cache(session, batch)
    positions = np.maximum(text.mask.cumsum(1) - 1, 0)
    names = [output.name for output in session.get_outputs()]
    results: dict[str, list[np.ndarray]] = {name: [] for name in names if not name.startswith("present.")}
    for number, step in enumerate(text.steps):
        known = {
            "input_ids": text.ids[:, step],
            "attention_mask": text.mask[:, : step.stop],
            "position_ids": positions[:, step],
        }
        known |= cache | {name: arrays[number] for name, arrays in flow.items()}
        outputs = dict(
            zip(
                names, session.run(None, {value.name: known[value.name] for value in session.get_inputs()}), strict=True
            )
        )
        cache = {name: outputs[name.replace("past_key_values", "present")] for name in cache}
        for name, arrays in results.items():
            arrays.append(outputs[name].copy())  # so that the session's memory can be freed
    for name in section.used_up:
        flow.pop(name, None)
    flow.update({name: results[name] for name in section.passed_on})

    def joined(name: str, is_flat: bool) -> np.ndarray:
        arrays = results[name]
        if is_flat:  # a router sees [B*S,...]
            arrays = [array.reshape(batch, length, -1) for array, length in zip(arrays, text.step_lengths, strict=True)]
        return np.concatenate(arrays, 1)

    values = {role: joined(name, is_flat=False) for role, name in section.watched.items()}
    return Observed(values, [joined(name, is_flat=True) for name in section.choices])
