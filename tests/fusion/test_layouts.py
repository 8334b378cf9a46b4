"""Layouts and symbolic views, against NumPy on arrays whose elements say where they came from."""

import random

import numpy as np
import onnx_ir as ir
import pytest
import sympy

from mhc_graph_ops.fusion.findings import NoMatchError
from mhc_graph_ops.fusion.symbolic import layout
from mhc_graph_ops.fusion.symbolic.algebra import Poly
from mhc_graph_ops.fusion.symbolic.layout import Factor, Role
from mhc_graph_ops.fusion.symbolic.tensors import elementwise, given, join

B, S = sympy.symbols("B S", integer=True, positive=True)
SHAPE = (2, 3, 4, 5)
# For each element of an x of that shape: its token, its stream and its place in the hidden size.
ORIGINS = np.stack(np.indices((6, 4, 5)), -1).reshape(*SHAPE, 3)


def streams(shape=SHAPE):
    return given(ir.val("x"), layout.readings(shape, 4)[0])


def roles(axes):
    return " ".join("".join(factor.role.name[0] for factor in axis) or "1" for axis in axes)


def claimed_origins(tensor):
    """What a symbolic view of x says that each element is."""
    result = np.zeros((*layout.shape_of(tensor.axes), 3), int)
    for index in np.ndindex(result.shape[:-1]):
        token = unit = 0
        cell = []
        for axis, position in zip(tensor.axes, index, strict=True):
            cell.append(0)
            digits = np.unravel_index(position, [factor.size for factor in axis] or [1])
            for factor, digit in zip(axis, digits, strict=False):
                if factor.role is Role.TOKEN:
                    token += digit * factor.stride
                elif factor.role is Role.SMALL:
                    cell[-1] = cell[-1] * factor.size + digit
                else:
                    unit = digit
        stream, _ = tensor.cells[tuple(cell)].sole_atom()
        result[index] = token, stream.index, unit
    return result


def random_view(tensor, origins, rng):
    rank = len(tensor.axes)
    axis = rng.randrange(rank)
    kind = rng.choice(["transpose", "reshape", "reshape", "take", "join"])
    if kind == "transpose":
        order = rng.sample(range(rank), rank)
        return tensor.transpose(order), origins.transpose(*order, rank)
    if kind == "take":
        positions = range(rng.randrange(origins.shape[axis]), origins.shape[axis])
        return tensor.take(axis, positions), origins.take(positions, axis)
    if kind == "join":
        return join([tensor, tensor], axis), np.concatenate([origins, origins], axis)
    shape = [1] * rng.randint(2, 4)
    for prime in sympy.factorint(origins.size // 3, multiple=True):
        shape[rng.randrange(len(shape))] *= prime
    return tensor.reshape(shape), origins.reshape(*shape, 3)


def test_a_view_is_either_refused_or_puts_every_element_where_numpy_does():
    rng = random.Random(0)
    accepted = 0
    for _ in range(40):
        tensor, origins = streams(), ORIGINS
        for _ in range(6):
            try:
                tensor, origins = random_view(tensor, origins, rng)
            except NoMatchError:
                continue
            np.testing.assert_array_equal(claimed_origins(tensor), origins)
            accepted += 1
    assert accepted > 80


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((B, S, 4, 8), "T T S F"),
        ((B, S, 8, 4), "T T F S"),
        ((B, 4, S, 8), "T S T F"),
        ((B, S, 32), "T T SF"),
        ((4 * B, S, 7), "ST T F"),
    ],
)
def test_the_usual_layouts_are_among_the_readings(shape, expected):
    readings = layout.readings(shape, 4)
    assert expected in map(roles, readings)
    assert all(layout.shape_of(axes) == shape for axes in readings)


def test_dynamic_token_axes_merge_and_split_again():
    x = streams((B, S, 4, 8))
    flat = x.reshape((B * S, 32))
    assert flat.axes == ((Factor(Role.TOKEN, B * S),), (Factor(Role.SMALL, 4), Factor(Role.FEATURE, 8)))
    assert flat.reshape((B, S, 4, 8)).axes == x.axes


def test_tokens_in_another_order_do_not_line_up():
    x = streams((B, S, 4, 8))
    batch_first = x.reshape((B * S, 4, 8))
    sequence_first = x.transpose([1, 0, 2, 3]).reshape((B * S, 4, 8))
    with pytest.raises(NoMatchError, match="count different things"):
        elementwise(Poly.__add__, batch_first, sequence_first)


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (lambda x: x.reshape((B, S, 8, 4)), "across the boundaries"),
        (lambda x: x.reshape((2, 3, 4, 8)), "fixes a size"),
        (lambda x: x.reshape((B, S, 32)).take(2, range(4, 12)), "inside a stream"),
        (lambda x: x.reduce([1]), "across tokens"),
        (lambda x: elementwise(Poly.__add__, x.reshape((B, S, 1, 4, 8)), x.reshape((B, 1, S, 4, 8))), "pairs tokens"),
    ],
)
def test_a_view_that_mixes_tokens_or_cuts_a_stream_is_refused(view, reason):
    with pytest.raises(NoMatchError, match=reason):
        view(streams((B, S, 4, 8)))


def test_a_node_gets_at_most_two_token_axes():
    for tokens, kept in {(2,): (2,), (2, 3): (2, 3), (2, 3, 5): (6, 5)}.items():
        axes = layout.readings((*tokens, 4, 8), 4)[0]
        assert layout.shape_of(layout.token_axes(axes)) == kept
