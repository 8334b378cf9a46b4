"""The binding beside onnxruntime's own C++ package: the ABI, the sanitizers and the C++ example.

MHC_ONNXRUNTIME_DIR names a conda environment with a CPU build of onnxruntime-cpp, or an unpacked release. Use 1.24 or
later: 1.20 never frees the error that a custom operator returns, which the leak checks report.
"""

import os
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings

from mhc_graph_ops.ops.schema import POST, PRE, PRE_SINKHORN
from mhc_onnx import get_library_path, instruction_set
from support.node_cases import mutated_nodes, valid_nodes
from support.operators import (
    BFLOAT16,
    OPERATORS,
    WEIGHTS,
    chain_model,
    expected_outputs,
    feeds_for,
    one_node_model,
    random_inputs,
)
from support.toolchain import ROOT, output_of, require, sanitizer_options, unavailable, with_fixed_addresses

pytestmark = pytest.mark.toolchain

NATIVE = Path(__file__).parent / "native"
CYCLES = 4000


@pytest.fixture(scope="module")
def compile_cpp():
    """Calls the compiler with onnxruntime's headers and library."""
    if "MHC_ONNXRUNTIME_DIR" not in os.environ:
        unavailable("MHC_ONNXRUNTIME_DIR is not set")
    require("g++")
    folder = Path(os.environ["MHC_ONNXRUNTIME_DIR"]).resolve()
    headers = next((folder / "include").rglob("onnxruntime_c_api.h")).parent
    linking = [f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib", "-lonnxruntime", "-Wl,--allow-shlib-undefined"]

    def call(*arguments):
        output_of("g++", "-std=c++17", "-Wall", "-Wextra", "-Werror", "-isystem", headers, *arguments, *linking)

    return call


def test_our_slice_of_the_abi_matches_the_real_header(compile_cpp, tmp_path):
    def check(header):
        tables = re.findall(r"^struct (\w+) \{(.*?)^\};", header, re.DOTALL | re.MULTILINE)
        members = [(table, name) for table, body in tables for name in re.findall(r"\(\*([A-Z]\w+)\)", body)]
        (tmp_path / "members.inc").write_text("".join(f"MEMBER({table}, {name})\n" for table, name in members))
        (tmp_path / "ort/abi.h").write_text(header)
        compile_cpp("-fsyntax-only", "-Wno-ignored-attributes", "-I", tmp_path, NATIVE / "abi_check.cc")

    (tmp_path / "ort").mkdir()
    header = (ROOT / "graph_ops/cpu/ort/abi.h").read_text()
    check(header)
    for right, wrong in [("unused_from_1[1]", "unused_from_1[2]"), ("size_t* rank", "int* rank")]:
        with pytest.raises(AssertionError, match="static assertion failed"):
            check(header.replace(right, wrong))


def test_the_library_exports_only_its_entry_points_and_links_neither_python_nor_onnxruntime():
    require("nm", "readelf")
    symbols = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", get_library_path())
    for_torch = {"MhcPre", "MhcPost", "MhcPreBackward", "MhcPostBackward"}
    assert set(symbols.split()) == {"RegisterCustomOps", "MhcInstructionSet", "MhcAvailableInstructionSet", *for_torch}
    needed = re.findall(r"Shared library: \[(.*)\]", output_of("readelf", "--dynamic", get_library_path(), LC_ALL="C"))
    assert needed
    assert not [name for name in needed if "python" in name or "onnx" in name]


def test_the_cpp_example(compile_cpp, tmp_path):
    inputs = random_inputs(PRE_SINKHORN, (1, 4, 40)) | {"x": np.ones((1, 4, 40), np.float32)}
    onnx.save(one_node_model(PRE_SINKHORN, inputs), tmp_path / "model.onnx")
    compile_cpp(ROOT / "examples/cpp/run_model.cc", "-o", tmp_path / "run_model")
    lines = output_of(tmp_path / "run_model", get_library_path(), tmp_path / "model.onnx").splitlines()
    printed = [[float(word) for word in line.split()[1:]] for line in lines]
    np.testing.assert_allclose(printed, [array[0, :4] for array in expected_outputs(PRE_SINKHORN, inputs)], atol=2e-5)


class Driver:
    """native/driver.cc and the library, both built with the same sanitizers."""

    def __init__(self, folder, sanitizers, compile_cpp):
        require("cmake")
        output_of("cmake", "-S", ROOT, "-B", folder, *sanitizer_options(sanitizers))
        output_of("cmake", "--build", folder, "--target", "mhc_onnx_ops", "--parallel", "2")
        compile_cpp(
            NATIVE / "driver.cc", f"-fsanitize={sanitizers}", "-g1", "-pthread", "-ldl", "-o", folder / "driver"
        )
        (folder / "races").write_text("called_from_lib:libonnxruntime.so\n")  # its locks are not instrumented
        (folder / "leaks").write_text("leak:cpuinfo_\n")  # 32 bytes, once, in onnxruntime
        self.folder = folder

    def run(self, cases, *mode):
        """Each case is a model, its inputs and an instruction set. Returns the lines printed."""
        lines = []
        for index, (model, inputs, isa) in enumerate(cases):
            onnx.save(model, self.folder / f"{index}.onnx")
            words = [isa, f'"{self.folder}/{index}.onnx"']
            for name, array in feeds_for(model, inputs).items():
                words += [name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.ndim, *array.shape]
            lines.append(" ".join(map(str, words)))
        (self.folder / "cases").write_text("\n".join(lines))
        library = next(self.folder.rglob("libmhc_onnx_ops.so"))
        return output_of(
            *with_fixed_addresses(self.folder / "driver", library, self.folder / "cases", *mode),
            # The driver's operator new takes its memory from posix_memalign.
            ASAN_OPTIONS="allocator_may_return_null=1:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0",
            LSAN_OPTIONS=f"suppressions='{self.folder}/leaks'",
            # onnxruntime unlocks a static mutex of its own at exit, where the suppression does not reach.
            TSAN_OPTIONS=f"suppressions='{self.folder}/races':halt_on_error=1:report_mutex_bugs=0",
        ).splitlines()


@pytest.fixture(scope="module")
def address_driver(tmp_path_factory, compile_cpp):
    return Driver(tmp_path_factory.mktemp("address"), "address,undefined", compile_cpp)


@pytest.fixture(scope="module")
def thread_driver(tmp_path_factory, compile_cpp):
    return Driver(tmp_path_factory.mktemp("thread"), "thread", compile_cpp)


def draw_cases(strategy, count):
    cases = []

    @settings(max_examples=count)
    @given(strategy)
    def collect(case):
        cases.append((case.model(), case.inputs, case.isa))

    collect()
    return cases


def test_valid_nodes_under_the_address_sanitizer(address_driver):
    cases = draw_cases(valid_nodes(), 600)
    assert address_driver.run(cases, "each") == ["ok"] * len(cases)


def test_mutated_nodes_under_the_address_sanitizer(address_driver):
    cases = draw_cases(mutated_nodes(), 600)
    outcomes = address_driver.run(cases, "each")
    assert len(outcomes) == len(cases)
    assert sum(outcome.startswith("error") for outcome in outcomes) > len(cases) / 2


def wrong_port_counts():
    for operator in OPERATORS:
        inputs = random_inputs(operator)
        for side, ports in (("input", operator.inputs), ("output", operator.outputs)):
            names = [port.name for port in ports]
            wrong = [names[:count] for count in range(len(names))] + [[*names, "x" if side == "input" else "more"]]
            if side == "input":
                wrong += [[*names[:index], "", *names[index + 1 :]] for index in range(len(names))]
            for values in wrong:
                model = one_node_model(operator, inputs)
                getattr(model.graph.node[0], side)[:] = values
                if side == "output":
                    del model.graph.output[len(values) :]
                yield model, inputs, "portable"


def test_wrong_port_counts_and_huge_sizes_under_the_address_sanitizer(address_driver):
    cases = list(wrong_port_counts())
    model = one_node_model(PRE, random_inputs(PRE, (1, 4, 0)), shaped=False)
    for shape in [(0, 4, 2**58), (2**29, 2**29, 4, 0), (2**55, 4, 0), (2**40, 4, 0)]:
        cases.append((model, {"x": np.zeros(shape, np.float32)}, "portable"))
    assert [outcome[:5] for outcome in address_driver.run(cases, "each")] == ["error"] * len(cases)


def everyday_cases():
    x = random_inputs(POST, (1, 70, 4, 128), BFLOAT16)["x"]
    cases = [(one_node_model(PRE_SINKHORN, random_inputs(PRE_SINKHORN, x.shape, BFLOAT16)), {"x": x})]
    cases += [(chain_model(), random_inputs(POST, (1, 3, 4, 32)))]
    for operator in OPERATORS:
        inputs = random_inputs(operator, (3, 5, 33), np.float16)
        cases += [(one_node_model(operator, inputs, constants), inputs) for constants in (WEIGHTS, ())]
    return [(model, inputs, instruction_set()) for model, inputs in cases]


def test_each_failed_allocation_is_survived(address_driver):
    cases = everyday_cases()
    outcomes = address_driver.run(cases, "starve")
    assert [outcome for outcome in outcomes if outcome.startswith("fed")] == ["fed: ok"] * len(cases)
    errors = [outcome for outcome in outcomes if outcome.startswith("error")]
    assert len(errors) >= len(cases)
    assert all("out of memory" in error for error in errors)


@pytest.mark.parametrize("driver", ["address_driver", "thread_driver"])
def test_threads_register_load_run_and_free_with_flat_memory(driver, request):
    inputs = random_inputs(PRE_SINKHORN)
    refused = [
        (one_node_model(PRE_SINKHORN, inputs, num_iters=0), inputs, "portable"),
        (one_node_model(PRE_SINKHORN, inputs, hc_mult=2), inputs, "portable"),
    ]
    (growth,) = request.getfixturevalue(driver).run(everyday_cases() + refused, "threads", CYCLES)
    assert int(growth) < CYCLES  # less than a byte a cycle
