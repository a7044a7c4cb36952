"""`aot.reduce` and `aot.scan`."""

import math

import pytest
import torch

import aot
from aot.ir.reduce import Reduce, Scan
from tests.trace.tracing import checked, nodes, refusal

MATRIX = {"x": "float32[M, N]"}


def lower(a, b):
    first = (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
    return torch.where(first, a[0], b[0]), torch.where(first, a[1], b[1])


def argmin(x):
    return aot.reduce(
        lower, (x, torch.arange(x.shape[-1], device=x.device)), init=(math.inf, 0), dim=-1
    )


def then(early, late):
    return early[0] * late[0], early[1] * late[0] + late[1]


@pytest.mark.parametrize("length", [1, 2, 7, 64])
def test_eager_reduce(length):
    x = torch.randint(5, (3, length)).float()
    torch.testing.assert_close(argmin(x), tuple(x.min(-1)))


def test_eager_reduce_of_nothing_is_the_identity():
    assert argmin(torch.ones(2, 0))[0].tolist() == [math.inf] * 2


@pytest.mark.parametrize("length", [0, 1, 2, 7, 64])
@pytest.mark.parametrize("reverse", [False, True])
def test_eager_scan(length, reverse):
    decay, x = torch.rand(length, 3), torch.rand(length, 3)
    expected, state = torch.empty_like(x), 0
    for at in range(length)[:: -1 if reverse else 1]:
        expected[at] = state = state * decay[at] + x[at]
    torch.testing.assert_close(aot.scan(then, (decay, x), 0, reverse)[1], expected)


def test_they_are_the_built_in_nodes():
    assert (
        len(nodes(Reduce, checked(argmin, {"x": "T[M, N]"}, dtypes={"T": ["float32", "bfloat16"]})))
        == 1
    )
    for reverse in (False, True):
        traced = checked(lambda x, r=reverse: aot.scan(then, (x.sigmoid(), x), 0, r)[1], MATRIX)
        assert len(nodes(Scan, traced)) == 1


def keep_lower(a, b):
    return torch.minimum(a[0], b[0]), torch.where(a[0] <= b[0], a[1], b[1])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: aot.scan(lambda a, b: ((a[0] + b[0]) / 2,), (x,)), "not associative"),
        (lambda x: aot.reduce(lambda a, b: (a[0] - b[0],), (x,), (0,)), "not associative"),
        (lambda x: aot.reduce(then, (x, x.cos()), (1, 0)), "not commutative"),
        (lambda x: aot.reduce(keep_lower, (x, x.cos()), (math.inf, 0)), "not commutative"),
        (lambda x: aot.reduce(lambda a, b: (a[0].maximum(b[0]),), (x,), (0,)), "not the identity"),
        (lambda x: aot.reduce(lambda a, b: (a[0] > b[0],), (x,), (0,)), "returns torch.bool"),
        (lambda x: aot.scan(lambda a, b: (a[0] + b[0] * x.sum(),), (x,)), "elementwise"),
    ],
)
def test_a_bad_combiner_is_named(function, words):
    error = refusal(function, MATRIX)
    assert words in error.cause
    assert error.origin.line == function.__code__.co_firstlineno
