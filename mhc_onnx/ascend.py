"""Checking, preparing, compiling and running a model for Ascend NPUs. Only compiling and running need CANN."""

from mhc_ascend.chips.kernel_check import Problem
from mhc_ascend.chips.names import Chip
from mhc_ascend.compile import Compilation
from mhc_ascend.compile import compile_model as compile
from mhc_ascend.device_memory import MemoryEstimate
from mhc_ascend.prepare import Report, Verdict, check, prepare
from mhc_ascend.reference_data import ReferenceData
from mhc_ascend.selftest import NodeTrial, SelftestReport, selftest
from mhc_ascend.session import Session
from mhc_ascend.toolchain.device import DeviceArray
from mhc_ascend.toolchain.plugin import Plugin, build_plugin

__all__ = [
    "Chip",
    "Compilation",
    "DeviceArray",
    "MemoryEstimate",
    "NodeTrial",
    "Plugin",
    "Problem",
    "ReferenceData",
    "Report",
    "SelftestReport",
    "Session",
    "Verdict",
    "build_plugin",
    "check",
    "compile",
    "prepare",
    "selftest",
]
