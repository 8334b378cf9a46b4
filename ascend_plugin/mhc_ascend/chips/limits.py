"""What each family of chips takes. To add a chip, extend a pattern in `FAMILIES`, or add an entry.

The vendor's tiling code checks only some of these limits, and past the rest gives wrong numbers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from mhc_graph_ops.ops import schema

__all__ = ["FAMILIES", "GE_TYPES", "KERNEL_TYPES", "Family", "Kernel", "Limit"]

KERNEL_TYPES = ("bfloat16", "float16")

# The vendor's operator that serves each of our nodes in a compiled graph. GE has no prototype for MhcPre.
GE_TYPES = {
    schema.PRE_SINKHORN.name: "MhcPreSinkhorn",
    schema.PRE_SINKHORN_PREMIX.name: "MhcPreSinkhorn",
    schema.PRE.name: "MhcPreSinkhorn",
    schema.POST.name: "MhcPost",
}


@dataclasses.dataclass(frozen=True)
class Limit:
    """One property of a node, beside the values that a kernel allows for it."""

    what: str
    value: int | str | None  # None if only a run would tell
    allowed: Sequence[int | str] | None  # None for any

    @property
    def is_met(self) -> bool:
        return self.value is not None and (self.allowed is None or self.value in self.allowed)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """None stands for any positive value."""

    source: str  # the release that brought the kernel, where known, and its folder in hicann/ops-transformer
    streams: Sequence[int] | None = None
    widths: Sequence[int] | None = None
    iterations: Sequence[int] | None = None
    widths_of_every_revision: Sequence[int] | None = None
    streams_with_gradient: Sequence[int] | None = None  # only PyTorch has a backward pass

    def limits(self, streams: int | None, width: int | None, iterations: int | None) -> list[Limit]:
        """`iterations` is None for an operator that has none."""
        limits = [Limit("streams (N)", streams, self.streams), Limit("hidden size (D)", width, self.widths)]
        return limits if iterations is None else [*limits, Limit("num_iters", iterations, self.iterations)]


@dataclasses.dataclass(frozen=True)
class Family:
    """Chips that share their kernels. A kernel that the family lacks is None."""

    pattern: str  # of the name after "Ascend", in the vendor's letter case
    example: str
    pre_sinkhorn: Kernel | None = None
    post: Kernel | None = None
    torch_pre: Kernel | None = None  # torch_npu's npu_mhc_pre, which a compiled graph cannot hold
    always_hf32: bool = False  # it multiplies by phi with 10 bits of mantissa, and `no_hf32` is refused
    has_int64_arithmetic: bool = False  # on the AI Core
    wants_small_weights: bool = False  # the vendor asks for phi within 1/sqrt(N*D), and epsilons of 1e-6
    memory: Mapping[int, str] = dataclasses.field(default_factory=dict)  # for each size in GiB, how the names end

    def graph_kernel(self, op_type: str) -> Kernel | None:
        """The kernel that computes one of our nodes in a compiled model."""
        return self.post if op_type == schema.POST.name else self.pre_sinkhorn

    def torch_kernel(self, op_type: str) -> Kernel | None:
        return self.torch_pre if op_type == schema.PRE.name else self.graph_kernel(op_type)


def _multiples(step: int, largest: int) -> range:
    return range(step, largest + 1, step)


_PRE_SINKHORN_A2 = Kernel("CANN 9.1.0, mhc/mhc_pre_sinkhorn at 5418471968b3", [4], _multiples(128, 100_000), [20])
_POST_A2 = Kernel("CANN 9.1.0, mhc/mhc_post at 78f72c2993af", [4], _multiples(128, 99_999))

# Names and memory sizes are those of the files in hicann/runtime, src/platform/platform_config.
FAMILIES = {
    "Atlas A2": Family(
        r"910B[1-4]|910B2C|910B4-1",
        "Ascend910B3",
        _PRE_SINKHORN_A2,
        _POST_A2,
        memory={32: "910B4 910B4-1", 64: "910B1 910B2 910B3"},
    ),
    "Atlas A3": Family(
        r"910_93\d\d",
        "Ascend910_9382",
        _PRE_SINKHORN_A2,
        _POST_A2,
        memory={32: "_9363", 64: "_9362 _9372 _9381 _9382 _9391 _9392"},
    ),
    "Ascend 950": Family(
        r"950(PR|DT)_95\w{2,3}|910_95\w\w",
        "Ascend950PR_9579",
        dataclasses.replace(
            _PRE_SINKHORN_A2,
            source="CANN after 9.1.0, mhc/mhc_pre_sinkhorn at 5418471968b3",
            widths_of_every_revision=[4096, 7168],
        ),
        Kernel("CANN after 9.1.0, mhc/mhc_post at 3ad28dc1377c", streams_with_gradient=[4, 6, 8]),
        torch_pre=Kernel("CANN's mhc/mhc_pre at 74b01636ea94", [4, 6, 8], _multiples(16, 16_384)),
        always_hf32=True,
        has_int64_arithmetic=True,
        wants_small_weights=True,
        memory={
            16: "_950y",
            24: "_950x _950z",
            56: "_9578 _9588",
            64: "_9576 _9586 _9596",
            84: "_9574 _9577 _9584 _9587 _957c",
            96: "_9572 _9575 _9582 _9582x _9585 _9592 _9595 _95A2 _957d",
            112: "_957b _957bx _958b",
            126: "_9573 _9583",
            128: "_9579 _9589 _9599",
            144: "_9571 _9581 _9581x _9591 _95A1",
        },
    ),
    "first-generation Ascend 910": Family(r"910(Pro|Premium)?[AB]?", "Ascend910A"),
    "Ascend 310": Family(r"310([BP]\d)?", "Ascend310P3"),
}
