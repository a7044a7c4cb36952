"""A call that fails is told the one condition that it breaks, or the index that is bad."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import aot
from tests.harness import build, op


def halves_or_peak(x, y):
    return x.amax() + y[:2].sum() if y.shape[0] > 4 else x.amax() * 2


def moving_total(x, n):
    return aot.loop(n, lambda i, total: (total + x[i : i + 2],), (x.new_zeros(2),))[0]


def chase(links, start, n):
    return aot.loop(n, lambda i, at: (links[at],), (start,))[0]


def chase_together(links, start, n):
    return aot.loop(n, lambda i, at: (links[at] + at.flip(0).cumsum(0) * 0,), (start,))[0]


LINKS = {"links": "int64[N]", "start": "int64[M]", "n": "int"}
OPS = {
    "peaks": op(lambda x, y: x.amax() + y.amax(), {"x": "float32[M]", "y": "float32[N]"}),
    "inner": op(lambda x, y: x @ y, {"x": "float32[M]", "y": "float32[N]"}),
    "branched": op(halves_or_peak, {"x": "float32[M]", "y": "float32[N]"}),
    "next": op(lambda x, y, at: y[at + 1] * x, {"x": "float32[M]", "y": "float32[N]", "at": "int"}),
    "picked": op(lambda x, at: x[at.long()], {"x": "float32[N]", "at": "int8[..., M]"}),
    "same": op(lambda x, at: x[at], {"x": "int64[N]", "at": "int64[M]"}),
    "shifted": op(lambda x, ids: x[ids + 1], {"x": "float32[N]", "ids": "int64[M]"}),
    "tail": op(lambda x, ids: F.embedding(ids[1:], x), {"x": "float32[N, 2]", "ids": "int32[M]"}),
    "chase": op(chase, LINKS),
    "chase_together": op(chase_together, LINKS),
    "moving_total": op(moving_total, {"x": "float32[N]", "n": "int"}),
    "quotient": op(lambda a, b: a // (b - 1), {"a": "int32[N]", "b": "int32[N]"}),
    "noisy": op(
        lambda x, gain, spread: x * gain + torch.empty_like(x).normal_(0, spread),
        {"x": "float32[N]", "gain": "float", "spread": "float"},
    ),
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


def test_a_loops_slice_states_the_bound_that_it_passes(module):
    with pytest.raises(ValueError, match=r"needs N >= n \+ 1, but got N = 3 \(from x\), n = 3$"):
        module.moving_total(np.ones(3, "float32"), 3)


def test_an_index_from_an_array_is_shown_with_its_argument_and_its_bounds(module):
    at = np.int8([[[-3, 2], [1, 0]], [[0, -4], [2, 0]]])
    with pytest.raises(IndexError, match=r"got -4 \(from at\), but must be from -3 to 2$"):
        module.picked(np.ones(3, "float32"), at.transpose(2, 1, 0))
    with pytest.raises(IndexError, match=r"got -3 \(from at\), but its dimension is empty$"):
        module.picked(np.ones(0, "float32"), at)
    with pytest.raises(IndexError, match=r"got -1 \(from target\), but must be from 0 to 4$"):
        module.loss(np.ones((3, 5), "float32"), np.int64([-100, 4, -1]))
    with pytest.raises(IndexError, match=r"got 5 \(from ids\), but must be from 0 to 2$"):
        module.tail(np.ones((3, 2), "float32"), np.int32([9, 1, 5]))


def test_an_index_is_shown_even_if_the_call_overwrites_its_array(module):
    at = np.int64([0, 7])
    with pytest.raises(IndexError, match=r"got 7 \(from at\)"):
        module.same(np.int64([99]), at, out=at)


@pytest.mark.parametrize("name", ["chase", "chase_together"])
def test_an_index_in_a_loop_is_traced_to_its_arguments(module, name):
    with pytest.raises(IndexError, match=r"got 8 \(computed from links and start\), but .* to 2$"):
        getattr(module, name)(np.int64([1, 2, 8]), np.int64([0, 0]), 4)


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("first", [70_001, 899_999])
def test_the_first_bad_index_is_shown_whichever_thread_meets_it(module, threads, first):
    ids = np.zeros(1_000_000, "int64")
    ids[first::1000] = 50
    ids[first] = 7
    module.runtime.set_num_threads(threads)
    try:
        with pytest.raises(IndexError, match=r"got 8 \(computed from ids\), but .* -5 to 4$"):
            module.shifted(np.ones(5, "float32"), ids)
    finally:
        module.runtime.set_num_threads(0)


def test_a_zero_divisor_and_a_float_out_of_range_name_their_arguments(module):
    with pytest.raises(ZeroDivisionError, match=r"a divisor that depends on b$"):
        module.quotient(np.int32([4, 4]), np.int32([2, 1]))
    with pytest.raises(RuntimeError, match=r"^noisy: spread = -0\.1 is outside the range"):
        module.noisy(np.ones(3, "float32"), 2.0, -0.1)
