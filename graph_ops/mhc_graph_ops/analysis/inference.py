"""Drives onnx-shape-inference node by node, so that one odd node costs only its own shapes.

The library guesses in a few places, and gives up on the shape arithmetic that the legacy exporter writes. Fusion
needs what is proved, so those operators get a correction here.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnx_shape_inference

from mhc_graph_ops.analysis.evaluation import evaluate_node
from mhc_graph_ops.graph.traversal import subgraphs
from mhc_graph_ops.ops import schema

__all__ = ["Inference"]

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min"}
# The library does not follow these through shape arithmetic.
_RUN_ON_INTEGERS = {"And", "CumSum", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mod", "Not", "Or"}
_MAX_SHAPE_LENGTH = 64
# A dimension that takes more text than this to write is of no use, and costs ever more to simplify.
_PLAIN_DIM = re.compile(r"(?!.*\*\*(?!2\b))[\w*+/() -]{1,80}")
_INVENTED_SYMBOL = re.compile(r"\b_d(\d+)")


class Inference:
    """Writes shapes and types on the values of the graphs that it runs on."""

    def __init__(self, opsets: dict[str, int]) -> None:
        onnx_shape_inference.registry.collect()
        self._context = onnx_shape_inference.ShapeInferenceContext(opsets, policy="override")
        self._symbols_in_use: set[str] = set()
        self._stale_sizes: set[int] = set()
        self._corrections: dict[str, Callable[..., None]] = {
            "ConstantOfShape": self._constant_of_shape,
            "Div": self._div,
            "Equal": self._equal,
            "Expand": self._expand,
            "If": self._if,
            "Mul": self._mul,
            "ReduceProd": self._reduce_prod,
            "SequenceAt": self._sequence_at,
            "Slice": self._slice,
            "Where": self._where,
            **dict.fromkeys(_RUN_ON_INTEGERS, self._run_on_integers),
        }

    def contents(self, value: ir.Value | None) -> Any:
        """The elements of a shape-like tensor as a list of dimensions, or None."""
        if value is None or value.shape is None or value.dtype is None or value.dtype.is_floating_point():
            return None
        if len(value.shape) > 1 or not value.shape.is_static() or sum(value.shape.numpy()) > _MAX_SHAPE_LENGTH:
            return None
        with contextlib.suppress(ValueError):  # a tensor with fewer bytes than its shape needs
            contents = self._context.get_symbolic_value(value)
            return None if contents is None else list(map(_plain, contents))

    def run(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.is_graph_input():
                value.const_value = None  # a default that the caller may override
            elif value.const_value is not None:
                value.shape, value.dtype = ir.Shape(value.const_value.shape.numpy()), value.const_value.dtype
        for value in graph.inputs:
            self._context.name_anonymous_dims(value)
        for node in graph:
            for child in subgraphs(node):
                self.run(child)
            declared = [value.shape for value in node.outputs]
            for value in node.outputs:
                value.shape = None
            if not any(attribute.is_ref() for attribute in node.attributes.values()):
                with contextlib.suppress(Exception):  # a node that cannot be read keeps what the file declares
                    self._infer(node, *node.inputs)
            for value, shape in zip(node.outputs, declared, strict=True):
                value.shape = self._merge(value.shape, shape)
                self._context.name_anonymous_dims(value)
                self._symbols_in_use.update(_INVENTED_SYMBOL.findall(str(value.shape)))

    def _merge(self, inferred: ir.Shape | None, declared: ir.Shape | None) -> ir.Shape | None:
        if declared is not None and self._stale_sizes.intersection(declared):
            declared = ir.Shape([None if dim in self._stale_sizes else dim for dim in declared])
        if inferred is None:
            return declared
        fallbacks = declared.dims if declared is not None and len(declared) == len(inferred) else [None] * len(inferred)
        dims = list(map(self._better, map(_plain, inferred.dims), fallbacks))
        return inferred if all(map(operator.is_, dims, inferred.dims)) else ir.Shape(dims)

    def _better(self, inferred: Any, declared: Any) -> Any:
        """The file's name for a size replaces a new symbol, but not one that ties this value to earlier ones."""
        if isinstance(inferred, int):
            return inferred if 0 <= inferred < 2**63 else declared
        invented = set(_INVENTED_SYMBOL.findall(inferred.value or ""))
        if isinstance(declared, int) and inferred.value is not None and not invented:
            self._stale_sizes.add(declared)  # the inputs were made dynamic after the file's shapes were written
        if isinstance(declared, int) and self._stale_sizes:
            declared = None
        if isinstance(declared, int) or not _PLAIN_DIM.fullmatch(inferred.value or ""):
            return declared
        is_named = declared is not None and declared.value is not None
        return declared if is_named and not invented <= self._symbols_in_use else inferred

    def _infer(self, node: ir.Node, *inputs: Any) -> None:
        if node.domain == schema.DOMAIN:
            for port, value in zip(schema.OPERATORS[node.op_type].outputs, node.outputs, strict=True):
                value.dtype = inputs[0].dtype if port.has_stream_type else ir.DataType.FLOAT
                value.shape = None if inputs[0].shape is None else ir.Shape(port.shape(list(inputs[0].shape)))
            return
        result, op_type = node.outputs[0], node.op_type if node.domain == "" else ""
        if op_type in _ARITHMETIC and inputs[0].dtype is not None and inputs[0].dtype.is_floating_point():
            result.dtype = inputs[0].dtype
            result.shape = _broadcast([value.shape for value in inputs])
            return
        version = self._context.get_opset_version(node.domain)
        infer = onnx_shape_inference.registry.get(node.domain, node.op_type, version=version)
        if infer is not None and (op_type != "If" or self.contents(inputs[0]) not in ([0], [1])):
            infer(self._context, node)
        if op_type in self._corrections:
            self._corrections[op_type](result, *inputs)

    def _target(self, shape: Any) -> ir.Shape:
        """The shape that a tensor spells, with new symbols where its contents are unknown."""
        contents = self.contents(shape)
        length = min(shape.shape[0], _MAX_SHAPE_LENGTH)
        return ir.Shape([self._context.new_symbolic_dim() for _ in range(length)] if contents is None else contents)

    def _expand(self, result: Any, source: Any, shape: Any) -> None:
        result.shape = None
        expanded = _broadcast([source.shape, self._target(shape)])
        # Under a target that is unknown, an axis of symbolic size may be 1 and so grow.
        is_known = self.contents(shape) is not None
        result.shape = ir.Shape([dim if is_known or isinstance(dim, int) else None for dim in expanded])

    def _slice(self, result: Any, source: Any, *bounds: Any) -> None:
        """The library takes constant bounds to lie within an axis of symbolic size, and unknown axes to be absent."""
        dims, result.shape = result.shape, ir.Shape([None] * len(source.shape))
        if all(bound is None or self.contents(bound) is not None for bound in bounds[2:]):
            pairs = zip(source.shape, dims, strict=True)
            result.shape = ir.Shape([None if isinstance(b, int) > isinstance(a, int) else b for a, b in pairs])

    def _constant_of_shape(self, result: Any, shape: Any) -> None:
        result.shape = self._target(shape)
        (length,) = result.shape.dims or [1]
        if not result.dtype.is_floating_point() and length <= _MAX_SHAPE_LENGTH:
            fill = result.producer().attributes["value"].as_tensor().numpy().item()
            self._context.set_symbolic_value(result, [int(fill)] * length)

    def _run_on_integers(self, result: Any, *operands: Any) -> None:
        arrays = [np.array(self.contents(value), object) for value in operands]
        if all(isinstance(item, int) for array in arrays for item in array.flat):
            arrays = [a.astype(v.dtype.numpy()).reshape(v.shape.numpy()) for a, v in zip(arrays, operands, strict=True)]
            (array,) = evaluate_node(result.producer(), arrays, self._context.opset)
            self._context.set_symbolic_value(result, list(map(int, array.flat)))

    def _if(self, result: Any, condition: Any) -> None:
        node, (holds,) = result.producer(), self.contents(condition)
        branch = node.attributes[{1: "then_branch", 0: "else_branch"}[holds]].as_graph()
        for value, chosen in zip(node.outputs, branch.outputs, strict=True):
            value.shape, value.type = chosen.shape, chosen.type

    def _sequence_at(self, result: Any, sequence: Any, position: Any) -> None:
        split = sequence.producer()
        if split.op_type != "SplitToSequence":
            return
        source, sizes = split.inputs[0], (*split.inputs, None)[1]
        dims, axis, (index,) = list(source.shape), split.attributes.get_int("axis", 0), self.contents(position)
        if sizes is None:
            dims[axis] = 1
            if not split.attributes.get_int("keepdims", 1):
                del dims[axis]
        elif len(sizes.shape):
            dims[axis] = self.contents(sizes)[index]
        else:
            (size,) = self.contents(sizes)
            dims[axis] = min(size, dims[axis] - range(0, dims[axis], size)[index])
        result.shape = ir.Shape(dims)

    def _div(self, result: Any, *operands: Any) -> None:
        """Sizes are not negative, so their quotient needs none of the library's terms for the sign."""
        pairs = self._columns(operands)
        if not any("-" in str(item) for pair in pairs for item in pair):
            self._context.set_symbolic_value(result, [size // divisor for size, divisor in pairs])
            self._mul(result)

    def _mul(self, result: Any, *_: Any) -> None:
        """Repeated squaring would make numbers and expressions of any length."""
        contents = self.contents(result)
        if any(len(str(item)) > 40 for item in contents or ()):
            result.const_value = None
            self._context.set_symbolic_value(result, [self._context.new_symbolic_dim() for _ in contents])

    def _reduce_prod(self, result: Any, source: Any, *_: Any) -> None:
        if list(result.shape) in ([], [1]):
            self._context.set_symbolic_value(result, [functools.reduce(operator.mul, self.contents(source))])
            self._mul(result)

    def _equal(self, result: Any, *operands: Any) -> None:
        self._context.set_symbolic_value(result, [_are_equal(*pair) for pair in self._columns(operands)])

    def _where(self, result: Any, *operands: Any) -> None:
        chosen = [{1: yes, 0: no}[condition] for condition, yes, no in self._columns(operands)]
        self._context.set_symbolic_value(result, chosen)

    def _columns(self, operands: Sequence[Any]) -> list[tuple[Any, ...]]:
        rows = list(map(self.contents, operands))
        length = max(map(len, rows))
        return list(zip(*(row * length if len(row) == 1 else row for row in rows), strict=True))


def _plain(dim: Any) -> Any:
    """The library leaves a quotient whose symbols cancel as a symbol."""
    return int(str(dim.value)) if isinstance(dim, ir.SymbolicDim) and str(dim.value).isdecimal() else dim


def _are_equal(left: Any, right: Any) -> int:
    if isinstance(left, int) and isinstance(right, int):
        return int(left == right)
    number, size = (left, right) if isinstance(left, int) else (right, left)
    if isinstance(number, int) and number < 0 and "-" not in str(size):
        return 0
    raise ValueError("depends on the run")


def _age(dim: ir.SymbolicDim) -> int:
    """Higher for a dimension that inference had to invent later; -1 for one made of the file's own names."""
    return max(map(int, _INVENTED_SYMBOL.findall(str(dim.value))), default=-1)


def _broadcast(shapes: Sequence[ir.Shape]) -> ir.Shape:
    """Two symbols that meet are taken to be equal, and the older one is kept, as more is known of it."""
    rank, result = max(map(len, shapes)), []
    for dims in zip(*((1,) * (rank - len(shape)) + shape.dims for shape in shapes), strict=True):
        static = [dim for dim in dims if isinstance(dim, int) and dim != 1]
        symbolic = [dim for dim in dims if not isinstance(dim, int)]
        result.append(static[0] if static else min(symbolic, key=_age, default=1))
    return ir.Shape(result)
