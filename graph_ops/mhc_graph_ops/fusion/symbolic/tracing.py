"""Symbolic execution of one site: backwards to find its inputs, forwards to learn what each value is."""

from __future__ import annotations

import contextlib
import heapq
from collections.abc import Container, Hashable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.marks import is_hidden
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import FEATURE, GATED
from mhc_graph_ops.fusion.symbolic.facts import Facts, Position
from mhc_graph_ops.fusion.symbolic.layout import Axes, Axis
from mhc_graph_ops.fusion.symbolic.operations import Kind, Operation, describe
from mhc_graph_ops.fusion.symbolic.tensors import SymbolicTensor, given, lift

__all__ = ["Derivation", "Trace", "blaming", "readers"]

_VIEWS = (Kind.RESHAPE, Kind.REPEAT, Kind.VIEW)
_MAX_DEPTH = 100
_MAX_VALUES = 50_000


def readers(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that read a value's elements, seen through a split into a sequence."""
    for node in value.consumers():
        if is_hidden(node):
            continue
        if node.op_type == "SplitToSequence":
            yield from node.outputs[0].consumers()
        elif node.op_type not in ("Shape", "Size") and (node.op_type != "CastLike" or node.inputs[0] is value):
            yield node


@contextlib.contextmanager
def blaming(node: ir.Node | None) -> Iterator[None]:
    """Makes `node` the one at fault in a refusal that names none, and turns a malformed node's error into one."""
    try:
        yield
    except NoMatchError as refusal:
        refusal.node = refusal.node or node
        raise
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise NoMatchError("has inputs or attributes that do not fit together", node) from error


class Derivation(NamedTuple):
    """How a traced value was computed, with the layout that each operand was read in."""

    operation: Operation
    operand_axes: list[Axes]


class Trace:
    """`tensors` holds what each value is, operands before results. Those without a derivation are the site's inputs.

    Casts are ignored, as they are in real arithmetic, except those that round to a 16-bit type other than the
    streams' own: skipping one of those would change the result by more than the model's own precision.
    """

    def __init__(self, facts: Facts, stream_type: ir.DataType | None) -> None:
        self.facts = facts
        self.tensors: dict[ir.Value, SymbolicTensor] = {}
        self.derivations: dict[ir.Value, Derivation] = {}
        self.refusals: dict[ir.Value, NoMatchError] = {}  # the values at which `push` had to stop
        self._stream_type = stream_type

    def inputs(self) -> list[ir.Value]:
        return [value for value in self.tensors if value not in self.derivations]

    def is_read_outside(self, value: ir.Value) -> bool:
        """Whether `value` leaves the trace."""
        return value.is_graph_output() or any(node.outputs[0] not in self.derivations for node in readers(value))

    def pull_input(
        self, value: ir.Value, axes: Axes, stop: Container[ir.Value] = (), *, copies: bool = True, depth: int = 0
    ) -> SymbolicTensor:
        """Reads `value` as a view of tensors that the site takes as given, going back as far as views allow.

        `copies` lets it go back through a view that repeats a cell, such as one embedding expanded to N streams.
        """
        if value in self.tensors:
            return self.tensors[value]
        known = len(self.tensors)
        with contextlib.suppress(NoMatchError), blaming(None):
            operation = describe(value, self.facts)
            if operation.kind in _VIEWS and value not in stop and depth < _MAX_DEPTH and not self._narrows(value, axes):
                for index, operand in enumerate(operation.operands):
                    if self.facts.constants.is_fixed(operand):
                        raise NoMatchError("is partly constant")
                    guess = self._guess_axes(operation, index, axes)
                    self.pull_input(operand, guess, stop, copies=copies, depth=depth + 1)
                tensor = self._apply(value, operation, axes)
                if copies or len({cell.key() for cell in tensor.flat()}) == tensor.cells.size:
                    return tensor
        self._forget_after(known)
        self.tensors[value] = given(value, axes)
        return self.tensors[value]

    def pull_sum(
        self, value: ir.Value, axes: Axes, sums: Container[ir.Value], stop: Container[ir.Value], depth: int = 0
    ) -> SymbolicTensor:
        """Reads `value` as a sum of products, going back through the values in `sums` as far as each product."""
        if value in self.tensors:
            return self.tensors[value]
        with blaming(value.producer()):
            operation = describe(value, self.facts)
            if depth > _MAX_DEPTH:
                raise NoMatchError("ends too long a chain of sums")
            variables = [i for i, v in enumerate(operation.operands) if not self.facts.constants.is_fixed(v)]
            is_product = operation.kind is Kind.PRODUCT and len(variables) > 1
            for index in variables:
                operand = operation.operands[index]
                guess = self._guess_axes(operation, index, axes)
                if operand in sums and not is_product:
                    self.pull_sum(operand, guess, sums, stop, depth + 1)
                else:
                    self.pull_input(operand, guess, stop)
            return self._apply(value, operation, axes)

    def follow(self, value: ir.Value) -> SymbolicTensor:
        """Traces one more value, whose operands are traced already."""
        with blaming(value.producer()):
            return self._apply(value, describe(value, self.facts))

    def push(self, required: ir.Node) -> None:
        """Traces everything that follows from the values known so far, in the graph's order.

        It gives up once it has passed `required` without being able to trace it, as it does under most wrong readings.
        """
        pending: list[tuple[Position, ir.Node]] = []
        queued: set[ir.Node] = set()
        first_arithmetic = None

        def queue_readers(value: ir.Value) -> None:
            for node in readers(value):
                if node not in queued and self.facts.is_local(node):
                    queued.add(node)
                    heapq.heappush(pending, (self.facts.position(node), node))

        for value in self.tensors:
            queue_readers(value)
        while pending and len(self.tensors) < _MAX_VALUES:
            position, node = heapq.heappop(pending)
            if required.outputs[0] not in self.tensors and position > self.facts.position(required):
                return
            for value in (value for value in node.outputs if value not in self.tensors):
                try:
                    with blaming(node):
                        operation = describe(value, self.facts)
                        self._accept_earlier_gate(operation, before=first_arithmetic or position)
                        self._apply(value, operation)
                except NoMatchError as refusal:
                    self.refusals[value] = refusal.with_traceback(None)
                    continue
                if operation.kind not in _VIEWS and self.tensors[value].first.traits != FEATURE:
                    first_arithmetic = first_arithmetic or position
                queue_readers(value)

    def obstacle(self, value: ir.Value) -> NoMatchError | None:
        """The earliest refusal that kept `value` from being traced."""
        start = self.facts.position(next(iter(self.tensors)))
        pending = [value]
        seen = {value}
        refused = []
        while pending and len(seen) < _MAX_VALUES:
            current = pending.pop()
            if current in self.refusals:
                refused.append(current)
            node = current.producer()
            if node is not None and self.facts.position(node) > start:
                fresh = [v for v in self.facts.variables(node) if v not in seen and v not in self.tensors]
                seen.update(fresh)
                pending += fresh
        return self.refusals[min(refused, key=self.facts.position)] if refused else None

    def _accept_earlier_gate(self, operation: Operation, before: Position) -> None:
        """In `premix * x`, takes premix as given if it was computed `before` the site's own arithmetic began."""
        operands = operation.operands
        if operation.kind is not Kind.PRODUCT or len(operands) != 2:
            return
        unknown = [i for i, v in enumerate(operands) if v not in self.tensors and not self.facts.constants.is_fixed(v)]
        if len(unknown) != 1:
            return
        (index,) = unknown
        other = self.tensors.get(operands[1 - index])
        if other is None or other.first.traits != FEATURE:
            return
        known = len(self.tensors)
        gate = self.pull_input(operands[index], self._guess_axes(operation, index, None))
        inputs = [value for value in list(self.tensors)[known:] if value not in self.derivations]
        if gate.first.traits != GATED or any(self.facts.position(value) >= before for value in inputs):
            self._forget_after(known)

    def _forget_after(self, count: int) -> None:
        while len(self.tensors) > count:
            value, _ = self.tensors.popitem()
            self.derivations.pop(value, None)

    def _guess_axes(self, operation: Operation, index: int, result: Axes | None) -> Axes:
        """The likely layout of an operand, from the result's and the other operands'."""
        shape = self.facts.shape(operation.operands[index])
        if operation.kind is Kind.RESHAPE and result is not None:
            return layout.regroup(result, shape)
        known = [self.tensors[v].axes if v in self.tensors else None for v in operation.operands]
        by_label: dict[Hashable, Axis] = {}
        for position, axes in [(-1, result), *enumerate(known)]:
            if axes is not None:
                labels = operation.labels[position] if operation.labels else range(-len(axes), 0)
                by_label = {label: axis for label, axis in zip(labels, axes, strict=True) if axis} | by_label
        own = operation.labels[index] if operation.labels else range(-len(shape), 0)
        return tuple(layout.fit(by_label.get(label, ()), size) for label, size in zip(own, shape, strict=True))

    def _operand(self, operation: Operation, index: int, result: Axes | None) -> SymbolicTensor:
        value = operation.operands[index]
        if value in self.tensors:
            return self.tensors[value]
        if not self.facts.constants.is_fixed(value):
            remedy = "; remove it from the graph's inputs" if value.is_initializer() else ""
            raise NoMatchError(f"reads '{value.name}', which is neither a constant nor made from the streams{remedy}")
        axes = self._guess_axes(operation, index, result)
        array = self.facts.constants.get(value)
        if array is None:
            raise NoMatchError(f"reads the constant '{value.name}', which is malformed or too large to fold")
        return lift(array, axes, drop_zeros=operation.kind is Kind.SUM)

    def _apply(self, value: ir.Value, operation: Operation, axes: Axes | None = None) -> SymbolicTensor:
        """Runs `operation` and records its result as `value`, which must get the layout `axes` if that is given."""
        self._check_precision(value, operation)
        operands = [self._operand(operation, index, axes) for index in range(len(operation.operands))]
        tensor = operation.run(*operands)
        if axes is not None and tensor.axes != axes:
            tensor = tensor.conform(axes)
        self.tensors[value] = tensor
        self.derivations[value] = Derivation(operation, [operand.axes for operand in operands])
        return tensor

    def _itemsize(self, value: ir.Value | None) -> float:
        dtype = None if value is None else self.facts.shapes.dtype(value)
        return dtype.itemsize if dtype else 4

    def _narrows(self, value: ir.Value, axes: Axes) -> bool:
        """Whether `value` is rows that were just rounded. A node must read them so, and not as they were before."""
        node = value.producer()
        source = None if node is None else node.inputs[0]
        return self._itemsize(value) < self._itemsize(source) and layout.has_features(axes)

    def _check_precision(self, value: ir.Value, operation: Operation) -> None:
        """Refuses the casts that cannot be ignored."""
        if operation.kind is not Kind.RESHAPE or operation.operands[0] not in self.tensors:
            return
        source = self.facts.shapes.dtype(operation.operands[0])
        target = self.facts.shapes.dtype(value)
        if source is None or not source.is_floating_point() or source.bitwidth < 16:
            raise NoMatchError("converts from a type that mHC does not take")
        if target is None or target == source:
            return
        if target.itemsize < 4 and target != self._stream_type:
            reason = f"rounds to {target.numpy().name} midway, which the fused node would not do"
            raise NoMatchError(reason, reached=Reached.OPERATOR)
        if target.itemsize > source.itemsize and self.tensors[operation.operands[0]].first.traits == FEATURE | GATED:
            raise NoMatchError("widens a result that was already rounded", reached=Reached.OPERATOR)
