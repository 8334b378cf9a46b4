"""What one element of a tensor is, for one token: a polynomial over atoms.

Up to the logits the polynomials are explicit, so that phi, alpha, bias and the epsilons can be read off them.
Past the first nonlinearity they would explode, so products and quotients collapse to a fingerprint: their value
modulo a large prime, with an arbitrary residue standing for each exponential. Two spellings of one rational function
get the same fingerprint, and two different functions almost surely do not (Schwartz-Zippel), however close their
values are: an epsilon of 1e-20 in the wrong place shows as clearly as any other change.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from mhc_graph_ops.fusion.findings import NoMatchError

__all__ = [
    "AFFINE",
    "FEATURE",
    "GATED",
    "PRIME",
    "Atom",
    "Dot",
    "Energy",
    "Gate",
    "Poly",
    "Power",
    "Row",
    "Sigmoid",
    "Vector",
    "residue",
]

PRIME = 2**62 - 57

# Traits of a polynomial: what its atoms are.
FEATURE = 1  # varies along the hidden size
AFFINE = 2  # a projection of the streams
ENERGY = 4  # a sum of their squares
GATED = 8  # past a nonlinearity, or a gate from elsewhere

_MAX_TERMS = 4096
_MAX_DEGREE = 6
_serial = itertools.count()


def _oracle(*key: Any) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) % PRIME


@functools.lru_cache(maxsize=1024)
def residue(number: float) -> int:
    """A float, exactly, modulo the prime."""
    if not math.isfinite(number):
        raise NoMatchError("has a constant that is not finite")
    numerator, denominator = number.as_integer_ratio()
    return numerator * _inverse(denominator) % PRIME


@functools.lru_cache(maxsize=4096)
def _inverse(number: int) -> int:
    if number % PRIME == 0:
        raise NoMatchError("divides by zero")
    return pow(number, -1, PRIME)


class Atom(int):
    """The integer is the atom's fingerprint and its identity. A plain Atom is a collapsed product or quotient."""

    traits = GATED
    is_positive = False

    @classmethod
    def new(cls, fingerprint: int | None = None, **fields: Any) -> Self:
        atom = cls(_oracle(next(_serial)) if fingerprint is None else fingerprint)
        atom.__dict__.update(fields)
        return atom


class Positive(Atom):
    is_positive = True


class Gate(Atom):
    """Element `index` of a per-token tensor that the site takes as given."""

    source: Any
    index: int


class Row(Gate):
    """The same, but a whole hidden vector: one stream, or the sublayer's output."""

    traits = FEATURE


class Vector(Atom):
    traits = FEATURE
    array: np.ndarray


class Dot(Atom):
    """The sum over the hidden size of a row times each of `vectors`."""

    traits = AFFINE
    row: Row
    vectors: list[np.ndarray]


class Energy(Positive):
    traits = ENERGY
    row: Row


class Power(Positive):
    traits = ENERGY
    base: Poly
    exponent: float


class Logit(Atom):
    argument: Poly


class Exp(Positive):
    argument: Poly


class Sigmoid(Positive):
    argument: Poly


class Log(Atom):
    of: int


class Poly:
    """`terms` maps each product of atoms, sorted, to its coefficient."""

    __slots__ = ("terms", "traits")

    def __init__(self, terms: dict[tuple[Atom, ...], float], traits: int) -> None:
        self.terms, self.traits = terms, traits

    @staticmethod
    def number(value: float) -> Poly:
        return Poly({(): float(value)} if value else {}, 0)

    @staticmethod
    def of(atom: Atom, coefficient: float = 1.0) -> Poly:
        return Poly({(atom,): coefficient}, atom.traits)

    @property
    def offset(self) -> float:
        return self.terms.get((), 0.0)

    def variable_terms(self) -> list[tuple[tuple[Atom, ...], float]]:
        return [term for term in self.terms.items() if term[0]]

    def sole_atom(self) -> tuple[Atom, float] | None:
        """(a, c) if this is c * a + offset."""
        terms = self.variable_terms()
        return (terms[0][0][0], terms[0][1]) if len(terms) == 1 and len(terms[0][0]) == 1 else None

    def is_never_negative(self) -> bool:
        return all(c >= 0 and all(atom.is_positive for atom in atoms) for atoms, c in self.terms.items())

    def key(self) -> int:
        return _oracle(sorted(self.terms.items()))

    def scaled(self, factor: float) -> Poly:
        # Zero terms stay: an alpha of zero must not erase the projection that it multiplies.
        terms = {atoms: c * factor for atoms, c in self.terms.items() if atoms or c * factor}
        return Poly(terms, self.traits)

    def __neg__(self) -> Poly:
        return self.scaled(-1.0)

    def __sub__(self, other: Poly) -> Poly:
        left, right = self._beside(other), other._beside(self)
        return left + -right

    def __add__(self, other: Poly) -> Poly:
        left, right = self._beside(other), other._beside(self)
        terms = dict(left.terms)
        for atoms, coefficient in right.terms.items():
            total = terms.get(atoms, 0.0) + coefficient
            if total or (atoms and atoms not in terms):
                terms[atoms] = total
            else:
                terms.pop(atoms, None)
        if len(terms) > _MAX_TERMS:
            raise NoMatchError("sums too many terms")
        return Poly(terms, left.traits | right.traits)

    def __mul__(self, other: Poly) -> Poly:
        if not other.traits:
            return self.scaled(other.offset)
        if not self.traits:
            return other.scaled(self.offset)
        traits = self.traits | other.traits
        if traits & GATED and not traits & FEATURE:
            return self._gated_product(other)
        if GATED | FEATURE in (self.traits & (GATED | FEATURE), other.traits & (GATED | FEATURE)):
            raise NoMatchError("multiplies streams that are already gated")
        if len(self.terms) * len(other.terms) > _MAX_TERMS:
            raise NoMatchError("multiplies too many terms")
        terms: dict[tuple[Atom, ...], float] = {}
        for (left_atoms, a), (right_atoms, b) in itertools.product(self.terms.items(), other.terms.items()):
            atoms = tuple(sorted(left_atoms + right_atoms))
            if len(atoms) > _MAX_DEGREE:
                raise NoMatchError("multiplies too many factors")
            terms[atoms] = terms.get(atoms, 0.0) + a * b
        return Poly(terms, traits)

    def _gated_product(self, other: Poly) -> Poly:
        if not any(self.terms.values()) or not any(other.terms.values()):
            return Poly.number(0)
        (a, left), (b, right) = self._collapsed(), other._collapsed()
        for growth, gate in ((left, right), (right, left)):
            if (
                isinstance(growth, Exp)
                and isinstance(gate, Sigmoid)
                and growth.argument.terms == (-gate.argument).terms
            ):
                return growth.argument.sigmoid().scaled(a * b)  # exp(z) / (1 + exp(z))
        kind = Positive if left.is_positive and right.is_positive else Atom
        return Poly({(kind(left * right % PRIME),): a * b}, GATED)

    def power(self, exponent: float) -> Poly:
        if not self.traits:
            return Poly.number(_real_power(self.offset, exponent))
        sole = self.sole_atom()
        if sole is not None and isinstance(sole[0], Power) and not self.offset:
            return sole[0].base.power(sole[0].exponent * exponent).scaled(_real_power(sole[1], exponent))
        if exponent in (1, 2):
            return self if exponent == 1 else self * self
        if self.traits == ENERGY:
            return Poly.of(Power.new(_oracle(self.key(), exponent), base=self, exponent=exponent))
        if self.traits != GATED or exponent != -1:
            raise NoMatchError(f"raises something other than the streams' mean square to the power {exponent:g}")
        if sole is not None and isinstance(sole[0], Exp) and sole[1] == self.offset != 0:
            return (-sole[0].argument).sigmoid().scaled(1 / self.offset)
        coefficient, atom = self._collapsed()
        return Poly.of((Positive if atom.is_positive else Atom)(_inverse(atom)), 1 / coefficient)

    def sigmoid(self) -> Poly:
        self._require_scalar()
        return Poly.of(Sigmoid.new(_oracle("sigmoid", self.key()), argument=self))

    def tanh(self) -> Poly:
        return self.scaled(2).sigmoid().scaled(2) + Poly.number(-1)

    def exp(self) -> Poly:
        self._require_scalar()
        exponent = self._as_gated()
        coefficient = _real_power(math.e, exponent.offset)
        sole = exponent.sole_atom()
        if sole is not None and isinstance(sole[0], Logit):
            return Poly.of(Exp.new(_exponential(*sole), argument=sole[0].argument.scaled(sole[1])), coefficient)
        fingerprint: int = 1
        for (atom,), weight in exponent.variable_terms():
            fingerprint = fingerprint * _exponential(atom, weight) % PRIME
        return Poly.of(Positive(fingerprint), coefficient)

    def exponentiated_logits(self) -> list[tuple[int, Poly]]:
        """For each logit in this exponent: the fingerprint of its exponential, and the logit."""
        terms = self._as_gated().variable_terms() if self.traits and not self.traits & FEATURE else []
        return [(_exponential(a, c), a.argument.scaled(c)) for (a,), c in terms if isinstance(a, Logit)]

    def log(self) -> Poly:
        self._require_scalar()
        coefficient, fingerprint = self._collapsed()
        if coefficient <= 0:
            raise NoMatchError("takes the logarithm of a negative number")
        return Poly.of(Log.new(_oracle("log", int(fingerprint)), of=int(fingerprint))) + Poly.number(
            math.log(coefficient)
        )

    @staticmethod
    def maximum(cells: Iterable[Poly]) -> Poly:
        """An arbitrary shift, which is all that a softmax needs of its maximum: it must cancel."""
        cells = list(cells)
        for cell in cells:
            cell._require_scalar()
        return Poly.of(Atom(_oracle("max", sorted(cell.key() for cell in cells))))

    def sum_features(self, width: int) -> Poly:
        total = Poly.number(0)
        for atoms, coefficient in self.terms.items():
            rows = [atom for atom in atoms if isinstance(atom, Row)]
            vectors = [atom.array for atom in atoms if isinstance(atom, Vector)]
            if len(rows) == 1:
                term = Poly.of(Dot.new(row=rows[0], vectors=vectors), coefficient)
            elif len(rows) == 2 and rows[0] == rows[1] and not vectors:
                term = Poly.of(Energy.new(_oracle("energy", rows[0]), row=rows[0]), coefficient)
            elif not rows:
                term = Poly.number(coefficient * math.prod(vectors, start=np.ones(width)).sum())
            else:
                raise NoMatchError("sums a product of streams that is neither a projection nor a mean square")
            for atom in atoms:
                if atom.traits & GATED:
                    raise NoMatchError("sums gated streams over the hidden size")
                if not atom.traits & FEATURE:
                    term = term * Poly.of(atom)
            total = total + term
        return total

    def _require_scalar(self) -> None:
        if self.traits & FEATURE or not self.traits:
            raise NoMatchError("is applied to something other than a gate's logit")

    def _as_gated(self) -> Poly:
        return self if self.traits & GATED else Poly.of(Logit.new(_oracle("logit", self.key()), argument=self))

    def _beside(self, other: Poly) -> Poly:
        """A projection that meets a gated scalar is final: it is a logit from here on."""
        return self._as_gated() if other.traits == GATED and self.traits and not self.traits & FEATURE else self

    def _collapsed(self) -> tuple[float, Atom]:
        """(c, f) such that this is c times the atom f. c stays a float, as it is rounded."""
        terms = self._as_gated().terms
        first, lead = next(((atoms[0], c) for atoms, c in terms.items() if atoms and c), (None, 0.0))
        if first is None:
            raise NoMatchError("multiplies a gate by zero")
        if len(terms) == 1:
            return lead, first
        total, is_positive = 0, True
        for atoms, c in terms.items():
            atom = atoms[0] if atoms else 1
            total += atom if c == lead else atom * residue(c) * _inverse(residue(lead))
            is_positive = is_positive and c / lead >= 0 and (not atoms or atoms[0].is_positive)
        return lead, (Positive if is_positive else Atom)(total % PRIME)


def _exponential(atom: Atom, weight: float) -> int:
    """The fingerprint of exp(weight * atom)."""
    is_logarithm = isinstance(atom, Log) and math.isclose(abs(weight), 1, rel_tol=1e-14)
    base = atom.of if isinstance(atom, Log) and is_logarithm else _oracle("exp", int(atom), abs(weight))
    return base if weight > 0 else _inverse(base)


def _real_power(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except (OverflowError, ValueError) as error:
        raise NoMatchError("has a constant that is not finite") from error
