"""Writes a trace out for a reader: the layout of each value, and what its first cell is."""

from __future__ import annotations

import numpy as np

from mhc_graph_ops.fusion.symbolic import algebra
from mhc_graph_ops.fusion.symbolic.algebra import Atom, Monomial, Poly
from mhc_graph_ops.fusion.symbolic.layout import Axes, Factor, Role
from mhc_graph_ops.fusion.symbolic.tracing import Trace

__all__ = ["format_trace"]

_MAX_NUMBERS_SHOWN = 4


def format_trace(trace: Trace) -> str:
    """A line for each traced value, and then one for each value at which tracing stopped."""
    writer = _CellWriter()
    rows = []
    for value, tensor in trace.tensors.items():
        rows.append((str(value.name), _format_axes(tensor.axes), writer.poly(tensor.first)))
        for index, cell in enumerate(tensor.flat()):
            writer.names.setdefault(cell.key(), f"{value.name}[{index}]")
    rows += [(str(value.name), "stopped", refusal.sentence) for value, refusal in trace.refusals.items()]
    name_width = max(len(name) for name, _, _ in rows)
    axes_width = max(len(axes) for _, axes, _ in rows)
    return "\n".join(f"{name:{name_width}}  {axes:{axes_width}}  {cell}" for name, axes, cell in rows)


def _format_axes(axes: Axes) -> str:
    return "[" + ",".join("*".join(map(_format_factor, axis)) or "1" for axis in axes) + "]"


def _format_factor(factor: Factor) -> str:
    return {Role.TOKEN: "T", Role.FEATURE: "D", Role.REPEAT: "R"}.get(factor.role, str(factor.size))


def _format_vector(array: np.ndarray) -> str:
    return "[" + " ".join(f"{number:g}" for number in array) + "]" if array.size <= _MAX_NUMBERS_SHOWN else "[...]"


class _CellWriter:
    """Calls a function's argument by the name of the first cell that held it, and numbers the collapsed atoms."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self._numbers: dict[Atom, int] = {}

    def poly(self, poly: Poly) -> str:
        terms = [self._term(atoms, coefficient) for atoms, coefficient in poly.terms.items()]
        return " + ".join(terms) or "0"

    def _term(self, atoms: Monomial, coefficient: float) -> str:
        number = [] if coefficient == 1 and atoms else [f"{coefficient:g}"]
        return " ".join([*number, *sorted(map(self._atom, atoms))])

    def _argument(self, poly: Poly) -> str:
        return self.names.get(poly.key()) or self.poly(poly)

    def _atom(self, atom: Atom) -> str:
        match atom:
            case algebra.Given():
                return f"{atom.source.name}[{atom.index}]"
            case algebra.Vector():
                return _format_vector(atom.array)
            case algebra.Dot():
                return f"Dot({', '.join([self._atom(atom.row), *map(_format_vector, atom.vectors)])})"
            case algebra.SquareSum() | algebra.Magnitude():
                return f"{type(atom).__name__}({self._atom(atom.row)})"
            case algebra.Power():
                return f"Power({self._argument(atom.base)}, {atom.exponent:g})"
            case algebra.Logit() | algebra.Exp() | algebra.Sigmoid():
                return f"{type(atom).__name__}({self._argument(atom.argument)})"
        return f"#{self._numbers.setdefault(atom, len(self._numbers) + 1)}"
