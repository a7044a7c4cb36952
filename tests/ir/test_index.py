"""The index algebra against plain integer arithmetic."""

import itertools
import operator
import os

from hypothesis import given, settings
from hypothesis import strategies as st

from aot.ir import index as ix
from aot.ir.node import substitute

M, N = ix.Size("M"), ix.Size("N")
OFFSET = ix.Symbol("offset")
AXES = [
    ix.Axis("i", M * N),
    ix.Axis("j", N + 2),
    ix.Axis("k", ix.as_index(6)),
    ix.Axis("l", M // 2),
]
POSITIVE = [1, 2, 3, 4, 6, M + 1, N + 2, 2 * N + 4, N + 0, M * N]

leaves = st.one_of(st.integers(-7, 7), st.sampled_from([M, N, OFFSET, *AXES, *AXES]))
trees = st.recursive(
    leaves,
    lambda sub: st.one_of(
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), sub, sub),
        st.tuples(st.sampled_from(["//", "%", "*"]), sub, st.sampled_from(POSITIVE)),
    ),
    max_leaves=7,
)
OPERATORS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}


def fold(tree, leaf, operators):
    if not isinstance(tree, tuple):
        return leaf(ix.as_index(tree))
    return operators[tree[0]](fold(tree[1], leaf, operators), fold(tree[2], leaf, operators))


def points(m, n, offset):
    sizes = {"M": m, "N": n, "offset": offset}
    extents = [ix.evaluate(axis.extent, sizes) for axis in AXES]
    some = [sorted({0, extent // 2, extent - 1}) if extent else [None] for extent in extents]
    for point in itertools.product(*some):
        yield sizes | {
            axis.name: at for axis, at in zip(AXES, point, strict=True) if at is not None
        }


@settings(max_examples=int(os.environ.get("AOT_EXAMPLES", 400)), derandomize=True, deadline=None)
@given(trees, st.integers(0, 5), st.integers(0, 5), st.integers(-4, 4))
def test_simplified_indices_keep_their_values(tree, m, n, offset):
    index = fold(tree, lambda x: x, OPERATORS | {"min": ix.minimum, "max": ix.maximum})
    proved = ix.is_nonnegative(index)
    for values in points(m, n, offset):
        try:
            plain = fold(
                tree, lambda x, at=values: ix.evaluate(x, at), OPERATORS | {"min": min, "max": max}
            )
        except (KeyError, ZeroDivisionError):  # an empty loop, or a divisor that is not positive
            continue
        assert ix.evaluate(index, values) == plain
        assert plain >= 0 or not proved


def test_a_reshape_and_its_inverse_cancel():
    shape = (M, N + 2, 3)
    axes = [ix.Axis(f"i{dim}", ix.as_index(extent)) for dim, extent in enumerate(shape)]
    assert ix.unravel(ix.ravel(axes, shape), shape) == tuple(map(ix.as_index, axes))
    flat = ix.Axis("flat", ix.product(shape))
    assert ix.ravel(ix.unravel(flat, shape), shape) is ix.as_index(flat)


def test_substitution_simplifies_again():
    flat, row, column = AXES[0], ix.Axis("row", M + 0), ix.Axis("column", N + 0)
    assert substitute(flat % N, {flat: row * N + column}) is ix.as_index(column)


def test_a_multiple_of_a_quotient_is_nonnegative():
    assert ix.is_nonnegative(4 * (N // 4))


def test_an_unproved_range_keeps_its_division():
    assert isinstance(((AXES[1] + OFFSET) // (N + 2)).atom, ix.Quotient)
