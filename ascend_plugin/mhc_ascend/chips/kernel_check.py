"""Whether a chip has a kernel for one mHC node, and what to know if it has."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from mhc_ascend.chips.limits import KERNEL_TYPES, Kernel, find_kernel
from mhc_ascend.chips.names import Chip, Family
from mhc_ascend.chips.sizes import Sizes, sizes_of
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import attributes_of, check_node, label, shape_of

__all__ = ["Problem", "check_sizes", "find_cautions", "find_problems", "needs_only_a_cast"]

_LOWER = "Give `ascend prepare` or `compile` --lower-unsupported, to compute this node with standard operators."
_CAST = "Export the model in 16 bits, or give `ascend prepare` or `compile` --cast bf16 or --cast fp16."
_DECLARE = "Export the model with this fixed, or give `ascend prepare` or `compile` --lower-unsupported."
_TYPE = "type of x"


@dataclasses.dataclass(frozen=True)
class Problem:
    what: str
    value: int | str
    allowed: str
    source: str
    remedy: str


def check_sizes(node: ir.Node) -> None:
    """Raises MhcError if the ports disagree. The vendor's tiling compares neither N nor phi's height with hc_mult."""
    check_node(node)
    sizes = sizes_of(node)
    if sizes.rank is not None:
        x = [None] * (sizes.rank - 2) + [sizes.streams, sizes.width]
        shapes = [x, *map(shape_of, node.inputs[1:])]
        schema.OPERATORS[node.op_type].check_shapes(shapes, attributes_of(node), label(node))


def _describe(allowed: Sequence[int | str] | None) -> str:
    if allowed is None:
        return "any fixed size"
    if isinstance(allowed, range):
        return f"multiples of {allowed.step} up to {allowed[-1]}"
    return " or ".join(map(str, allowed))


def _no_kernels(chip: Chip) -> Problem:
    remedy = _LOWER
    if chip.name == "Ascend910B":
        remedy = (
            "Plain Ascend910B is the first-generation chip. For an Atlas A2, give the full name from `npu-smi info`, "
            f"such as Ascend910B3. Otherwise: {_LOWER}"
        )
    return Problem("chip", chip.name, "Atlas A2, Atlas A3 or Ascend 950", "the operators' product tables", remedy)


def find_problems(node: ir.Node, chip: Chip) -> list[Problem]:
    """Empty if the chip has a kernel for the node."""
    kernel = find_kernel(chip.family, node.op_type)
    if kernel is None:
        return [_no_kernels(chip)]
    sizes = sizes_of(node)
    rules: list[tuple[str, int | str | None, Sequence[int | str] | None, str]] = [
        (_TYPE, sizes.type, KERNEL_TYPES, _CAST),
        ("rank of x", sizes.rank, (3, 4), _LOWER),
        ("streams (N)", sizes.streams, kernel.streams, _LOWER),
        ("hidden size (D)", sizes.width, kernel.widths, _LOWER),
    ]
    if kernel.iterations is not None:
        rules.append(("num_iters", attributes_of(node)["num_iters"], kernel.iterations, _LOWER))
    problems = [
        Problem(what, "unknown", _describe(allowed), kernel.source, _DECLARE)
        if value is None
        else Problem(what, value, _describe(allowed), kernel.source, remedy)
        for what, value, allowed, remedy in rules
        if value is None or (allowed is not None and value not in allowed)
    ]
    if sizes.is_empty:
        remedy = "The kernels refuse empty tensors. Skip the model for an empty batch."
        problems.append(Problem("values in x", 0, "1 or more", kernel.source, remedy))
    return problems


def needs_only_a_cast(problems: Sequence[Problem]) -> bool:
    return [(problem.what, problem.value) for problem in problems] == [(_TYPE, "float32")]


def find_cautions(node: ir.Node, chip: Chip) -> Iterator[str]:
    """For a node that has a kernel. No caution names its node, so that equal ones can be counted."""
    kernel, attributes = find_kernel(chip.family, node.op_type), attributes_of(node)
    assert kernel is not None
    if "num_iters" in attributes and attributes["hc_eps"] == 0:
        yield (
            "hc_eps is 0. With sharp logits the vendor's Sinkhorn can then divide 0 by 0 and give NaN, where the CPU "
            "kernel stays finite. Compare the outputs on real inputs, or run `mhc-onnx lower` first."
        )
    if node.op_type == schema.PRE_SINKHORN_PREMIX.name:
        yield (
            "premix needs the vendor's newest MhcPreSinkhorn, which CANN 9.2.0 probably lacks; the plugin refuses an "
            "older one. Upgrade the operator package, or run `mhc-onnx lower` first."
        )
    if node.op_type == schema.PRE.name:
        yield (
            "The vendor documents MhcPre for single-operator calls only. If ATC stops with E10501, run "
            "`mhc-onnx lower` first."
        )
    if chip.family is Family.ASCEND_950 and "num_iters" in attributes:
        yield from _cautions_on_950(node, kernel, sizes_of(node))


def _cautions_on_950(node: ir.Node, kernel: Kernel, sizes: Sizes) -> Iterator[str]:
    assert sizes.streams is not None and sizes.width is not None and kernel.widths_of_every_revision is not None
    if sizes.width not in kernel.widths_of_every_revision:
        yield (
            f"The hidden size is {sizes.width}. Early Ascend 950 kernels, probably CANN 9.2.0's, take only "
            f"{_describe(kernel.widths_of_every_revision)}. Upgrade the operator package if ATC refuses it."
        )
    attributes = attributes_of(node)
    if any(np.float32(attributes[name]) != np.float32(1e-6) for name in ("hc_eps", "norm_eps")):
        yield "The vendor asks for epsilons of 1e-6 on Ascend 950. These differ: compare the outputs with the CPU's."
    phi = node.inputs[1].const_value if node.inputs[1] is not None else None
    if phi is not None and np.abs(phi.numpy()).max() > 1 / math.sqrt(sizes.streams * sizes.width):
        yield (
            "The vendor asks for phi within 1/sqrt(N*D) of zero on Ascend 950, for stability, and it is larger. "
            "Compare the outputs with the CPU's."
        )
