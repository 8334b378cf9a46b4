"""One stage in each process of a `torchrun` job. torch.distributed carries the values, and is imported only here.

Every rank makes the same calls. A rank that fails sends its error where the others expect its result, so all of them
raise it, none waits, and the next call starts in step.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import hashlib
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import onnxruntime as ort

from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.io.stages import Stages, past_of
from mhc_graph_ops.runtime.stages import Argument, OpenStage, Signature, Wiring, require_inputs

__all__ = ["DistributedPipeline", "is_one_of_several_ranks"]

T = TypeVar("T")

_EACH_ITS_OWN = "To give each rank a whole model of its own, open the Session with distributed=False."


def is_one_of_several_ranks() -> bool:
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return bool(dist.get_world_size() > 1)
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


@dataclasses.dataclass(frozen=True)
class _Failure:
    message: str


@contextlib.contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise MhcError(
            f"The other ranks cannot be reached: {first_line(error)}. Start them all with torchrun, "
            "have them make the same calls, and look for an error in their output."
        ) from error


class _Ranks:
    """A gloo group of our own, so that our messages never meet those of the program around us."""

    def __init__(self) -> None:
        try:
            import torch.distributed as dist
        except ImportError as error:
            raise MhcError("Stages in several processes need PyTorch. Install mhc-onnx[torch].") from error
        self._dist = dist
        with _connected():
            if not dist.is_initialized():
                dist.init_process_group("gloo")
                atexit.register(self._leave)
            self._group = dist.new_group(backend="gloo")
        self.rank = dist.get_rank()
        self.count = dist.get_world_size()

    def _leave(self) -> None:
        if self._dist.is_initialized():
            self._dist.destroy_process_group()

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Every rank does `work`, and gets the results of all."""
        ours = self._attempt(work)
        results: list[Any] = [None] * self.count
        with _connected():
            self._dist.all_gather_object(results, ours, self._group)
        return [_unless_failed(result) for result in results]

    def scatter(self, source: int, work: Callable[[], list[T]]) -> T:
        """Rank `source` does `work`, which returns a share for each rank."""
        if self.rank != source:
            received: list[Any] = [None]
            with _connected():
                self._dist.recv_object_list(received, source, self._group)
            return _unless_failed(received[0])
        result = self._attempt(work)
        shares: Sequence[T | _Failure] = [result] * self.count if isinstance(result, _Failure) else result
        with _connected():
            for rank, share in enumerate(shares):
                if rank != source:
                    self._dist.send_object_list([share], rank, self._group)
        return _unless_failed(shares[source])

    def _attempt(self, work: Callable[[], T]) -> T | _Failure:
        try:
            return work()
        except MhcError as error:
            return _Failure(f"On rank {self.rank}: {error}")
        except Exception as error:  # such as MemoryError: the other ranks are waiting all the same
            return _Failure(f"On rank {self.rank}: {error!r}.")


def _unless_failed(result: T | _Failure) -> T:
    if isinstance(result, _Failure):
        raise MhcError(result.message)
    return result


@dataclasses.dataclass(frozen=True)
class _Request:
    """What one rank asks of a run."""

    outputs: list[str]
    digests: dict[str, bytes]  # of the inputs that all ranks must agree on


class DistributedPipeline:
    """The stage of this rank. The signature is that of the whole model, less the caches of the other ranks."""

    def __init__(self, stages: Stages, open_stage: OpenStage) -> None:
        self._ranks = _Ranks()
        self.rank = self._ranks.rank
        self._lock = threading.Lock()

        def open_ours() -> Signature:
            _check_count(len(stages.models), self._ranks.count)
            self._stage = open_stage(stages.models[self.rank])
            return Signature.of(self._stage)

        self._wiring = Wiring(stages, self._ranks.gather(open_ours))
        self._cache_ranks = _cache_ranks(self._wiring)

    def get_inputs(self) -> list[Argument]:
        return self._ours(self._wiring.whole.inputs)

    def get_overridable_initializers(self) -> list[Argument]:
        return self._ours(self._wiring.whole.defaults)

    def get_outputs(self) -> list[Argument]:
        return self._ours(self._wiring.whole.outputs)

    def get_modelmeta(self) -> ort.ModelMetadata:
        return self._stage.get_modelmeta()

    def _ours(self, values: list[Argument]) -> list[Argument]:
        return [value for value in values if self._cache_ranks.get(value.name, self.rank) == self.rank]

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """A rank gets the outputs that it names. A cache therefore travels only if another rank asks for it."""
        with self._lock:
            requests = self._ranks.gather(lambda: self._request(output_names, feeds))
            _check_same_inputs(requests)
            values = dict(feeds)
            plan = self._wiring.plan(name for request in requests for name in request.outputs)
            for index, names in enumerate(plan):
                if names:
                    values |= self._run_stage(index, names, values, requests)
            return [values[name] for name in requests[self.rank].outputs]

    def broadcast(self, value: T) -> T:
        with self._lock:
            return self._ranks.scatter(0, lambda: [value] * self._ranks.count)

    def _request(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> _Request:
        outputs = list(output_names or (value.name for value in self.get_outputs()))
        require_inputs(self.get_inputs(), feeds)
        self._wiring.check_names(outputs, feeds)
        return _Request(outputs, {name: _digest(feeds[name]) for name in feeds if name not in self._cache_ranks})

    def _run_stage(
        self, index: int, names: list[str], values: Mapping[str, Any], requests: list[_Request]
    ) -> dict[str, Any]:
        """Those results of a stage that this rank reads, or has asked for."""

        def work() -> list[dict[str, Any]]:
            results = self._wiring.run_stage(index, self._stage, names, values)
            shares = []
            for carried, request in zip(self._wiring.carried, requests, strict=True):
                shares.append({name: results[name] for name in carried.union(request.outputs) if name in results})
            return shares

        return self._ranks.scatter(index, work)


def _check_count(stages: int, ranks: int) -> None:
    if stages != ranks:
        raise MhcError(
            f"The number of ranks, {ranks}, is not the number of stages, {stages}. Start one process for each stage, "
            f"or split the model into {ranks}. {_EACH_ITS_OWN}"
        )


def _cache_ranks(wiring: Wiring) -> dict[str, int]:
    """The rank of each cache, under both its names. One that several stages use is an ordinary input and output."""
    ranks = {}
    for rank, outputs in enumerate(wiring.writes):
        for present in outputs:
            past = past_of(present)
            readers = [reader for reader, inputs in enumerate(wiring.reads) if past in inputs]
            if past is not None and readers == [rank]:
                ranks[past] = rank
                ranks[present] = rank
    return ranks


def _digest(feed: object) -> bytes:
    array = np.asarray(feed) if isinstance(feed, np.ndarray | np.generic) else None
    if array is None or array.dtype.hasobject:
        return hashlib.sha256(pickle.dumps(feed)).digest()
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    digest.update(array.tobytes())
    return digest.digest()


def _check_same_inputs(requests: Sequence[_Request]) -> None:
    """Ranks that work on different texts would each get a blend of them, with no sign that anything is wrong."""
    first = requests[0].digests
    for rank, request in enumerate(requests):
        for name, _ in sorted(first.items() ^ request.digests.items()):
            raise MhcError(
                f"The input '{name}' differs between rank 0 and rank {rank}. The ranks run one model together, so "
                f"give them the same inputs, and the same seed if they sample. {_EACH_ITS_OWN}"
            )
