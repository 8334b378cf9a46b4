"""A stand-in for pyACL, the module `acl`. It runs the stand-in atc's ".om" on CPU, and is no evidence about an NPU.

It follows the vendor's API documents and the source of libascendcl: it sees only bytes at addresses, fresh memory holds
rubbish, and it refuses a call without a context, memory of another device, a buffer that is too small, a shape that is
in no gear or range, and anything that is freed twice. `leaks` lists whatever has not been given back.
"""

import collections
import ctypes
import dataclasses
import functools
import itertools
import json
import math
import tempfile
import threading
import types
import zipfile
from pathlib import Path

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.runtime.session import Session

GEAR_INPUT = "ascend_mbatch_shape_data"
INVALID_PARAM, UNINITIALISED, ALREADY_INITIALISED, NO_CONTEXT, NO_MEMORY = 100000, 100001, 100002, 107002, 207001
HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
MAX_DIMS = 128
TYPE_CODES = {"float32": 0, "float16": 1, "int32": 3, "int64": 9, "bool": 12, "bfloat16": 27}


class RefusedError(Exception):
    pass


def require(holds, message, code=INVALID_PARAM):
    if not holds:
        raise RefusedError(code, message)


def bounds(size):
    low, _, high = size.partition("~")
    return (0, -1) if size == "-1" else (int(low), int(high or low))


@dataclasses.dataclass
class Tensor:
    name: str
    dtype: np.dtype
    dims: list
    size: int
    ranges: list = None


class Model:
    def __init__(self, path, context):
        self.context = context
        self._folder = tempfile.TemporaryDirectory()
        with zipfile.ZipFile(path) as archive:
            archive.extractall(self._folder.name)
        self.record = json.loads(Path(self._folder.name, "record.json").read_text())
        model = ir.load(Path(self._folder.name, "model.onnx"))
        graph = model.graph
        self.session = Session(model, threads=1)
        self.inputs = [self._input(value) for value in graph.inputs]
        self.gears = [self._shapes_in(gear) for gear in self.record["gears"]]
        self.has_ranges = not self.gears and any(-1 in tensor.dims for tensor in self.inputs)
        # In place of GE's shape inference, one run tells the outputs' shapes.
        cases = [] if self.has_ranges else self.gears or [{tensor.name: tensor.dims for tensor in self.inputs}]
        self.output_shapes = [[list(array.shape) for array in self._run_on_zeros(shapes)] for shapes in cases]
        self.outputs = [self._output(index, value) for index, value in enumerate(graph.outputs)]
        for tensor in self.inputs if cases else []:
            tensor.size = max(math.prod(shapes[tensor.name]) for shapes in cases) * tensor.dtype.itemsize
        if self.gears:
            count = len(self.record["gears"][0])
            self.inputs.append(Tensor(GEAR_INPUT, np.dtype("int32"), [count], 4 * count))
        self.gear = 0

    def _input(self, value):
        sizes = self.record["shapes"][value.name]
        dims = [int(size) if size.isdecimal() else -1 for size in sizes]
        return Tensor(value.name, value.dtype.numpy(), dims, 0, list(map(bounds, sizes)))

    def _shapes_in(self, gear):
        sizes = iter(gear)
        shapes = {tensor.name: tensor.dims for tensor in self.inputs}
        return shapes | {name: [next(sizes) if n < 0 else n for n in shapes[name]] for name in self.record["stated"]}

    def _run_on_zeros(self, shapes):
        return self.session.run(None, {t.name: np.zeros(shapes[t.name], t.dtype) for t in self.inputs})

    def _output(self, index, value):
        name = f"{value.producer().name}:{value.index()}:{value.name}"
        if self.has_ranges:
            return Tensor(name, value.dtype.numpy(), [n if isinstance(n, int) else -1 for n in value.shape], 0)
        largest = max((shapes[index] for shapes in self.output_shapes), key=math.prod)
        return Tensor(name, value.dtype.numpy(), largest, math.prod(largest) * value.dtype.numpy().itemsize)

    def joined(self, gear):
        return [size for name in self.record["stated"] for size in gear[name]]


def returning(form):
    """pyACL gives a "status", a ("result", status) pair, a "handle" that is 0 on failure, or a "value" as it is."""

    def decorate(function):
        @functools.wraps(function)
        def call(self, *arguments):
            self.calls[function.__name__] += 1
            try:
                number = sum(self.calls.values())
                if number == self.failing_call and form != "value":
                    self.failed = function.__name__
                    raise RefusedError(500000, "The planted failure.")
                require(self.is_initialised or function.__name__ == "init", "Not initialised.", UNINITIALISED)
                result, status = function(self, *arguments), 0
            except RefusedError as error:
                assert form != "value", error
                result = 0
                status, self._message = error.args
            return {"status": status, "result": (result, status)}.get(form, result)

        return call

    return decorate


class StandInAcl:
    """`tamper` may change a run's outputs, by name, as a faulty NPU would. `failing_call` makes the nth call fail."""

    def __init__(self, devices=1, soc="Ascend910B3"):
        self.devices = devices
        self.soc = soc
        self.tamper = None
        self.failing_call = None
        self.failed = None
        self.is_initialised = False
        self.calls = collections.Counter()
        self.copied = collections.Counter()  # bytes, by direction
        self.ran_on = []  # the device of each execution
        self._message = None
        self._device_users = collections.Counter()
        self._objects = {}
        self._handles = itertools.count(0x1240_0000_0000, 2**32)  # no host memory lies there
        self._thread = threading.local()
        self.rt = self._functions("rt_")
        self.mdl = self._functions("mdl_")
        for side in ("input", "output"):
            for name in (
                "get_num_{}s",
                "get_{}_name_by_index",
                "get_{}_data_type",
                "get_{}_size_by_index",
                "get_{}_dims",
            ):
                setattr(self.mdl, name.format(side), functools.partial(getattr(self, name.format("tensor")), side))

    def _functions(self, prefix):
        names = [name for name in dir(self) if name.startswith(prefix)]
        return types.SimpleNamespace(**{name.removeprefix(prefix): getattr(self, name) for name in names})

    def leaks(self):
        return [kind for kind, _ in self._objects.values()] + ["device"] * self._device_users.total()

    def forget_leaks(self):
        self._objects.clear()
        self._device_users.clear()

    def _new(self, kind, value):
        handle = next(self._handles)
        self._objects[handle] = (kind, value)
        return handle

    def _get(self, kind, handle):
        require(type(handle) is int and self._objects.get(handle, [None])[0] == kind, f"{handle} is no live {kind}.")
        return self._objects[handle][1]

    def _delete(self, kind, handle):
        self._get(kind, handle)
        return self._objects.pop(handle)[1]

    def _context(self):
        handle = getattr(self._thread, "context", None)
        require(handle in self._objects, "The context is null.", NO_CONTEXT)
        return handle

    def _memory(self, address, size):
        device, content = self._get("memory", address)
        require(device == self._get("context", self._context()), "The memory is another device's.")
        require(size <= len(content), f"{size} bytes do not fit {len(content)}.")
        return content

    def get_recent_err_msg(self):
        message, self._message = self._message, None
        return message

    @returning("status")
    def init(self):
        require(not self.is_initialised, "Repeated initialisation.", ALREADY_INITIALISED)
        self.is_initialised = True

    @returning("status")
    def finalize(self):
        self.is_initialised = False

    @returning("result")
    def rt_get_device_count(self):
        return self.devices

    @returning("status")
    def rt_set_device(self, device):
        require(0 <= device < self.devices, f"Device {device} does not exist.", 107001)
        self._device_users[device] += 1

    @returning("status")
    def rt_reset_device(self, device):
        require(self._device_users[device] > 0, "The device is not in use.")
        self._device_users[device] -= 1

    @returning("result")
    def rt_create_context(self, device):
        require(self._device_users[device] > 0, "The device is not set.")
        self._thread.context = self._new("context", device)
        return self._thread.context

    @returning("status")
    def rt_set_context(self, context):
        self._get("context", context)
        self._thread.context = context

    @returning("status")
    def rt_destroy_context(self, context):
        self._delete("context", context)

    @returning("result")
    def rt_malloc(self, size, policy):
        require(size > 0 and policy in (0, 1, 2), "The size must be above 0.")
        return self._allocate(size)

    def _allocate(self, size):
        return self._new("memory", (self._get("context", self._context()), bytearray(b"\xab" * size)))

    @returning("status")
    def rt_free(self, address):
        self._memory(address, 0)
        self._delete("memory", address)

    @returning("status")
    def rt_memcpy(self, target, room, source, count, kind):
        require(0 < count <= room and kind in (HOST_TO_DEVICE, DEVICE_TO_HOST), "The count or the kind is invalid.")
        on_device, on_host = (target, source) if kind == HOST_TO_DEVICE else (source, target)
        content = self._memory(on_device, count)
        require(on_host not in self._objects, "The host's address is a device's.")
        if kind == HOST_TO_DEVICE:
            content[:count] = ctypes.string_at(source, count)
        else:
            ctypes.memmove(target, bytes(content[:count]), count)
        self.copied[kind] += count

    @returning("handle")
    def create_data_buffer(self, address, size):
        return self._new("buffer", [address, size])

    @returning("status")
    def destroy_data_buffer(self, buffer):
        self._delete("buffer", buffer)

    @returning("value")
    def get_data_buffer_addr(self, buffer):
        return self._get("buffer", buffer)[0]

    @returning("value")
    def get_data_buffer_size_v2(self, buffer):
        return self._get("buffer", buffer)[1]

    @returning("handle")
    def create_tensor_desc(self, type_code, dims, layout):
        require(type(dims) is list and all(type(size) is int for size in dims), "dims must be a list of int.")
        return self._new("tensor description", dims)

    @returning("value")
    def destroy_tensor_desc(self, description):
        self._delete("tensor description", description)

    @returning("value")
    def get_tensor_desc_num_dims(self, description):
        return len(self._get("output description", description))

    @returning("result")
    def get_tensor_desc_dim_v2(self, description, axis):
        return self._get("output description", description)[axis]

    @returning("result")
    def mdl_load_from_file(self, path):
        require(type(path) is str and zipfile.is_zipfile(path), "The file is not a model.", 145000)
        model = Model(path, self._context())
        require(model.record["soc"] == self.soc, f"The model is for {model.record['soc']}.", 500002)
        return self._new("model", model)

    def _own_model(self, handle):
        model = self._get("model", handle)
        require(model.context == self._context(), "The model was loaded in another context.")
        return model

    @returning("status")
    def mdl_unload(self, model):
        self._own_model(model)
        self._delete("model", model)

    @returning("handle")
    def mdl_create_desc(self):
        return self._new("model description", [])

    @returning("status")
    def mdl_get_desc(self, description, model):
        self._get("model description", description).append(self._get("model", model))

    @returning("status")
    def mdl_destroy_desc(self, description):
        self._delete("model description", description)

    def _described(self, description):
        return self._get("model description", description)[0]

    def _tensors(self, side, description):
        return getattr(self._described(description), f"{side}s")

    @returning("value")
    def get_num_tensors(self, side, description):
        return len(self._tensors(side, description))

    @returning("value")
    def get_tensor_name_by_index(self, side, description, index):
        return self._tensors(side, description)[index].name

    @returning("value")
    def get_tensor_data_type(self, side, description, index):
        return TYPE_CODES[self._tensors(side, description)[index].dtype.name]

    @returning("value")
    def get_tensor_size_by_index(self, side, description, index):
        return self._tensors(side, description)[index].size

    @returning("result")
    def get_tensor_dims(self, side, description, index):
        tensor = self._tensors(side, description)[index]
        return {"name": tensor.name, "dimCount": len(tensor.dims), "dims": list(tensor.dims)}

    @returning("result")
    def mdl_get_input_dims_range(self, description, index):
        model = self._described(description)
        ranges = [] if model.gears else model.inputs[index].ranges
        return {"rangeCount": len(ranges), "range": list(map(list, ranges))}

    @returning("result")
    def mdl_get_input_index_by_name(self, description, name):
        names = [tensor.name for tensor in self._described(description).inputs]
        require(name in names, f"There is no input {name}.")
        return names.index(name)

    @returning("result")
    def mdl_get_input_dynamic_gear_count(self, description, index):
        require(index == -1, "The index must be -1.")
        return len(self._described(description).gears)

    @returning("result")
    def mdl_get_input_dynamic_dims(self, description, index, count):
        model = self._described(description)
        require(index == -1 and count == len(model.gears), "The index or the count is invalid.")
        gears = list(map(model.joined, model.gears))
        require(len(gears[0]) <= MAX_DIMS, f"A gear cannot have more than {MAX_DIMS} dims.")
        return [{"name": "", "dimCount": len(dims), "dims": dims} for dims in gears]

    @returning("result")
    def mdl_get_cur_output_dims(self, description, index):
        model = self._described(description)
        require(not model.has_ranges, "This API does not support a dynamic model.", 200002)
        dims = model.output_shapes[model.gear][index]
        return {"name": model.outputs[index].name, "dimCount": len(dims), "dims": list(dims)}

    @returning("handle")
    def mdl_create_dataset(self):
        return self._new("dataset", types.SimpleNamespace(buffers=[], shapes={}, descriptions={}, gear=None))

    @returning("status")
    def mdl_destroy_dataset(self, dataset):
        for description in self._delete("dataset", dataset).descriptions.values():
            self._delete("output description", description)

    @returning("result")
    def mdl_add_dataset_buffer(self, dataset, buffer):
        self._get("buffer", buffer)
        self._get("dataset", dataset).buffers.append(buffer)
        return dataset

    @returning("result")
    def mdl_set_dataset_tensor_desc(self, dataset, description, index):
        require(index < len(self._get("dataset", dataset).buffers), "The index is past the buffers.")
        self._get("dataset", dataset).shapes[index] = self._get("tensor description", description)
        return dataset

    @returning("handle")
    def mdl_get_dataset_tensor_desc(self, dataset, index):
        return self._get("dataset", dataset).descriptions.get(index, 0)

    @returning("status")
    def mdl_set_input_dynamic_dims(self, model, dataset, index, dims):
        model = self._own_model(model)
        gears = list(map(model.joined, model.gears))
        require(set(dims) == {"name", "dimCount", "dims"} and dims["dimCount"] == len(dims["dims"]), "Bad dims.")
        require(dims["dims"] in gears, "The input does not match a gear of the model.", 145012)
        require(model.inputs[index].name == GEAR_INPUT, "That is not the input for gears.")
        address, _ = self._get("buffer", self._get("dataset", dataset).buffers[index])
        self._memory(address, model.inputs[index].size)
        model.gear = self._get("dataset", dataset).gear = gears.index(dims["dims"])

    @returning("status")
    def mdl_execute(self, model, input_set, output_set):
        model = self._own_model(model)
        inputs = self._get("dataset", input_set)
        outputs = self._get("dataset", output_set)
        require(len(inputs.buffers) == len(model.inputs), "The number of inputs is wrong.")
        require(len(outputs.buffers) == len(model.outputs), "The number of outputs is wrong.")
        addresses = [self._get("buffer", buffer)[0] for buffer in outputs.buffers]
        read = {self._get("buffer", buffer)[0] for buffer in inputs.buffers}
        require(read.isdisjoint(addresses), "An output lies over an input.")
        feeds = {
            tensor.name: self._read(model, inputs, index)
            for index, tensor in enumerate(model.inputs)
            if tensor.name != GEAR_INPUT
        }
        names = [value.name for value in model.session.get_outputs()]
        results = dict(zip(names, model.session.run(names, feeds), strict=True))
        if self.tamper is not None:
            results |= self.tamper(feeds, results)
        for index, array in enumerate(results.values()):
            self._write(model, outputs, index, array)
        self.ran_on.append(self._get("context", model.context))

    def _read(self, model, dataset, index):
        tensor = model.inputs[index]
        shape = tensor.dims
        if model.gears:
            shape = model.gears[dataset.gear or 0][tensor.name]
        elif model.has_ranges:
            shape = dataset.shapes.get(index, shape)
            pairs = list(zip(shape, tensor.ranges, strict=False))
            is_within = all(low <= size and (high < 0 or size <= high) for size, (low, high) in pairs)
            require(len(shape) == len(tensor.ranges) and is_within, f"Input [{index}] shape out of shape range.")
        needed = math.prod(shape) * tensor.dtype.itemsize
        address, size = self._get("buffer", dataset.buffers[index])
        require(size >= max(needed, tensor.size), f"Input [{index}] is smaller than the model needs.")
        return np.frombuffer(bytes(self._memory(address, size)[:needed]), tensor.dtype).reshape(shape)

    def _write(self, model, dataset, index, array):
        buffer = self._get("buffer", dataset.buffers[index])
        if not buffer[0]:
            require(array.nbytes > 0, "The size must be above 0.")
            buffer[:] = self._allocate(array.nbytes), array.nbytes
        require(buffer[1] >= max(array.nbytes, model.outputs[index].size), f"Output [{index}] is too small.")
        self._memory(*buffer)[: array.nbytes] = array.tobytes()
        if model.has_ranges:
            dataset.descriptions[index] = self._new("output description", list(array.shape))
