"""Whether a chip has a kernel for one mHC node, and what to know if it has."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from mhc_ascend.chips.limits import FAMILIES, KERNEL_TYPES, Kernel, Limit
from mhc_ascend.chips.names import FINDING_THE_NAME, Chip
from mhc_ascend.chips.sizes import Sizes, sizes_of
from mhc_graph_ops.ops import schema
from mhc_graph_ops.ops.nodes import attributes_of, check_node, label, shape_of

__all__ = ["Problem", "check_sizes", "find_cautions", "find_problems", "needs_only_a_cast"]

_LOWER = "Use `lower_unsupported`, to compute this node with standard operators."
_CAST = "Export the model in 16 bits, or use `cast` with bfloat16 or float16."
_DECLARE = "Export the model with this fixed, state it in `input_shapes`, or use `lower_unsupported`."
_TYPE = "type of x"

# What npu-smi may show in the place of a full name. Both are also names of first-generation chips.
_SHORTENED_NAMES = {"Ascend910B": "Atlas A2", "Ascend910": "Atlas A3"}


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


def find_problems(node: ir.Node, chip: Chip) -> list[Problem]:
    """Empty if the chip has a kernel for the node."""
    kernel = chip.limits.graph_kernel(node.op_type)
    if kernel is None:
        return [_no_kernels(chip)]
    sizes = sizes_of(node)
    limits = [
        Limit(_TYPE, sizes.type, KERNEL_TYPES),
        Limit("rank of x", sizes.rank, (3, 4)),
        *kernel.limits(sizes.streams, sizes.width, attributes_of(node).get("num_iters")),
    ]
    problems = [_problem(limit, kernel) for limit in limits if not limit.is_met]
    if sizes.is_empty:
        remedy = "The kernels refuse empty tensors. Skip the model for an empty batch."
        problems.append(Problem("values in x", 0, "1 or more", kernel.source, remedy))
    return problems


def needs_only_a_cast(problems: Sequence[Problem]) -> bool:
    return [(problem.what, problem.value) for problem in problems] == [(_TYPE, "float32")]


def _problem(limit: Limit, kernel: Kernel) -> Problem:
    allowed = _describe(limit.allowed)
    if limit.value is None:
        return Problem(limit.what, "unknown", allowed, kernel.source, _DECLARE)
    return Problem(limit.what, limit.value, allowed, kernel.source, _CAST if limit.what == _TYPE else _LOWER)


def _describe(allowed: Sequence[int | str] | None) -> str:
    if allowed is None:
        return "any fixed size"
    if isinstance(allowed, range):
        return f"multiples of {allowed.step} up to {allowed[-1]}"
    return " or ".join(map(str, allowed))


def _no_kernels(chip: Chip) -> Problem:
    remedy = _LOWER
    if chip.name in _SHORTENED_NAMES:
        meant = _SHORTENED_NAMES[chip.name]
        remedy = (
            f"Plain {chip.name} is the first-generation chip. For an {meant}, give the full name, such as "
            f"{FAMILIES[meant].example}. {FINDING_THE_NAME} Otherwise: {_LOWER}"
        )
    allowed = _describe([name for name, family in FAMILIES.items() if family.post])
    return Problem("chip", chip.name, allowed, "the operators' product tables", remedy)


def find_cautions(node: ir.Node, chip: Chip) -> Iterator[str]:
    """For a node that has a kernel. No caution names its node, so that equal ones can be counted."""
    kernel = chip.limits.graph_kernel(node.op_type)
    assert kernel is not None
    attributes = attributes_of(node)
    sizes = sizes_of(node)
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
            "A compiled model cannot hold the vendor's MhcPre, so its MhcPreSinkhorn serves, in training mode. That "
            "is slower than for inference, and runs a Sinkhorn whose result is not used."
        )
    if kernel.widths_of_every_revision is not None and sizes.width not in kernel.widths_of_every_revision:
        yield (
            f"The hidden size is {sizes.width}. Early {chip.family} kernels, probably CANN 9.2.0's, take only "
            f"{_describe(kernel.widths_of_every_revision)}. Upgrade the operator package if ATC refuses it."
        )
    if chip.limits.wants_small_weights and node.op_type != schema.POST.name:
        yield from _cautions_on_weights(node, chip, sizes)


def _cautions_on_weights(node: ir.Node, chip: Chip, sizes: Sizes) -> Iterator[str]:
    assert sizes.streams is not None and sizes.width is not None
    attributes = attributes_of(node)
    if any(np.float32(attributes[name]) != np.float32(1e-6) for name in ("hc_eps", "norm_eps")):
        yield f"The vendor asks for epsilons of 1e-6 on {chip.family}. These differ: compare the outputs with the CPU."
    phi = node.inputs[1].const_value if node.inputs[1] is not None else None
    if phi is not None and np.abs(phi.numpy()).max() > 1 / math.sqrt(sizes.streams * sizes.width):
        yield (
            f"The vendor asks for phi within 1/sqrt(N*D) of zero on {chip.family}, for stability, and it is larger. "
            "Compare the outputs with the CPU."
        )
