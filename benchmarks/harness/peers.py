"""The other ways to run mHC on a CPU, each in its best spelling and on one thread."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch
import torch._inductor.config
from torch import Tensor

from harness.sessions import bind, declare, model_of
from harness.workloads import Formula, Workload, gates

Call = Callable[[], Sequence[Any]]


def peers(workload: Workload) -> tuple[dict[str, Call], dict[str, str]]:
    """The peers that run, checked against float64, and why each of the others does not."""
    builders: dict[str, Callable[[], Call]] = {
        "onnxruntime contrib": lambda: _onnxruntime(_contrib_model(workload), workload),
        "torch.compile/tuned": lambda: _compiled(workload.spellings["sum"], workload, tuned=True),
    }
    for name, formula in workload.spellings.items():
        builders |= _builders(name, formula, workload)
    calls, skipped = {}, {}
    for name, build in builders.items():
        try:
            call = build()
            outputs = call()
        except Exception as error:  # a missing kernel or package is a result; a wrong answer is not
            skipped[name] = str(error).strip().partition("\n")[0]
            continue
        workload.check(name, outputs)
        calls[name] = call
    return calls, skipped


def _builders(spelling: str, formula: Formula, workload: Workload) -> dict[str, Callable[[], Call]]:
    model = functools.cache(lambda: _export(formula, workload))
    builders: dict[str, Callable[[], Call]] = {
        f"eager/{spelling}": lambda: functools.partial(formula, *workload.inputs),
        f"torch.compile/{spelling}": lambda: _compiled(formula, workload),
        f"onnxruntime/{spelling}": lambda: _onnxruntime(model(), workload),
    }
    if workload.dtype == torch.float32:
        builders[f"OpenVINO/{spelling}"] = lambda: _openvino(model(), workload)
    return builders


def _module(formula: Formula, workload: Workload) -> torch.nn.Module:
    """Holds the weights, so that a backend may fold and pack them."""

    def forward(self: Any, *feeds: Tensor) -> tuple[Tensor, ...]:
        return formula(*feeds, *self.weights)

    # A code object of its own keeps each case clear of dynamo's limit on recompiling.
    forward.__code__ = forward.__code__.replace()
    module = type("Peer", (torch.nn.Module,), {"forward": forward})()
    module.weights = torch.nn.ParameterList(workload.inputs[len(workload.feeds) :])
    return module.eval()


def _compiled(formula: Formula, workload: Workload, tuned: bool = False) -> Call:
    compiled = torch.compile(_module(formula, workload).forward, fullgraph=True, dynamic=False)
    call = functools.partial(compiled, *workload.feeds)
    silent = {"autotune_num_choices_displayed": 0, "max_autotune_report_choices_stats": False}
    with torch._inductor.config.patch(silent | dict.fromkeys(("freezing", "max_autotune", "cpp_wrapper"), tuned)):
        call()
    return call


def _export(formula: Formula, workload: Workload) -> onnx.ModelProto:
    program = torch.onnx.export(_module(formula, workload), workload.feeds, dynamo=True, verbose=False)
    assert program is not None
    return program.model_proto


def _onnxruntime(model: onnx.ModelProto, workload: Workload) -> Call:
    return bind(model, workload.feeds, workload.empty_outputs())


def _contrib_model(workload: Workload) -> onnx.ModelProto:
    """HyperConnectionPostMix, or decomposed gates and then HyperConnectionPreMix."""
    result = declare("result", workload.empty_outputs()[0])
    if not workload.is_pre:
        x, h_res, h_out, h_post = inputs = [declare(f"input{i}", feed) for i, feed in enumerate(workload.feeds)]
        mix = ir.node("HyperConnectionPostMix", [x, h_out, h_post, h_res], domain="com.microsoft", outputs=[result])
        return model_of(inputs, [mix])
    model = ir.from_proto(_export(gates, workload))
    graph = model.graph
    graph.append(
        ir.node("HyperConnectionPreMix", [graph.inputs[0], graph.outputs[0]], domain="com.microsoft", outputs=[result])
    )
    graph.outputs[0] = result
    graph.opset_imports["com.microsoft"] = 1
    return ir.to_proto(model)


def _openvino(model: onnx.ModelProto, workload: Workload) -> Call:
    import openvino  # type: ignore[import-untyped]

    core = openvino.Core()
    config = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}  # its default may be bfloat16
    request = core.compile_model(core.read_model(model.SerializeToString()), "CPU", config).create_infer_request()
    for index, feed in enumerate(workload.feeds):
        request.set_input_tensor(index, openvino.Tensor(feed.numpy(), shared_memory=True))
    return lambda: request.infer(share_outputs=True).to_tuple()
