"""What one element of a tensor is, for one token: a polynomial over atoms.

Up to the logits a polynomial is written out, so that phi, alpha, bias and the epsilons can be read off it:

    0.5 * Dot(x0) * Power(mean square + 1e-6, -0.5) + 0.5 * Dot(x1) * Power(...) + 0.25

Past the first nonlinearity it would grow with every Sinkhorn pass. So there a product or a quotient collapses to one
atom, of which only the fingerprint is known.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import onnx_ir as ir

from mhc_graph_ops.fusion.findings import NoMatchError, Reached
from mhc_graph_ops.fusion.symbolic.fingerprints import PRIME, fingerprint_of, inverse, residue, unused_fingerprint
from mhc_graph_ops.ops import schema

__all__ = [
    "AFFINE",
    "FEATURE",
    "GATED",
    "Atom",
    "Dot",
    "Given",
    "GivenRow",
    "GivenScalar",
    "Magnitude",
    "Monomial",
    "Poly",
    "Power",
    "Sigmoid",
    "Source",
    "SquareSum",
    "Vector",
]

# The traits of an atom. A polynomial has those of all its atoms, and a number has none.
# They are plain ints, because enum.Flag is too slow for the innermost loop.
FEATURE = 1  # varies along the hidden size
AFFINE = 2  # a projection of the streams
NORM = 4  # made of the sum of their squares
GATED = 8  # past a nonlinearity, or a gate from elsewhere

# Far more than any site needs. They stop a trace that has run on into a sublayer.
_MAX_TERMS = 4096
_MAX_DEGREE = 6

# Where a given element comes from: a value of the graph, or an output of the node that is about to be written.
Source = ir.Value | schema.Port


class Atom(int):
    """An unknown. The integer is its fingerprint and its identity. A plain Atom is a collapsed product or quotient."""

    traits = GATED
    is_positive = False


class Positive(Atom):
    is_positive = True


class Given(Atom):
    """Cell `index` of a tensor of which nothing is known."""

    source: Source
    index: int

    def __new__(cls, source: Source, index: int) -> Self:
        atom = super().__new__(cls, unused_fingerprint())
        atom.source = source
        atom.index = index
        return atom


class GivenScalar(Given):
    """One number per token: a gate from elsewhere."""


class GivenRow(Given):
    """One hidden vector per token: a stream, or the sublayer's output."""

    traits = FEATURE


class Vector(Atom):
    """A constant hidden vector, such as the part of a row of phi that meets one stream."""

    traits = FEATURE
    array: np.ndarray

    def __new__(cls, array: np.ndarray) -> Self:
        atom = super().__new__(cls, unused_fingerprint())
        atom.array = array
        return atom


class Dot(Atom):
    """The sum over the hidden size of `row` times all of `vectors`: a norm's weight and a part of phi, say."""

    traits = AFFINE
    row: GivenRow
    vectors: list[np.ndarray]

    def __new__(cls, row: GivenRow, vectors: list[np.ndarray]) -> Self:
        atom = super().__new__(cls, unused_fingerprint())
        atom.row = row
        atom.vectors = vectors
        return atom


class _OfRow(Positive):
    """A function of one row. Each subclass is another function."""

    row: GivenRow

    def __new__(cls, row: GivenRow) -> Self:
        atom = super().__new__(cls, fingerprint_of(cls.__name__, row))
        atom.row = row
        return atom


class Magnitude(_OfRow):
    """The absolute values of `row`. They are ours only once they are squared, as in `x.abs().pow(2)`."""

    traits = FEATURE


class SquareSum(_OfRow):
    """The sum over the hidden size of the squares of `row`."""

    traits = NORM


class Power(Positive):
    """A power of a polynomial in SquareSums, such as 1 / sqrt(mean square + epsilon)."""

    traits = NORM
    base: Poly
    exponent: float

    def __new__(cls, base: Poly, exponent: float) -> Self:
        atom = super().__new__(cls, fingerprint_of(base.key(), exponent))
        atom.base = base
        atom.exponent = exponent
        return atom


class Logit(Atom):
    """A finished projection, `argument`, as one unknown."""

    argument: Poly

    def __new__(cls, argument: Poly) -> Self:
        atom = super().__new__(cls, fingerprint_of("logit", argument.key()))
        atom.argument = argument
        return atom


class Exp(Positive):
    """The exponential of `weight` times one logit. `argument` is that product, written out."""

    argument: Poly

    def __new__(cls, logit: Logit, weight: float) -> Self:
        atom = super().__new__(cls, _exponential(logit, weight))
        atom.argument = logit.argument.scaled(weight)
        return atom


class Sigmoid(Positive):
    argument: Poly

    def __new__(cls, argument: Poly) -> Self:
        atom = super().__new__(cls, fingerprint_of("sigmoid", argument.key()))
        atom.argument = argument
        return atom


class Log(Atom):
    """The logarithm of whatever has the fingerprint `of`."""

    of: int

    def __new__(cls, of: int) -> Self:
        atom = super().__new__(cls, fingerprint_of("log", of))
        atom.of = of
        return atom


# A sorted product of atoms. The empty one is the number 1.
Monomial = tuple[Atom, ...]


class Poly:
    """`terms` maps each monomial to its coefficient. What cannot be part of mHC raises NoMatchError."""

    __slots__ = ("terms", "traits")

    def __init__(self, terms: dict[Monomial, float], traits: int) -> None:
        self.terms = terms
        self.traits = traits

    @staticmethod
    def number(value: float) -> Poly:
        return Poly({(): float(value)} if value else {}, 0)

    @staticmethod
    def of(atom: Atom, coefficient: float = 1.0) -> Poly:
        return Poly({(atom,): coefficient}, atom.traits)

    @property
    def offset(self) -> float:
        """The constant term."""
        return self.terms.get((), 0.0)

    def variable_terms(self) -> list[tuple[Monomial, float]]:
        return [term for term in self.terms.items() if term[0]]

    def sole_atom(self) -> tuple[Atom, float] | None:
        """(a, c) if this is c * a + offset."""
        terms = self.variable_terms()
        if len(terms) != 1:
            return None
        atoms, coefficient = terms[0]
        return (atoms[0], coefficient) if len(atoms) == 1 else None

    def is_logit(self) -> bool:
        """Whether this is a projection of the streams that has met no nonlinearity."""
        return self.traits & (AFFINE | FEATURE | GATED) == AFFINE

    def is_never_negative(self) -> bool:
        return all(c >= 0 and all(atom.is_positive for atom in atoms) for atoms, c in self.terms.items())

    def key(self) -> int:
        """The same for two polynomials with the same terms."""
        return fingerprint_of(sorted(self.terms.items()))

    def scaled(self, factor: float) -> Poly:
        # Zero terms stay: an alpha of zero must not erase the projection that it multiplies.
        terms = {atoms: c * factor for atoms, c in self.terms.items() if atoms or c * factor}
        return Poly(terms, self.traits)

    def __neg__(self) -> Poly:
        return self.scaled(-1.0)

    def __sub__(self, other: Poly) -> Poly:
        # Sealing comes before the negation, so that `gate - z` has the Logit of z and not another one, of -z.
        return self._sealed_if_added_to(other) + -other._sealed_if_added_to(self)

    def __add__(self, other: Poly) -> Poly:
        left = self._sealed_if_added_to(other)
        right = other._sealed_if_added_to(self)
        terms = dict(left.terms)
        for atoms, coefficient in right.terms.items():
            total = terms.get(atoms, 0.0) + coefficient
            if total or (atoms and atoms not in terms):
                terms[atoms] = total
            else:
                terms.pop(atoms, None)
        if len(terms) > _MAX_TERMS:
            raise NoMatchError("sums too many terms")
        result = Poly(terms, left.traits | right.traits)
        return result._without_complement() if len(terms) == 2 else result

    def _without_complement(self) -> Poly:
        """1 - sigmoid(z) is sigmoid(-z)."""
        atom, coefficient = self.sole_atom() or (None, 0.0)
        if isinstance(atom, Sigmoid) and 0 < -coefficient <= self.offset:
            return (-atom.argument).sigmoid().scaled(-coefficient) + Poly.number(self.offset + coefficient)
        return self

    def __mul__(self, other: Poly) -> Poly:
        if not other.traits:
            return self.scaled(other.offset)
        if not self.traits:
            return other.scaled(self.offset)
        traits = self.traits | other.traits
        if traits & GATED and not traits & FEATURE:
            return self._collapsed_product(other)
        if GATED | FEATURE in (self.traits & (GATED | FEATURE), other.traits & (GATED | FEATURE)):
            raise NoMatchError("multiplies streams that are already gated")
        if len(self.terms) * len(other.terms) > _MAX_TERMS:
            raise NoMatchError("multiplies too many terms")
        terms: dict[Monomial, float] = {}
        for (left_atoms, a), (right_atoms, b) in itertools.product(self.terms.items(), other.terms.items()):
            atoms = tuple(sorted(left_atoms + right_atoms))
            if len(atoms) > _MAX_DEGREE:
                raise NoMatchError("multiplies too many factors")
            terms[atoms] = terms.get(atoms, 0.0) + a * b
        return Poly(terms, traits)

    def _collapsed_product(self, other: Poly) -> Poly:
        if not any(self.terms.values()) or not any(other.terms.values()):
            return Poly.number(0)
        a, left = self._collapsed()
        b, right = other._collapsed()
        # exp(z) * sigmoid(-z), which is how exp(z) / (1 + exp(z)) arrives here, is sigmoid(z).
        for one, two in ((left, right), (right, left)):
            if isinstance(one, Exp) and isinstance(two, Sigmoid) and one.argument.terms == (-two.argument).terms:
                return one.argument.sigmoid().scaled(a * b)
        kind = Positive if left.is_positive and right.is_positive else Atom
        return Poly({(kind(left * right % PRIME),): a * b}, GATED)

    def power(self, exponent: float) -> Poly:
        # 1. A number.
        if not self.traits:
            return Poly.number(_real_power(self.offset, exponent))
        # 2. A power of a power, so that 1 / sqrt(m) and m ** -0.5 are one atom.
        atom, coefficient = self.sole_atom() or (None, 0.0)
        if isinstance(atom, Power) and not self.offset:
            return atom.base.power(atom.exponent * exponent).scaled(_real_power(coefficient, exponent))
        # 3. A product.
        if exponent in (1, 2):
            return self if exponent == 1 else self * self
        # 4. Part of a norm.
        if self.traits == NORM:
            return Poly.of(Power(self, exponent))
        if self.traits != GATED or exponent != -1:
            raise NoMatchError(f"raises something other than the streams' mean square to the power {exponent:g}")
        # 5. 1 / (c + c * exp(z)) is sigmoid(-z) / c.
        if isinstance(atom, Exp) and coefficient == self.offset != 0:
            return (-atom.argument).sigmoid().scaled(1 / self.offset)
        # 6. Any other reciprocal of gates.
        coefficient, atom = self._collapsed()
        kind = Positive if atom.is_positive else Atom
        return Poly.of(kind(inverse(atom)), 1 / coefficient)

    def magnitude(self) -> Poly:
        if self.is_never_negative():
            return self
        atom, coefficient = self.sole_atom() or (None, 0.0)
        if isinstance(atom, GivenRow) and not self.offset:
            return Poly.of(Magnitude(atom), abs(coefficient))
        raise NoMatchError("takes the magnitude of a value that may be negative", reached=Reached.OPERATOR)

    def sigmoid(self) -> Poly:
        self._require_scalar()
        return Poly.of(Sigmoid(self))

    def tanh(self) -> Poly:
        return self.scaled(2).sigmoid().scaled(2) + Poly.number(-1)

    def exp(self) -> Poly:
        """The exponential of a sum is the product of its terms' exponentials."""
        self._require_scalar()
        exponent = self._sealed()
        coefficient = _real_power(math.e, exponent.offset)
        atom, weight = exponent.sole_atom() or (None, 0.0)
        if isinstance(atom, Logit):
            return Poly.of(Exp(atom, weight), coefficient)
        fingerprint: int = 1
        for (atom,), weight in exponent.variable_terms():
            fingerprint = fingerprint * _exponential(atom, weight) % PRIME
        return Poly.of(Positive(fingerprint), coefficient)

    def exponentiated_logits(self) -> list[tuple[int, Poly]]:
        """For each logit in this exponent: the fingerprint of its exponential, and the logit."""
        if not self._is_scalar():
            return []
        terms = self._sealed().variable_terms()
        return [(_exponential(atom, c), atom.argument.scaled(c)) for (atom,), c in terms if isinstance(atom, Logit)]

    def log(self) -> Poly:
        self._require_scalar()
        coefficient, atom = self._collapsed()
        if coefficient <= 0:
            raise NoMatchError("takes the logarithm of a negative number")
        return Poly.of(Log(int(atom))) + Poly.number(math.log(coefficient))

    @staticmethod
    def maximum(cells: Iterable[Poly]) -> Poly:
        """An unknown shift. That is all that a softmax needs of its maximum, which must cancel."""
        cells = list(cells)
        for cell in cells:
            cell._require_scalar()
        return Poly.of(Atom(fingerprint_of("max", sorted(cell.key() for cell in cells))))

    def sum_features(self, width: int) -> Poly:
        """The sum over a hidden size of `width`."""
        total = Poly.number(0)
        for atoms, coefficient in self.terms.items():
            term = _sum_of_product(atoms, coefficient, width)
            for atom in atoms:
                if atom.traits & GATED:
                    raise NoMatchError("sums gated streams over the hidden size")
                if not atom.traits & FEATURE:
                    term = term * Poly.of(atom)
            total = total + term
        return total

    def _is_scalar(self) -> bool:
        """Whether this is one number per token, and not a constant."""
        return bool(self.traits) and not self.traits & FEATURE

    def _require_scalar(self) -> None:
        if not self._is_scalar():
            raise NoMatchError("is applied to something other than a gate's logit")

    def _sealed(self) -> Poly:
        """A projection as one Logit atom. What is past a nonlinearity already stays as it is."""
        return self if self.traits & GATED else Poly.of(Logit(self))

    def _sealed_if_added_to(self, other: Poly) -> Poly:
        """A projection is finished when it meets a value from past a nonlinearity.

        In `exp(z - max(z))`, z must become the same Logit as in `exp(z)`, so that the result is exp(z) / exp(max).
        If its terms were merged with the maximum, nothing could tell afterwards which of them made up z.
        """
        return self._sealed() if other.traits == GATED and self._is_scalar() else self

    def _collapsed(self) -> tuple[float, Atom]:
        """(c, a) such that this is c times the atom a.

        c stays a float because it is rounded: a gain of 0.7 divided by 0.7 must come to 1, and residues would not.
        """
        terms = self._sealed().terms
        for leading, lead in terms.items():
            if leading and lead:
                break
        else:
            raise NoMatchError("multiplies a gate by zero")
        if len(terms) == 1:
            return lead, leading[0]
        total = 0
        is_positive = True
        for atoms, c in terms.items():
            atom = atoms[0] if atoms else 1
            total += atom if c == lead else atom * residue(c) * inverse(residue(lead))
            is_positive = is_positive and c / lead >= 0 and (not atoms or atoms[0].is_positive)
        kind = Positive if is_positive else Atom
        return lead, kind(total % PRIME)


def _sum_of_product(atoms: Sequence[Atom], coefficient: float, width: int) -> Poly:
    """`coefficient` times the sum, over the hidden size, of the product of those `atoms` that vary along it."""
    rows = [atom for atom in atoms if isinstance(atom, GivenRow)]
    magnitudes = [atom.row for atom in atoms if isinstance(atom, Magnitude)]
    if magnitudes and (rows or len(magnitudes) != 2):
        raise NoMatchError("sums the streams' magnitudes, and not their squares", reached=Reached.OPERATOR)
    rows += magnitudes
    vectors = [atom.array for atom in atoms if isinstance(atom, Vector)]
    if not rows:
        return Poly.number(coefficient * math.prod(vectors, start=np.ones(width)).sum())
    if len(rows) == 1:
        return Poly.of(Dot(rows[0], vectors), coefficient)
    if len(rows) == 2 and rows[0] == rows[1] and not vectors:
        return Poly.of(SquareSum(rows[0]), coefficient)
    raise NoMatchError("sums a product of streams that is neither a projection nor a mean square")


def _exponential(atom: Atom, weight: float) -> int:
    """The fingerprint of exp(weight * atom). exp(log(a)) is a, and exp(-z) is the inverse of exp(z)."""
    if isinstance(atom, Log) and math.isclose(abs(weight), 1, rel_tol=1e-14):
        base = atom.of
    else:
        base = fingerprint_of("exp", int(atom), abs(weight))
    return base if weight > 0 else inverse(base)


def _real_power(base: float, exponent: float) -> float:
    try:
        return math.pow(base, exponent)
    except (OverflowError, ValueError) as error:
        raise NoMatchError("has a constant that is not finite") from error
