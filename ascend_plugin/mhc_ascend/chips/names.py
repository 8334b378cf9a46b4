"""Chip names, as ATC's --soc_version takes them."""

from __future__ import annotations

import dataclasses
import enum
import re

from mhc_graph_ops.errors import MhcError

__all__ = ["Chip", "Family", "find_chip"]


class Family(enum.StrEnum):
    A2 = "Atlas A2"
    A3 = "Atlas A3"
    ASCEND_950 = "Ascend 950"
    FIRST_910 = "first-generation Ascend 910"
    ASCEND_310 = "Ascend 310"


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str  # in the vendor's letter case
    family: Family


# After the file names in hicann/runtime, src/platform/platform_config. Bins keep being added, so they are patterns.
_PATTERNS = {
    r"910B[1-4]|910B2C|910B4-1": Family.A2,
    r"910_93\d\d": Family.A3,
    r"950(PR|DT)_95\w{2,3}|910_95\w\w": Family.ASCEND_950,
    r"910(Pro|Premium)?[AB]?": Family.FIRST_910,
    r"310([BP]\d)?": Family.ASCEND_310,
}


def _in_vendor_case(model: str) -> str:
    series, underscore, variant = model.partition("_")
    series = series.upper().replace("PRO", "Pro").replace("PREMIUM", "Premium")
    return series + underscore + re.sub(r"(?<=^95)a", "A", variant.lower())


def find_chip(name: str) -> Chip:
    """The chip called `name` in any letter case, with or without the "Ascend" that npu-smi leaves out."""
    model = _in_vendor_case(name.strip().lower().removeprefix("ascend"))
    for pattern, family in _PATTERNS.items():
        if re.fullmatch(pattern, model, re.ASCII):
            return Chip(f"Ascend{model}", family)
    raise MhcError(
        f"'{name}' is not a chip that mhc-onnx knows. Give the full name from `npu-smi info`, such as Ascend910B3 "
        "(Atlas A2), Ascend910_9382 (Atlas A3) or Ascend950PR_9579."
    )
