"""What the vendor's kernels take. The tiling code checks only some of it, and past the rest gives wrong numbers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from mhc_ascend.chips.names import Family
from mhc_graph_ops.ops import schema

__all__ = ["GE_TYPES", "KERNEL_TYPES", "Kernel", "find_kernel"]

KERNEL_TYPES = ("bfloat16", "float16")

GE_TYPES = {
    schema.PRE_SINKHORN.name: "MhcPreSinkhorn",
    schema.PRE_SINKHORN_PREMIX.name: "MhcPreSinkhorn",
    schema.PRE.name: "MhcPre",
    schema.POST.name: "MhcPost",
}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """None stands for any positive value."""

    source: str
    streams: Sequence[int] | None = None
    widths: Sequence[int] | None = None
    iterations: Sequence[int] | None = None
    widths_of_every_revision: Sequence[int] | None = None


def _multiples(step: int, largest: int) -> range:
    return range(step, largest + 1, step)


# Sources are the release that brought the kernel, where known, and its folder in hicann/ops-transformer.
_PRE_SINKHORN_A2 = Kernel("CANN 9.1.0, mhc/mhc_pre_sinkhorn at 5418471968b3", [4], _multiples(128, 100_000), [20])
_PRE_SINKHORN_950 = Kernel(
    "CANN after 9.1.0, mhc/mhc_pre_sinkhorn at 5418471968b3", [4], _multiples(128, 100_000), [20], [4096, 7168]
)
_PRE_A2 = Kernel("CANN's mhc/mhc_pre at 43c6433c837a", [4], _multiples(128, 100_000))
_PRE_950 = Kernel("CANN's mhc/mhc_pre at 74b01636ea94", [4, 6, 8], _multiples(16, 16_384))
_POST_A2 = Kernel("CANN 9.1.0, mhc/mhc_post at 78f72c2993af", [4], _multiples(128, 99_999))
_POST_950 = Kernel("CANN after 9.1.0, mhc/mhc_post at 3ad28dc1377c")

_ON_A2 = {"MhcPreSinkhorn": _PRE_SINKHORN_A2, "MhcPre": _PRE_A2, "MhcPost": _POST_A2}
_KERNELS = {
    Family.A2: _ON_A2,
    Family.A3: _ON_A2,
    Family.ASCEND_950: {"MhcPreSinkhorn": _PRE_SINKHORN_950, "MhcPre": _PRE_950, "MhcPost": _POST_950},
}


def find_kernel(family: Family, op_type: str) -> Kernel | None:
    return _KERNELS.get(family, {}).get(GE_TYPES[op_type])
