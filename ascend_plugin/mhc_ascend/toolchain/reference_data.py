"""Inputs and CPU outputs with which to test a compiled model on an NPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from mhc_ascend.toolchain.atc import option_value
from mhc_ascend.toolchain.input_shapes import ANY_SIZE, format_shapes
from mhc_graph_ops.io.tensor_files import save_arrays
from mhc_graph_ops.progress import progress
from mhc_graph_ops.runtime.inputs import DEFAULT_LENGTH, make_inputs
from mhc_graph_ops.runtime.session import Session

__all__ = ["ReferenceData", "write_reference_data"]


@dataclasses.dataclass(frozen=True)
class ReferenceData:
    inputs: list[Path]  # raw, in the model's order
    expected: list[Path]
    ais_bench: list[str]  # the command that runs the compiled model on them


def write_reference_data(
    model: ir.Model,
    shapes: Mapping[str, Sequence[str]],
    atc_arguments: Sequence[str],
    folder: Path,
    compiled: Path,
    keep: Sequence[Path],
) -> ReferenceData:
    """The inputs' shapes are among those that the model is compiled for. No file in `keep` is replaced."""
    gears = option_value(atc_arguments, "dynamic_dims")
    first_gear = iter(gears.split(";")[0].split(",") if gears else ())
    sized = model.clone()
    for value in sized.graph.inputs:
        sizes = shapes[str(value.name)]
        declared = [None] * len(sizes) if value.shape is None else value.shape
        value.shape = ir.Shape([_choose(size, dim, first_gear) for size, dim in zip(sizes, declared, strict=True)])
    inputs = make_inputs(sized).arrays
    with progress("Running the model on CPU"):
        results = Session(model).run(None, inputs)
    outputs = dict(zip((str(value.name) for value in model.graph.outputs), results, strict=True))
    save_arrays(inputs, folder / "inputs", keep=keep)  # for `mhc-onnx compare`
    input_files = list(save_arrays(inputs, folder / "inputs", raw=True, keep=keep).values())
    output_files = list(save_arrays(outputs, folder / "expected", raw=True, keep=keep).values())

    command = ["python3", "-m", "ais_bench", "--model", str(compiled), "--input", ",".join(map(str, input_files))]
    command += ["--output", str(folder), "--output_dirname", "npu", "--outfmt", "BIN"]
    chosen = format_shapes({name: array.shape for name, array in inputs.items()})
    if gears:
        command += ["--dymDims", chosen]
    elif not all(size.isdigit() for sizes in shapes.values() for size in sizes):
        command += ["--dymShape", chosen, "--outputSize", ",".join(str(max(array.nbytes, 1)) for array in results)]
    return ReferenceData(input_files, output_files, command)


def _choose(size: str, declared: int | ir.SymbolicDim | None, gear: Iterator[str]) -> int | ir.SymbolicDim | None:
    if size == ANY_SIZE:
        size = next(gear, "").strip()
        return int(size) if size.isdecimal() else declared
    low, _, high = size.partition("~")
    return min(max(DEFAULT_LENGTH, int(low)), int(high or low))
