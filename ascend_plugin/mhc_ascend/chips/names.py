"""Chip names, as ATC's --soc_version takes them."""

from __future__ import annotations

import dataclasses
import re

from mhc_ascend.chips.limits import FAMILIES, Family
from mhc_graph_ops.errors import MhcError

__all__ = ["FINDING_THE_NAME", "Chip", "find_chip"]

FINDING_THE_NAME = (
    "On an Atlas A2, `npu-smi info` shows the name. On an A3 or a 950, run `npu-smi info -t board -i ID` (on an A3, "
    "with `-c CHIP_ID`), and join the Chip Name and the NPU Name with an underscore."
)


@dataclasses.dataclass(frozen=True)
class Chip:
    name: str  # in the vendor's letter case
    family: str  # a key of FAMILIES
    like: str | None = None  # for a chip that we do not know, the one whose limits are assumed

    @property
    def limits(self) -> Family:
        return FAMILIES[self.family]

    @property
    def memory_bytes(self) -> int | None:
        for gib, endings in self.limits.memory.items():
            if self.like is None and self.name.endswith(tuple(endings.split())):
                return gib * 2**30
        return None


def find_chip(name: str, like: str | None = None) -> Chip:
    """The chip called `name` in any letter case, with or without the "Ascend" that npu-smi leaves out.

    A chip that we do not know is let through if `like` names one that we do. Its name then goes to ATC as it is given.
    """
    if not isinstance(name, str):
        raise MhcError(f"The chip is {name!r}. Give its name, such as Ascend910B3.")
    model = _in_vendor_case(name.strip().lower().removeprefix("ascend"))
    for family, limits in FAMILIES.items():
        if re.fullmatch(limits.pattern, model, re.ASCII):
            return Chip(f"Ascend{model}", family)
    if like is not None and re.fullmatch(r"\w[\w-]*", name, re.ASCII):
        known = find_chip(like)
        return Chip(name, known.family, known.name)
    examples = ", ".join(f"{limits.example} ({family})" for family, limits in FAMILIES.items() if limits.post)
    raise MhcError(
        f"'{name}' is not a chip that mhc-onnx knows. Give a full name, such as {examples}. {FINDING_THE_NAME} "
        "For a newer chip, also name the nearest known one as `like`."
    )


def _in_vendor_case(model: str) -> str:
    series, underscore, variant = model.partition("_")
    series = series.upper().replace("PRO", "Pro").replace("PREMIUM", "Premium")
    return series + underscore + re.sub(r"(?<=^95)a", "A", variant.lower())
