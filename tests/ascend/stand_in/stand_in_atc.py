"""A stand-in for `atc`: it compiles nothing, but checks its options as ATC does and writes files under ATC's names.

Its ".om" is a zip of the ONNX copy and of a record of how it was called, which the stand-in for pyACL runs on CPU.
STAND_IN_ATC holds a JSON object that makes it misbehave. It imports only the standard library, so as to start quickly.
"""

import json
import os
import re
import sys
import zipfile
from pathlib import Path

# The vendor's operator that our plugin maps each node to.
GE_TYPES = {"MhcPreSinkhornPremix": "MhcPreSinkhorn", "MhcPreSinkhornTraining": "MhcPreSinkhorn"}


class RefusedError(Exception):
    pass


def fields(message, number):
    """The values of one field of a serialised protobuf message."""
    at = 0

    def varint():
        nonlocal at
        value = shift = 0
        while True:
            byte = message[at]
            at += 1
            value |= (byte & 127) << shift
            shift += 7
            if byte < 128:
                return value

    while at < len(message):
        tag = varint()
        if tag & 7 == 0:
            value = varint()
        else:
            size = varint() if tag & 7 == 2 else {1: 8, 5: 4}[tag & 7]
            value = message[at : at + size]
            at += size
        if tag >> 3 == number:
            yield value


def nested(message, first, *rest):
    return [inner for value in fields(message, first) for inner in (nested(value, *rest) if rest else [value])]


def text(message, number):
    return bytes(nested(message, number)[0]).decode()


def operator_types(graph):
    for node in fields(graph, 1):
        yield GE_TYPES.get(text(node, 4), text(node, 4))
        for subgraph in nested(node, 5, 6):
            yield from operator_types(subgraph)


def declared_shapes(graph):
    def size(dim):
        return str(next(fields(dim, 1), -1))

    return {text(value, 1): list(map(size, nested(value, 2, 1, 2, 1))) for value in fields(graph, 11)}


def settle_shapes(graph, options):
    """Each input's sizes as text, the inputs that the option named, and the gears."""
    shapes = declared_shapes(graph)
    pairs = [entry.rpartition(":")[::2] for entry in options.get("input_shape", "").split(";") if entry]
    stated = {name: sizes.split(",") if sizes else [] for name, sizes in pairs}
    for name, sizes in stated.items():
        if name not in shapes:
            raise RefusedError(f"E10016: Opname [{name}] specified in [--input_shape] is not found in the model")
        if not all(re.fullmatch(r"-1|[1-9]\d*|\d+~\d+", size) for size in sizes):
            raise RefusedError(f"E10001: Value [{name}] for parameter [--input_shape] is invalid")
    if any("-1" in sizes and name not in stated for name, sizes in shapes.items()):
        raise RefusedError("E10001: the model has dynamic inputs, and --input_shape does not name them")
    gears = [list(map(int, gear.split(","))) for gear in options.get("dynamic_dims", "").split(";") if gear]
    open_axes = sum(sizes.count("-1") for sizes in stated.values())
    if gears and (len(gears) < 2 or options.get("input_format") != "ND" or {len(g) for g in gears} != {open_axes}):
        raise RefusedError("E10001: Value for parameter [--dynamic_dims] is invalid")
    return shapes | stated, list(stated), gears


def compile_model(options, behaviour):
    model = Path(options["model"]).resolve(strict=True)
    output = options["output"] + ".om"
    is_chosen = (
        behaviour.get("only_for", "") in output and behaviour.get("only_with", "").encode() in model.read_bytes()
    )
    if "error" in behaviour and is_chosen:
        raise RefusedError(behaviour["error"])
    if not re.fullmatch(r"[A-Za-z0-9_./\u4e00-\u9fa5-]+", f"{model}{output}"):
        raise RefusedError("E10001: the path has an invalid character")
    (graph,) = fields(memoryview(model.read_bytes()), 7)
    shapes, stated, gears = settle_shapes(graph, options)
    if re.search("~|-1", options.get("input_shape", "")) and not gears:
        output = output.replace(".om", "_linux_aarch64.om", 1)
    Path(os.environ.get("ASCEND_WORK_PATH", "."), "fusion_result.json").write_text("{}")
    if options.get("external_weight") == "2":
        (Path(output).parent / "weight").mkdir(exist_ok=True)
        (Path(output).parent / "weight" / f"{Path(options['output']).name}_weight_combined").write_text("weights")
    operators = list(operator_types(graph))
    for lost in behaviour.get("loses", []):
        operators.remove(lost)
    search_path = os.environ["ASCEND_CUSTOM_OPP_PATH"].split(":")
    record = {
        "arguments": sys.argv[1:],
        "plugins": [file.name for file in Path(search_path[0], "framework").rglob("*.so")],
        "others": search_path[1:],
        "soc": options["soc_version"],
        "shapes": shapes,
        "stated": stated,
        "gears": gears,
        "operators": operators,
    }
    if behaviour.get("writes", True):
        with zipfile.ZipFile(output, "w") as archive:
            archive.writestr("record.json", json.dumps(record))
            for file in model.parent.glob(f"{model.name}*"):
                archive.write(file, file.name)


def list_operators(options, behaviour):
    if Path(options["om"]).stem == behaviour.get("never_lists"):
        return
    record = json.loads(zipfile.ZipFile(options["om"]).read("record.json"))
    graph = {"op": [{"name": "op", "type": name} for name in record["operators"]]}
    graphs = [{"name": "empty"}, *[graph] * max(len(record["gears"]), 1)]
    Path(options["json"]).write_text(json.dumps({"graph": graphs}))


def main():
    options = dict(argument.removeprefix("--").partition("=")[::2] for argument in sys.argv[1:])
    behaviour = json.loads(os.environ.get("STAND_IN_ATC", "{}"))
    try:
        if options.get("mode") == "1":
            list_operators(options, behaviour)
        else:
            compile_model(options, behaviour)
    except RefusedError as error:
        print(f"ATC run failed\n{error}")
        return 255
    print("ATC run success")
    return 0


sys.exit(main())
