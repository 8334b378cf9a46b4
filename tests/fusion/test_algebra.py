"""Equal functions must become equal polynomials, and different ones must not, however close their values are."""

import math

import numpy as np
import onnx_ir as ir
import pytest

from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.fusion.symbolic.algebra import Dot, GivenRow, Poly, Power, SquareSum, Vector
from mhc_graph_ops.fusion.symbolic.fingerprints import PRIME, inverse, residue

WIDTH = 3
number = Poly.number
STREAM, OTHER_STREAM = (Poly.of(GivenRow(ir.val("x"), index)) for index in range(2))
SQUARES = (STREAM * STREAM).sum_features(WIDTH)


def projection(*weights):
    return (STREAM * Poly.of(Vector(np.array(weights, float)))).sum_features(WIDTH)


A = projection(1, 2, 3) + number(0.5)
B = projection(4, 5, 6)


def over(numerator, denominator):
    return numerator * denominator.power(-1)


def share(a, b):
    """The first element of softmax([a, b])."""
    return over(a.exp(), a.exp() + b.exp())


def are_equal(left, right):
    return left.terms.keys() == right.terms.keys() and all(
        math.isclose(coefficient, right.terms[atoms], rel_tol=1e-15) for atoms, coefficient in left.terms.items()
    )


LARGEST = Poly.maximum([A, B])
LOG_SUM = (A.exp() + B.exp()).log()
EQUAL = {
    "sigmoid from exp(-z)": (A.sigmoid(), (number(1) + (-A).exp()).power(-1)),
    "sigmoid from exp(z)": (A.sigmoid(), over(A.exp(), number(1) + A.exp())),
    "sigmoid from tanh": (A.sigmoid(), (A.scaled(0.5).tanh() + number(1)).scaled(0.5)),
    "sigmoid from its complement": (A.sigmoid(), number(1) - (-A).sigmoid()),
    "squared magnitudes": (SQUARES, STREAM.magnitude().power(2).sum_features(WIDTH)),
    "softmax less its maximum": (share(A, B), share(A - LARGEST, B - LARGEST)),
    "softmax in log space": (share(A, B), (A - LOG_SUM).exp()),
    "a gain that cancels": (share(A, B), over(A.exp().scaled(0.7), A.exp().scaled(0.7) + B.exp().scaled(0.7))),
    "a reciprocal of a root": (SQUARES.power(-0.5), SQUARES.power(0.5).power(-1)),
    "a root squared": (SQUARES, SQUARES.power(0.5).power(2)),
    "a gate multiplied out": ((STREAM + OTHER_STREAM) * A.sigmoid(), A.sigmoid() * OTHER_STREAM + STREAM * A.sigmoid()),
}
DIFFERENT = {
    "an epsilon of 1e-20": (share(A, B), over(A.exp(), A.exp() + B.exp() + number(1e-20))),
    "a maximum that does not cancel": (share(A, B), share(A - LARGEST, B)),
    "the other element": (share(A, B), share(B, A)),
    "a temperature": (share(A, B), share(A.scaled(1 + 1e-12), B.scaled(1 + 1e-12))),
    "a mirrored sigmoid": (A.sigmoid(), (number(1) + A.exp()).power(-1)),
    "the complement of a sigmoid": (A.sigmoid(), number(1) - A.sigmoid()),
    "a complement to more than one": (A.sigmoid(), number(1 + 1e-12) - (-A).sigmoid()),
    "a sigmoid with another bias": (A.sigmoid(), (A + number(1e-12)).sigmoid()),
    "not quite a sigmoid": (A.sigmoid().scaled(0.5), (number(2) + (-A).exp()).power(-1)),
    "an epsilon outside the root": (
        (SQUARES + number(1e-6)).power(-0.5),
        (SQUARES.power(0.5) + number(1e-6)).power(-1),
    ),
}


@pytest.mark.parametrize("name", EQUAL)
def test_two_spellings_of_one_function_are_equal(name):
    assert are_equal(*EQUAL[name])


@pytest.mark.parametrize("name", DIFFERENT)
def test_look_alikes_differ(name):
    assert not are_equal(*DIFFERENT[name])


def value_of(poly, row):
    """What a written-out polynomial comes to when the stream is `row`."""

    def atom_value(atom):
        if isinstance(atom, Dot):
            return math.prod(atom.vectors, start=row).sum()
        if isinstance(atom, SquareSum):
            return row @ row
        assert isinstance(atom, Power)
        return value_of(atom.base, row) ** atom.exponent

    return sum(coefficient * math.prod(map(atom_value, atoms)) for atoms, coefficient in poly.terms.items())


def test_a_written_out_logit_has_the_value_of_its_formula():
    row, gamma, shift, weights = np.random.default_rng(0).normal(size=(4, WIDTH))
    normed = STREAM * (SQUARES.scaled(1 / WIDTH) + number(0.1)).power(-0.5)
    logit = ((normed * Poly.of(Vector(gamma)) + Poly.of(Vector(shift))) * Poly.of(Vector(weights))).sum_features(WIDTH)
    assert logit.is_logit()
    assert value_of(logit, row) == pytest.approx((row / np.sqrt((row**2).mean() + 0.1) * gamma + shift) @ weights)


def test_an_alpha_of_zero_keeps_the_projection():
    assert [coefficient for _, coefficient in B.scaled(0).variable_terms()] == [0]


def test_only_what_cannot_be_negative_is_said_not_to_be():
    assert share(A, B).is_never_negative()
    assert not any(cell.is_never_negative() for cell in (A, LOG_SUM, A.tanh(), (A.exp() - B.exp()).power(-1)))


@pytest.mark.parametrize(
    ("compute", "reason"),
    [
        (lambda: (STREAM * OTHER_STREAM).sum_features(WIDTH), "neither a projection nor a mean square"),
        (lambda: (STREAM * A.sigmoid()).sum_features(WIDTH), "sums gated streams"),
        (lambda: STREAM * A.sigmoid() * B.sigmoid(), "already gated"),
        (lambda: STREAM.magnitude().sum_features(WIDTH), "not their squares"),
        (lambda: (STREAM.magnitude() * STREAM).sum_features(WIDTH), "not their squares"),
        (lambda: (STREAM.magnitude() * OTHER_STREAM.magnitude()).sum_features(WIDTH), "nor a mean square"),
        (lambda: (STREAM + number(1)).magnitude(), "may be negative"),
        (lambda: STREAM.sigmoid(), "other than a gate's logit"),
        (lambda: A.power(0.5), "to the power 0.5"),
        (lambda: (-A.exp()).log(), "negative number"),
        (lambda: number(0).power(-1), "not finite"),
    ],
)
def test_what_cannot_be_part_of_mhc_is_refused(compute, reason):
    with pytest.raises(NoMatchError, match=reason):
        compute()


def test_residues_follow_exact_arithmetic():
    assert residue(0.375) * 8 % PRIME == 3
    assert (residue(-1.5) + residue(0.25)) % PRIME == residue(-1.25)
    assert residue(1e-20) != residue(np.nextafter(1e-20, 1))
    assert inverse(12345) * 12345 % PRIME == 1
