"""An onnxruntime session with our kernels, for models of any float type."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.graph.traversal import all_tensors
from mhc_graph_ops.io import ModelSource, load, save
from mhc_graph_ops.io.copying import editable_copy
from mhc_graph_ops.io.loading import had_long_domain
from mhc_graph_ops.io.protos import locations
from mhc_graph_ops.io.scratch import scratch_folder
from mhc_graph_ops.io.serializing import to_proto
from mhc_graph_ops.io.stages import Stages, is_staged, read_stages
from mhc_graph_ops.io.tensor_files import BFLOAT16
from mhc_graph_ops.passes.experts import require_runtime
from mhc_graph_ops.runtime.bfloat16 import run_with_bfloat16
from mhc_graph_ops.runtime.distributed import DistributedPipeline, is_one_of_several_ranks
from mhc_graph_ops.runtime.library import get_library_path, instruction_set
from mhc_graph_ops.runtime.memory import keep_weights_mapped
from mhc_graph_ops.runtime.preparation import prepare_for_runtime
from mhc_graph_ops.runtime.runner import Runner
from mhc_graph_ops.runtime.stages import Pipeline, Signature, require_inputs

__all__ = ["BFLOAT16", "MAX_THREADS", "Session"]

T = TypeVar("T")

MAX_THREADS = 1024

_OLDEST_RUNTIME = (1, 20)  # the first whose Python API can pass bfloat16
_FIRST_WITH_DATA_FOLDER = (1, 23)
_MAX_BYTES_IN_MEMORY = 2**30  # well under protobuf's limit
_SILENT = 4  # errors arrive as exceptions, and need not be logged as well

# They absorb the casts inside a norm, and in older releases put 1e-5 for an epsilon that is not where they look.
_UNSAFE_OPTIMIZERS = ["LayerNormFusion", "LayerNormFusionL1", "LayerNormFusionL2", "SimplifiedLayerNormFusion"]


class Session:
    """Runs a model on CPU, with its mHC nodes on our kernels. Several threads may call `run` at once.

    `model` is a path, serialised bytes or a proto, and is never changed. `threads` defaults to one per core.

    The path may be a folder from `split`. Under torchrun each rank then holds one stage, and lists only the caches of
    that stage. With `distributed=False`, each rank holds all the stages, as a lone process does.

    With `low_memory`, external weights stay in their files and 16-bit ones are widened anew on every run. By default
    that is done for a model whose widened weights would take much of the memory.
    """

    def __init__(
        self,
        model: ModelSource | ir.Model | Stages,
        *,
        threads: int | None = None,
        distributed: bool = True,
        low_memory: bool | None = None,
    ) -> None:
        if _runtime_version() < _OLDEST_RUNTIME:
            raise MhcError(f"This is onnxruntime {ort.__version__}, and mhc-onnx needs 1.20 or later. Upgrade it.")
        if threads is not None and not 1 <= threads <= MAX_THREADS:
            raise MhcError(f"`threads` is {threads}; it must be from 1 to {MAX_THREADS}.")
        self.instruction_set = instruction_set()
        self._runner = _runner(read_stages(model) if is_staged(model) else model, threads, distributed, low_memory)
        self.rank = self._runner.rank if isinstance(self._runner, DistributedPipeline) else 0

    @property
    def onnxruntime_session(self) -> ort.InferenceSession:
        if not isinstance(self._runner, _OneFile):
            raise MhcError("A folder of stages has no single onnxruntime session. Open the file of one stage.")
        return self._runner.session

    def get_inputs(self) -> list[ort.NodeArg]:
        return list(self._runner.get_inputs())

    def get_outputs(self) -> list[ort.NodeArg]:
        return list(self._runner.get_outputs())

    def get_overridable_initializers(self) -> list[ort.NodeArg]:
        """The inputs that have a default, and so may be left out of the feeds."""
        return list(self._runner.get_overridable_initializers())

    def get_modelmeta(self) -> ort.ModelMetadata:
        return self._runner.get_modelmeta()

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """As onnxruntime's `run`; None asks for every output. bfloat16 arrays are those of ml_dtypes."""
        return self._runner.run(output_names, feeds)

    def broadcast(self, value: T) -> T:
        """Rank 0's `value`, such as a seed, where several ranks run the stages together. Otherwise `value` itself."""
        return self._runner.broadcast(value) if isinstance(self._runner, DistributedPipeline) else value


def _runner(
    model: ModelSource | ir.Model | Stages, threads: int | None, distributed: bool, low_memory: bool | None
) -> Runner:
    if not isinstance(model, Stages):
        return _OneFile(_open(model, _options(threads), low_memory, share=1))

    def open_stage(stage: Path | ir.Model) -> Runner:
        options = _options(threads)
        # Each stage has threads of its own, which would otherwise spin on the cores that the next stage needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return _OneFile(_open(stage, options, low_memory, share=1 / len(model.models)))

    if distributed and is_one_of_several_ranks():
        return DistributedPipeline(model, open_stage)
    return Pipeline(model, open_stage)


class _OneFile:
    """A whole model, or one stage."""

    def __init__(self, session: ort.InferenceSession) -> None:
        self.session = session
        self._inputs = Signature.of(self).inputs
        self._input_names = {value.name for value in self._inputs}
        self._output_names = [output.name for output in self.get_outputs()]
        self._returns_bfloat16 = any(output.type == "tensor(bfloat16)" for output in self.get_outputs())

    def get_inputs(self) -> list[ort.NodeArg]:
        return self.session.get_inputs()

    def get_outputs(self) -> list[ort.NodeArg]:
        return self.session.get_outputs()

    def get_overridable_initializers(self) -> list[ort.NodeArg]:
        return self.session.get_overridable_initializers()

    def get_modelmeta(self) -> ort.ModelMetadata:
        return self.session.get_modelmeta()

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        if not self._input_names <= feeds.keys():
            require_inputs(self._inputs, feeds)
        names = list(output_names) if output_names else self._output_names
        feeds = {name: _dense(feed) for name, feed in feeds.items()}
        try:
            if not self._returns_bfloat16 and not any(map(_is_bfloat16, feeds.values())):
                return self.session.run(names, feeds)
            return run_with_bfloat16(self.session, names, feeds)
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise MhcError(f"The model failed to run: {_gist(error)}. Check the inputs' types and shapes.") from error


def _runtime_version() -> tuple[int, ...]:
    return tuple(map(int, ort.__version__.split(".")[:3]))


def _gist(error: Exception) -> str:
    message = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    return " ".join(message.split())[:800].rstrip(". ")


def _options(threads: int | None) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.register_custom_ops_library(get_library_path())
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = _SILENT
    return options


def _open(
    source: ModelSource | ir.Model, options: ort.SessionOptions, low_memory: bool | None, share: float
) -> ort.InferenceSession:
    model = editable_copy(source) if isinstance(source, ir.Model) else load(source)
    require_runtime(model, _runtime_version())
    # onnxruntime refuses the long name of the standard domain inside a subgraph.
    edited = prepare_for_runtime(model) or had_long_domain(model)
    disabled = _UNSAFE_OPTIMIZERS + keep_weights_mapped(model, options, low_memory, share)
    if not edited and isinstance(source, str | os.PathLike):
        del model  # onnxruntime is about to make its own copy of the weights
        return _create(os.fspath(source), options, disabled)
    embedded = (tensor for tensor in all_tensors(model) if not isinstance(tensor, ir.ExternalTensor))
    if sum(tensor.nbytes for tensor in embedded) <= _MAX_BYTES_IN_MEMORY:
        return _create_from_memory(model, options, disabled)
    with scratch_folder() as folder:
        path = folder / "model.onnx"
        save(model, path, check=False, external_data=True)
        del model
        return _create(str(path), options, disabled)


def _create_from_memory(model: ir.Model, options: ort.SessionOptions, disabled: list[str]) -> ort.InferenceSession:
    """onnxruntime reads the external weights where they lie."""
    proto = to_proto(model)
    entries = [entry for _, entry in locations(proto)]
    if not entries:
        return _create(proto.SerializeToString(), options, disabled)
    # Loading made each location absolute, which onnxruntime refuses.
    home = Path(os.path.commonpath([Path(entry.value).parent for entry in entries]))
    for entry in entries:
        entry.value = str(Path(entry.value).relative_to(home))
    names = {Path(entry.value).parts[0] for entry in entries}
    content = proto.SerializeToString()
    del proto, entries, entry
    if _runtime_version() >= _FIRST_WITH_DATA_FOLDER:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(home))
        return _create(content, options, disabled)
    # Older releases look only beside the model's file. They do follow links, which newer ones refuse.
    with scratch_folder() as folder:
        for name in names:
            (folder / name).symlink_to(home / name)
        with tempfile.NamedTemporaryFile(dir=folder, suffix=".onnx") as file:
            file.write(content)
            file.flush()
            return _create(file.name, options, disabled)


def _create(model: str | bytes, options: ort.SessionOptions, disabled: list[str]) -> ort.InferenceSession:
    try:
        session = ort.InferenceSession(
            model, options, ["CPUExecutionProvider"], disabled_optimizers=disabled, enable_fallback=False
        )
    except Exception as error:  # onnxruntime's errors share no narrower base
        raise MhcError(
            f"onnxruntime {ort.__version__} cannot load the model: {_gist(error)}. "
            "Check it with onnx.checker, or upgrade onnxruntime."
        ) from error
    # Falling back to another provider is all that it keeps its copy of the bytes for.
    session.disable_fallback()
    session._model_bytes = None
    return session


def _is_bfloat16(feed: Any) -> bool:
    return isinstance(feed, np.ndarray) and feed.dtype == BFLOAT16


def _dense(feed: Any) -> Any:
    """onnxruntime reads an array's memory as it finds it, whatever its byte order and, on some paths, its strides."""
    if not isinstance(feed, np.ndarray):
        return np.asarray(feed) if isinstance(feed, np.generic) else feed
    if feed.flags.carray and feed.dtype.isnative:
        return feed
    return np.require(feed, feed.dtype if feed.dtype.isnative else feed.dtype.newbyteorder("="), ["C", "A"])
