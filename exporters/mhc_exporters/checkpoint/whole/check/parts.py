"""The written graph, cut at the values between its layers."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from mhc_exporters.checkpoint.whole.boundaries import part_ending_at
from mhc_graph_ops.ops import schema

__all__ = ["LOGITS", "Part", "find_parts"]

LOGITS = "logits"


@dataclasses.dataclass
class Part:
    """The nodes between two boundaries that the check looks at, in the order in which they run."""

    pres: list[ir.Node] = dataclasses.field(default_factory=list)
    posts: list[ir.Node] = dataclasses.field(default_factory=list)
    choices: list[ir.Value] = dataclasses.field(default_factory=list)  # the indices of each TopK, a router's


def find_parts(model: ir.Model) -> dict[str, Part]:
    """By the name of the value at which each ends. The last ends at the logits."""
    parts = {}
    part = Part()
    for node in model.graph:
        if node.domain == schema.DOMAIN:
            (part.posts if node.op_type == schema.POST.name else part.pres).append(node)
        elif node.op_type == "TopK":
            part.choices.append(node.outputs[1])
        for value in node.outputs:
            if part_ending_at(value.name):
                parts[str(value.name)] = part
                part = Part()
    return parts | {LOGITS: part}
