"""Loads a model, leaving external weights on disk, or says in one error what is wrong with it."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from mhc_graph_ops.errors import MhcError, first_line
from mhc_graph_ops.io.copying import editable_copy
from mhc_graph_ops.io.origin import note_origin, require_unchanged, stamp
from mhc_graph_ops.io.protos import external_tensors, locations
from mhc_graph_ops.io.serializing import from_proto
from mhc_graph_ops.io.structure import check_structure, has_only_valid_text
from mhc_graph_ops.io.training import remember_training_info
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import check_node, mhc_nodes

__all__ = ["MANIFEST", "MAX_PROTO_BYTES", "ModelSource", "PathLike", "had_long_domain", "load"]

PathLike = str | os.PathLike[str]
ModelSource = PathLike | bytes | onnx.ModelProto | ir.Model

MAX_PROTO_BYTES = 2**31 - 1
MANIFEST = "stages.json"  # in a folder of stages

_LONG_DOMAIN = "mhc.long_domain"
_EXPORT_IT = "Export the model to ONNX first, with `mhc-onnx export` or `mhc_onnx.torch.export`."
_LFS_POINTER = b"version https://git-lfs"
_OTHER_FORMATS = {
    _LFS_POINTER: "is a Git LFS pointer, not the model. Fetch the real file with `git lfs pull`.",
    b"PK\x03\x04": f"is a zip archive, such as a PyTorch checkpoint. {_EXPORT_IT}",
    **{bytes([0x80, protocol]): f"is a pickle, such as a PyTorch checkpoint. {_EXPORT_IT}" for protocol in range(2, 6)},
}


def load(source: ModelSource, repair: ir.passes.PassBase | None = None) -> ir.Model:
    """Reads a path, bytes or a model in memory. The result is a sorted copy whose mHC nodes follow their schema.

    `repair` may mend those nodes before they are checked.
    """
    if isinstance(source, ir.Model):
        return _checked(editable_copy(source), "The model", repair)
    if not isinstance(source, str | os.PathLike | bytes | onnx.ModelProto):
        raise MhcError(f"The model is a {type(source).__name__}. Give a path, serialised bytes or an ONNX model.")
    path = None if isinstance(source, bytes | onnx.ModelProto) else Path(source)
    name = "The model" if path is None else f"'{path}'"
    own_stamp = stamp([] if path is None else [path])
    if isinstance(source, onnx.ModelProto):
        proto = source
    else:
        proto = _parse(source if isinstance(source, bytes) else _read(Path(source)), name)
    if not proto.HasField("graph") or not proto.opset_import:
        raise MhcError(f"{name} is cut off or is not an ONNX model. Download or export it again.")
    if not has_only_valid_text(proto):
        raise MhcError(f"{name} is damaged: it has a name that is not UTF-8. Download or export it again.")
    data = stamp(_locate_weights(proto, path))
    if data:
        require_unchanged(own_stamp)  # or else these could be the data files of the model that replaced it
    try:
        for tensor in external_tensors(proto):
            _check_extent(tensor)
        model = from_proto(proto)
    except MhcError:
        raise
    except (ir.serde.SerdeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise MhcError(f"{name} is malformed: {first_line(_root_cause(error))}. Export it again.") from error
    _checked(model, name, repair)
    remember_training_info(model, proto)
    note_origin(model, path, data)
    return model


def had_long_domain(model: ir.Model) -> bool:
    """Whether its file called the standard domain "ai.onnx", as an ATC copy does. The loaded model does not."""
    return _LONG_DOMAIN in model.meta


def _checked(model: ir.Model, name: str, repair: ir.passes.PassBase | None) -> ir.Model:
    for imports in _opset_imports(model):
        if "ai.onnx" in imports:  # onnx-ir shortens this name on nodes, but not in imports
            imports.setdefault("", imports.pop("ai.onnx"))
            model.meta[_LONG_DOMAIN] = True
    for function in model.functions.values():
        if "" in function.opset_imports:  # a graph that only calls functions need not import it
            model.opset_imports.setdefault("", function.opset_imports[""])
    check_structure(model, name)
    if repair is not None:
        repair(model)
    _check_operators(model, name)
    return model


def _root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root_cause(error.__cause__)


def _read(path: Path) -> bytes:
    try:
        if (path / MANIFEST).is_file():
            raise MhcError(f"'{path}' is a folder of stages. Name one stage's file, or the model that was split.")
        if path.is_dir():
            raise MhcError(f"'{path}' is a folder. Name the .onnx file, or make one with `mhc-onnx export`.")
        if path.stat().st_size > MAX_PROTO_BYTES or not path.is_file():
            raise MhcError(f"'{path}' cannot be an ONNX model, which is a regular file under 2 GiB. {_EXPORT_IT}")
        return path.read_bytes()
    except OSError as error:
        raise MhcError(f"Cannot read '{path}': {error.strerror}. Check the path and its permissions.") from error


def _parse(data: bytes, name: str) -> onnx.ModelProto:
    if not data:
        raise MhcError(f"{name} is empty. Download or export it again.")
    if data[8:10] == b'{"':
        raise MhcError(f"{name} is a safetensors checkpoint. {_EXPORT_IT}")
    for magic, explanation in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise MhcError(f"{name} {explanation}")
    try:
        return onnx.load_model_from_string(data)
    except DecodeError as error:
        raise MhcError(
            f"{name} is cut off, is nested too deeply to parse, or is not an ONNX model. Download or export it again."
        ) from error


def _opset_imports(model: ir.Model) -> list[dict[str, int]]:
    return [model.opset_imports, *(function.opset_imports for function in model.functions.values())]


def _check_operators(model: ir.Model, name: str) -> None:
    nodes = mhc_nodes(model)
    if not nodes and not any(function.domain == schema.DOMAIN for function in model.functions.values()):
        for imports in _opset_imports(model):  # onnxruntime imports every domain that it knows, at version 1000
            imports.pop(schema.DOMAIN, None)
    versions = {imports[schema.DOMAIN] for imports in _opset_imports(model) if schema.DOMAIN in imports}
    for version in versions - {schema.VERSION}:
        remedy = "Upgrade mhc-onnx." if version > schema.VERSION else "Export it again."
        raise MhcError(f"{name} uses {schema.DOMAIN} version {version}; this release reads {schema.VERSION}. {remedy}")
    if nodes and not versions:
        raise MhcError(
            f"{name} has {schema.DOMAIN} nodes but no opset import for them. Import version {schema.VERSION}."
        )
    for node in nodes:
        check_node(node)


def _locate_weights(proto: onnx.ModelProto, path: Path | None) -> set[Path]:
    """Makes each location absolute, and returns them.

    onnx-ir takes an absolute location as it is. Its own rule would refuse the hub's cache, and hard links.
    """
    files: dict[str, Path] = {}
    for weight, entry in locations(proto):
        try:
            if entry.value not in files:
                files[entry.value] = _real_data_file(entry.value, path)
        except MhcError as error:
            raise MhcError(f"Weight '{weight}' is stored in '{entry.value}', {error}") from None
        entry.value = str(files[entry.value])
    return set(files.values())


def _real_data_file(location: str, model_path: Path | None) -> Path:
    """Follows onnxruntime's rule: the file lies in the model's folder, or in that of the file that the model links to.

    In the hub's cache, snapshots/ID/model.onnx and its data are both links into blobs/. An error is a clause.
    """
    if model_path is None:
        raise MhcError("which cannot be found from bytes or a proto. Pass the model's path instead.")
    folder = model_path.parent.resolve()
    file = Path(os.path.realpath(folder / location.replace("\0", "")))
    is_inside = file.is_relative_to(folder) or file.is_relative_to(model_path.resolve().parent)
    if Path(location).is_absolute() or "\0" in location or not is_inside:
        raise MhcError("which leaves the model's folder. Put the file itself, not a link, beside the model.")
    if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        raise MhcError(f"which is missing. Put that file beside '{model_path}'.")
    return file


def _check_extent(proto: onnx.TensorProto) -> None:
    tensor = ir.serde.deserialize_tensor(proto)
    assert isinstance(tensor, ir.ExternalTensor)
    file = Path(tensor.location)
    where = f"Weight '{tensor.name}' is stored in '{file.name}'"
    offset = tensor.offset or 0
    if not file.is_absolute() or offset < 0 or tensor.length not in (None, 0, tensor.nbytes):
        raise MhcError(f"{where} with an offset or length that does not fit its shape. Export the model again.")
    if offset + tensor.nbytes > file.stat().st_size:
        raise MhcError(f"{where}, which is cut off or is a Git LFS pointer. Download it again, or run `git lfs pull`.")
