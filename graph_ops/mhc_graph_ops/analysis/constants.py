"""Constant folding on demand, within a fixed amount of memory. Only the weights asked for are read."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from mhc_graph_ops.analysis.evaluation import evaluate_node
from mhc_graph_ops.analysis.shapes import Shapes
from mhc_graph_ops.analysis.single_node import result_types
from mhc_graph_ops.graph.traversal import all_nodes

__all__ = ["MAX_FOLDED_BYTES", "Constants"]

# The largest phi in use (N=16, D=7168) has 126 MiB.
MAX_FOLDED_BYTES = 2**29

# Each result element depends on one position of each operand, so an axis that only repeats can be left at 1.
_POSITION_WISE = set(
    "Abs Add Cast CastLike Ceil Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid "  # noqa: SIM905
    "Identity LeakyRelu Less LessOrEqual Log Max Min Mod Mul Neg Not Pow Reciprocal Relu Round Sigmoid Sign Sin "
    "Softplus Softsign Sqrt Sub Sum Tanh Transpose Unsqueeze Where".split()
)
_FOLDABLE = _POSITION_WISE | set(
    "Concat Constant ConstantOfShape CumSum Einsum Expand EyeLike Flatten Gather GatherElements GatherND Gemm "  # noqa: SIM905
    "LogSoftmax LpNormalization MatMul Pad Range ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare Reshape ScatterElements ScatterND SequenceAt Slice Softmax Split SplitToSequence Squeeze Tile "
    "Trilu".split()
)


class _CannotFoldError(Exception):
    pass


class Constants:
    """An initializer that is also a graph input is not a constant: the caller may override it."""

    def __init__(self, model: ir.Model, shapes: Shapes) -> None:
        self._shapes, self._opset = shapes, model.opset_imports.get("", 18)
        self._computed: set[ir.Value] = set()
        self._repeated: set[ir.Value] = set()
        self._arrays: dict[ir.Value, Any] = {}
        self._bytes_held = 0
        for node in all_nodes(model):
            self._classify(node)

    def _classify(self, node: ir.Node) -> None:
        if node.domain != "" or any(attribute.is_ref() for attribute in node.attributes.values()):
            return
        operands = _operands(node)
        if node.op_type in _FOLDABLE and all(map(self.is_constant, operands)):
            self._computed.update(node.outputs)
        elif node.op_type in ("Expand", "ConstantOfShape"):
            if all(map(self.is_fixed, operands[:-1])):
                self._repeated.update(node.outputs)
        elif node.op_type in _POSITION_WISE and all(map(self.is_fixed, operands)):
            self._repeated.update(node.outputs)

    def is_constant(self, value: ir.Value) -> bool:
        is_weight = value.is_initializer() and not value.is_graph_input()
        return is_weight or value in self._computed or self._shapes.integers(value) is not None

    def is_fixed(self, value: ir.Value) -> bool:
        """Whether the value is a constant, or one repeated along axes that are sized at run time."""
        return value in self._repeated or self.is_constant(value)

    def get(self, value: ir.Value) -> np.ndarray | None:
        """The contents of a fixed value, with size 1 on axes sized at run time; None past the memory limit."""
        if not self.is_fixed(value):
            return None
        if self._bytes_held > MAX_FOLDED_BYTES // 8:
            self._arrays, self._bytes_held = {}, 0
        try:
            return np.asarray(self._fold(value))
        except _CannotFoldError:
            return None

    def _fold(self, value: ir.Value) -> Any:
        pending = [value]
        while pending:
            current = pending[-1]
            if current in self._arrays or self._read(current):
                pending.pop()
                continue
            node = current.producer()
            assert node is not None
            operands = _operands(node)[: -1 if node.op_type in ("Expand", "ConstantOfShape") else None]
            missing = [operand for operand in operands if operand not in self._arrays]
            pending += missing
            if not missing:
                self._arrays.update(zip(node.outputs, self._run(node), strict=True))
        return self._arrays[value]

    def _read(self, value: ir.Value) -> bool:
        integers, dtype = self._shapes.integers(value), self._shapes.dtype(value)
        if integers is not None and dtype is not None and max(map(abs, integers), default=0) <= 2**63:
            self._arrays[value] = np.array(integers).astype(dtype.numpy()).reshape(self._shapes.of(value) or ())
            return True
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is None:
            return False
        self._reserve(tensor.nbytes)
        try:
            self._arrays[value] = tensor.numpy()
        except ValueError as error:  # fewer bytes than its shape needs
            raise _CannotFoldError from error
        return True

    def _reserve(self, size: int) -> None:
        self._bytes_held += size
        if self._bytes_held > MAX_FOLDED_BYTES:
            raise _CannotFoldError

    def _run(self, node: ir.Node) -> list[Any]:
        inputs: list[Any] = [None if value is None else self._arrays.get(value) for value in node.inputs]
        try:
            if node.op_type in ("Expand", "ConstantOfShape"):
                return [self._repeat(node, inputs[0])]
            if node.op_type == "CastLike":
                inputs[1] = np.empty(0, self._shapes.dtype(node.outputs[0]).numpy())  # type: ignore[union-attr]
            self._reserve(self._result_bytes(node, inputs))
            return evaluate_node(node, inputs, self._opset)
        except Exception as error:  # whatever onnx raises for a malformed node
            raise _CannotFoldError from error

    def _repeat(self, node: ir.Node, source: np.ndarray) -> np.ndarray:
        if node.op_type == "ConstantOfShape":
            fill = node.attributes.get("value")
            source = np.zeros((), np.float32) if fill is None else fill.as_tensor().numpy().reshape(())
        shape = self._shapes.of(node.outputs[0])
        if shape is None:
            raise _CannotFoldError
        return np.broadcast_to(source, [size if isinstance(size, int) else 1 for size in shape])

    def _result_bytes(self, node: ir.Node, inputs: list[Any]) -> int:
        """A bound found before computing, from the operands themselves: the file's shapes may lie."""
        if node.op_type == "SequenceAt":
            return 0
        if node.op_type in ("Split", "SplitToSequence"):
            return inputs[0].nbytes + 128 * max(inputs[0].shape)
        types = {}
        contents = {}
        for index, operand in enumerate(inputs):
            if operand is None:
                continue
            array = np.asarray(operand)
            dtype = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            types[index] = onnx.helper.make_tensor_type_proto(dtype, array.shape)
            if array.size <= 16:
                contents[index] = onnx.numpy_helper.from_array(array)
        opset = max(self._opset, 22) if node.op_type == "Softplus" else self._opset
        result = result_types(node, opset, types, contents)[0]
        dims = result.tensor_type.shape.dim
        if not result.tensor_type.HasField("shape") or not all(dim.HasField("dim_value") for dim in dims):
            raise _CannotFoldError
        itemsize = ir.DataType(result.tensor_type.elem_type).numpy().itemsize
        return itemsize * math.prod(abs(dim.dim_value) for dim in dims)


def _operands(node: ir.Node) -> list[ir.Value]:
    """The inputs whose contents matter."""
    inputs = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
    return [value for value in inputs if value is not None]
