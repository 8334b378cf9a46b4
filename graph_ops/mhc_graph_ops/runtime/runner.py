"""What an open session offers, whatever runs it: onnxruntime, a pipeline of stages, or an NPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeVar, runtime_checkable

__all__ = ["ArgumentInfo", "Metadata", "Runner", "broadcast", "rank_of"]

T = TypeVar("T")


class ArgumentInfo(Protocol):
    """An input or output, with the fields of onnxruntime's NodeArg."""

    @property
    def name(self) -> str: ...

    @property
    def type(self) -> str:
        """As onnxruntime spells it, such as "tensor(float)" or "tensor(bfloat16)"."""

    @property
    def shape(self) -> Sequence[int | str | None]:
        """A dynamic axis is its name, or None if it has none."""


class Metadata(Protocol):
    @property
    def custom_metadata_map(self) -> Mapping[str, str]:
        """The model's `metadata_props`."""


@runtime_checkable
class Runner(Protocol):
    """An open model. These are the methods of `Session`, and of onnxruntime's own InferenceSession."""

    def get_inputs(self) -> Sequence[ArgumentInfo]:
        """The inputs that must be fed."""

    def get_overridable_initializers(self) -> Sequence[ArgumentInfo]:
        """The inputs that have a default, and so may be left out of the feeds."""

    def get_outputs(self) -> Sequence[ArgumentInfo]: ...

    def get_modelmeta(self) -> Metadata: ...

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], /) -> list[Any]:
        """The outputs in the order of their names. None asks for every output."""


@runtime_checkable
class _OneOfSeveralRanks(Protocol):
    """What a runner adds if several processes may run the model together."""

    rank: int

    def broadcast(self, value: T) -> T: ...


def rank_of(runner: Runner) -> int:
    """0, unless this is a later one of several processes that run the model together."""
    return runner.rank if isinstance(runner, _OneOfSeveralRanks) else 0


def broadcast(runner: Runner, value: T) -> T:
    """Rank 0's `value`, where several processes run the model together. Otherwise `value` itself."""
    return runner.broadcast(value) if isinstance(runner, _OneOfSeveralRanks) else value
