"""Which values of two models correspond: their outputs, their sites and their choices."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.compare.choices import Choice, Chosen, find_choices, pair_choices
from mhc_graph_ops.compare.replay import Observation
from mhc_graph_ops.compare.sites import STREAMS, Role, Site, counterparts, find_sites, source_of
from mhc_graph_ops.compare.subjects import Arrays, Subject
from mhc_graph_ops.io.tensor_files import is_float
from mhc_graph_ops.ops import schema

__all__ = ["Pairing"]


class Pairing:
    """The model with more sites leads, and the other one is searched for their counterparts.

    `other` is None for outputs that were saved, which go by the reference's names.
    """

    def __init__(self, reference: Subject, other: Subject | None) -> None:
        self.reference = reference
        self.other = other
        self.reference_leads = other is None or len(find_sites(reference.model)) >= len(find_sites(other.model))
        self.sites: list[tuple[Site, dict[Role, ir.Value]]] = []
        self._own_choices = find_choices(reference.model)
        self.choices: dict[Choice, Choice] = {}
        self.outputs = {name: name for name in reference.outputs}
        if other is None:
            return
        if len(reference.outputs) == len(other.outputs) == 1:  # there is no doubt, whatever the exporter called them
            self.outputs = {reference.outputs[0]: other.outputs[0]}
        if reference.has_graph and other.has_graph:
            leader, follower = (reference, other) if self.reference_leads else (other, reference)
            sites = find_sites(leader.model)
            self.sites = list(zip(sites, counterparts(sites, follower.model) or [], strict=False))
            self.choices = pair_choices(self._own_choices, find_choices(other.model))

    def watched(self, subject: Subject) -> list[ir.Value]:
        """What a run of `subject` must show, beside its outputs."""
        choices = self._own_choices if subject is self.reference else list(self.choices.values())
        values = [value for choice in choices for value in (choice.scores, choice.indices)]
        for site, match in self.sites:
            if (subject is self.reference) == self.reference_leads:
                values += site.values.values()
            else:
                values += [*match.values(), *(source_of(value) for role, value in match.items() if role[1] == "x")]
        return values

    def observe(self, ours: Arrays, theirs: Arrays) -> list[Observation]:
        if self.other is None:
            return []
        order = 1 if self.reference_leads else -1
        leading_run, following_run = (ours, theirs)[::order]
        precisions = (self.reference.precision, self.other.precision)[::order]
        observations = []
        for site, match in self.sites:
            leading = {role: leading_run[str(value.name)] for role, value in site.values.items()}
            found = {role: following_run.get(str(value.name)) for role, value in match.items() if role in leading}
            following = {
                role: array.reshape(leading[role].shape)
                for role, array in found.items()
                if array is not None and array.size == leading[role].size and is_float(array.dtype)
            }
            observations.append(Observation(site, match, leading, following, *precisions))
        return observations

    def streams(self, seen: Observation) -> Iterator[tuple[str, str, np.ndarray]]:
        """For each of the site's streams: its port, its name in the reference, and the other run's array."""
        values: Mapping[Role, ir.Value] = seen.site.values if self.reference_leads else seen.counterpart
        arrays = seen.at_counterpart if self.reference_leads else seen.at_site
        for role in seen.at_counterpart:
            if role[1] in STREAMS:
                yield role[1], str(values[role].name), arrays[role]

    def stream_outputs(self) -> list[str]:
        """The reference's outputs that come straight from an MhcPost."""
        outputs = self.reference.model.graph.outputs
        return [str(value.name) for value in outputs if (node := value.producer()) and node.op_type == schema.POST.name]

    def chosen(self, ours: Arrays, theirs: Arrays) -> dict[Choice, Chosen]:
        """What the other run chose, where it has the choice or returns its indices. Integers have no near ties."""
        found = {}
        for choice in self._own_choices:
            scores = ours.get(str(choice.scores.name))
            match = self.choices.get(choice)
            name = self.outputs.get(str(choice.indices.name)) if match is None else match.indices.name
            indices = theirs.get(name or "")
            if scores is None or indices is None or not is_float(scores.dtype):
                continue
            their_scores = None if match is None else theirs[str(match.scores.name)]
            has_our_shapes = indices.shape == ours[str(choice.indices.name)].shape and indices.dtype.kind == "i"
            has_our_shapes &= their_scores is None or their_scores.shape == scores.shape
            if has_our_shapes and indices.size and 0 <= indices.min() <= indices.max() < scores.shape[choice.axis]:
                found[choice] = Chosen(indices.astype(np.int64), their_scores)
        return found

    def site_around(self, choice: Choice) -> int | None:
        """The index of the last site that begins before the choice."""
        leading = choice if self.reference_leads else self.choices.get(choice)
        if leading is None:
            return None
        node = leading.node
        assert node.graph is not None
        position = node.graph.index(node)
        before = [index for index, (site, _) in enumerate(self.sites) if node.graph.index(site.first_node) < position]
        return max(before, default=None)
