"""A call that fails is told the one condition that it breaks, or the index that is bad."""

import numpy as np
import pytest
import torch.nn.functional as F

from aot.host.index_arrays import index_arrays
from tests.harness import build, op
from tests.trace.tracing import trace


def halves_or_peak(x, y):
    return x.amax() + y[:2].sum() if y.shape[0] > 4 else x.amax() * 2


OPS = {
    "peaks": op(lambda x, y: x.amax() + y.amax(), {"x": "float32[M]", "y": "float32[N]"}),
    "inner": op(lambda x, y: x @ y, {"x": "float32[M]", "y": "float32[N]"}),
    "branched": op(halves_or_peak, {"x": "float32[M]", "y": "float32[N]"}),
    "next": op(lambda x, y, at: y[at + 1] * x, {"x": "float32[M]", "y": "float32[N]", "at": "int"}),
    "picked": op(lambda x, at: x[at.long()], {"x": "float32[N]", "at": "int8[..., M]"}),
    "same": op(lambda x, at: x[at], {"x": "int64[N]", "at": "int64[M]"}),
    "loss": op(
        lambda x, target: F.nll_loss(x, target, reduction="none"),
        {"x": "float32[M, V]", "target": "int64[M]"},
    ),
}


@pytest.fixture(scope="module")
def module():
    return build(OPS).module


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("peaks", (3, 0), r"N >= 1, but got N = 0 \(from y\)"),
        ("peaks", (0, 3), r"M >= 1, but got M = 0 \(from x\)"),
        ("inner", (2, 3), r"(M == N|N == M), but got M = 2 \(from x\), N = 3 \(from y\)"),
        ("branched", (0, 3), r"M >= 1, but got M = 0 \(from x\)"),
        ("branched", (0, 9), r"M >= 1, but got M = 0 \(from x\)"),
    ],
)
def test_only_the_condition_that_failed_is_stated(module, name, sizes, message):
    with pytest.raises(ValueError, match=f"^{name}: needs {message}$"):
        getattr(module, name)(*(np.ones(size, "float32") for size in sizes))


def test_a_computed_index_is_shown_with_its_argument(module):
    with pytest.raises(IndexError, match=r"at \+ 1 = 3, but must be from -3 to 2, with .*at = 2"):
        module.next(np.ones(1, "float32"), np.ones(3, "float32"), 2)


def test_an_index_from_an_array_is_shown_with_its_place_and_its_bounds(module):
    at = np.int8([[[-3, 2], [1, 0]], [[0, -4], [3, 0]]])
    with pytest.raises(IndexError, match=r"at\[0, 1, 1\] = 3, but must be from -3 to 2$"):
        module.picked(np.ones(3, "float32"), at.transpose(2, 1, 0))
    with pytest.raises(IndexError, match=r"at\[0, 0, 0\] = -3, but its dimension is empty$"):
        module.picked(np.ones(0, "float32"), at)
    with pytest.raises(IndexError, match=r"target\[2\] = -1, but must be from 0 to 4$"):
        module.loss(np.ones((3, 5), "float32"), np.int64([-100, 4, -1]))


def test_an_index_that_the_call_has_overwritten_is_not_blamed(module):
    at = np.int64([0, 7])
    with pytest.raises(IndexError, match="out of range for the dimension"):
        module.same(np.int64([99]), at, out=at)


@pytest.mark.parametrize(
    ("function", "is_searched"),
    [
        (lambda x, at: F.embedding(at, x), True),
        (lambda x, at: x.gather(0, at.t()), True),
        (lambda x, at: x.index_select(1, at.flatten()), True),
        (lambda x, at: F.one_hot(at, 5), True),
        (lambda x, at: x.index_put((at,), x.new_ones(())), True),
        (lambda x, at: x[at[:, 1:]], False),
        (lambda x, at: x[at.diagonal()], False),
        (lambda x, at: x[at - 1], False),
        (lambda x, at: x[at.int()], False),
    ],
)
def test_an_array_is_searched_only_if_each_of_its_elements_must_be_in_range(function, is_searched):
    variant = trace(function, {"x": "float32[N, D]", "at": "int64[M, 3]"}).variants[0]
    assert [x.argument.name for x in index_arrays(variant.program)] == ["at"] * is_searched
