"""Which of the checkpoint's tensors make each weight of the model. Every tensor is accounted for, or refused."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterator, Sequence

from torch import Tensor

from mhc_exporters.checkpoint.layerwise.outline import Outline
from mhc_exporters.checkpoint.shards import Shards
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.io.stored import StoredTensor
from mhc_graph_ops.ops.schema import format_shape
from mhc_graph_ops.progress import progress

__all__ = ["Weights"]

_EXPERT = re.compile(r"(?P<owner>.*\.experts)\.(?P<index>\d+)\.(?P<matrix>\w+)\.weight")
# The weight that an expert's matrix goes into, and its place among that expert's.
_EXPERT_MATRICES = {
    "w1": ("gate_up_proj", 0),
    "w3": ("gate_up_proj", 1),
    "w2": ("down_proj", 0),
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
    "down_proj": ("down_proj", 0),
}
_MATRICES_PER_EXPERT = {"gate_up_proj": 2, "down_proj": 1}
_CONVOLUTION = re.compile(r"(?P<owner>.*)\.(?P<projection>[qkv])_conv1d\.weight")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_NEXT_TOKEN_PREDICTION = re.compile(r"(^|\.)(mtp|shared_head)\.")
_VISION = re.compile(r"(^|\.)visual\.")


class Weights:
    """A weight is one tensor, or several that follow each other along its first axis, as a layer's experts do."""

    def __init__(self, shards: Shards, outline: Outline) -> None:
        self.shards = shards
        self.unused: collections.Counter[str] = collections.Counter()
        self._outline = outline
        self._wanted = {
            name: weight for module in outline.modules for name, weight in outline.weights_of(module).items()
        }
        self._tensors: dict[str, dict[int | None, str]] = collections.defaultdict(dict)
        self._embedding: str | None = None
        self._assign_tensors()
        self._tie_head()
        self._refuse_missing()
        with progress("Reading the shards' headers", len(self._wanted)) as advance:
            self._stored = {}
            for name in self._wanted:
                self._stored[name] = self._open(name)
                advance(1)

    @property
    def parameters(self) -> int:
        return sum(weight.numel() for weight in self._wanted.values() if weight.is_floating_point())

    def least_disk_bytes(self) -> int:
        """What the export takes at the least. Experts keep their stored size unless that is larger; holes take none."""
        total = 0
        for name, tensors in self._stored.items():
            for tensor in tensors:
                size = math.prod(tensor.shape) * self._wanted[name].element_size()
                if not tensor.data.part(tensor.data.nbytes // 2, 1).is_hole():  # a hole may start or end within it
                    total += min(size, tensor.data.nbytes) if ".experts." in name else size
        return total

    def names(self, weight: str) -> list[str]:
        """The names in the checkpoint of the tensors that make `weight`, in order."""
        places = self._tensors[weight]
        return [places[place] for place in self._places(weight)]

    def stored(self, weight: str) -> list[StoredTensor]:
        return self._stored[weight]

    def matrices(self, weight: str) -> list[StoredTensor]:
        """For a weight of the experts, each matrix on its own: gate 0, up 0, gate 1, and so on."""
        tensors = self.stored(weight)
        if len(tensors[0].shape) == 2:
            return tensors
        (stack,) = tensors
        height = stack.shape[1] // _MATRICES_PER_EXPERT[weight.rpartition(".")[2]]
        if height < stack.shape[1] and height % stack.block[0]:
            raise MhcError(
                f"In '{self.shards.source}', a block of {weight}'s scales covers both gate and up rows. "
                "Use a checkpoint that stores each expert's matrices apart."
            )
        starts = range(0, stack.shape[1], height)
        return [stack.item(expert).rows(start, start + height) for expert in range(stack.shape[0]) for start in starts]

    def _open(self, weight: str) -> list[StoredTensor]:
        """Its tensors, once they are found to fit. This opens their shards, and downloads them if need be."""
        names = self.names(weight)
        tensors = [self.shards.tensor(name) for name in names]
        wanted = self._wanted[weight]
        shape = _shape_of_one(wanted, len(names), is_stack=bool(_EXPERT.fullmatch(names[0])))
        for name, tensor in zip(names, tensors, strict=True):
            if tensor.shape != shape or tensor.dtype.is_floating_point() != wanted.is_floating_point():
                kind = "floats" if wanted.is_floating_point() else "integers"
                raise MhcError(
                    f"Cannot load '{self.shards.source}': {name} is {tensor.dtype.name}{format_shape(tensor.shape)}, "
                    f"and config.json calls for {format_shape(shape)} {kind}. Use the config that came with it."
                )
        return tensors

    def _assign_tensors(self) -> None:
        # Internals of transformers. Imported here, so that the export can report their loss as one error.
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        model = self._outline.model
        known = model.state_dict()
        renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
        embedding = f"{self._outline.name_of(self._outline.decoder.embed_tokens)}.weight"
        for name in self.shards.names:
            renamed = name if name in known else rename_source_key(name, renamings, [])[0]
            weight, place = _weight_and_place(renamed)
            weight = weight if weight in known else f"{model.base_model_prefix}.{weight}"
            if weight == embedding:
                self._embedding = name
            if weight not in self._wanted:
                self.unused[self._why_unused(name, is_known=weight in known)] += 1
            elif self._tensors[weight].setdefault(place, name) != name:
                raise MhcError(
                    f"'{self.shards.source}' holds one weight twice, as {self._tensors[weight][place]} and {name}. "
                    "Remove one of them."
                )
        for weight, places in self._tensors.items():
            expected = self._places(weight)
            for place, name in places.items():
                if place not in expected:
                    raise self._unknown(name)

    def _why_unused(self, name: str, is_known: bool) -> str:
        if _NEXT_TOKEN_PREDICTION.search(name):
            return "multi-token prediction"
        if _VISION.search(name):
            return "vision tower"
        layer = _LAYER.search(name)
        if layer is not None and int(layer[1]) >= self._outline.config.num_hidden_layers:
            return "layers beyond num_hidden_layers"
        if is_known or (layer is not None and int(layer[1]) not in self._outline.layers):
            return "layers left out"
        raise self._unknown(name)

    def _unknown(self, name: str) -> MhcError:
        return MhcError(
            f"'{self.shards.source}' holds {name}, which transformers' {self._outline.model.config.model_type} has no "
            "use for, so the export would not be this model. Check config.json, or export it from Python with its "
            "own code, using mhc_onnx.torch.export."
        )

    def _tie_head(self) -> None:
        """A tied head is not stored. The embedding then serves, even in a part that leaves out the first layer."""
        outline = self._outline
        head = f"{outline.name_of(outline.model.lm_head)}.weight"
        if (
            outline.has_head
            and outline.model.config.tie_word_embeddings
            and self._embedding
            and not self._tensors[head]
        ):
            self._tensors[head] = {None: self._embedding}

    def _refuse_missing(self) -> None:
        missing = list(self._missing())
        if missing:
            raise MhcError(
                f"'{self.shards.source}' lacks {len(missing)} of the model's weights, such as {missing[0]}, which "
                "would be left random. Use a whole checkpoint of the causal language model."
            )

    def _missing(self) -> Iterator[str]:
        for weight in self._wanted:
            found = self._tensors[weight]
            if len(found) < len(self._places(weight)):
                yield f"a part of {weight}" if found else weight

    def _places(self, weight: str) -> Sequence[int | None]:
        found = self._tensors[weight]
        if None in found or not found:
            return [None]
        per_expert = _MATRICES_PER_EXPERT.get(weight.rpartition(".")[2])
        return range(len("qkv") if per_expert is None else per_expert * len(self._wanted[weight]))


def _weight_and_place(name: str) -> tuple[str, int | None]:
    """For example, "mlp.experts.2.w3.weight" is matrix 5 of "mlp.experts.gate_up_proj". None stands for the whole."""
    if (expert := _EXPERT.fullmatch(name)) and expert["matrix"] in _EXPERT_MATRICES:
        weight, place = _EXPERT_MATRICES[expert["matrix"]]
        return f"{expert['owner']}.{weight}", int(expert["index"]) * _MATRICES_PER_EXPERT[weight] + place
    if convolution := _CONVOLUTION.fullmatch(name):
        return f"{convolution['owner']}.conv1d.weight", "qkv".index(convolution["projection"])
    return name, None


def _shape_of_one(whole: Tensor, count: int, is_stack: bool) -> tuple[int, ...]:
    first = 2 if is_stack else 1
    return (math.prod(whole.shape[:first]) // count, *whole.shape[first:])
