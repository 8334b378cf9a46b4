"""Symbolic execution of one site: backwards to find its inputs, forwards to learn what each value is."""

from __future__ import annotations

import contextlib
import heapq
from collections.abc import Container, Hashable, Iterator

import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Progress
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import FEATURE, GATED
from mhc_graph_ops.fusion.symbolic.facts import Facts
from mhc_graph_ops.fusion.symbolic.layout import Axes, Axis
from mhc_graph_ops.fusion.symbolic.steps import Kind, Step, describe
from mhc_graph_ops.fusion.symbolic.tensors import Tensor, given, lift

__all__ = ["Trace", "blaming", "readers"]

_VIEWS = (Kind.RESHAPE, Kind.REPEAT, Kind.VIEW)
_MAX_DEPTH = 100
_MAX_VALUES = 50_000


def readers(value: ir.Value) -> Iterator[ir.Node]:
    """The nodes that read a value's elements, seen through a split into a sequence."""
    for node in value.consumers():
        if node.op_type == "SplitToSequence":
            yield from node.outputs[0].consumers()
        elif node.op_type not in ("Shape", "Size") and (node.op_type != "CastLike" or node.inputs[0] is value):
            yield node


@contextlib.contextmanager
def blaming(node: ir.Node | None) -> Iterator[None]:
    try:
        yield
    except NoMatchError as refusal:
        refusal.node = refusal.node or node
        raise
    except (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise NoMatchError("has inputs or attributes that do not fit together", node) from error


class Trace:
    """`tensors` holds what each value is, operands before results. Those without a step are the site's inputs.

    Casts are ignored, as they are in real arithmetic, except those that round to a 16-bit type other than the
    streams' own: skipping one of those would change the result by more than the model's own precision.
    """

    def __init__(self, facts: Facts, stream_type: ir.DataType | None) -> None:
        self.facts, self._stream_type = facts, stream_type
        self.tensors: dict[ir.Value, Tensor] = {}
        self.steps: dict[ir.Value, tuple[Step, list[Axes]]] = {}
        self.refusals: dict[ir.Value, NoMatchError] = {}

    def pull_input(
        self, value: ir.Value, axes: Axes, stop: Container[ir.Value] = (), *, copies: bool = True, depth: int = 0
    ) -> Tensor:
        """Reads `value` as a view of tensors that the site takes as given. `copies` lets it see through repeats."""
        if value in self.tensors:
            return self.tensors[value]
        known = len(self.tensors)
        with contextlib.suppress(NoMatchError), blaming(None):
            step = describe(value, self.facts)
            if step.kind in _VIEWS and value not in stop and depth < _MAX_DEPTH and not self._narrows(value, axes):
                for index, operand in enumerate(step.operands):
                    if self.facts.constants.is_fixed(operand):
                        raise NoMatchError("is partly constant")
                    self.pull_input(operand, self._guess(step, index, axes), stop, copies=copies, depth=depth + 1)
                tensor = self._apply(value, step, axes)
                if copies or len({cell.key() for cell in tensor.flat()}) == tensor.cells.size:
                    return tensor
        self._forget_after(known)
        self.tensors[value] = given(value, axes)
        return self.tensors[value]

    def pull_sum(
        self, value: ir.Value, axes: Axes, sums: Container[ir.Value], stop: Container[ir.Value], depth: int = 0
    ) -> Tensor:
        """Reads `value` as a sum of products, descending through the values in `sums`."""
        if value in self.tensors:
            return self.tensors[value]
        with blaming(value.producer()):
            step = describe(value, self.facts)
            if depth > _MAX_DEPTH:
                raise NoMatchError("ends too long a chain of sums")
            variables = [i for i, operand in enumerate(step.operands) if not self.facts.constants.is_fixed(operand)]
            for index in variables:
                operand, guess = step.operands[index], self._guess(step, index, axes)
                if operand in sums and (step.kind is not Kind.PRODUCT or len(variables) == 1):
                    self.pull_sum(operand, guess, sums, stop, depth + 1)
                else:
                    self.pull_input(operand, guess, stop)
            return self._apply(value, step, axes)

    def follow(self, value: ir.Value) -> Tensor:
        """Traces one more value, whose operands are traced already."""
        with blaming(value.producer()):
            return self._apply(value, describe(value, self.facts))

    def push(self) -> None:
        """Traces everything that follows from the values known so far."""
        pending: list[tuple[tuple[int, int], ir.Node]] = []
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
            for value in (value for value in node.outputs if value not in self.tensors):
                try:
                    with blaming(node):
                        step = describe(value, self.facts)
                        self._adopt_gate(step, before=first_arithmetic or position)
                        self._apply(value, step)
                except NoMatchError as refusal:
                    self.refusals[value] = refusal.with_traceback(None)
                    continue
                if step.kind not in _VIEWS and self.tensors[value].flat()[0].traits != FEATURE:
                    first_arithmetic = first_arithmetic or position
                queue_readers(value)

    def obstacle(self, value: ir.Value) -> NoMatchError | None:
        """The earliest refusal that kept `value` from being traced."""
        pending, seen, found = [value], {value}, []
        while pending and len(seen) < _MAX_VALUES:
            current = pending.pop()
            node = current.producer()
            if current in self.refusals:
                found.append(current)
            if node is not None and self.facts.position(node) > self.facts.position(next(iter(self.tensors))):
                fresh = [v for v in self.facts.variables(node) if v not in seen and v not in self.tensors]
                seen.update(fresh)
                pending += fresh
        return self.refusals[min(found, key=self.facts.position)] if found else None

    def _adopt_gate(self, step: Step, before: tuple[int, int]) -> None:
        """Takes as given a gate from an earlier sublayer that weights the streams."""
        unknown = [
            i for i, v in enumerate(step.operands) if v not in self.tensors and not self.facts.constants.is_fixed(v)
        ]
        if step.kind is not Kind.PRODUCT or len(step.operands) != 2 or len(unknown) != 1:
            return
        other = self.tensors.get(step.operands[1 - unknown[0]])
        if other is None or other.flat()[0].traits != FEATURE:
            return
        known = len(self.tensors)
        gate = self.pull_input(step.operands[unknown[0]], self._guess(step, unknown[0], None))
        inputs = [value for value in list(self.tensors)[known:] if value not in self.steps]
        if gate.flat()[0].traits != GATED or any(self.facts.position(value) >= before for value in inputs):
            self._forget_after(known)

    def _forget_after(self, count: int) -> None:
        while len(self.tensors) > count:
            self.steps.pop(self.tensors.popitem()[0], None)

    def _guess(self, step: Step, index: int, result: Axes | None) -> Axes:
        """The likely layout of an operand, from the result's and the other operands'."""
        shape = self.facts.shape(step.operands[index])
        if step.kind is Kind.RESHAPE and result is not None:
            return layout.regroup(result, shape)
        known = [self.tensors[v].axes if v in self.tensors else None for v in step.operands]
        seen: dict[Hashable, Axis] = {}
        for position, axes in [(-1, result), *enumerate(known)]:
            if axes is not None:
                labels = step.labels[position] if step.labels else range(-len(axes), 0)
                seen = {label: axis for label, axis in zip(labels, axes, strict=True) if axis} | seen
        own = step.labels[index] if step.labels else range(-len(shape), 0)
        return tuple(layout.fit(seen.get(label, ()), size) for label, size in zip(own, shape, strict=True))

    def _operand(self, step: Step, index: int, result: Axes | None) -> Tensor:
        value = step.operands[index]
        if value in self.tensors:
            return self.tensors[value]
        if not self.facts.constants.is_fixed(value):
            remedy = "; remove it from the graph's inputs" if value.is_initializer() else ""
            raise NoMatchError(f"reads '{value.name}', which is neither a constant nor made from the streams{remedy}")
        axes = self._guess(step, index, result)
        array = self.facts.constants.get(value)
        if array is None:
            raise NoMatchError(f"reads the constant '{value.name}', which is malformed or too large to fold")
        return lift(array, axes, drop_zeros=step.kind is Kind.SUM)

    def _apply(self, value: ir.Value, step: Step, axes: Axes | None = None) -> Tensor:
        variables = [self.tensors[operand] for operand in step.operands if operand in self.tensors]
        self._check_precision(value, step, variables[0] if variables else None)
        operands = [self._operand(step, index, axes) for index in range(len(step.operands))]
        tensor = step.run(*operands)
        if axes is not None and tensor.axes != axes:
            tensor = tensor.conform(axes)
        self.tensors[value], self.steps[value] = tensor, (step, [operand.axes for operand in operands])
        return tensor

    def _widths(self, value: ir.Value) -> tuple[int, int]:
        """The bytes per element of a value's first operand, and of the value."""
        node = value.producer()
        source = None if node is None else node.inputs[0]
        types = (None if source is None else self.facts.shapes.dtype(source), self.facts.shapes.dtype(value))
        return types[0].itemsize if types[0] else 4, types[1].itemsize if types[1] else 4  # type: ignore[return-value]

    def _narrows(self, value: ir.Value, axes: Axes) -> bool:
        """A node must read the streams as they were rounded."""
        before, after = self._widths(value)
        return after < before and bool(layout.factors_of(axes, layout.Role.FEATURE))

    def _check_precision(self, value: ir.Value, step: Step, operand: Tensor | None) -> None:
        if step.kind is not Kind.RESHAPE or operand is None:
            return
        source, target = (self.facts.shapes.dtype(v) for v in (step.operands[0], value))
        if source is None or not source.is_floating_point() or source.bitwidth < 16:
            raise NoMatchError("converts from a type that mHC does not take")
        if target is None or target == source:
            return
        if target.itemsize < 4 and target != self._stream_type:
            reason = f"rounds to {target.numpy().name} midway, which the fused node would not do"
            raise NoMatchError(reason, progress=Progress.OPERATOR)
        if target.itemsize > source.itemsize and operand.flat()[0].traits == FEATURE | GATED:
            raise NoMatchError("widens a result that was already rounded", progress=Progress.OPERATOR)
