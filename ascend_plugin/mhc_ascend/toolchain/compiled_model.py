"""One .om file on one NPU.

ATC compiles for one of three kinds of input shapes, and pyACL runs each in its own way:
1. Fixed shapes. The model's description has the outputs' shapes.
2. Gears, which are a list of shapes. A run names its gear through a hidden input, then asks for the outputs' shapes.
3. Ranges. A run describes each input, and finds a description beside each output.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from mhc_ascend.shapes.size_range import SizeRange
from mhc_ascend.toolchain.device import Allocation, Device, DeviceArray
from mhc_graph_ops.errors import MhcError
from mhc_graph_ops.ops.schema import format_shape
from mhc_graph_ops.runtime.stages import Argument, require_inputs

__all__ = ["CompiledModel", "Gear", "ModelMetadata"]

Gear = dict[str, tuple[int, ...]]  # the shape of each input that differs between gears

_GEAR_INPUT = "ascend_mbatch_shape_data"
_ALL_INPUTS = -1
_ANY_LAYOUT = 2  # the vendor's ND
_NODE_AND_PORT = re.compile(r"^.*:\d+:", re.DOTALL)  # ATC calls the output "y" of the node "add" "add:0:y"
_TYPES = {
    0: ir.DataType.FLOAT,
    1: ir.DataType.FLOAT16,
    2: ir.DataType.INT8,
    3: ir.DataType.INT32,
    4: ir.DataType.UINT8,
    6: ir.DataType.INT16,
    7: ir.DataType.UINT16,
    8: ir.DataType.UINT32,
    9: ir.DataType.INT64,
    10: ir.DataType.UINT64,
    11: ir.DataType.DOUBLE,
    12: ir.DataType.BOOL,
    27: ir.DataType.BFLOAT16,
}


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    custom_metadata_map: Mapping[str, str]


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """An input or output, as the model describes it."""

    name: str
    type_code: int
    dims: tuple[int, ...]  # negative where the size is open
    size: int  # in bytes, for the largest shape; 0 if there is no largest

    @property
    def dtype(self) -> np.dtype:
        return _TYPES[self.type_code].numpy()

    @property
    def is_fixed(self) -> bool:
        return all(size >= 0 for size in self.dims)

    def as_argument(self) -> Argument:
        shape: list[int | str | None] = [size if size >= 0 else None for size in self.dims]
        return Argument(self.name, f"tensor({_TYPES[self.type_code].name.lower()})", shape)


class CompiledModel:
    """Lives until its device is closed. `run` leaves the outputs on the device."""

    def __init__(self, path: Path, device: Device) -> None:
        self._device = device
        with device.in_use():
            remedy = f"Check that '{path}' was compiled for this chip and host, and that it fits the NPU's memory."
            self._id = device.call("mdl.load_from_file", str(path), remedy=remedy)
            device.on_close("mdl.unload", self._id)
            self._description = device.create("mdl.create_desc")
            device.on_close("mdl.destroy_desc", self._description)
            device.call("mdl.get_desc", self._description, self._id)
            self._all_inputs = self._describe("input")
            self._inputs = [tensor for tensor in self._all_inputs if tensor.name != _GEAR_INPUT]
            self._outputs = self._describe("output")
            self._gears = self._read_gears() if self._inputs != self._all_inputs else []
        self._has_ranges = not self._gears and not all(tensor.is_fixed for tensor in self._inputs + self._outputs)

    @property
    def gears(self) -> list[Gear]:
        return [gear for gear, _ in self._gears]

    def allowed_shapes(self) -> dict[str, list[SizeRange]]:
        """For a model without gears."""
        shapes = {}
        with self._device.in_use():
            for index, tensor in enumerate(self._inputs):
                bounds = [(size, size) for size in tensor.dims]
                if not tensor.is_fixed:
                    bounds = self._device.call("mdl.get_input_dims_range", self._description, index)["range"]
                shapes[tensor.name] = [SizeRange(max(low, 0), high if high >= 0 else None) for low, high in bounds]
        return shapes

    def get_inputs(self) -> list[Argument]:
        return [tensor.as_argument() for tensor in self._inputs]

    def get_overridable_initializers(self) -> list[Argument]:
        return []

    def get_outputs(self) -> list[Argument]:
        return [tensor.as_argument() for tensor in self._outputs]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata({})  # ATC keeps none

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, object]) -> list[DeviceArray]:
        known_outputs = [tensor.name for tensor in self._outputs]
        require_inputs(self.get_inputs(), feeds)
        for name in sorted(set(feeds).difference(tensor.name for tensor in self._inputs)):
            raise MhcError(f"The compiled model has no input '{name}'. Leave it out of the feeds.")
        for name in sorted(set(output_names or ()).difference(known_outputs)):
            raise MhcError(f"The compiled model has no output '{name}'. Ask for those that get_outputs lists.")
        # Before this device is locked, since it may copy from another.
        arrays = {tensor.name: self._checked(tensor, feeds[tensor.name]) for tensor in self._inputs}
        gear_dims = self._find_gear(arrays)
        with self._device.in_use(), self._device.reusing_memory():
            outputs = dict(zip(known_outputs, self._execute(arrays, gear_dims), strict=True))
        return [outputs[name] for name in output_names or known_outputs]

    def _describe(self, side: str) -> list[_Tensor]:
        """`side` is "input" or "output", for which pyACL has twin functions."""
        functions = self._device.acl.mdl
        tensors = []
        for index in range(getattr(functions, f"get_num_{side}s")(self._description)):
            name = getattr(functions, f"get_{side}_name_by_index")(self._description, index)
            type_code = getattr(functions, f"get_{side}_data_type")(self._description, index)
            size = getattr(functions, f"get_{side}_size_by_index")(self._description, index)
            dims = self._device.call(f"mdl.get_{side}_dims", self._description, index)["dims"]
            if type_code not in _TYPES:
                raise MhcError(
                    f"The {side} '{name}' has ACL type {type_code}, which NumPy lacks. Cast it in the model."
                )
            own_name = _NODE_AND_PORT.sub("", name) if side == "output" else name
            tensors.append(_Tensor(own_name, type_code, tuple(dims), size))
        return tensors

    def _read_gears(self) -> list[tuple[Gear, list[int]]]:
        """pyACL spells a gear as the joined shapes of the inputs that ATC's --input_shape named.

        Those are all the inputs, or else only the ones that vary: [1,128] and [1,64] make [1,128,1,64].
        """
        count = self._device.call("mdl.get_input_dynamic_gear_count", self._description, _ALL_INPUTS)
        remedy = "Compile it again with `mhc-onnx ascend compile`, and give any gears as --dynamic_dims."
        if not count:
            raise MhcError(f"The model has gears of batch or image sizes, which cannot be selected here. {remedy}")
        varying = [tensor for tensor in self._inputs if not tensor.is_fixed]
        gears = []
        for entry in self._device.call("mdl.get_input_dynamic_dims", self._description, _ALL_INPUTS, count):
            dims = list(entry["dims"])
            named = next((tensors for tensors in (self._inputs, varying) if _could_be_joined(tensors, dims)), None)
            if named is None:
                raise MhcError(f"The gear {format_shape(dims)} does not follow the order of the inputs. {remedy}")
            sizes = iter(dims)
            shapes = {tensor.name: tuple(next(sizes) for _ in tensor.dims) for tensor in named}
            gears.append(({tensor.name: shapes[tensor.name] for tensor in varying}, dims))
        return gears

    def _checked(self, tensor: _Tensor, feed: object) -> np.ndarray | DeviceArray:
        """pyACL sees only bytes, so a wrong type or a transposed shape would give wrong numbers and no error."""
        array = feed if isinstance(feed, DeviceArray) and self._can_read_in_place(tensor, feed) else np.asarray(feed)
        if array.dtype.name != tensor.dtype.name or not _fits(tensor.dims, array.shape):
            raise MhcError(
                f"Input '{tensor.name}' is {array.dtype.name}{format_shape(array.shape)}, and the model was compiled "
                f"for {tensor.dtype.name}{format_shape(tensor.dims)}. Feed it that, or compile it again."
            )
        return array

    def _can_read_in_place(self, tensor: _Tensor, array: DeviceArray) -> bool:
        return array.allocation.device is self._device and array.allocation.size >= self._room(tensor, array)

    def _room(self, tensor: _Tensor, array: np.ndarray | DeviceArray) -> int:
        """A model with gears wants room for the largest, whichever is run."""
        return array.nbytes if self._has_ranges else max(tensor.size, array.nbytes)

    def _find_gear(self, arrays: Mapping[str, np.ndarray | DeviceArray]) -> list[int] | None:
        if not self._gears:
            return None
        shapes = {name: arrays[name].shape for name in self.gears[0]}
        for gear, dims in self._gears:
            if gear == shapes:
                return dims
        raise MhcError(
            f"The model has no gear for {_spell(shapes)}. Give it {', or '.join(map(_spell, self.gears[:4]))}."
        )

    def _execute(
        self, arrays: Mapping[str, np.ndarray | DeviceArray], gear_dims: list[int] | None
    ) -> list[DeviceArray]:
        device = self._device
        inputs = [self._place(tensor, arrays.get(tensor.name)) for tensor in self._all_inputs]
        # pyACL allocates an output that has no largest size. It would fail to do so for one that is always empty.
        outputs = [device.allocate(tensor.size) if tensor.size or tensor.is_fixed else None for tensor in self._outputs]
        with contextlib.ExitStack() as undo:
            input_set, _ = self._dataset(inputs, undo)
            output_set, buffers = self._dataset(outputs, undo)
            if gear_dims is not None:
                index = device.call("mdl.get_input_index_by_name", self._description, _GEAR_INPUT)
                gear = {"name": "", "dimCount": len(gear_dims), "dims": gear_dims}
                device.call("mdl.set_input_dynamic_dims", self._id, input_set, index, gear)
            if self._has_ranges:
                self._describe_inputs(input_set, arrays, undo)
            try:
                remedy = "Check that the inputs' shapes are among those that the model was compiled for."
                device.call("mdl.execute", self._id, input_set, output_set, remedy=remedy)
            finally:
                # A run that fails may have allocated some outputs too.
                filled = [given or self._adopt(buffer) for given, buffer in zip(outputs, buffers, strict=True)]
            return [self._output(index, allocation, output_set) for index, allocation in enumerate(filled)]

    def _place(self, tensor: _Tensor, array: np.ndarray | DeviceArray | None) -> Allocation:
        if array is None:
            return self._device.allocate(tensor.size)  # the hidden input, which pyACL fills
        if isinstance(array, DeviceArray):
            return array.allocation
        return self._device.upload(array, self._room(tensor, array)).allocation

    def _dataset(self, allocations: Sequence[Allocation | None], undo: contextlib.ExitStack) -> tuple[int, list[int]]:
        """The handles of a dataset and of its buffers. For an output that is None, pyACL allocates during the run."""
        device = self._device
        dataset = device.create("mdl.create_dataset")
        undo.callback(device.call, "mdl.destroy_dataset", dataset)
        buffers = []
        for allocation in allocations:
            memory = (0, 0) if allocation is None else (allocation.address, allocation.size)
            buffers.append(device.create("create_data_buffer", *memory))
            undo.callback(device.call, "destroy_data_buffer", buffers[-1])
            device.call("mdl.add_dataset_buffer", dataset, buffers[-1])
        return dataset, buffers

    def _describe_inputs(
        self, dataset: int, arrays: Mapping[str, np.ndarray | DeviceArray], undo: contextlib.ExitStack
    ) -> None:
        device = self._device
        for index, tensor in enumerate(self._inputs):
            shape = list(arrays[tensor.name].shape)
            description = device.create("create_tensor_desc", tensor.type_code, shape, _ANY_LAYOUT)
            undo.callback(device.acl.destroy_tensor_desc, description)  # it has no return code
            device.call("mdl.set_dataset_tensor_desc", dataset, description, index)

    def _adopt(self, buffer: int) -> Allocation:
        acl = self._device.acl
        address = acl.get_data_buffer_addr(buffer)
        if not address:
            return Allocation(self._device, 0, 0)
        return self._device.adopt(address, acl.get_data_buffer_size_v2(buffer))

    def _output(self, index: int, allocation: Allocation, dataset: int) -> DeviceArray:
        device = self._device
        tensor = self._outputs[index]
        shape = tensor.dims
        if self._gears:
            shape = tuple(device.call("mdl.get_cur_output_dims", self._description, index)["dims"])
        elif self._has_ranges:
            description = device.create("mdl.get_dataset_tensor_desc", dataset, index)  # the dataset owns it
            axes = range(device.acl.get_tensor_desc_num_dims(description))
            shape = tuple(device.call("get_tensor_desc_dim_v2", description, axis) for axis in axes)
        array = DeviceArray(allocation, shape, tensor.dtype)
        if min(shape, default=0) < 0 or array.nbytes > allocation.size:
            raise MhcError(
                f"pyACL gives output '{tensor.name}' the shape {format_shape(shape)} but only {allocation.size} bytes. "
                "Compile the model for fixed shapes."
            )
        return array


def _fits(dims: Sequence[int], shape: Sequence[int]) -> bool:
    return len(dims) == len(shape) and all(dim < 0 or dim == size for dim, size in zip(dims, shape, strict=True))


def _could_be_joined(tensors: Sequence[_Tensor], dims: Sequence[int]) -> bool:
    return _fits([size for tensor in tensors for size in tensor.dims], dims)


def _spell(gear: Gear) -> str:
    return " ".join(f"{name}:{format_shape(shape)}" for name, shape in gear.items())
