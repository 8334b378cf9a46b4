"""A model's mHC sites, and the values of another model that correspond to theirs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from mhc_graph_ops.ops import schema

__all__ = ["GATES", "STREAMS", "Role", "Site", "aliases", "counterparts", "find_sites", "source_of"]

# What a value is to a site: ("pre", "h_in") is the port h_in of the node before the sublayer.
Role = tuple[str, str]

STREAMS = ("x", "h_in", "h_out", "y")
GATES = ("h_post", "h_res", "h_pre", "premix")

_KEEP_VALUES = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


@dataclasses.dataclass
class Site:
    """The node before a sublayer, under "pre", and the node after it, under "post". One may be missing."""

    nodes: dict[str, ir.Node]

    @property
    def first_node(self) -> ir.Node:
        return next(iter(self.nodes.values()))

    @property
    def name(self) -> str:
        return self.first_node.name or self.first_node.outputs[0].name or self.first_node.op_type

    @property
    def values(self) -> dict[Role, ir.Value]:
        values = {}
        for stage, node in self.nodes.items():
            operator = schema.OPERATORS[node.op_type]
            for port, value in zip(operator.inputs + operator.outputs, (*node.inputs, *node.outputs), strict=True):
                if value is not None and value.name:
                    values[stage, port.name] = value
        return values


def aliases(value: ir.Value) -> Iterator[ir.Value]:
    """`value`, then those that it is only a cast or a reshaping of."""
    yield value
    while (node := value.producer()) and node.op_type in _KEEP_VALUES and (source := node.inputs[0]) is not None:
        yield (value := source)


def source_of(value: ir.Value) -> ir.Value:
    return list(aliases(value))[-1]


def find_sites(model: ir.Model) -> list[Site]:
    """The main graph's sites, in the order in which they run."""
    sites: list[Site] = []
    waiting: dict[ir.Node | None, Site] = {}
    for node in model.graph:
        if node.domain != schema.DOMAIN:
            continue
        if node.op_type != schema.POST.name:
            waiting[node] = Site({"pre": node})
            sites.append(waiting[node])
            continue
        h_post = node.inputs[3]
        assert h_post is not None
        site = waiting.pop(source_of(h_post).producer(), None)
        if site is None:
            sites.append(Site({"post": node}))
        else:
            site.nodes["post"] = node
    return sites


def counterparts(sites: list[Site], other: ir.Model) -> list[dict[Role, ir.Value]] | None:
    """For each site, the values of `other` that play the same parts; None if the models do not correspond.

    Two exports name their values differently, so fused models are matched by order. Fusing and lowering keep the
    names around a site, so an unfused model is matched by name.
    """
    theirs = find_sites(other)
    if _operators(theirs) == _operators(sites):
        return [site.values for site in theirs]
    by_name = {value.name: value for node in other.graph for value in node.outputs}
    by_name |= {value.name: value for value in other.graph.inputs}
    matches = [_values_by_name(site, by_name) for site in sites]
    if any("post" in site.nodes and ("post", "y") not in match for site, match in zip(sites, matches, strict=True)):
        return None
    return matches if any(matches) else None


def _operators(sites: list[Site]) -> list[list[str]]:
    return [[node.op_type for node in site.nodes.values()] for site in sites]


def _values_by_name(site: Site, by_name: Mapping[str | None, ir.Value]) -> dict[Role, ir.Value]:
    found = {}
    for role, value in site.values.items():
        names = [alias.name for alias in aliases(value) if alias.name in by_name]
        if role[1] in STREAMS + GATES and names:
            found[role] = by_name[names[0]]
    return found
