"""Every command, on the models with which onnx tests a runtime. Between them they use every operator and type."""

import contextlib
import functools
import traceback
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx.backend.test.case import model as whole_models
from onnx.backend.test.case import node as node_models

import mhc_onnx
from mhc_graph_ops.io.protos import bodies
from mhc_onnx import cli
from support.cli import mhc_onnx_command

SOC = ("--soc", "Ascend910B3")


def distinct_cases():
    """Of the cases that differ only in sizes and in the values of attributes, the first."""
    with warnings.catch_warnings(action="ignore"):  # the expected outputs overflow on purpose
        cases = [*node_models.collect_testcases(None), *whole_models.collect_testcases()]
    distinct = {}
    for case in cases:
        if case.model is not None:  # the others would be downloaded
            distinct.setdefault(kind_of(case.model), case)
    return list(distinct.values())


def kind_of(model):
    graph = model.graph
    operators = frozenset((node.op_type, *sorted(item.name for item in node.attribute)) for node in graph.node)
    ports = [value.type for value in (*graph.input, *graph.output)]
    types = tuple((kind.WhichOneof("value"), kind.tensor_type.elem_type) for kind in ports)
    return operators, types, model.opset_import[0].version


def stock_session(path):
    """None if onnxruntime, without our library, does not load the file."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    with contextlib.suppress(Exception):
        return ort.InferenceSession(path, options, enable_fallback=False)
    return None


def loads(path, *, is_atc_copy):
    """ATC needs the domain "ai.onnx" spelled out, which onnxruntime refuses in a subgraph. Only Session opens that."""
    if is_atc_copy and len(list(bodies(onnx.load(path)))) > 1:
        with contextlib.suppress(mhc_onnx.MhcError):
            mhc_onnx.Session(path, threads=1)
            return True
        return False
    return stock_session(path) is not None


def is_numeric(feed):
    return isinstance(feed, np.ndarray) and feed.dtype.kind not in "OSU"


def feeds_of(case):
    names = [value.name for value in case.model.graph.input]
    arrays = [np.asarray(array) if isinstance(array, np.generic) else array for array in case.data_sets[0][0]]
    return dict(zip(names, arrays, strict=False))


def stock_results(session, feeds):
    """None if there is no session, or it does not run."""
    with contextlib.suppress(Exception):
        return session.run(None, feeds)
    return None


def faults_of(case, folder):
    source = folder / "in.onnx"
    onnx.save(case.model, source)
    session = stock_session(source)
    feeds = feeds_of(case)
    expected = stock_results(session, feeds)
    commands = {
        "inspect": ["inspect", source],
        "fuse": ["fuse", source, folder / "fuse.onnx"],
        "lower": ["lower", source, folder / "lower.onnx"],
        "split": ["split", source, folder / "stages", "--stages", 1],
        "run": ["run", source, "--threads", 1, "--output", folder / "outputs.npz"],
        "compare": ["compare", source, source, "--threads", 1],
        "check": ["ascend", "check", source, *SOC],
        "prepare": ["ascend", "prepare", source, folder / "prepare.onnx", *SOC],
    }
    for name, arguments in commands.items():
        try:
            result = mhc_onnx_command(*arguments)
        except Exception:
            yield f"{name} ends in {traceback.format_exc(limit=-2)}"
            continue
        if expected is not None and name in ("inspect", "fuse", "lower") and result.status != 0:
            yield f"{name} refuses it: {result.err}"
        output = folder / f"{name}.onnx"
        if session is not None and output.exists() and not loads(output, is_atc_copy=name == "prepare"):
            yield f"{name} writes a file that does not load"
    if expected is not None:
        try:
            mhc_onnx.Session(source, threads=1).run(None, feeds)
            if all(map(is_numeric, feeds.values())):  # `run` takes nothing else
                mhc_onnx.run(source, inputs=feeds, threads=1)
        except mhc_onnx.MhcError as error:
            yield f"it does not run on its own inputs: {error}"


@pytest.mark.slow
def test_every_command_takes_every_backend_model(tmp_path, monkeypatch):
    # Building it for each of the thousands of commands would take a third of the time.
    monkeypatch.setattr(cli, "build_parser", functools.cache(cli.build_parser))
    cases = distinct_cases()
    assert len(cases) > 500
    faults = []
    for index, case in enumerate(cases):
        folder = tmp_path / str(index)
        folder.mkdir()
        faults += [f"{case.name}: {fault}" for fault in faults_of(case, folder)]
    assert not faults, "\n".join(faults)
