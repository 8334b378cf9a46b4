"""One NPU through pyACL: calls whose return codes are checked, and memory that is always given back."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import functools
import importlib
import math
import operator
import threading
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mhc_graph_ops.errors import MhcError

__all__ = ["Allocation", "Device", "DeviceArray", "count_devices"]

# The values of the vendor's enumerations, for which pyACL has no names.
_ALREADY_INITIALISED = 100002
_HUGE_PAGES_FIRST = 0
_HOST_TO_DEVICE = 1
_DEVICE_TO_HOST = 2

_DEVICE_IN_USE: contextvars.ContextVar[Device | None] = contextvars.ContextVar("device", default=None)
_REMEDY = "Check the NPU with `npu-smi info`, and read the log in ~/ascend/log."


def count_devices() -> int:
    return int(_call(_pyacl(), "rt.get_device_count"))


def _pyacl() -> ModuleType:
    try:
        acl = importlib.import_module("acl")
    except ImportError as error:
        raise MhcError(
            f"pyACL cannot be imported: {error}. It comes with CANN, and not from PyPI. On a machine with an NPU and "
            "its driver, run `source /usr/local/Ascend/cann/set_env.sh`."
        ) from error
    if not hasattr(acl, "mdl"):
        raise MhcError(f"{acl!r} is not CANN's pyACL. Rename or uninstall it, and source CANN's set_env.sh.")
    _initialise(acl)
    return acl


@functools.cache
def _initialise(acl: ModuleType) -> None:
    """Once for the process. If torch_npu, say, came first, then finalising is its job too."""
    status = acl.init()
    if status != _ALREADY_INITIALISED:
        _require_success(acl, "init", status, _REMEDY)
        # At exit these run newest first, so every session is closed by then.
        weakref.finalize(acl, _call, acl, "finalize")


def _call(acl: ModuleType, name: str, *arguments: object, remedy: str = _REMEDY) -> Any:
    """A pyACL function gives either a return code, or a pair of a result and a return code."""
    returned = operator.attrgetter(name)(acl)(*arguments)
    result, status = returned if isinstance(returned, tuple) else (None, returned)
    _require_success(acl, name, status, remedy)
    return result


def _require_success(acl: ModuleType, name: str, status: int, remedy: str) -> None:
    if status != 0:
        cause = " ".join((acl.get_recent_err_msg() or "").split())[:800].rstrip(".")
        raise MhcError(f"acl.{name} failed with error {status}{': ' if cause else ''}{cause}. {remedy}")


@dataclasses.dataclass(frozen=True, eq=False)
class Allocation:
    """Memory on a device. The device takes it back once nothing refers to this object."""

    device: Device
    address: int
    size: int


@dataclasses.dataclass(frozen=True, eq=False)
class DeviceArray:
    """A tensor on an NPU. `np.asarray` copies it to the host, for as long as its session is open."""

    allocation: Allocation
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        device = self.allocation.device
        with device.in_use():
            device.copy(array.ctypes.data, self.allocation.address, self.nbytes, _DEVICE_TO_HOST)
        return array if dtype is None else array.astype(dtype, copy=False)


class Device:
    """A context on one NPU. Everything but `close` must be called within `in_use`."""

    def __init__(self, index: int) -> None:
        self.acl = _pyacl()
        self._lock = threading.RLock()
        self._is_open = True
        self._sizes: dict[int, int] = {}  # of all the memory that has not been freed, by address
        # The garbage collector may strike between any two pyACL calls, so all that it does is add an address here.
        self._released: collections.deque[int] = collections.deque()
        self._spare: dict[int, list[int]] = collections.defaultdict(list)  # addresses, by size
        with contextlib.ExitStack() as undo:
            self.call("rt.set_device", index)
            undo.callback(self.call, "rt.reset_device", index)
            self._context = self.call("rt.create_context", index)
            undo.callback(self.call, "rt.destroy_context", self._context)
            self._undo = undo.pop_all()

    def call(self, name: str, *arguments: object, remedy: str = _REMEDY) -> Any:
        """The result of a pyACL function that has a return code, such as "mdl.execute"."""
        return _call(self.acl, name, *arguments, remedy=remedy)

    def create(self, name: str, *arguments: object) -> int:
        """The handle from a pyACL function that has no return code, and gives a null pointer when it fails."""
        handle = operator.attrgetter(name)(self.acl)(*arguments)
        if not handle:
            raise MhcError(f"acl.{name} failed. {_REMEDY}")
        return int(handle)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """pyACL keeps a current context for each thread, and lets only one thread at a time use a model."""
        with self._lock:
            if not self._is_open:
                raise MhcError("The session is closed. Open the model again.")
            self.call("rt.set_context", self._context)
            reset = _DEVICE_IN_USE.set(self)
            try:
                yield
            finally:
                _DEVICE_IN_USE.reset(reset)

    @contextlib.contextmanager
    def reusing_memory(self) -> Iterator[None]:
        """Within this, `allocate` takes released memory of the same size. The rest is freed afterwards.

        So each step of decoding writes its caches over those of the step before last, and allocates nothing.
        """
        while self._released:
            address = self._released.popleft()
            self._spare[self._sizes[address]].append(address)
        try:
            yield
        finally:
            self._free_spare()

    def allocate(self, size: int) -> Allocation:
        size = max(size, 1)  # pyACL refuses 0, and even an empty tensor needs an address
        if self._spare[size]:
            return self.adopt(self._spare[size].pop(), size)
        remedy = "If the NPU's memory is full, use smaller inputs, or split the model over more NPUs."
        return self.adopt(self.call("rt.malloc", size, _HUGE_PAGES_FIRST, remedy=remedy), size)

    def adopt(self, address: int, size: int) -> Allocation:
        """Takes on the duty to free the memory."""
        self._sizes[address] = size
        allocation = Allocation(self, address, size)
        weakref.finalize(allocation, self._released.append, address)
        return allocation

    def upload(self, array: np.ndarray, size: int) -> DeviceArray:
        """Copies `array` to the start of `size` bytes."""
        dense = np.require(array, array.dtype.newbyteorder("="), ["C"])
        allocation = self.allocate(size)
        self.copy(allocation.address, dense.ctypes.data, dense.nbytes, _HOST_TO_DEVICE)
        return DeviceArray(allocation, dense.shape, dense.dtype)

    def copy(self, target: int, source: int, size: int, direction: int) -> None:
        if size:  # older releases refuse to copy nothing
            self.call("rt.memcpy", target, size, source, size, direction)

    def on_close(self, name: str, *arguments: object) -> None:
        """Has `close` call this pyACL function while the context still exists. The newest is called first."""
        self._undo.callback(self.call, name, *arguments)

    def close(self) -> None:
        """Frees all memory, even that of arrays that are still referred to."""
        with self._lock:
            if self._is_open:
                self._is_open = False
                for address in self._sizes:
                    self.on_close("rt.free", address)
                self.on_close("rt.set_context", self._context)
                self._undo.close()
        # The garbage collector may have closed this device in the middle of another's run.
        if (other := _DEVICE_IN_USE.get()) is not None:
            other.call("rt.set_context", other._context)

    def _free_spare(self) -> None:
        while self._spare:
            for address in self._spare.popitem()[1]:
                del self._sizes[address]
                self.call("rt.free", address)
