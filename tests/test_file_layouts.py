"""No command harms a file, in random folders of models that are linked, nested and share their data.

After a run that ends, is killed or is overtaken by others, each model has the weights that it had. One that was named
as an output may have all of its input's instead.
"""

import collections
import itertools
import json
import os
import random
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import mhc_onnx
from mhc_graph_ops.passes.splitting import load_whole
from support.interrupting import Interruption, run_interrupted
from support.operators import chain_model

WEIGHTS = ("site0.w", "site1.w")
OPTIONS = {
    "fuse": [],
    "lower": [],
    "split": ["--stages", "2"],
    "ascend prepare": ["--soc", "Ascend910B3", "--lower-unsupported"],
}
# How many of each there can be in one run.
STEPS = {"open": 30, "os.rename": 3, "os.remove": 2, "os.rmdir": 2, "os.chmod": 2, "fcntl.flock": 2}


def write_model(path, rng, location=None):
    """Each has other weights, at other offsets. Sinkhorn is short, so that lowering is quick."""
    model = chain_model()
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "num_iters":
            attribute.i = 1
    weights = list(model.graph.initializer)
    for weight in (weight for weight in weights if weight.name in WEIGHTS):
        values = np.random.default_rng(rng.getrandbits(32)).standard_normal(weight.dims, np.float32)
        weight.CopyFrom(numpy_helper.from_array(values, weight.name))
    rng.shuffle(weights)
    del model.graph.initializer[:]
    model.graph.initializer.extend(weights)
    onnx.save(model, path, save_as_external_data=location is not None, location=location)


def write_twin(model, path, location):
    """A second model that finds the same weights at `location`."""
    twin = onnx.load(model, load_external_data=False)
    for entry in (entry for weight in twin.graph.initializer for entry in weight.external_data):
        if entry.key == "location":
            entry.value = str(location)
    onnx.save(twin, path)


def add_relative(way, model, data):
    """Adds a model that depends on `model`'s files, and returns it. Paths are relative to the top folder."""
    name = f"{model.stem}-{way}"
    beside = model.with_name(f"{name}.onnx")
    above = Path(f"{name}.onnx")
    match way:
        case "backup":
            return Path(shutil.copy(model, model.with_name(name)))
        case "link":
            beside.symlink_to(model.name)
        case "hard-link":
            beside.hardlink_to(model)
        case "data-link":
            data.with_name(name).symlink_to(data.name)
            write_twin(model, beside, data.with_name(name).relative_to(model.parent))
        case "data-hard-link":
            model.with_name(name).hardlink_to(data)
            write_twin(model, beside, name)
        case "above":
            write_twin(model, above, data)
            return above
        case "link-above":
            Path(name).symlink_to(data)
            write_twin(model, above, name)
            return above
    return beside


def build_layout(rng):
    """Returns the models. `alias` is a link to the folder `sub`."""
    for folder in ("sub/weights", "weights", "hub/blobs", "hub/snapshot"):
        Path(folder).mkdir(parents=True)
    Path("alias").symlink_to("sub")
    models = []
    for stem in "abc":
        model = Path(rng.choice([".", "sub"]), f"{stem}.onnx")
        location = rng.choice([None, *3 * [f"{stem}.onnx.data"], f"{stem}.onnx_data", f"weights/{stem}.onnx.data"])
        write_model(model, rng, location)
        models.append(model)
        ways = ["backup", "link", "hard-link", "data-link", "data-hard-link", "above", "link-above"]
        for way in rng.sample(ways, rng.choice([0, 1, 1, 2]) if location else 0):
            models.append(add_relative(way, model, model.parent / location))
    if rng.random() < 0.4:
        models.append(Path("hub/snapshot/model.onnx"))
        write_model(models[-1], rng, "model.onnx.data")
        for number, file in enumerate(sorted(models[-1].parent.iterdir())):
            file.rename(f"hub/blobs/{number}")
            file.symlink_to(f"../blobs/{number}")
    if rng.random() < 0.6:
        mhc_onnx.split(models[0], "stages", stages=2)
        models.append(Path("stages"))
    return models


def weights_of(model):
    """Read without our code. None if there is no model."""
    if not model.exists():
        return None
    files = [model]
    if model.is_dir():
        files = [model / name for name in json.loads((model / "stages.json").read_text())["stages"]]
    weights = {}
    for file in files:
        for weight in onnx.load(file, format="protobuf", load_external_data=False).graph.initializer:
            entries = {entry.key: entry.value for entry in weight.external_data}
            weights[weight.name] = weight.raw_data
            if entries:
                content = (file.parent / entries["location"]).read_bytes()
                weights[weight.name] = content[int(entries["offset"]) :][: int(entries["length"])]
    return [weights[name] for name in WEIGHTS]


def choose_target(rng, name, source, models):
    if name == "split":
        return Path(rng.choice(["stages", "stages", "stages", "sub/stages", "sub", "weights"]))
    others = sorted(file for file in Path().rglob("*") if file.is_file() and is_data_or_manifest(file))
    target = rng.choice([source, source, rng.choice(models), rng.choice(models), rng.choice(others or models), None])
    if target is None:
        return Path(rng.choice([".", "sub"]), "new.onnx")
    return Path("alias", target.name) if target.parent.name == "sub" and rng.random() < 0.3 else target


def is_data_or_manifest(file):
    return file.name.endswith(("data", "stages.json")) and not any(part.startswith(".") for part in file.parts)


def command_line(name, source, target):
    return [*name.split(), str(source), str(target), *OPTIONS[name]]


def choose_interruption(rng, name, source, target, models):
    """Also returns the source and target of each command that overtakes."""
    event = rng.choice(list(STEPS))
    occurrence = rng.randint(1, STEPS[event])
    how = rng.choice([signal.SIGTERM, signal.SIGKILL, "same output", "same input"])
    if isinstance(how, signal.Signals):
        return Interruption(event, occurrence, how), []
    if how == "same input":
        event = "open"
        occurrence = rng.randint(1, 15)
        name = "split" if source.is_dir() else "fuse"
        target = source
    # Two of them, as the second may bring back the name of the data file that the first one deleted.
    moves = [(rng.choice(models), target) for _ in range(2)]
    return Interruption(event, occurrence, commands=tuple(command_line(name, *move) for move in moves)), moves


def allowed_weights(before, moves):
    """What each model may hold after the commands have run in any order. A link stands for what it leads to."""
    allowed = {model: [weights] for model, weights in before.items()}
    for source, target in moves * len(moves):
        for model in before:
            if model.resolve() == target.resolve():
                allowed[model] += [weights for weights in allowed[source] if weights not in allowed[model]]
    return allowed


def check_one_run(rng, models):
    """Returns what happened, and adds any new model to `models`."""
    name = rng.choice(list(OPTIONS))
    source = rng.choice(models)
    target = choose_target(rng, name, source, models)
    interruption, moves = choose_interruption(rng, name, source, target, models)
    before = {model: weights_of(model) for model in models}
    if not target.exists():
        before[target] = None
    allowed = allowed_weights(before, [(source, target), *moves])
    hidden = set(Path().rglob(".*"))
    story = f"{command_line(name, source, target)}, {interruption}"

    status, was_reached = run_interrupted(Path.cwd(), command_line(name, source, target), interruption)

    assert status in (0, 128 + signal.SIGTERM, -signal.SIGTERM, -signal.SIGKILL), story
    after = {model: weights_of(model) for model in before}
    for model, weights in after.items():
        is_allowed = weights in allowed[model]
        assert is_allowed, f"{model} has other weights after {story}"
        if weights is not None:
            load_whole(model)
    if status != -signal.SIGKILL:
        assert set(Path().rglob(".*")) == hidden, story
    if after.get(target) is not None and target not in models and name != "ascend prepare":
        models.append(target)
    interrupted_by = getattr(interruption.signal, "name", "other commands") if was_reached else "nothing"
    return [interrupted_by, *([name] if after != before else [])]


def check_layouts(seeds, tmp_path, monkeypatch):
    happened = collections.Counter()
    for seed in seeds:
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(os.path.realpath(tmp_path / str(seed)))
        rng = random.Random(seed)
        models = build_layout(rng)
        for _ in range(4):
            happened.update(check_one_run(rng, models))
    assert set(happened) == {"SIGTERM", "SIGKILL", "other commands", "nothing", *OPTIONS}


def test_some_layouts(tmp_path, monkeypatch):
    check_layouts(range(8), tmp_path, monkeypatch)


@pytest.mark.slow
def test_a_kill_at_any_rename_leaves_a_folder_of_stages(tmp_path):
    rng = random.Random(0)
    for name in ("old", "new"):
        write_model(tmp_path / f"{name}.onnx", rng, f"{name}.data")
    mhc_onnx.split(tmp_path / "old.onnx", tmp_path / "stages", stages=2)
    command = command_line("split", "new.onnx", "stages")
    for occurrence in itertools.count(1):
        _, was_killed = run_interrupted(tmp_path, command, Interruption("os.rename", occurrence, signal.SIGKILL))
        if not was_killed:
            break
        assert weights_of(tmp_path / "stages") == weights_of(tmp_path / "old.onnx")
    assert occurrence > 1
    assert weights_of(tmp_path / "stages") == weights_of(tmp_path / "new.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("occurrence", [1, 2, 3])
def test_a_writer_that_is_overtaken_at_any_rename_mixes_no_files(tmp_path, occurrence):
    rng = random.Random(0)
    for name in "ab":
        write_model(tmp_path / f"{name}.onnx", rng, f"{name}.data")
    overtaking = Interruption("os.rename", occurrence, commands=(command_line("fuse", "b.onnx", "out.onnx"),))
    status, _ = run_interrupted(tmp_path, command_line("fuse", "a.onnx", "out.onnx"), overtaking)
    assert status == 0
    assert weights_of(tmp_path / "out.onnx") in [weights_of(tmp_path / f"{name}.onnx") for name in "ab"]
    assert len(list(tmp_path.glob("out.onnx*.data"))) == 1


@pytest.mark.slow
def test_many_layouts(tmp_path, monkeypatch):
    check_layouts(range(8, 45), tmp_path, monkeypatch)
